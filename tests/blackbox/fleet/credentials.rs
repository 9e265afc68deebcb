//! Hosts and clients that lack the fleet's key.

use std::process::Command;

use crate::harness::fleet::{Fleet, NODE_PORT, NODES, nodes};
use crate::harness::internet::certify;
use crate::harness::program::{assert_fails, outcome, printed};
use crate::harness::{BARE, Daemon};

#[tokio::test]
async fn a_host_with_a_wrong_fleet_key_and_a_client_with_no_certificate_are_refused() {
    let mut daemon = Daemon::start_fleet(BARE).await;
    let (id, fleet) = (daemon.new_sandbox().await, daemon.fleet_mut());
    fleet.add_control("control-3");
    fleet.add_new_node("node-3");
    for host in ["control-3", "node-3"] {
        for key in ["a-key-that-is-long-enough-but-is-not-the-fleets", "short", ""] {
            let before = fleet.log(host).len();
            fleet.spawn(host, fleet.command(host).env("KINDLING_FLEET_KEY", key));
            assert!(!fleet.await_end(host));
            let said = fleet.log(host).split_off(before);
            assert!(said.contains("KINDLING_FLEET_KEY"), "{host} with {key:?}: {said}");
        }
    }
    assert!(nodes(&daemon).await.iter().map(|node| &node["id"]).eq(&NODES));

    // The admin key alone opens nothing at a node's port.
    let folder = tempfile::tempdir().unwrap();
    certify(folder.path());
    let address = daemon.fleet().address(&daemon.node_of(&id).await);
    let curl = |scheme: &str, path: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-sSf", "--insecure", "--noproxy", "*", "--oauth2-bearer", Fleet::API_KEY]);
        curl.arg(format!("{scheme}://{address}:{NODE_PORT}{path}")).current_dir(folder.path());
        curl
    };
    printed(&mut curl("http", "/healthz"));
    let path = format!("/v1/sandboxes/{id}");
    let (status, reply, _) = outcome(curl("http", &path).args(["-X", "DELETE"]));
    assert!(status != 0 && reply.is_empty());
    for certificate in [&[][..], &["--cert", "site.pem", "--key", "site.key"]] {
        let (status, _, error) =
            outcome(curl("https", &path).args(["-X", "DELETE"]).args(certificate));
        // These are curl's statuses for a connection that TLS has ended.
        assert!([35, 55, 56].contains(&status), "{status}: {error}");
    }
    assert_eq!(daemon.sh(&id, "echo unharmed").await, "unharmed");

    let [tenant, _] = daemon.tenant_clients("acme").await;
    for (method, path) in
        [("GET", "/v1/nodes"), ("GET", "/metrics?node=node-1"), ("POST", "/v1/nodes/node-1/drain")]
    {
        assert_eq!(tenant.send(method, path, &[], "").await.unwrap().status, 403, "{path}");
    }
    let mut serve = daemon.kindling(&["serve", "--listen=127.0.0.1:0", "--state-dir"]);
    assert!(daemon.fleet_mut().end(NODES[1], rustix::process::Signal::TERM));
    assert_fails(serve.arg(daemon.fleet().state(NODES[1])), 1, "use `kindling node`");
    daemon.fleet_mut().start(NODES[1]).await;
}

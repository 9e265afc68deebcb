//! One host becomes a node.

use kindling_client::model::{Quota, SandboxSpec, State};
use rustix::process::Signal;
use serde_json::json;

use super::with_short_lease;
use crate::harness::{BARE, Daemon, eventually};
use crate::lifecycle::Counter;
use crate::storage::{new_volume, read, sh, writer};
use crate::templates::build;

const JOINED: &str = "node-3";

#[tokio::test]
async fn a_host_joins_with_all_that_it_has_stored() {
    let mut old = Daemon::stopped();
    old.controls = 0;
    old.serve(BARE).await;
    let key = old.key_for("acme").await;
    let acme = old.client_with(&key);
    old.set_quota("acme", &Quota { sandboxes: Some(7), ..Quota::default() }).await.unwrap();
    let secret = json!({"value": "the-secrets-value", "hosts": ["a.test"]});
    acme.put_secret("api", &serde_json::from_value(secret).unwrap()).await.unwrap();
    let dockerfile = "FROM base\nRUN echo built > /built";
    build(&acme, json!({"name": "app", "dockerfile": dockerfile, "memory_mib": 256}))
        .await
        .unwrap();
    new_volume(&acme, "work").await;
    let suspended = writer(&acme, "work").await;
    // With no policy the lookup gets a stand-in address, and leaves a record.
    sh(&acme, &suspended, "echo kept > /data/file; getent ahostsv4 a.test").await;
    let running = acme.create(&Default::default()).await.unwrap().id;
    let mut counters =
        [Counter::start(&acme, &suspended).await, Counter::start(&acme, &running).await];
    let checkpoint = old.saved(&running).await;
    acme.suspend(&suspended).await.unwrap();
    let listings = async |acme: &kindling_client::Client| {
        let tenant = acme.tenants().await.unwrap().remove(0);
        json!({
            "sandboxes": acme.sandboxes(&[]).await.unwrap(),
            "checkpoints": acme.checkpoints(None).await.unwrap(),
            "volumes": acme.volumes().await.unwrap(),
            "secrets": acme.secrets().await.unwrap(),
            "builds": acme.builds().await.unwrap(),
            "audit": acme.audit(&[], 99).await.unwrap(),
            "quota": tenant.quota,
            "sandboxes used": tenant.usage.sandboxes,
        })
    };
    let before = listings(&acme).await;
    assert!(old.end(Signal::TERM));

    let mut daemon = Daemon::start_fleet(&with_short_lease()).await;
    let (own, fleet) = (daemon.new_sandbox().await, daemon.fleet_mut());
    fleet.add_node(JOINED, old.state());
    fleet.spawn(JOINED, &mut fleet.command(JOINED));
    assert!(!fleet.await_end(JOINED) && fleet.log(JOINED).contains("--join"));
    fleet.spawn(JOINED, fleet.command(JOINED).arg("--join"));
    fleet.await_ready().await;
    let acme = daemon.client_with(&key);
    assert_eq!(listings(&acme).await, before);
    assert_eq!(counters[1].next(&acme).await, 1);
    assert_eq!(daemon.node_of(&running).await, JOINED);

    // A node that is ready has put it all in the fleet, which then does without it.
    daemon.lose(JOINED).await;
    eventually(State::Failed, async || daemon.state_of(&running).await).await;
    assert_eq!(counters[0].next(&acme).await, 1);
    assert_eq!(read(&acme, "work", "file").await, "kept");
    let copy = SandboxSpec { checkpoint: Some(checkpoint), ..SandboxSpec::default() };
    let copy = acme.create_with(&copy).await.unwrap().id;
    let app = json!({"template": "app", "secrets": ["api"]});
    let app = acme.create_with(&serde_json::from_value(app).unwrap()).await.unwrap().id;
    assert_eq!(sh(&acme, &app, "cat /built").await, "built");
    assert_eq!(sh(&acme, &copy, "pgrep -cf 'while rea[d]'").await, "1");
    assert_eq!(daemon.sh(&own, "echo unharmed").await, "unharmed");
    // It needs no flag again.
    daemon.fleet_mut().start(JOINED).await;
}

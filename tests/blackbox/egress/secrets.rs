//! Which requests get a secret, and which secret they get.

use kindling_client::model::CreateSandbox;
use rustix::process::Signal;
use serde_json::json;

use crate::harness::internet::Internet;
use crate::harness::program::outcome;
use crate::harness::{BARE, assert_refused, eventually};

#[tokio::test]
async fn a_secret_goes_only_where_it_may_and_changes_at_once() {
    let internet = Internet::start();
    let mut daemon = internet.daemon("").await;
    let hosts = ["allowed.test:443", "allowed.test:80", "forged.test", "denied.test"];
    let secret = |scope: &str, value: &str| json!({"value": value, "scope": scope, "hosts": hosts, "methods": ["get"], "path_prefix": "/v1"});
    daemon.store_secret("api", secret("installation", "wide")).await;
    daemon.store_secret("unnamed", json!({"value": "unnamed", "hosts": ["other.test"]})).await;
    let limited =
        json!({"value": "few", "hosts": ["six.test"], "format": "token {}", "rate_per_min": 2});
    daemon.store_secret("limited", limited).await;
    let typo = CreateSandbox { secrets: Some(vec!["apj".into()]), ..Default::default() };
    assert_refused(daemon.create(&typo).await, 404, "apj");
    let rules = json!({"allow": ["*.test"], "deny": ["denied.test"]});
    let id = daemon.sandbox_with(rules, &["api", "limited"]).await;

    let script = r#"
s = tls("allowed.test", "allowed.test")
for path in ["/v1/a?key=private", "/v2", "/v1x", "/v1/%2e%2e/v2"]:
    get(s, "allowed.test", path, "Authorization: own\r\n")
talk(s, b"DELETE /v1/a HTTP/1.1\r\nHost: allowed.test\r\n\r\n")
get(tcp("allowed.test", 80), "allowed.test", "/v1/plain")
get(tls("allowed.test", "allowed.test", 8443), "allowed.test:8443", "/v1/port")
for host, outcome in [("other.test", "200"), ("forged.test", "502"), ("denied.test", "403")]:
    expect(outcome, lambda: status(tls(host, host), host, "/v1/host"))
s = tls("six.test", "six.test")
expect(["200", "200", "429"], lambda: [status(s, "six.test") for _ in range(3)])

# One connection stays open, and makes a request for each line that it is sent.
import os
os.mkfifo("ask"), os.mkfifo("told")
s = tls("allowed.test", "allowed.test")
if not os.fork():
    for _ in iter(lambda: open("ask").read(), ""):
        open("told", "w").write(status(s, "allowed.test", "/v1"))
"#;
    daemon.python(&id, script).await;
    let expected = [
        "GET allowed.test/v1/a Bearer wide",
        "GET allowed.test/v2 own",
        "GET allowed.test/v1x own",
        "GET allowed.test/v1/%2e%2e/v2 own",
        "DELETE allowed.test/v1/a",
        "GET allowed.test/v1/plain",
        "GET allowed.test:8443/v1/port",
        "GET other.test/v1/host",
        "GET six.test/ token few",
        "GET six.test/ token few",
    ];
    assert_eq!(internet.requests(), expected);
    let [used] = &daemon.records(&[("secret", "api")]).await[..] else { panic!() };
    assert_eq!(
        (&used.sandbox, &*used.host, used.rule.as_deref(), used.path.as_deref()),
        (&id, "allowed.test", Some("*.test"), Some("/v1/a"))
    );

    let reason_for = async |path: &str| {
        let mut records = daemon.records(&[]).await;
        records.retain(|it| it.path.as_deref() == Some(path));
        records.into_iter().max_by_key(|it| it.time).unwrap().reason.unwrap_or_default()
    };
    assert!(reason_for("/v1/plain").await.ends_with("since the request is not HTTPS"));

    let sends = async |expected: &str| {
        assert_eq!(daemon.sh(&id, "echo > ask; cat told").await, "200");
        assert_eq!(internet.requests(), [format!("GET allowed.test/v1{expected}")]);
    };
    let own = format!("sandbox:{id}");
    for (scope, value) in [("installation", "rotated"), ("tenant", "narrower"), (&own, "narrowest")]
    {
        daemon.store_secret("api", secret(scope, value)).await;
        sends(&format!(" Bearer {value}")).await;
    }
    for (scope, left) in
        [(&*own, " Bearer narrower"), ("tenant", " Bearer rotated"), ("installation", "")]
    {
        daemon.delete_secret("api", Some(scope)).await.unwrap();
        sends(left).await;
    }
    assert_refused(daemon.delete_secret("api", None).await, 404, "api");
    let deleted = "the secret api is not added, since it has been deleted";
    eventually(deleted.to_owned(), async || reason_for("/v1").await).await;

    // A sandbox's secrets go with it. The others, and the audit log, outlast the daemon.
    let (before, records) = (daemon.secrets().await.unwrap(), daemon.records(&[]).await);
    daemon.store_secret("api", secret(&own, "last")).await;
    daemon.delete(&id).await.unwrap();
    assert_eq!(daemon.secrets().await.unwrap(), before);
    daemon.end(Signal::TERM);
    daemon.serve(BARE).await;
    assert_eq!((daemon.secrets().await.unwrap(), daemon.records(&[]).await), (before, records));
}

#[tokio::test]
async fn a_rotation_changes_only_the_value_and_a_wider_set_says_so() {
    let internet = Internet::start();
    let daemon = internet.daemon("").await;
    let file = daemon.state().join("value");
    let store = |value: &str, arguments: &str| {
        std::fs::write(&file, value).unwrap();
        let mut command = daemon.kindling(&["secret"]);
        outcome(command.args(arguments.split(' ')).arg("--from-file").arg(&file))
    };
    let narrow = "set git --host allowed.test --basic-user git --path-prefix /org";
    assert_eq!(
        [store("first", narrow), store("old", narrow)],
        [(); 2].map(|()| (0, vec![], "".into()))
    );
    let id = daemon.sandbox_with(json!({"allow": ["allowed.test"]}), &["git"]).await;

    assert_eq!(store("new\r\n", "rotate git").0, 0);
    daemon.sh(&id, "curl -s https://allowed.test/org/a https://allowed.test/other").await;
    assert_eq!(
        internet.requests(),
        ["GET allowed.test/org/a Basic Z2l0Om5ldw==", "GET allowed.test/other"]
    );
    assert!(store("new", "rotate typo").2.contains("there is no secret \"typo\""));
    let (status, _, warning) = store("newer", "set git --host allowed.test");
    let names = ["widens", "--path-prefix", "--basic-user", "secret rotate"];
    assert!(status == 0 && names.iter().all(|name| warning.contains(name)), "{warning}");
}

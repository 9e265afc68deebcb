//! A tenant's ceiling, secrets that are attached later, and the bytes that are recorded and metered.

use kindling_client::model::{AuditRecord, RunCommand};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::internet::Internet;
use crate::harness::program::printed;
use crate::harness::{assert_refused, drain, eventually};
use crate::metering::usage;
use crate::tenants::tenant;

const REACHED: &str = "for n in allowed.test denied.test 203.0.113.30; do curl -skfo /dev/null https://$n && echo $n; done; :";

#[tokio::test]
async fn a_ceiling_bounds_any_policy_and_a_secret_is_attached_to_a_running_sandbox() {
    let internet = Internet::start();
    let mut daemon = internet.daemon("").await;
    let acme = tenant(&daemon, "acme").await.0;
    let id = acme
        .create_with(&serde_json::from_value(json!({"network": {"passthrough": ["*"]}})).unwrap())
        .await
        .unwrap()
        .id;
    let hold = "trusting = ssl._create_unverified_context(); s = tls('denied.test', 'denied.test'); print(status(s, 'denied.test')); expect(RESET, lambda: s.recv(1) or RESET)";
    let mut held =
        daemon.stream(&id, &RunCommand::shell(super::python_script(hold))).await.unwrap();
    eventually(true, async || !internet.requests().is_empty()).await;

    assert_refused(acme.set_ceiling("acme", &Default::default()).await, 403, "admin key");
    assert_refused(
        daemon.set_ceiling("amce", &Default::default()).await,
        404,
        "there is no tenant",
    );
    printed(&mut daemon.kindling(&["tenant", "network", "set", "acme", "--allow", "allowed.test"]));
    assert_eq!(drain(&mut held).await.unwrap().2.exit_code, 0);
    let secret = json!({"value": "late", "hosts": ["allowed.test"], "placeholder_env": "TOKEN"});
    acme.put_secret("api", &serde_json::from_value(secret).unwrap()).await.unwrap();
    assert_refused(acme.set_secrets(&id, vec!["apj".into()]).await, 404, "apj");
    printed(&mut daemon.kindling(&["secret", "attach", &id, "api"]));

    daemon.end(Signal::KILL);
    internet.serve(&mut daemon, "").await;
    assert_eq!(daemon.sh(&id, REACHED).await, "allowed.test");
    assert_eq!(internet.requests(), ["GET allowed.test/ Bearer late"]);
    assert!(
        daemon.records(&[("decision", "denied")]).await.iter().any(|it| it
            .reason
            .as_ref()
            .unwrap()
            .contains("ceiling"))
    );

    let explains = |it: &AuditRecord| it.reason.iter().any(|why| why.contains("it is decrypted"));
    assert!(daemon.records(&[("decision", "allowed")]).await.iter().any(explains));

    std::fs::write(internet.folder().join("files/big"), vec![b'x'; 300_000]).unwrap();
    daemon.sh(&id, "test -n \"$TOKEN\" && curl -s https://allowed.test/files/big -d 12345 -o /dev/null --next https://allowed.test/files/none").await;
    let outcomes = async || {
        let records = daemon.audit_details(&[("secret".into(), "api".into())], 2).await.unwrap();
        records.iter().map(|it| (it.status, it.sent_bytes, it.received_bytes)).collect::<Vec<_>>()
    };
    eventually(vec![(Some(404), Some(0), Some(0)), (Some(200), Some(5), Some(300_000))], outcomes)
        .await;
    let bytes = usage(&daemon, &[]).await[0].egress_bytes;
    assert!((300_000..400_000).contains(&bytes), "{bytes}");

    printed(&mut daemon.kindling(&["secret", "detach", &id, "api"]));
    daemon.remove_ceiling("acme").await.unwrap();
    internet.requests();
    assert_eq!(daemon.sh(&id, REACHED).await.lines().count(), 3);
    assert_eq!(internet.requests()[0], "GET allowed.test/");
}

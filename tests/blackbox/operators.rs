//! Running tenants: deleting one, keys that expire, and the admin key's rotation.

use std::time::Duration;

use kindling_client::Client;
use kindling_client::model::{CreateVolume, KeySpec};
use rustix::process::Signal;
use serde_json::json;
use tokio::time::timeout;

use crate::harness::program::{assert_fails, printed};
use crate::harness::{BARE, Daemon, assert_refused, eventually};
use crate::metering::usage;
use crate::templates::build;
use crate::tenants::tenant;

#[tokio::test]
async fn a_tenant_is_deleted_with_all_that_it_has() {
    let mut daemon = Daemon::start(BARE).await;
    let ((acme, _), (other, _)) = (tenant(&daemon, "acme").await, tenant(&daemon, "other").await);
    let kept = other.create_with(&Default::default()).await.unwrap().id;
    acme.create_volume(&CreateVolume { name: "data".into(), size_mib: Some(16), from: None })
        .await
        .unwrap();
    let spec =
        serde_json::from_value(json!({"volumes": [{"name": "data", "path": "/data"}]})).unwrap();
    let (id, asleep) = (
        acme.create_with(&spec).await.unwrap().id,
        acme.create_with(&Default::default()).await.unwrap().id,
    );
    daemon.sh(&id, "getent ahostsv4 a.test || true").await;
    acme.checkpoint(&asleep, &Default::default()).await.unwrap();
    acme.suspend(&asleep).await.unwrap();
    build(&acme, json!({"name": "own", "dockerfile": "FROM scratch"})).await.unwrap();
    acme.put_secret(
        "api",
        &serde_json::from_value(json!({"value": "v", "hosts": ["a.test"]})).unwrap(),
    )
    .await
    .unwrap();
    daemon.set_ceiling("acme", &Default::default()).await.unwrap();

    assert_refused(other.delete_tenant("acme").await, 403, "admin key");
    assert_fails(&mut daemon.kindling(&["tenant", "rm", "admin"]), 1, "the admin key's own");
    let mut old_feed = acme.send("GET", "/v1/events", &[], "").await.unwrap();
    printed(&mut daemon.kindling(&["tenant", "rm", "acme"]));
    let end_of_feed = async { while let Ok(Some(_)) = old_feed.piece().await {} };
    timeout(Duration::from_secs(60), end_of_feed).await.expect("its stream of events stays open");
    assert_refused(acme.status().await, 401, "revoked");
    assert_refused(daemon.delete_tenant("acme").await, 404, "there is no tenant");
    for round in 0..2 {
        for listing in [
            "sandboxes",
            "checkpoints",
            "volumes",
            "templates",
            "builds",
            "secrets",
            "audit",
            "keys",
            "tenants",
        ] {
            let reply = daemon.send("GET", &format!("/v1/{listing}"), &[], "").await.unwrap();
            let text =
                String::from_utf8(reply.success().await.unwrap().bytes().await.unwrap()).unwrap();
            assert!(!text.contains("acme"), "{listing}: {text}");
        }
        if round == 0 {
            daemon.end(Signal::KILL);
            daemon.serve(BARE).await;
        }
    }
    assert_eq!(daemon.sh(&kept, "echo alive").await, "alive");
    assert_eq!(usage(&daemon, &[("tenant", "acme (deleted)")]).await.len(), 2);

    let namesake = tenant(&daemon, "acme").await.0;
    assert_eq!(usage(&namesake, &[]).await, []);
    assert_refused(namesake.logs(&id).await, 404, "there is no sandbox");
    assert_refused(namesake.ceiling("acme").await, 404, "no ceiling");
    let own = namesake.create_with(&Default::default()).await.unwrap().id;
    let mut feed = namesake.send("GET", "/v1/events", &[("last-event-id", "0")], "").await.unwrap();
    let mut text = String::new();
    while !text.contains(&own) {
        text += &String::from_utf8_lossy(&feed.piece().await.unwrap().unwrap());
    }
    assert!(!text.contains(&id), "{text}");
}

#[tokio::test]
async fn keys_expire_and_show_their_last_use_and_the_admin_key_is_replaced() {
    let mut daemon = Daemon::start(BARE).await;
    let brief = daemon
        .issue_key_with(&KeySpec { tenant: "acme".into(), name: None, ttl_s: Some(1) })
        .await
        .unwrap();
    let used = printed(&mut daemon.kindling(&["key", "issue", "acme", "--ttl-s", "3600"]));
    assert_eq!(daemon.key_details().await.unwrap()[1].last_used_at, None);
    Client::new(&daemon.url(), &used).unwrap().templates().await.unwrap();
    let before = daemon.key_details().await.unwrap();
    assert!(before[1].last_used_at.is_some() && before[1].expires_at > before[0].expires_at);
    daemon.end(Signal::TERM);
    daemon.serve(BARE).await;
    assert_eq!(daemon.key_details().await.unwrap(), before);
    let expired = Client::new(&daemon.url(), &brief.key.unwrap()).unwrap();
    eventually(true, async || {
        expired.templates().await.is_err_and(|it| it.to_string().contains("expired at"))
    })
    .await;

    if daemon.controls > 0 {
        return assert_refused(daemon.rotate_admin_key().await, 409, "KINDLING_PREVIOUS_API_KEY");
    }
    let (old, new) = (daemon.key(), printed(&mut daemon.kindling(&["key", "rotate-admin"])));
    assert_refused(daemon.keys().await, 401, "wrong");
    assert_eq!(daemon.key(), new);
    daemon.end(Signal::KILL);
    daemon.wrapper = [
        "env".into(),
        format!("KINDLING_API_KEY={new}"),
        format!("KINDLING_PREVIOUS_API_KEY={old}"),
    ]
    .into();
    daemon.serve(BARE).await;
    assert_refused(
        Client::new(&daemon.url(), &old).unwrap().rotate_admin_key().await,
        409,
        "KINDLING_PREVIOUS_API_KEY",
    );
}

//! What must hold across restarts, drains, power cuts and racing deletes.

use std::time::Duration;

use kindling_client::Client;
use kindling_client::model::{
    BuildState, BuildTemplate, CreateSandbox, Fork, IssueKey, Network, Quota, State,
};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::next_event_id;
use crate::harness::volume::Volume;
use crate::harness::{BARE, Daemon, assert_refused, drain, eventually, host, is_in_the_rig};

async fn post(daemon: &Daemon, path: &str, headers: &[(&str, &str)], body: Value) -> Value {
    let reply = daemon.send("POST", path, headers, body.to_string()).await.unwrap();
    reply.success().await.unwrap().json().await.unwrap()
}

#[tokio::test]
async fn idempotency_keys_builds_and_events_outlive_the_daemon() {
    let mut daemon = Daemon::start(BARE).await;
    let mut events = daemon.send("GET", "/v1/events", &[], "").await.unwrap();
    let send_all = async |daemon: &Daemon| {
        let created = post(daemon, "/v1/sandboxes", &[("idempotency-key", "a")], json!({})).await;
        let path = format!("/v1/sandboxes/{}", created["id"].as_str().unwrap());
        let key = [("idempotency-key", "b")];
        let forked = post(daemon, &format!("{path}/fork"), &key, json!({})).await;
        let key = [("idempotency-key", "c")];
        [created, forked, post(daemon, &format!("{path}/checkpoints"), &key, json!({})).await]
    };
    let first = send_all(&daemon).await;
    let first_event = next_event_id(&mut events).await;
    let build = async |daemon: &Daemon, image: &str| {
        let dockerfile = Some(format!("FROM {image}\nRUN sleep 1000"));
        let request = BuildTemplate { name: "app".into(), dockerfile, ..Default::default() };
        daemon.build_template(&request).await.unwrap().id
    };
    let ended = build(&daemon, "127.0.0.1:1/absent").await;
    daemon.cancel_build(&ended).await.unwrap();
    let log =
        async |daemon: &Daemon| drain(&mut daemon.build_log(&ended).await.unwrap()).await.unwrap();
    let (record, first_log) = (daemon.build(&ended).await.unwrap(), log(&daemon).await);

    for signal in [Signal::TERM, Signal::KILL] {
        let unfinished = build(&daemon, "base").await;
        daemon.end(signal);
        daemon.serve(BARE).await;
        assert_eq!(send_all(&daemon).await, first);
        assert_eq!(daemon.sandboxes(&[]).await.unwrap().len(), 2);
        assert_eq!(
            (&daemon.build(&ended).await.unwrap(), &log(&daemon).await),
            (&record, &first_log)
        );
        let unfinished = daemon.build(&unfinished).await.unwrap();
        assert_eq!(unfinished.state, BuildState::Failed);
        assert!(unfinished.error.unwrap().contains("the daemon stopped"));

        let header = [("last-event-id", &*first_event)];
        let (mut events, mut text) =
            (daemon.send("GET", "/v1/events", &header, "").await.unwrap(), String::new());
        while text.matches("event: adopted").count() < if signal == Signal::TERM { 2 } else { 3 } {
            text += str::from_utf8(&events.piece().await.unwrap().unwrap()).unwrap();
        }
        let names: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("event: ")).collect();
        assert_eq!(names[..4], ["created", "checkpointed", "adopted", "adopted"]);
        assert_eq!(names.contains(&"lost"), signal == Signal::KILL);
    }
}

#[tokio::test]
async fn a_tightened_policy_survives_a_power_cut() {
    if is_in_the_rig("copying a store takes minutes there") {
        return;
    }
    let volume = Volume::new();
    let mut daemon = Daemon::stopped_on(volume.path());
    // This syncs the copy of the store.
    host::free_mib(volume.path());
    daemon.serve(BARE).await;
    let network = Some(Network { allow: vec!["*".into()], ..Network::default() });
    let id = daemon.create(&CreateSandbox { network, ..Default::default() }).await.unwrap().id;
    daemon.saved(&id).await;
    daemon.set_network(&id, &Network::default()).await.unwrap();
    let written = volume.as_written();
    daemon.crash_host().await;
    volume.go_back_to(written);
    daemon.serve(BARE).await;
    assert_eq!(daemon.sandbox(&id).await.unwrap().network, Network::default());
}

#[tokio::test]
async fn a_drained_sandbox_keeps_its_e2b_deadline() {
    let daemon = Daemon::start(BARE).await;
    let key = daemon.key();
    let key = [("x-api-key", &*key)];
    let create = async |timeout: u32| {
        let created = post(&daemon, "/sandboxes", &key, json!({"timeout": timeout})).await;
        format!("/sandboxes/{}", created["sandboxID"].as_str().unwrap())
    };
    let show = async |path: &str| daemon.send("GET", path, &key, "").await.unwrap();
    let (long, short) = (create(3600).await, create(15).await);
    let before: Value = show(&long).await.json().await.unwrap();
    daemon.drain().await.unwrap();
    assert_eq!(show(&long).await.json::<Value>().await.unwrap(), before);
    eventually(404, async || show(&short).await.status).await;

    daemon.end_drain().await.unwrap();
    let id = daemon.sandboxes(&[]).await.unwrap().remove(0).id;
    assert_eq!(daemon.state_of(&id).await, State::Suspended);
    daemon.sh(&id, "true").await;
    assert_eq!(show(&long).await.json::<Value>().await.unwrap(), before);
}

#[tokio::test]
async fn a_suspended_sandbox_counts_with_its_memory_in_the_disk_quota() {
    let daemon = Daemon::start(BARE).await;
    daemon.set_quota("acme", &Quota { disk_mib: Some(4096), ..Quota::default() }).await.unwrap();
    let key = daemon.issue_key(&IssueKey { tenant: "acme".into(), name: None }).await.unwrap();
    let tenant = Client::new(&daemon.url(), &key.key.unwrap()).unwrap();
    let id = tenant.create(&CreateSandbox::default()).await.unwrap().id;
    tenant.suspend(&id).await.unwrap();
    assert_eq!(tenant.tenants().await.unwrap()[0].usage.disk_mib, 4096 + 512);
    tenant.wake(&id, &Default::default()).await.unwrap();
    assert_eq!(tenant.tenants().await.unwrap()[0].usage.disk_mib, 4096);
}

#[tokio::test]
async fn children_have_all_of_a_deleted_parents_secrets() {
    let daemon = Daemon::start(&format!("{BARE}limits.restores = 1")).await;
    let id = daemon.new_sandbox().await;
    let secret = json!({"value": "own", "hosts": ["a.test"], "scope": format!("sandbox:{id}")});
    daemon.store_secret("api", secret).await;
    let delete = async {
        // The first child's jail shows that the parent's snapshot has been taken.
        while host::jails(daemon.state()).len() < 2 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        daemon.delete(&id).await.unwrap();
    };
    let request = Fork { count: Some(3), metadata: None };
    let children = tokio::join!(daemon.fork(&id, &request), delete).0.unwrap();
    let mut scopes: Vec<_> = children.iter().map(|child| format!("sandbox:{}", child.id)).collect();
    scopes.sort();
    assert!(daemon.secrets().await.unwrap().into_iter().map(|secret| secret.scope).eq(scopes));
}

#[tokio::test]
async fn a_delete_whose_journal_write_fails_says_so_and_is_retried() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let journal = rusqlite::Connection::open(daemon.state().join("journal.db")).unwrap();
    let refuse =
        "CREATE TRIGGER refuse BEFORE DELETE ON sandboxes BEGIN SELECT RAISE(FAIL, 'no'); END";
    journal.execute_batch(refuse).unwrap();
    assert_refused(daemon.delete(&id).await, 500, "cannot write the journal");
    daemon.await_vms(0).await;
    journal.execute_batch("DROP TRIGGER refuse").unwrap();
    let rows = || journal.query_row("SELECT count(*) FROM sandboxes", [], |row| row.get(0));
    eventually(Ok(0), async || rows()).await;
}

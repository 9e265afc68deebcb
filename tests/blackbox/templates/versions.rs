//! A template's server and pool, and its life through rebuilds, restarts and deletion.

use std::fs;

use kindling_client::model::{BuildState, CreateSandbox, Source};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, assert_refused, eventually};

/// A server that holds its version only in its memory.
fn request(version: u32) -> Value {
    let start = format!("sleep 2; mkfifo /ask; while :; do echo {version} > /ask; done");
    json!({"name": "app", "dockerfile": "FROM base", "memory_mib": 256, "start": start, "ready": "test -p /ask"})
}

#[tokio::test]
async fn a_rebuild_rolls_the_pool_and_spares_live_sandboxes() {
    let mut daemon = Daemon::start(BARE).await;
    let folder = daemon.state().join("store/templates/app");
    let versions = async || {
        let found = fs::read_dir(&folder).unwrap().flatten().filter(|it| it.path().is_dir());
        found
            .map(|it| it.file_name().into_string().unwrap())
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .collect::<Vec<_>>()
            .join(" ")
    };
    let create = CreateSandbox { template: Some("app".into()), ..CreateSandbox::default() };
    let from_the_pool = async |daemon: &Daemon| {
        eventually(Some(1), async || {
            daemon.pools().await.unwrap().iter().find(|it| it.template == "app").map(|it| it.ready)
        })
        .await;
        let sandbox = daemon.create(&create).await.unwrap();
        assert_eq!(sandbox.source, Source::Pool);
        (daemon.sh(&sandbox.id, "head -1 /ask").await, sandbox.id)
    };
    let mut first = request(1);
    first["pool_size"] = 1.into();
    daemon.built(first).await;
    let (version, old) = from_the_pool(&daemon).await;
    assert_eq!(version, "1");

    // These wait for each other, and their client does not wait for them.
    let mut broken = request(0);
    broken["start"] = "echo no port left; exit 9".into();
    let mut ids = Vec::new();
    for request in [broken, request(0), request(2)] {
        ids.push(
            daemon.build_template(&serde_json::from_value(request).unwrap()).await.unwrap().id,
        );
    }
    assert_eq!(daemon.build(&ids[2]).await.unwrap().state, BuildState::Queued);
    assert_refused(daemon.delete_template("app").await, 409, "being built");
    daemon.cancel_build(&ids[1]).await.unwrap();
    eventually(BuildState::Failed, async || daemon.build(&ids[0]).await.unwrap().state).await;
    assert_eq!(daemon.templates().await.unwrap()[0].version, 1);
    printed(&mut daemon.kindling(&["template", "log", &ids[2]]));
    let errors: Vec<_> =
        daemon.builds().await.unwrap().into_iter().filter_map(|it| it.error).collect();
    assert_eq!(errors, ["the start command exited with 9: \"no port left\"", "it was cancelled"]);
    assert_eq!(from_the_pool(&daemon).await.0, "2");
    eventually("2".into(), &versions).await;
    // A sandbox needs nothing of its template, even for a snapshot.
    daemon.suspend(&old).await.unwrap();
    assert_eq!(daemon.sh(&old, "head -1 /ask").await, "1");

    // As after an upgrade, its snapshot is for another agent.
    assert!(daemon.end(Signal::TERM));
    let (old, stale) = (folder.join("2"), folder.join("3"));
    printed(std::process::Command::new("cp").args(["-a", "--reflink=always"]).args([&old, &stale]));
    let manifest = fs::read_to_string(old.join("manifest.json")).unwrap();
    fs::write(
        stale.join("manifest.json"),
        manifest.replace("agent_sha256\": \"", "agent_sha256\": \"0"),
    )
    .unwrap();
    daemon.serve(BARE).await;
    assert_refused(daemon.create(&create).await, 503, "being made again");
    let (version, last) = from_the_pool(&daemon).await;
    assert_eq!((&*version, &*versions().await), ("2", "4"));

    printed(&mut daemon.kindling(&["template", "rm", "app"]));
    assert_refused(daemon.create(&create).await, 404, "no template \"app\"");
    assert_refused(daemon.delete_template("base").await, 409, "default");
    assert_eq!(daemon.sh(&last, "head -1 /ask").await, "2");
    eventually(String::new(), &versions).await;
    for sandbox in daemon.sandboxes(&[]).await.unwrap() {
        daemon.delete(&sandbox.id).await.unwrap();
    }
    daemon.await_vms(0).await;
}

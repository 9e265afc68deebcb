//! Checkpoints: rolling back, creating from one, and how long each lasts.

use std::time::Duration;

use kindling_client::model::LifeEventKind::*;
use kindling_client::model::{CreateCheckpoint, CreateSandbox, State};
use rustix::process::Signal;
use serde_json::json;

use super::{Counter, is_firecracker, kinds, to};
use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, assert_refused, eventually, host};

#[tokio::test]
async fn a_checkpoint_is_rolled_back_to_and_outlives_its_sandbox() {
    // There is memory for one VM, which a rollback must make do with.
    let one_vm = "limits.memory_mib = 512\nlimits.memory_overcommit = 1.0\nlimits.checkpoints = 3";
    let daemon = Daemon::start(&format!("{BARE}{one_vm}")).await;
    let create = async |fields| daemon.create(&serde_json::from_value(fields).unwrap()).await;
    let id = create(json!({"env": {"A": "old", "B": "old"}})).await.unwrap().id;
    let mut counter = Counter::start(&daemon, &id).await;
    let mut marks = Vec::new();
    for count in 1..=3 {
        assert_eq!(counter.next(&daemon).await, count);
        daemon
            .sh(&id, &format!("echo {count} > /file; head -c 1M /dev/urandom >> /dev/shm/more"))
            .await;
        let sum = daemon.sh(&id, "cksum < /dev/shm/more").await;
        if count == 3 {
            daemon.suspend(&id).await.unwrap();
        }
        let checkpoint = printed(&mut daemon.kindling(&["checkpoint", "create", &id]));
        marks.push((checkpoint, counter.clone(), count, sum));
    }
    assert_eq!(daemon.state_of(&id).await, State::Suspended);
    let more = daemon.checkpoint(&id, &CreateCheckpoint::default()).await;
    assert_refused(more, 429, "limits.checkpoints");
    for at in [1, 0, 2] {
        let (checkpoint, mut counter, count, sum) = marks[at].clone();
        printed(&mut daemon.kindling(&["checkpoint", "rollback", &id, &checkpoint]));
        assert_eq!(daemon.sandbox(&id).await.unwrap().checkpoint, Some(checkpoint));
        assert_eq!(counter.next(&daemon).await, count + 1);
        let found =
            daemon.sh(&id, "echo 3 > /proc/sys/vm/drop_caches; cat /file; cksum < /dev/shm/more");
        assert_eq!(found.await, format!("{count}\n{sum}"));
    }
    // A failure takes it back to where it was rolled back to, and not to what it left behind.
    daemon.roll_back(&id, &to(&marks[1].0)).await.unwrap();
    daemon.await_vms(1).await;
    host::signal(host::vmms(daemon.state())[0], Signal::KILL);
    assert!(daemon.await_failure(&id).await.contains(&marks[1].0));
    daemon.woken(&id).await;
    assert_eq!(daemon.sh(&id, "cat /file").await, "2");
    daemon.await_vms(1).await;
    assert_eq!(daemon.status().await.unwrap().capacity.memory_mib, 512);

    daemon.delete(&id).await.unwrap();
    let (first, counter, ..) = &marks[0];
    assert_refused(create(json!({"checkpoint": first, "template": "base"})).await, 400, "only one");
    let heir = create(json!({"checkpoint": first, "env": {"B": "new"}})).await.unwrap().id;
    assert_refused(daemon.roll_back(&heir, &to(first)).await, 409, "another sandbox's");
    let listed = daemon.checkpoints(Some(&id)).await.unwrap();
    assert!(listed.iter().map(|it| &it.id).eq(marks.iter().map(|mark| &mark.0)));
    printed(daemon.kindling(&["checkpoint", "rm"]).args(listed.iter().map(|it| &it.id)));
    assert_refused(create(json!({"checkpoint": first})).await, 404, first);
    daemon.await_only_parent_snapshots(1).await;
    assert_eq!(counter.within(&heir).next(&daemon).await, 2);
    assert_eq!(daemon.sh(&heir, "echo $A $B $HOSTNAME").await, format!("old new {heir}"));

    let brief = CreateCheckpoint { ttl_s: Some(1), metadata: None };
    daemon.checkpoint(&heir, &brief).await.unwrap();
    eventually(0, async || daemon.checkpoints(None).await.unwrap().len()).await;
    daemon.delete(&heir).await.unwrap();
    daemon.await_snapshots(0).await;
}

#[tokio::test]
async fn a_failed_snapshot_spoils_no_later_one() {
    let memory = if is_firecracker() { "memory = 'file'" } else { "" };
    let daemon = Daemon::start(&format!("{BARE}{memory}")).await;
    let id = daemon.new_sandbox().await;
    daemon.saved(&id).await;
    let sum = daemon.sh(&id, "head -c 2M /dev/urandom > /dev/shm/a; cksum < /dev/shm/a").await;
    // The VMM cannot write its state where a folder is.
    let obstacle = host::jails(daemon.state())[0].join("root/next-vmstate");
    std::fs::create_dir(&obstacle).unwrap();
    assert_refused(daemon.suspend(&id).await, 500, "cannot take a snapshot");
    assert_eq!(daemon.state_of(&id).await, State::Running);
    assert_eq!(daemon.sh(&id, "echo on").await, "on");
    daemon.await_snapshots(1).await;
    std::fs::remove_dir(obstacle).unwrap();
    daemon.suspend(&id).await.unwrap();
    assert_eq!(daemon.sh(&id, "cksum < /dev/shm/a").await, sum);
}

#[tokio::test]
async fn a_rolling_checkpoint_saves_a_failed_sandbox_and_goes_with_it() {
    let daemon = Daemon::start(BARE).await;
    let request = CreateSandbox { checkpoint_every_s: Some(60), ..Default::default() };
    let id = daemon.create(&request).await.unwrap().id;
    let mut events = daemon.life_events(Some(&id)).await.unwrap();
    let mut counter = Counter::start(&daemon, &id).await;
    assert_eq!(counter.next(&daemon).await, 1);
    assert_eq!(kinds(&mut events, 1).await, [Checkpointed]);
    let rolling = daemon.checkpoints(Some(&id)).await.unwrap().remove(0);
    assert!(rolling.rolling);
    assert_eq!(counter.clone().next(&daemon).await, 2);

    // E2B's timeout passes while it is paused, which must not cost it its checkpoint.
    let (path, key) = (format!("/sandboxes/{}/timeout", id.replace('-', "")), daemon.key());
    let header = [("x-api-key", &*key)];
    assert_eq!(daemon.send("POST", &path, &header, r#"{"timeout": 8}"#).await.unwrap().status, 204);
    daemon.pause(&id).await.unwrap();
    tokio::time::sleep(Duration::from_secs(8)).await;
    host::signal(host::vmms(daemon.state())[0], Signal::KILL);
    assert!(daemon.await_failure(&id).await.contains(&rolling.id));
    daemon.woken(&id).await;
    assert_eq!(counter.next(&daemon).await, 2);
    daemon.delete(&id).await.unwrap();
    assert_eq!(kinds(&mut events, 5).await, [Paused, Failed, Woken, CheckpointDeleted, Deleted]);
    daemon.await_snapshots(0).await;
}

//! A full store, and snapshots that are damaged or from another host.

use std::fs;

use kindling_client::model::{CreateCheckpoint, CreateSandbox, Fork, RunCommand, State, Wake};

use super::{Counter, is_firecracker, to};
use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, assert_refused, eventually, host};

#[tokio::test]
async fn a_suspend_into_a_full_store_fails_and_leaves_the_sandbox_running() {
    let mut daemon = Daemon::stopped();
    let reserve = host::free_mib(daemon.state()) - 1024;
    daemon.serve(&format!("{BARE}limits.store_reserve_mib = {reserve}")).await;
    let id = daemon.new_sandbox().await;
    let mut counter = Counter::start(&daemon, &id).await;
    // It lies in the builds' cache, which a prune empties.
    let cache = daemon.state().join("store/cache/1/admin");
    fs::create_dir_all(&cache).unwrap();
    host::fill(&cache.join("filler"), reserve - 2048);
    assert!(daemon.store_usage().await.unwrap().build_cache_mib > 2048);

    assert_refused(daemon.suspend(&id).await, 507, "the store is full");
    assert_refused(daemon.checkpoint(&id, &CreateCheckpoint::default()).await, 507, "is full");
    assert_refused(daemon.fork(&id, &Fork::default()).await, 507, "is full");
    let drained = daemon.drain().await.unwrap();
    assert!(drained.failures[&id].contains("is full"));
    daemon.end_drain().await.unwrap();
    assert_eq!(daemon.state_of(&id).await, State::Running);
    assert_eq!(counter.next(&daemon).await, 1);

    printed(&mut daemon.kindling(&["store", "prune"]));
    eventually(true, async || host::free_mib(daemon.state()) > reserve + 600).await;
    daemon.suspend(&id).await.unwrap();
    assert!(daemon.store_usage().await.unwrap().suspended_mib > 0);
    assert_eq!(counter.next(&daemon).await, 2);
}

#[tokio::test]
async fn a_damaged_or_foreign_snapshot_is_refused_and_its_disk_still_boots() {
    let daemon = Daemon::start(BARE).await;
    let request =
        CreateSandbox { env: Some([("A".into(), "b".into())].into()), ..Default::default() };
    let id = daemon.create(&request).await.unwrap().id;
    let mut counter = Counter::start(&daemon, &id).await;
    daemon.suspend(&id).await.unwrap();
    let folder = daemon.snapshots().remove(0);
    let refused = async |words: &str| {
        assert_refused(daemon.exec(&id, &RunCommand::shell("true")).await, 409, words);
        assert_eq!(daemon.state_of(&id).await, State::Suspended);
        assert_eq!(host::jails(daemon.state()).len(), 0);
    };
    let spare = daemon.state().join("spare");
    let with = async |name: &str, script: &str, words: &str| {
        let file = folder.join(name);
        printed(std::process::Command::new("cp").arg("--reflink").args([&file, &spare]));
        printed(std::process::Command::new("sh").args(["-c", script]).arg(&file));
        refused(words).await;
        fs::rename(&spare, file).unwrap();
    };
    let memory = is_firecracker().then_some("memory");
    for name in ["disk.ext4", "vmstate", "manifest.json"].into_iter().chain(memory) {
        with(name, "truncate --size -9 \"$0\"", "damaged").await;
    }
    with("vmstate", "echo flip | dd of=\"$0\" bs=1 seek=999 conv=notrunc", "checksum").await;
    with("manifest.json", "sed -i s/512/513/ \"$0\"", "manifest is damaged").await;
    with("manifest.json", "sed -i 's/\"vmm_version\": \"/&9/' \"$0\"", "it needs").await;
    if is_firecracker() {
        let other_kernel = "sed -i 's/\"host_kernel\": \"/&1/' \"$0\"";
        with("manifest.json", other_kernel, "host kernel").await;
    }
    // Nothing was harmed by the attempts.
    assert_eq!(counter.next(&daemon).await, 1);

    // The guest is not asked to sync this.
    daemon.sh(&id, "echo written > /file").await;
    daemon.suspend(&id).await.unwrap();
    daemon.await_snapshots(1).await;
    let manifest = daemon.snapshots()[0].join("manifest.json");
    let foreign =
        fs::read_to_string(&manifest).unwrap().replace("\"cpu\": \"", "\"cpu\": \"Another ");
    fs::write(manifest, foreign).unwrap();
    refused("made on the CPU \"Another").await;
    assert_refused(daemon.wake(&id, &Wake::default()).await, 409, "disk_only");
    printed(&mut daemon.kindling(&["wake", "--disk-only", &id]));
    assert_eq!(daemon.commands(&id).await.unwrap(), []);
    assert_eq!(daemon.sh(&id, "echo $(cat /file) $A $HOSTNAME").await, format!("written b {id}"));

    // It is then a sandbox like any other.
    let mut counter = Counter::start(&daemon, &id).await;
    daemon.roll_back(&id, &to(&daemon.saved(&id).await)).await.unwrap();
    assert_eq!(counter.next(&daemon).await, 1);
}

#[tokio::test]
async fn a_disk_with_a_recorded_error_is_repaired_in_the_guest() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let script = "echo kept > /file; sync; echo planted > /sys/fs/ext4/vda/trigger_fs_error";
    daemon.sh(&id, script).await;
    daemon.suspend(&id).await.unwrap();
    daemon.wake(&id, &Wake { disk_only: Some(true) }).await.unwrap();
    let script = "touch /new && echo $(cat /file /sys/fs/ext4/vda/errors_count)";
    assert_eq!(daemon.sh(&id, script).await, "kept 0");
}

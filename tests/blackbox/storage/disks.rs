//! A sandbox's disk lasts as long as the sandbox.

use kindling_client::model::State;

use super::DISK_ONLY;
use crate::harness::volume::Volume;
use crate::harness::{BARE, Daemon, assert_refused, eventually, host, is_in_the_rig};

#[tokio::test]
async fn what_a_guest_synced_survives_the_death_of_its_vm_and_of_its_host() {
    let mut daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    daemon.sh(&id, "echo one > /one && sync /one /").await;
    daemon.kill_vm(&id).await;
    assert_refused(daemon.wake(&id, &Default::default()).await, 409, "disk_only");
    assert_eq!(daemon.tenants().await.unwrap()[0].usage.disk_mib, 4096);
    daemon.wake(&id, &DISK_ONLY).await.unwrap();
    assert_eq!(daemon.sh(&id, "echo two > /two && sync /two / && cat /one").await, "one");

    daemon.crash_host().await;
    daemon.serve(BARE).await;
    assert_eq!(daemon.state_of(&id).await, State::Failed);
    daemon.wake(&id, &DISK_ONLY).await.unwrap();
    assert_eq!(daemon.sh(&id, "cat /one /two").await, "one\ntwo");
    daemon.delete(&id).await.unwrap();
    daemon.await_snapshots(0).await;
}

#[tokio::test]
async fn what_a_guest_synced_survives_a_power_cut() {
    if is_in_the_rig("copying a store takes minutes there") {
        return;
    }
    let volume = Volume::new();
    let mut daemon = Daemon::stopped_on(volume.path());
    // This syncs the copy of the store.
    host::free_mib(volume.path());
    daemon.serve(BARE).await;
    let id = daemon.new_sandbox().await;
    // A sandbox's record is synced within two seconds of its create.
    let hash = daemon
        .sh(&id, "sleep 3; head -c 1M /dev/urandom > /file; sync /file /; md5sum /file")
        .await;
    let written = volume.as_written();
    daemon.crash_host().await;
    volume.go_back_to(written);
    daemon.serve(BARE).await;
    daemon.wake(&id, &DISK_ONLY).await.unwrap();
    assert_eq!(daemon.sh(&id, "md5sum /file").await, hash);
}

#[tokio::test]
async fn what_a_guest_deletes_frees_room_in_the_store() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let kept = daemon.sh(&id, "head -c 1M /dev/urandom > /kept; md5sum /kept").await;
    daemon.sh(&id, "yes | head -c 96M > /large; sync").await;
    let used = async || daemon.usage(&id).await.unwrap().disk_bytes >> 20;
    let before = used().await;
    daemon.sh(&id, "rm /large").await;
    eventually(true, async || used().await + 80 < before).await;
    assert_eq!(daemon.sh(&id, "sync; echo 1 > /proc/sys/vm/drop_caches; md5sum /kept").await, kept);
}

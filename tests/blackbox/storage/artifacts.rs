//! A host whose store is a cache of a bucket.

use std::process::Command;
use std::time::Duration;

use kindling_client::model::{CreateCheckpoint, SandboxSpec, State};
use rustix::process::Signal;

use super::{new_volume, read, writer};
use crate::harness::engines::Minio;
use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, assert_refused, eventually, host};
use crate::lifecycle::{Counter, is_firecracker};

pub fn settings() -> String {
    format!("{BARE}{}", Minio::SETTING)
}

/// Waits for the upload of `base`, and returns the names of its objects.
pub async fn template_objects(minio: &Minio) -> Vec<String> {
    eventually(true, async || minio.names().await.iter().any(|it| it.contains("/manifests/")))
        .await;
    minio.names().await
}

#[tokio::test]
async fn what_is_stored_comes_back_from_the_bucket_and_what_is_deleted_leaves_it() {
    let minio = Minio::start().await;
    let settings = format!("{}\nartifacts.cache_mib = 0", settings());
    let mut daemon = minio.daemon(&settings).await;
    let at_first = template_objects(&minio).await;
    new_volume(&daemon, "work").await;
    let id = writer(&daemon, "work").await;
    let mut counter = Counter::start(&daemon, &id).await;
    assert_eq!(counter.next(&daemon).await, 1);
    let hash = daemon
        .sh(&id, "echo kept > /data/file; head -c 3M /dev/urandom > /file; md5sum /file")
        .await;
    let checkpoint = daemon.saved(&id).await;
    daemon.suspend(&id).await.unwrap();
    daemon.await_snapshots(0).await;
    daemon.end(Signal::KILL);
    daemon.serve(&settings).await;

    assert_eq!(read(&daemon, "work", "file").await, "kept");
    let copy = SandboxSpec { checkpoint: Some(checkpoint.clone()), ..SandboxSpec::default() };
    let copy = daemon.create_with(&copy).await.unwrap().id;
    for sandbox in [&id, &copy] {
        assert_eq!(counter.within(sandbox).next(&daemon).await, 2);
        assert_eq!(
            daemon.sh(sandbox, "echo 1 > /proc/sys/vm/drop_caches; md5sum /file").await,
            hash
        );
        daemon.delete(sandbox).await.unwrap();
    }
    daemon.delete_checkpoint(&checkpoint).await.unwrap();
    daemon.delete_volume("work").await.unwrap();
    eventually(true, async || minio.names().await == at_first).await;
}

#[tokio::test]
async fn a_wake_runs_before_all_memory_has_arrived_on_firecracker() {
    // A folder spares the rig the work of a server.
    let mut daemon = Daemon::stopped();
    daemon
        .serve(&format!("{BARE}artifacts.url = 'file://{}/bucket'", daemon.state().display()))
        .await;
    let id = daemon.new_sandbox().await;
    let hash =
        daemon.sh(&id, "head -c 48M /dev/urandom > /dev/shm/cold; md5sum /dev/shm/cold").await;
    daemon.suspend(&id).await.unwrap();
    daemon.evict_all().await;
    daemon.woken(&id).await;
    let at_wake = daemon.metric("artifact_downloaded_bytes_total").await;
    assert_eq!(daemon.sh(&id, "md5sum /dev/shm/cold").await, hash);
    let later = daemon.metric("artifact_downloaded_bytes_total").await - at_wake;
    assert_eq!(later > 24 << 20, is_firecracker(), "{at_wake} bytes came first, and {later} later");
}

#[tokio::test]
async fn a_missing_cut_or_altered_chunk_is_named_and_reaches_no_guest() {
    let minio = Minio::start().await;
    let daemon = minio.daemon(&settings()).await;
    let at_first = template_objects(&minio).await;
    let id = daemon.new_sandbox().await;
    daemon.sh(&id, "echo whole > /file").await;
    daemon.suspend(&id).await.unwrap();
    daemon.evict_all().await;
    let mut chunks = Vec::new();
    for name in minio
        .names()
        .await
        .into_iter()
        .filter(|it| it.contains("/chunks/") && !at_first.contains(it))
    {
        chunks.push((minio.get(&name).await.unwrap(), name));
    }
    type Damage = fn(&[u8]) -> Option<Vec<u8>>;
    let damages: [(Damage, _); 3] = [
        (|_| None, "is missing"),
        (|bytes| Some(bytes[..bytes.len() / 2].into()), "is cut or altered"),
        (
            |bytes| {
                let mut data = zstd::decode_all(bytes).unwrap();
                data[0] ^= 1;
                zstd::bulk::compress(&data, 1).ok()
            },
            "is cut or altered",
        ),
    ];
    for (damage, words) in damages {
        for (bytes, name) in &chunks {
            minio.replace(name, damage(bytes)).await;
        }
        let error = daemon.wake(&id, &Default::default()).await.unwrap_err().to_string();
        assert!(
            chunks.iter().any(|(_, name)| error.contains(&format!("{name} {words}"))),
            "{error}"
        );
        assert_eq!(daemon.state_of(&id).await, State::Suspended);
    }
    for (bytes, name) in chunks {
        minio.replace(&name, Some(bytes)).await;
    }
    assert_eq!(daemon.sh(&id, "cat /file").await, "whole");
}

#[tokio::test]
async fn a_bucket_that_stops_or_hangs_leaves_the_sandbox_running_and_a_retry_makes_one() {
    let mut minio = Minio::start().await;
    let daemon = minio.daemon(&settings()).await;
    let at_first = template_objects(&minio).await;
    let id = daemon.new_sandbox().await;
    let mut counter = Counter::start(&daemon, &id).await;
    let request = CreateCheckpoint::default();

    minio.signal(Signal::STOP);
    let stop_mid_upload = async {
        eventually(1, async || daemon.snapshots().len()).await;
        tokio::time::sleep(Duration::from_secs(2)).await;
        minio.kill();
    };
    assert_refused(
        tokio::join!(daemon.checkpoint(&id, &request), stop_mid_upload).0,
        503,
        "bucket",
    );
    assert_refused(daemon.suspend(&id).await, 503, "bucket");
    assert_eq!(counter.next(&daemon).await, 1);
    minio.start_again().await;
    minio.signal(Signal::STOP);
    assert_refused(daemon.suspend(&id).await, 503, "bucket");
    assert_eq!((daemon.state_of(&id).await, counter.next(&daemon).await), (State::Running, 2));
    assert_eq!(daemon.checkpoints(None).await.unwrap().len(), 0);

    minio.signal(Signal::CONT);
    let checkpoint = daemon.saved(&id).await;
    assert_eq!(daemon.checkpoints(None).await.unwrap().len(), 1);
    // A wake that comes during an upload waits for it.
    minio.signal(Signal::STOP);
    let wake_early = async {
        eventually(2, async || daemon.snapshots().len()).await;
        tokio::join!(daemon.woken(&id), async {
            tokio::time::sleep(Duration::from_secs(2)).await;
            minio.signal(Signal::CONT);
        })
    };
    tokio::join!(daemon.suspend(&id), wake_early).0.unwrap();
    assert_eq!(counter.next(&daemon).await, 3);
    daemon.delete(&id).await.unwrap();
    daemon.delete_checkpoint(&checkpoint).await.unwrap();
    eventually(true, async || minio.names().await == at_first).await;
    assert!(daemon.metric("artifact_failed_requests_total").await > 0);
    assert!(!std::fs::read_to_string(daemon.log()).unwrap().contains(Minio::PASSWORD));
}

#[tokio::test]
async fn a_full_bucket_leaves_the_sandbox_running() {
    let mut daemon = Daemon::stopped();
    let bucket = daemon.state().join("bucket");
    std::fs::create_dir(&bucket).unwrap();
    printed(Command::new("mount").args(["-t", "tmpfs", "-o", "size=1G", "tmpfs"]).arg(&bucket));
    daemon.serve(&format!("{BARE}artifacts.url = 'file://{}'", bucket.display())).await;
    let id = daemon.new_sandbox().await;
    daemon.saved(&id).await;
    daemon.sh(&id, "head -c 8M /dev/urandom > /file").await;
    host::fill(&bucket.join("ballast"), 2);
    assert_refused(daemon.suspend(&id).await, 503, "No space left");
    daemon.sh(&id, "test -s /file").await;
    std::fs::remove_file(bucket.join("ballast")).unwrap();
    daemon.suspend(&id).await.unwrap();
    printed(Command::new("umount").arg("--lazy").arg(&bucket));
}

#[tokio::test]
async fn a_host_holds_more_suspended_sandboxes_than_its_store_has_room_for() {
    if crate::harness::is_in_the_rig("copying a store takes minutes there") {
        return;
    }
    let (minio, volume) = (Minio::start().await, crate::harness::volume::Volume::new());
    let mut daemon = minio.connect(Daemon::stopped_on(volume.path()));
    daemon.serve(&settings()).await;
    let (room_mib, each_mib) = (900, 200);
    host::fill(
        &volume.path().join("ballast"),
        daemon.store_usage().await.unwrap().reserve_mib + room_mib,
    );
    let mut ids = Vec::new();
    while ids.len() as u64 * each_mib <= room_mib {
        let id = daemon.new_sandbox().await;
        // It is in the guest's memory as well as on its disk.
        daemon.sh(&id, &format!("yes {id} | head -c {}M > /file", each_mib / 2)).await;
        daemon.suspend(&id).await.unwrap();
        ids.push(id);
    }
    assert!(daemon.metric("artifact_evictions_total").await > 0);
    for id in ids {
        assert_eq!(daemon.sh(&id, "head -1 /file").await, id);
        daemon.delete(&id).await.unwrap();
    }
}

//! Everything comes back, after churn and after a crash.

use std::time::Duration;

use kindling_client::model::CreateSandbox;
use rustix::process::Signal;

use crate::harness::{Daemon, eventually, host, repeats};

const SETTINGS: &str = "pools.base = 2\nberths = 1";

/// What an idle daemon holds, besides its three VMs.
#[derive(Debug, PartialEq)]
struct Usage {
    processes: usize,
    descriptors: usize,
    page_server_descriptors: Option<usize>,
    free_slots: usize,
    memory_mib: u64,
}

async fn usage(daemon: &Daemon) -> Usage {
    daemon.await_ready(2, 1).await;
    daemon.await_vms(3).await;
    eventually(4, async || daemon.status().await.unwrap().slots.free).await;
    let status = daemon.status().await.unwrap();
    Usage {
        processes: host::children(daemon.pid()).len(),
        descriptors: host::descriptors(daemon.pid()),
        page_server_descriptors: host::page_server(daemon.pid()).map(host::descriptors),
        free_slots: status.slots.free,
        memory_mib: status.capacity.memory_mib,
    }
}

/// Space that earlier tests freed may still be coming back, and would hide a leak.
async fn settled_free_mib(daemon: &Daemon) -> u64 {
    let mut last = 0;
    eventually(true, async || {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let now = host::free_mib(daemon.state());
        std::mem::replace(&mut last, now) == now
    })
    .await;
    last
}

/// The file system's own bookkeeping moves by a few MiB. Each leaked disk would add far more.
async fn await_free_space(daemon: &Daemon, mib: u64) {
    eventually(true, async || host::free_mib(daemon.state()) + 16 > mib).await;
}

#[tokio::test]
async fn a_hundred_cycles_with_cancelled_creates_leave_nothing() {
    let daemon = Daemon::start(SETTINGS).await;
    let (before, free_mib) = (usage(&daemon).await, settled_free_mib(&daemon).await);
    let (mut random, mut cancelled) = (fastrand::Rng::with_seed(1), 0);
    let cycles = repeats(100);
    for cycle in 0..cycles {
        let patience = match cycle % 2 {
            0 => Duration::MAX,
            _ => Duration::from_millis(1 << random.u32(0..9)),
        };
        match tokio::time::timeout(patience, daemon.create(&CreateSandbox::default())).await {
            Ok(sandbox) => {
                let id = sandbox.unwrap().id;
                if cycle % 20 == 0 {
                    daemon.sh(&id, "head -c 8M /dev/zero > /data && sync").await;
                }
                if cycle % 4 < 2 {
                    daemon.pause(&id).await.unwrap();
                }
                daemon.delete(&id).await.unwrap();
            }
            Err(_) => cancelled += 1,
        }
    }
    assert!(cancelled >= cycles / 20, "only {cancelled} creates were cancelled");
    // A create whose reply crossed its cancellation did make a sandbox.
    eventually(0, async || daemon.status().await.unwrap().capacity.waiting).await;
    for sandbox in daemon.sandboxes(&[]).await.unwrap() {
        daemon.delete(&sandbox.id).await.unwrap();
    }
    eventually(before, async || usage(&daemon).await).await;
    await_free_space(&daemon, free_mib).await;
}

#[tokio::test]
async fn a_restart_after_a_crash_clears_away_the_vms_that_are_no_sandboxes() {
    let mut daemon = Daemon::start(SETTINGS).await;
    let (before, free_mib) = (usage(&daemon).await, settled_free_mib(&daemon).await);
    let (kept, deleted) = (daemon.new_sandbox().await, daemon.new_sandbox().await);
    daemon.sh(&kept, "head -c 24M /dev/zero > /data && sync").await;
    daemon.delete(&deleted).await.unwrap();
    let latest = daemon.new_sandbox().await;
    let orphans = host::children(daemon.pid());
    let old_groups = host::cgroup_parents(daemon.state());
    daemon.end(Signal::KILL);

    daemon.serve(SETTINGS).await;
    daemon.await_ready(2, 1).await;
    daemon.await_vms(5).await;
    assert_eq!(host::cgroup_parents(daemon.state()), old_groups);
    let listed = daemon.sandboxes(&[]).await.unwrap();
    assert_eq!(listed.iter().map(|sandbox| &sandbox.id).collect::<Vec<_>>(), [&kept, &latest]);
    for id in [kept, latest] {
        daemon.delete(&id).await.unwrap();
    }
    eventually(false, async || orphans.iter().any(|pid| host::is_alive(*pid))).await;
    eventually(before, async || usage(&daemon).await).await;
    await_free_space(&daemon, free_mib).await;
}

//! Sandboxes that go from one node to another.

use std::time::Duration;

use futures_util::future::join_all;
use kindling_client::model::LifeEventKind::*;
use kindling_client::model::{RunCommand, State};
use rustix::process::Signal;
use serde_json::Value;

use super::{assert_retryable, other};
use crate::harness::fleet::NODES;
use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, assert_refused, eventually, host, is_in_the_rig};
use crate::lifecycle::{Counter, kinds};
use crate::storage::sh;

/// The rig runs this one, so it makes no seed, and has one control and a long lease.
#[tokio::test]
async fn a_sandbox_wakes_on_another_node_with_its_memory_and_disk() {
    let mut daemon = Daemon::stopped();
    (daemon.controls, daemon.may_use_seed) = (1, false);
    let mut settings = format!("{BARE}fleet.lease_s = 240\n");
    if is_in_the_rig("MinIO is too slow there to take `base`; the nodes share a folder instead") {
        settings += &format!("artifacts.url = 'file://{}/bucket'", daemon.state().display());
    }
    daemon.serve(&settings).await;
    if settings.contains("file:") {
        daemon.fleet_mut().minio.kill();
    }
    daemon.fleet().await_base().await;
    let id = daemon.new_sandbox().await;
    let mut counter = Counter::start(&daemon, &id).await;
    assert_eq!(counter.next(&daemon).await, 1);
    let fill = "head -c 1M /dev/urandom | tee /file > /dev/shm/file; md5sum /file /dev/shm/file";
    let (hashes, home) = (daemon.sh(&id, fill).await, daemon.node_of(&id).await);
    daemon.suspend(&id).await.unwrap();

    daemon.drain_whole(&home).await;
    assert_eq!(counter.next(&daemon).await, 2);
    assert_eq!(daemon.node_of(&id).await, other(&home));
    assert_eq!([daemon.vms_on(&home), daemon.vms_on(other(&home))], [0, 1]);
    let read = "echo 1 > /proc/sys/vm/drop_caches; md5sum /file /dev/shm/file";
    assert_eq!(daemon.sh(&id, read).await, hashes);
    daemon.assert_clock(&id).await;
}

#[tokio::test]
async fn a_drain_moves_sandboxes_with_their_processes() {
    let daemon = Daemon::start_fleet(BARE).await;
    let ([from, to], mut counters) = (NODES, Vec::new());
    for node in [from, from, from, to] {
        let id = daemon.sandbox_on(node, &daemon, &Default::default()).await;
        counters.push(Counter::start(&daemon, &id).await);
    }
    let [running, paused, suspended] = [0, 1, 2].map(|at| counters[at].sandbox.clone());
    let link = printed(&mut daemon.kindling(&["preview", &running, "80"]));
    daemon.pause(&paused).await.unwrap();
    daemon.suspend(&suspended).await.unwrap();

    printed(&mut daemon.kindling(&["nodes", "drain", from]));
    assert_eq!(daemon.vms_on(from), 0);
    assert_eq!(
        (daemon.state_of(&running).await, &*daemon.node_of(&running).await),
        (State::Running, to)
    );
    assert_ne!(daemon.state_of(&paused).await, State::Running);
    assert_eq!(daemon.state_of(&suspended).await, State::Suspended);
    let listed: Value =
        serde_json::from_str(&printed(&mut daemon.kindling(&["nodes", "--json"]))).unwrap();
    assert_eq!([&listed[0]["state"], &listed[1]["state"]], ["draining", "ready"]);
    for counter in &mut counters {
        assert_eq!(counter.next(&daemon.second_control()).await, 1);
        assert_eq!(daemon.node_of(&counter.sandbox).await, to);
    }
    let mut curl = std::process::Command::new("curl");
    assert!(printed(curl.args(["-s", "--noproxy", "*", &link])).contains("guest_error"));
    assert_eq!(daemon.node_of(&daemon.new_sandbox().await).await, to);

    // With nowhere to go, sandboxes wait in the bucket.
    assert_eq!(daemon.drain_whole(to).await, 5);
    assert_retryable(daemon.create(&Default::default())).await;
    assert_retryable(daemon.wake(&running, &Default::default())).await;
    printed(&mut daemon.kindling(&["nodes", "drain", from, "--undo"]));
    daemon.fleet().await_state(from, "ready").await;
    for counter in &mut counters {
        assert_eq!(counter.next(&daemon).await, 2);
    }
    assert_eq!([daemon.vms_on(from), daemon.vms_on(to)], [4, 0]);
    let unknown = daemon.send("POST", "/v1/nodes/absent/drain", &[], "").await.unwrap();
    assert_refused(unknown.success().await, 404, "absent");
}

#[tokio::test]
async fn a_wake_before_the_upload_waits_for_it_on_a_draining_node() {
    let daemon = Daemon::start_fleet(BARE).await;
    daemon.settled_objects().await;
    let (id, second) = (daemon.new_sandbox().await, daemon.second_control());
    let (mut counter, home) = (Counter::start(&daemon, &id).await, daemon.node_of(&id).await);
    assert_eq!(counter.next(&daemon).await, 1);

    daemon.fleet().minio.signal(Signal::STOP);
    let uploading = async || eventually(1, async || host::snapshots(daemon.state()).len()).await;
    let drain = async {
        uploading().await;
        daemon.drain_whole(&home).await
    };
    let wake = async {
        uploading().await;
        daemon.fleet().await_state(&home, "draining").await;
        let resume_the_bucket = async {
            tokio::time::sleep(Duration::from_secs(3)).await;
            assert_eq!(daemon.vms_on(other(&home)), 0);
            daemon.fleet().minio.signal(Signal::CONT);
        };
        let request = Default::default();
        tokio::join!(second.wake(&id, &request), resume_the_bucket).0
    };
    let (suspended, _, woken) = tokio::join!(daemon.suspend(&id), drain, wake);
    suspended.unwrap();
    assert_eq!(woken.unwrap().state, State::Running);
    assert_eq!(counter.next(&daemon).await, 2);
    assert_eq!([daemon.vms_on(&home), daemon.vms_on(other(&home))], [0, 1]);
}

#[tokio::test]
async fn twenty_commands_through_two_controls_wake_one_vm() {
    let daemon = Daemon::start_fleet(BARE).await;
    let mut events = daemon.life_events(None).await.unwrap();
    let (id, controls) = (daemon.new_sandbox().await, [(*daemon).clone(), daemon.second_control()]);
    let append = RunCommand::shell("echo >> /dev/shm/lines");
    // The second time, the controls have to choose another node.
    for (round, is_drained) in [(1, false), (2, true)] {
        daemon.suspend(&id).await.unwrap();
        if is_drained {
            daemon.drain_whole(&daemon.node_of(&id).await).await;
        }
        for result in join_all((0..20).map(|n| controls[n % 2].exec(&id, &append))).await {
            assert_eq!(result.unwrap().exit.exit_code, 0);
        }
        assert_eq!(host::vmms(daemon.state()).len(), 1);
        assert_eq!(sh(&daemon, &id, "wc -l < /dev/shm/lines").await, (20 * round).to_string());
    }
    daemon.delete(&id).await.unwrap();
    assert_eq!(kinds(&mut events, 6).await, [Created, Suspended, Woken, Suspended, Woken, Deleted]);
}

//! Engines that are down, and hosts that are restarted.

use std::time::Duration;

use kindling_client::model::{CreateCheckpoint, IssueKey, LifeEventKind, State};
use rustix::process::Signal;
use serde_json::json;

use super::witness::Witness;
use super::{LEASE, assert_retryable, post_once, retried, with_short_lease};
use crate::harness::fleet::{CONTROLS, NODES, Peer};
use crate::harness::{BARE, Daemon, eventually, host};
use crate::lifecycle::Counter;
use crate::storage::sh;

async fn counter_on_each_node(daemon: &Daemon) -> [Counter; 2] {
    let [first, second] = daemon.sandbox_on_each_node(daemon, &Default::default()).await;
    [Counter::start(daemon, &first).await, Counter::start(daemon, &second).await]
}

#[tokio::test]
async fn with_postgresql_down_commands_go_on_and_other_calls_can_be_retried() {
    let mut daemon = Daemon::start_fleet(&with_short_lease()).await;
    let (acme, witness) =
        (daemon.tenant_clients("acme").await, Witness::start(daemon.fleet().own_address()));
    let ids = daemon.sandbox_on_each_node(&acme[0], &witness.request()).await;
    for id in &ids {
        acme[0].start(id, &witness.reporter()).await.unwrap();
    }
    let mut vms = host::vmms(daemon.state());

    daemon.fleet_mut().postgres.crash();
    let issue = IssueKey { tenant: "rival".into(), name: None };
    assert_retryable(acme[0].create(&Default::default())).await;
    assert_retryable(acme[1].sandboxes(&[])).await;
    assert_retryable(acme[0].suspend(&ids[0])).await;
    assert_retryable(acme[1].checkpoint(&ids[1], &CreateCheckpoint::default())).await;
    assert_retryable(daemon.issue_key(&issue)).await;
    // The second control has seen neither the key nor the sandboxes used.
    let until = witness.began.elapsed() + 3 * LEASE;
    while witness.began.elapsed() < until {
        for (client, id) in acme.iter().flat_map(|client| ids.iter().map(move |id| (client, id))) {
            assert_eq!(sh(client, id, "sleep 0.5; echo $HOSTNAME").await, *id);
        }
    }
    for (id, node) in ids.iter().zip(NODES) {
        assert!(witness.last_heard(id, daemon.fleet().address(node)) > Some(until - LEASE / 2));
    }
    assert_eq!(daemon.send("GET", "/readyz", &[], "").await.unwrap().status, 200);
    assert_eq!(daemon.metric("fleet_database_up").await, 0);

    daemon.fleet_mut().postgres.start_again().await;
    let new = retried(async || acme[1].create(&Default::default()).await).await.id;
    tokio::time::sleep(2 * LEASE).await;
    acme[0].delete(&new).await.unwrap();
    let states: Vec<_> = daemon.sandboxes(&[]).await.unwrap().iter().map(|it| it.state).collect();
    assert_eq!(
        (states, daemon.checkpoints(None).await.unwrap()),
        (vec![State::Running; 2], vec![])
    );
    vms.sort();
    eventually(vms, async || {
        let mut now = host::vmms(daemon.state());
        now.sort();
        now
    })
    .await;
}

#[tokio::test]
async fn a_silent_postgresql_gives_refusals_too_and_no_event_is_lost() {
    let daemon = Daemon::start_fleet(&with_short_lease()).await;
    let mut events = daemon.life_events(None).await.unwrap();
    let (id, hosts) = (daemon.new_sandbox().await, [CONTROLS, NODES].concat());
    hosts.iter().for_each(|host| daemon.fleet().cut(host, &[Peer::Database]));
    let request = Default::default();
    tokio::join!(
        assert_retryable(daemon.sandboxes(&[])),
        assert_retryable(daemon.life_events(None)),
        assert_retryable(daemon.create(&request)),
    );
    assert_eq!(daemon.sh(&id, "echo on").await, "on");

    hosts.iter().for_each(|host| daemon.fleet().heal(host));
    retried(async || daemon.pause(&id).await).await;
    let mut kinds = Vec::new();
    while kinds.last() != Some(&LifeEventKind::Paused) {
        kinds.push(events.next().await.unwrap().unwrap().kind);
    }
    kinds.dedup();
    assert_eq!(kinds, [LifeEventKind::Created, LifeEventKind::Paused]);
}

#[tokio::test]
async fn an_upload_that_fails_lists_nothing_and_a_retry_makes_one() {
    let mut daemon = Daemon::start_fleet(BARE).await;
    let (at_first, second) = (daemon.settled_objects().await, daemon.second_control());
    let mut counters = counter_on_each_node(&daemon).await;
    let id = counters[0].sandbox.clone();
    let (first, state) = ((*daemon).clone(), daemon.state().to_owned());
    let (path, body) = (format!("/v1/sandboxes/{id}/checkpoints"), json!({}));

    daemon.fleet().minio.signal(Signal::STOP);
    let stop_mid_upload = async {
        eventually(1, async || host::snapshots(&state).len()).await;
        tokio::time::sleep(Duration::from_secs(2)).await;
        daemon.fleet_mut().minio.kill();
    };
    tokio::join!(assert_retryable(post_once(&first, &path, "once", &body)), stop_mid_upload);
    assert_retryable(second.suspend(&counters[1].sandbox)).await;
    for counter in &mut counters {
        assert_eq!(daemon.state_of(&counter.sandbox).await, State::Running);
        assert_eq!(counter.next(&second).await, 1);
    }
    assert_eq!(second.checkpoints(None).await.unwrap(), []);
    daemon.sh(&daemon.new_sandbox().await, "true").await;

    daemon.fleet_mut().minio.start_again().await;
    let made = retried(async || post_once(&second, &path, "once", &body).await).await;
    assert_eq!(post_once(&first, &path, "once", &body).await.unwrap(), made);
    let [checkpoint] = &daemon.checkpoints(None).await.unwrap()[..] else { panic!("not one") };
    daemon.delete_checkpoint(&checkpoint.id).await.unwrap();
    // A VM keeps its last snapshot, as the base of its next.
    daemon.delete(&id).await.unwrap();
    daemon.await_objects(&at_first).await;
}

#[tokio::test]
async fn sandboxes_run_on_while_controls_and_nodes_restart_one_at_a_time() {
    let mut daemon = Daemon::start_fleet(&with_short_lease()).await;
    let (mut counters, mut count) = (counter_on_each_node(&daemon).await, 0);
    let vms = NODES.map(|node| host::vmms(daemon.fleet().state(node)));
    for signal in [Signal::TERM, Signal::KILL] {
        for (stopped, serving) in [(0, 1), (1, 0)] {
            let fleet = daemon.fleet_mut();
            assert_eq!(fleet.end(CONTROLS[stopped], signal), signal == Signal::TERM);
            let client = fleet.client(CONTROLS[serving]);
            count += 1;
            for counter in &mut counters {
                assert_eq!(counter.next(&client).await, count);
            }
            eventually(true, async || {
                let metrics = client.send("GET", "/metrics", &[], "").await.unwrap().bytes().await;
                String::from_utf8(metrics.unwrap()).unwrap().contains("kindling_fleet_leader 1")
            })
            .await;
            fleet.start(CONTROLS[stopped]).await;

            assert_eq!(fleet.end(NODES[stopped], signal), signal == Signal::TERM);
            if signal == Signal::TERM {
                client.delete(&client.create(&Default::default()).await.unwrap().id).await.unwrap();
                // A node that has said that it will be back is not lost.
                let wait = tokio::time::sleep(LEASE + LEASE / 2);
                tokio::join!(assert_retryable(client.commands(&counters[stopped].sandbox)), wait);
                fleet.await_state(NODES[stopped], "restarting").await;
            }
            fleet.start(NODES[stopped]).await;
        }
    }
    for counter in &mut counters {
        assert_eq!(counter.next(&daemon).await, count + 1);
    }
    assert_eq!(NODES.map(|node| host::vmms(daemon.fleet().state(node))), vms);
}

#[tokio::test]
async fn a_node_that_drains_on_stop_hands_its_sandboxes_on() {
    let mut daemon = Daemon::start_fleet(BARE).await;
    let mut counters = counter_on_each_node(&daemon).await;
    for node in NODES {
        let fleet = daemon.fleet_mut();
        assert!(fleet.end(node, Signal::TERM));
        fleet.spawn(node, fleet.command(node).arg("--drain-on-stop"));
        fleet.await_ready().await;
    }
    assert!(daemon.fleet_mut().end(NODES[0], Signal::TERM));
    assert_eq!(NODES.map(|node| daemon.vms_on(node)), [0, 2]);
    for counter in &mut counters {
        assert_eq!(counter.next(&daemon).await, 1);
    }

    // The last node leaves them in the bucket, and is not needed for their wake.
    assert!(daemon.fleet_mut().end(NODES[1], Signal::TERM));
    assert_eq!(NODES.map(|node| daemon.vms_on(node)), [0, 0]);
    daemon.fleet_mut().start(NODES[0]).await;
    for counter in &mut counters {
        retried(async || daemon.wake(&counter.sandbox, &Default::default()).await).await;
        assert_eq!(counter.next(&daemon).await, 2);
    }
}

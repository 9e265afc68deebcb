//! Nodes that lose their power or their network.

use kindling_client::model::{CreateSandbox, RunCommand, SandboxSpec, State};
use serde_json::{Value, json};

use super::witness::Witness;
use super::{LEASE, other, retried, with_short_lease};
use crate::harness::fleet::{CONTROLS, NODES, Peer};
use crate::harness::{Daemon, assert_refused, eventually};
use crate::lifecycle::{Counter, next_event_id};
use crate::storage::{mounting, new_volume, read, writer};

#[tokio::test]
async fn a_lost_nodes_sandboxes_come_back_from_their_snapshots() {
    let mut daemon = Daemon::start_fleet(&with_short_lease()).await;
    let ([lost, kept], mut counters) = (NODES, Vec::new());
    let mut events = daemon.send("GET", "/v1/events", &[], "").await.unwrap();
    for _ in 0..3 {
        let id = daemon.sandbox_on(lost, &daemon, &Default::default()).await;
        counters.push(Counter::start(&daemon, &id).await);
    }
    let first_event = next_event_id(&mut events).await;
    let [suspended, saved, unsaved] = [0, 1, 2].map(|at| counters[at].sandbox.clone());
    daemon.suspend(&suspended).await.unwrap();
    let checkpoint = daemon.saved(&saved).await;
    assert_eq!(counters[1].clone().next(&daemon).await, 1);

    daemon.lose(lost).await;
    let header = [("last-event-id", &*first_event)];
    let (mut events, mut text) =
        (daemon.send("GET", "/v1/events", &header, "").await.unwrap(), String::new());
    while !text.contains("event: failed") {
        text += str::from_utf8(&events.piece().await.unwrap().unwrap()).unwrap();
    }
    assert!(text.contains("event: lost"), "{text}");
    assert!(daemon.await_failure(&saved).await.contains(&checkpoint));
    assert!(daemon.await_failure(&unsaved).await.contains("its node was lost"));
    assert_refused(daemon.exec(&saved, &RunCommand::shell("true")).await, 409, &checkpoint);
    assert_eq!(daemon.vms_on(kept), 0, "only a wake restarts a sandbox");
    daemon.woken(&saved).await;
    for counter in &mut counters[..2] {
        assert_eq!(counter.next(&daemon.second_control()).await, 1);
    }

    // The node's own journal still has all three.
    daemon.fleet_mut().start(lost).await;
    assert_eq!([daemon.vms_on(lost), daemon.vms_on(kept)], [0, 2]);
    let states = daemon.sandboxes(&[]).await.unwrap().into_iter().map(|it| it.state);
    assert!(states.eq([State::Running, State::Running, State::Failed]));
    for counter in &mut counters[..2] {
        assert_eq!(counter.next(&daemon).await, 2);
    }
}

#[tokio::test]
async fn a_sandbox_suspended_by_idleness_or_e2bs_timeout_outlives_its_node() {
    let mut daemon = Daemon::start_fleet(&with_short_lease()).await;
    let ([lost, kept], key) = (NODES, daemon.key());
    daemon.drain_whole(kept).await;
    let e2b = async |daemon: &Daemon, path: &str, body: Value| {
        let reply = daemon.send("POST", path, &[("x-api-key", &key)], body.to_string()).await?;
        Ok(reply.success().await?.json::<Value>().await.unwrap_or_default())
    };
    let request = json!({"autoPause": true, "autoResume": {"enabled": true}});
    let timed = e2b(&daemon, "/sandboxes", request).await.unwrap();
    let request = CreateSandbox { idle_timeout_s: Some(5), ..Default::default() };
    daemon.create(&request).await.unwrap();
    let mut counters = Vec::new();
    for sandbox in daemon.sandboxes(&[]).await.unwrap() {
        counters.push(Counter::start(&daemon, &sandbox.id).await);
    }
    let path = format!("/sandboxes/{}/timeout", timed["sandboxID"].as_str().unwrap());
    retried(async || e2b(&daemon, &path, json!({"timeout": 2})).await).await;
    daemon.undo_drain(kept).await;
    for Counter { sandbox, .. } in &counters {
        eventually(State::Suspended, async || daemon.state_of(sandbox).await).await;
    }

    // The client does not wait for the controls to notice.
    daemon.fleet_mut().power_off(lost).await;
    let token = [("x-access-token", timed["envdAccessToken"].as_str().unwrap())];
    let envd = kindling_client::Client::keyless(&daemon.url()).unwrap();
    eventually(200, async || {
        let reply = envd.send("POST", "/filesystem.Filesystem/Stat", &token, "{}").await.unwrap();
        assert!([200, 503].contains(&reply.status), "{:?}", reply.json::<Value>().await);
        reply.status
    })
    .await;
    for counter in &mut counters {
        retried(async || daemon.exec(&counter.sandbox, &RunCommand::argv(["true"])).await).await;
        assert_eq!(counter.next(&daemon).await, 1);
        assert_eq!(daemon.node_of(&counter.sandbox).await, kept);
    }
}

#[tokio::test]
async fn a_partitioned_node_leaves_no_two_live_copies() {
    let daemon = Daemon::start_fleet(&with_short_lease()).await;
    let (fleet, witness) = (daemon.fleet(), Witness::start(daemon.fleet().own_address()));
    let id = daemon.create_with(&witness.request()).await.unwrap().id;
    daemon.start(&id, &witness.reporter()).await.unwrap();
    daemon.saved(&id).await;

    // The second time it still hears from the controls, which reach PostgreSQL when it does not.
    for peers in [&[Peer::Database, Peer::Bucket, Peer::Hosts][..], &[Peer::Database]] {
        let home = daemon.node_of(&id).await;
        let await_report = async |node: &str| {
            let now = Some(witness.began.elapsed() + LEASE / 3);
            eventually(true, async || witness.last_heard(&id, fleet.address(node)) > now).await;
        };
        await_report(&home).await;
        fleet.cut(&home, peers);
        fleet.await_state(&home, "lost").await;
        let lost_at = Some(witness.began.elapsed());
        daemon.await_failure(&id).await;
        daemon.woken(&id).await;
        await_report(other(&home)).await;

        fleet.heal(&home);
        fleet.await_state(&home, "ready").await;
        assert_eq!([daemon.vms_on(&home), daemon.vms_on(other(&home))], [0, 1]);
        await_report(other(&home)).await;
        let last = witness.last_heard(&id, fleet.address(&home));
        assert!(last < lost_at, "it ran until {last:?}, on a node that was lost at {lost_at:?}");
    }
}

#[tokio::test]
async fn a_partitioned_writer_never_overwrites_its_volume() {
    let daemon = Daemon::start_fleet(&with_short_lease()).await;
    let fleet = daemon.fleet();
    new_volume(&daemon, "work").await;
    let old = writer(&daemon, "work").await;
    daemon.sh(&old, "echo saved > /data/file").await;
    daemon.suspend(&old).await.unwrap();
    daemon.sh(&old, "echo stale > /data/file; sync").await;

    // It can still write to the bucket.
    let home = daemon.node_of(&old).await;
    fleet.cut(&home, &[Peer::Database, Peer::Hosts]);
    fleet.await_state(&home, "lost").await;
    daemon.await_failure(&old).await;
    daemon.delete(&old).await.unwrap();
    let request: SandboxSpec = mounting("work", false);
    let new = retried(async || daemon.create_with(&request).await).await.id;
    assert_eq!(daemon.sh(&new, "cat /data/file; echo new > /data/file").await, "saved");

    fleet.heal(&home);
    fleet.await_state(&home, "ready").await;
    assert_eq!(daemon.vms_on(&home), 0);
    assert_refused(daemon.sandbox(&old).await, 404, &old);
    assert_refused(fleet.client(CONTROLS[1]).create_with(&request).await, 409, &new);
    daemon.delete(&new).await.unwrap();
    daemon.drain_whole(other(&home)).await;
    assert_eq!(read(&daemon, "work", "file").await, "new");
}

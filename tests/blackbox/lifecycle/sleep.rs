//! Pause, suspend and wake, on request and for idleness.

use std::time::Duration;

use futures_util::future::join_all;
use kindling_client::Error;
use kindling_client::model::LifeEventKind::*;
use kindling_client::model::{CreateSandbox, Event, RunCommand, State, UpdateSandbox, Wake};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use super::{Counter, kinds};
use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, assert_refused, drain, eventually, repeats};

const ONE_BERTH: &str = "pools.base = 0\nberths = 1";

#[tokio::test]
async fn memory_and_files_survive_ten_suspends_and_a_chain_of_five_forks() {
    let daemon = Daemon::start(ONE_BERTH).await;
    let mut id = daemon.new_sandbox().await;
    let mut counter = Counter::start(&daemon, &id).await;
    for round in 1..=15 {
        assert_eq!(counter.next(&daemon).await, round);
        daemon.sh(&id, &format!("echo {round} > /round-{round:02}")).await;
        if round > 10 {
            let child = daemon.children(&id, 1).await.remove(0);
            daemon.delete(&std::mem::replace(&mut id, child)).await.unwrap();
            counter = counter.within(&id);
            continue;
        }
        assert_eq!(daemon.suspend(&id).await.unwrap().state, State::Suspended);
        let capacity = daemon.status().await.unwrap().capacity;
        assert_eq!((capacity.sandboxes, capacity.memory_mib), (0, 0));
        daemon.await_vms(1).await;
        if round % 2 == 0 {
            daemon.woken(&id).await;
        }
    }
    assert_eq!(counter.next(&daemon).await, 16);
    let read = "sync; echo 3 > /proc/sys/vm/drop_caches; echo $(cat /round-*)";
    assert_eq!(daemon.sh(&id, read).await, "1 2 3 4 5 6 7 8 9 10 11 12 13 14 15");
    let all: String = (1..=16).map(|count| format!("{count}\n")).collect();
    assert_eq!(daemon.command(&id, &counter.command).await.unwrap().stdout, all);
    // The last fork's, and the last that was uploaded.
    daemon.await_only_parent_snapshots(2).await;
    daemon.delete(&id).await.unwrap();
    daemon.await_snapshots(0).await;
}

#[tokio::test]
async fn the_channel_survives_fifty_pauses_and_twenty_generations_of_snapshots() {
    let daemon = Daemon::start(ONE_BERTH).await;
    let id = daemon.new_sandbox().await;
    let pauses = async |count| {
        for _ in 0..count {
            assert_eq!(daemon.pause(&id).await.unwrap().state, State::Paused);
            daemon.woken(&id).await;
            daemon.exec(&id, &RunCommand::argv(["true"])).await.unwrap();
        }
    };
    pauses(repeats(25)).await;
    // It is held up by its reader, so it streams through all that follows.
    let mut stream = daemon.stream(&id, &RunCommand::argv(["seq", "300000"])).await.unwrap();
    let checkpoint = async {
        pauses(repeats(25)).await;
        daemon.delete_checkpoint(&daemon.saved(&id).await).await.unwrap();
    };
    let read = async {
        let mut text = Vec::new();
        while let Some(event) = stream.next().await.unwrap() {
            if let Event::Stdout(bytes) = event {
                text.extend(bytes);
            }
            sleep(Duration::from_millis(20)).await;
        }
        text
    };
    let expected: String = (1..=300_000).map(|count| format!("{count}\n")).collect();
    assert!(tokio::join!(checkpoint, read).1 == expected.as_bytes());

    // A VMM that spun would take all of these 3 s.
    sleep(Duration::from_secs(2)).await;
    let before = daemon.usage(&id).await.unwrap().cpu_ms;
    sleep(Duration::from_secs(3)).await;
    assert!(daemon.usage(&id).await.unwrap().cpu_ms - before < 750);

    for _ in 0..repeats(20) {
        let short =
            join_all((0..3).map(async |_| daemon.exec(&id, &RunCommand::argv(["true"])).await));
        let (results, suspended) = tokio::join!(short, daemon.suspend(&id));
        suspended.unwrap();
        for result in results.into_iter().filter(Result::is_err) {
            assert_refused(result, 409, "was suspended");
        }
        assert_eq!(daemon.sh(&id, "echo answers").await, "answers");
    }
}

#[tokio::test]
async fn any_use_wakes_a_sandbox_with_its_clock_right_and_no_reader_holds_up_another() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let echo = "import socket
server = socket.create_server(('127.0.0.1', 80))
print(flush=True)
while True:
    client = server.accept()[0]
    client.send(client.recv(9))";
    let mut server = daemon.stream(&id, &RunCommand::argv(["python3", "-c", echo])).await.unwrap();
    while !matches!(server.next().await.unwrap(), Some(Event::Stdout(_))) {}
    daemon.put(&id, "/file", "kept").await;

    for how in ["pause", "suspend"] {
        let put_to_sleep = || printed(&mut daemon.kindling(&[how, &id, &id]));
        put_to_sleep();
        let asleep = daemon.usage(&id).await.unwrap();
        assert_eq!(asleep.memory_bytes > 0, how == "pause");
        sleep(Duration::from_secs(5)).await;
        assert!(daemon.usage(&id).await.unwrap().cpu_ms - asleep.cpu_ms < 100);
        printed(&mut daemon.kindling(&["wake", &id, &id]));
        daemon.assert_clock(&id).await;
        put_to_sleep();
        assert_eq!(daemon.fetch(&id, "/file").await, b"kept");
        put_to_sleep();
        let mut tunnel = daemon.tunnel(&id, 80).await.unwrap();
        tunnel.write_all(b"x").await.unwrap();
        assert_eq!(tunnel.read_u8().await.unwrap(), b'x');
    }
    let Err(Error::SandboxLost(problem)) = drain(&mut server).await else { panic!("no error") };
    assert_eq!(problem.code, "interrupted");

    let mut stalled = daemon.stream(&id, &RunCommand::argv(["yes"])).await.unwrap();
    let Some(Event::Start(start)) = stalled.next().await.unwrap() else { panic!("no start") };
    sleep(Duration::from_secs(2)).await;
    daemon.pause(&id).await.unwrap();
    daemon.woken(&id).await;
    let mut second = daemon.attach(&id, &start.id, u64::MAX).await.unwrap();
    for _ in 0..20 {
        assert!(matches!(second.next().await.unwrap(), Some(Event::Stdout(_))));
    }
}

#[tokio::test]
async fn an_idle_sandbox_is_suspended_and_only_what_a_client_waits_for_is_activity() {
    let daemon = Daemon::start(BARE).await;
    let mut events = daemon.life_events(None).await.unwrap();
    let sandbox = daemon.create(&CreateSandbox::default()).await.unwrap();
    let id = sandbox.id;
    assert_eq!(sandbox.idle_timeout_s, 6 * 3600);
    let update = async |fields| {
        daemon.update(&id, &serde_json::from_value::<UpdateSandbox>(fields).unwrap()).await
    };
    assert_refused(update(json!({"checkpoint_every_s": 59})).await, 400, "must be 60");
    let counter = Counter::start(&daemon, &id).await;
    // Its client leaves, and it is a foreground command all the same.
    drop(daemon.stream(&id, &RunCommand::shell("sleep 8; touch /slept")).await.unwrap());
    update(json!({"idle_timeout_s": 3, "ttl_s": 999, "metadata": {"a": "b"}})).await.unwrap();
    eventually(State::Suspended, async || daemon.state_of(&id).await).await;
    daemon.sh(&id, "test -e /slept").await;

    let attached = daemon.attach(&id, &counter.command, 0).await.unwrap();
    sleep(Duration::from_secs(7)).await;
    daemon.pause(&id).await.unwrap();
    drop(attached);
    eventually(State::Suspended, async || daemon.state_of(&id).await).await;
    let updated = update(json!({"idle_timeout_s": null, "ttl_s": null})).await.unwrap();
    assert_eq!(
        (updated.state, updated.expires_at, updated.metadata.len()),
        (State::Suspended, None, 1)
    );
    update(json!({"ttl_s": 1})).await.unwrap();
    assert_eq!(
        kinds(&mut events, 9).await,
        [Created, Updated, Suspended, Woken, Paused, Suspended, Updated, Updated, Deleted]
    );
    daemon.await_snapshots(0).await;
}

#[tokio::test]
async fn racing_requests_are_put_in_order() {
    let daemon = Daemon::start(ONE_BERTH).await;
    let id = daemon.new_sandbox().await;
    let mut counter = Counter::start(&daemon, &id).await;
    let mut events = daemon.life_events(Some(&id)).await.unwrap();
    let race = async |actions: &[&str]| {
        let send = async |action| {
            let path = format!("/v1/sandboxes/{id}/{action}");
            daemon.send("POST", &path, &[], "").await.unwrap().status
        };
        join_all(actions.iter().map(send)).await
    };
    let actions = ["pause", "checkpoints", "suspend", "fork", "wake", "suspend", "pause", "wake"];
    assert_eq!(race(&actions).await, [200, 201, 200, 201, 200, 200, 200, 200]);
    assert_eq!(counter.next(&daemon).await, 1);

    let delete = async {
        sleep(Duration::from_millis(30)).await;
        daemon.delete(&id).await.unwrap();
    };
    let (statuses, ()) = tokio::join!(race(&["suspend", "wake", "suspend", "wake"]), delete);
    assert!(statuses.iter().all(|status| [200, 404].contains(status)), "{statuses:?}");
    assert_refused(daemon.wake(&id, &Wake::default()).await, 404, &id);
    let mut last = State::Running;
    while let Some(event) = events.next().await.unwrap().filter(|event| event.kind != Deleted) {
        assert!(event.state.is_none_or(|state| std::mem::replace(&mut last, state) != state));
    }
    daemon.await_vms(2).await;
    // Which snapshots a fleet keeps for the child depends on the order.
    if daemon.controls > 0 {
        daemon.delete(&daemon.sandboxes(&[]).await.unwrap()[0].id).await.unwrap();
    }
    daemon.await_snapshots(1).await;
}

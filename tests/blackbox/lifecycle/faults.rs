//! Kills the daemon at random points of each operation. `make test-faults` does it 100 times.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::time::Instant;

use kindling_client::model::{CreateCheckpoint, CreateSandbox, Fork, State};
use kindling_client::{Client, Result};
use rustix::process::Signal;

use super::{Counter, to};
use crate::harness::{BARE, Daemon, eventually, host, setting};

const SETTINGS: &str = "pools.base = 0\nberths = 1";
const CHILDREN: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Operation {
    Create,
    Suspend,
    Checkpoint,
    Fork,
    Delete,
    Wake,
}

use Operation::*;

const OPERATIONS: [Operation; 6] = [Create, Suspend, Checkpoint, Fork, Delete, Wake];

/// Returns the ids of what it made.
async fn perform(client: &Client, operation: Operation, id: &str) -> Result<Vec<String>> {
    Ok(match operation {
        Create => vec![client.create(&CreateSandbox::default()).await?.id],
        Suspend => client.suspend(id).await.map(|_| Vec::new())?,
        Checkpoint => vec![client.checkpoint(id, &CreateCheckpoint::default()).await?.id],
        Fork => {
            let children = client.fork(id, &Fork { count: Some(CHILDREN), metadata: None }).await?;
            children.into_iter().map(|child| child.id).collect()
        }
        Delete => client.delete(id).await.map(|()| Vec::new())?,
        Wake => client.wake(id, &Default::default()).await.map(|_| Vec::new())?,
    })
}

/// One sandbox lives through it all, and its count must never slip.
struct Subject {
    counter: Counter,
    count: u32,
}

#[tokio::test]
async fn a_daemon_killed_at_any_point_keeps_what_it_acknowledged_and_leaks_nothing() {
    let kills: usize = setting("KINDLING_TEST_KILLS").parse().unwrap();
    let (mut daemon, mut random) = (Daemon::start(SETTINGS).await, fastrand::Rng::with_seed(6));
    let counter = Counter::start(&daemon, &daemon.new_sandbox().await).await;
    let mut subject = Subject { counter, count: 0 };
    let (mut spans, mut outcomes) = (BTreeMap::new(), BTreeMap::new());

    // Each operation is first timed unharmed, so that the kills spread over all of it.
    for (round, operation) in
        OPERATIONS.into_iter().cycle().take(OPERATIONS.len() + kills).enumerate()
    {
        let target = match operation {
            Delete => daemon.children(&subject.counter.sandbox, 1).await.remove(0),
            _ => subject.counter.sandbox.clone(),
        };
        if operation == Wake || (operation == Delete && random.bool()) {
            daemon.suspend(&target).await.unwrap();
        }
        let (client, began) = (daemon.clone(), Instant::now());
        let work = perform(&client, operation, &target);
        let acknowledged = if round < OPERATIONS.len() {
            let made = work.await.unwrap();
            spans.insert(operation, began.elapsed());
            Some(made)
        } else {
            let (delay, pid) = (spans[&operation].mul_f64(1.25 * random.f64()), daemon.pid());
            let killer = std::thread::spawn(move || {
                std::thread::sleep(delay);
                host::signal(pid, Signal::KILL);
            });
            let outcome = work.await;
            assert!(!matches!(outcome, Err(kindling_client::Error::Refused { .. })), "{outcome:?}");
            killer.join().unwrap();
            daemon.end(Signal::KILL);
            daemon.serve(SETTINGS).await;
            *outcomes.entry((operation, outcome.is_ok())).or_insert(0) += 1;
            outcome.ok()
        };
        eprintln!("round {round}: {operation:?}, acknowledged: {acknowledged:?}");
        check(&daemon, &mut subject, operation, &target, acknowledged).await;
    }
    let note =
        format!("{kills} kills, by operation and whether it was acknowledged: {outcomes:?}... ");
    std::io::stderr().write_all(note.as_bytes()).unwrap();
}

#[tokio::test]
async fn a_delete_that_never_reached_the_journal_leaves_its_sandbox_whole() {
    let mut daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    daemon.sh(&id, "echo whole > /mine").await;
    let obstacle = rusqlite::Connection::open(daemon.state().join("journal.db")).unwrap();
    obstacle.execute_batch("BEGIN IMMEDIATE").unwrap();
    tokio::select! {
        outcome = daemon.delete(&id) => panic!("it did not wait for the journal: {outcome:?}"),
        () = eventually(true, async || daemon.sandbox(&id).await.is_err()) => (),
    }
    daemon.end(Signal::KILL);
    drop(obstacle);
    // As a child does that the daemon had just forked.
    let lock = std::fs::File::open(daemon.state().join("lock")).unwrap();
    lock.lock().unwrap();
    std::thread::spawn(move || {
        std::thread::sleep(std::time::Duration::from_secs(1));
        drop(lock);
    });
    daemon.serve(BARE).await;
    assert_eq!(daemon.sh(&id, "cat /mine").await, "whole");
}

/// It leaves only the subject, running.
async fn check(
    daemon: &Daemon,
    subject: &mut Subject,
    operation: Operation,
    target: &str,
    acknowledged: Option<Vec<String>>,
) {
    let own = subject.counter.sandbox.clone();
    let mut others = daemon.sandboxes(&[]).await.unwrap();
    let state = others.remove(0).state;
    let checkpoints = daemon.checkpoints(None).await.unwrap();
    let found = others.iter().map(|it| &it.id).chain(checkpoints.iter().map(|it| &it.id));
    let found: BTreeSet<_> = found.cloned().collect();
    let whole = match operation {
        Create | Checkpoint | Delete => 1,
        Fork => CHILDREN,
        Suspend | Wake => 0,
    };
    match acknowledged {
        Some(made) => {
            assert_eq!(found, made.into_iter().collect());
            assert_eq!(state, if operation == Suspend { State::Suspended } else { State::Running });
        }
        None => assert!(found.is_empty() || found.len() == whole, "{found:?}"),
    }
    assert!(operation != Delete || found.iter().all(|id| id == target));

    let states = others.iter().map(|it| it.state).chain([state]);
    let suspended = states.filter(|state| *state == State::Suspended).count();
    daemon.await_ready(0, 1).await;
    daemon.await_vms(others.len() + 2 - suspended).await;
    daemon.await_snapshots(suspended + checkpoints.len()).await;
    let vmms = host::vmms(daemon.state());
    let uids: BTreeSet<_> = vmms.iter().map(|vmm| host::status(*vmm, "Uid")).collect();
    let slot = |vmm: &u32| std::fs::read_link(format!("/proc/{vmm}/ns/net")).unwrap();
    let slots: BTreeSet<_> = vmms.iter().map(slot).collect();
    assert_eq!((uids.len(), slots.len()), (vmms.len(), vmms.len()));

    subject.count += 1;
    for other in others {
        match operation {
            Create => assert_eq!(daemon.sh(&other.id, "echo $HOSTNAME").await, other.id),
            _ => assert_eq!(subject.counter.within(&other.id).next(daemon).await, subject.count),
        }
        daemon.delete(&other.id).await.unwrap();
    }
    for checkpoint in checkpoints {
        assert_eq!(subject.counter.clone().next(daemon).await, subject.count);
        daemon.roll_back(&own, &to(&checkpoint.id)).await.unwrap();
        daemon.delete_checkpoint(&checkpoint.id).await.unwrap();
    }
    assert_eq!(subject.counter.next(daemon).await, subject.count);
    daemon.await_vms(2).await;
    daemon.await_snapshots(0).await;
    // A page server ends with its last VM.
    eventually(true, async || host::page_servers(daemon.state()) <= 2).await;
}

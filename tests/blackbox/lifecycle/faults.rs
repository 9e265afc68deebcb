//! Kills the daemon at random points of each operation. `make test-faults` does it 100 times.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use kindling_client::model::{CreateCheckpoint, CreateSandbox, Fork, State};
use kindling_client::{Client, Result};
use rustix::process::Signal;

use super::{Counter, to};
use crate::harness::{BARE, DEADLINE, Daemon, eventually, host, setting};

const SETTINGS: &str = "pools.base = 0\nberths = 1\nlog_level = 'debug'";
const CHILDREN: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Operation {
    Create,
    Suspend,
    Checkpoint,
    Fork,
    Delete,
    Wake,
    Pause,
    Rollback,
}

use Operation::*;

const OPERATIONS: [Operation; 8] =
    [Create, Suspend, Checkpoint, Fork, Delete, Wake, Pause, Rollback];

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
        Pause => client.pause(id).await.map(|_| Vec::new())?,
        Rollback => {
            let checkpoint = client.checkpoints(Some(id)).await?.remove(0).id;
            client.roll_back(id, &to(&checkpoint)).await.map(|_| vec![checkpoint])?
        }
    })
}

/// Kills the daemon `delay` after its log says that the operation has begun.
fn kill_during(log: &Path, pid: u32, operation: Operation, delay: Duration) -> JoinHandle<()> {
    let (mut log, began) = (File::open(log).unwrap(), Instant::now());
    log.seek(SeekFrom::End(0)).unwrap();
    thread::spawn(move || {
        let (mark, mut text) = (format!("{operation:?} began").to_lowercase(), String::new());
        while !text.contains(&mark) {
            assert!(began.elapsed() < DEADLINE, "the log does not say {mark:?}");
            thread::sleep(Duration::from_micros(50));
            log.read_to_string(&mut text).unwrap();
        }
        thread::sleep(delay);
        host::signal(pid, Signal::KILL);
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
    let (mut daemon, mut random) = (Daemon::stopped(), fastrand::Rng::with_seed(6));
    let log = daemon.state().join("log");
    daemon.wrapper =
        ["sh", "-c", r#"exec "$@" 2>> "$0""#, log.to_str().unwrap()].map(Into::into).into();
    daemon.serve(SETTINGS).await;
    let counter = Counter::start(&daemon, &daemon.new_sandbox().await).await;
    let mut subject = Subject { counter, count: 0 };
    let (mut spans, mut too_late) = (BTreeMap::new(), 0);

    // Each operation is first timed without a kill, so that the kills spread over all of it.
    for operation in OPERATIONS {
        let target = prepare(&daemon, &subject, operation, &mut random).await;
        let began = Instant::now();
        let made = perform(&daemon, operation, &target).await.unwrap();
        spans.insert(operation, began.elapsed());
        check(&daemon, &mut subject, operation, &target, Some(made)).await;
    }
    for operation in OPERATIONS.into_iter().cycle().take(kills) {
        // A kill counts only if it lands after the operation has begun, and before its reply.
        let mut delay = spans[&operation].mul_f64(random.f64());
        for attempt in 1.. {
            let target = prepare(&daemon, &subject, operation, &mut random).await;
            // A pause or a delete can be over sooner than a kill lands, so from the third attempt on
            // the journal is locked, which holds the operation at its commit.
            let lock = rusqlite::Connection::open(daemon.state().join("journal.db")).unwrap();
            lock.execute_batch(if attempt > 2 { "BEGIN IMMEDIATE" } else { "" }).unwrap();
            let killer = kill_during(&log, daemon.pid(), operation, delay);
            let outcome = perform(&daemon, operation, &target).await;
            assert!(!matches!(outcome, Err(kindling_client::Error::Refused { .. })), "{outcome:?}");
            killer.join().unwrap();
            daemon.end(Signal::KILL);
            drop(lock);
            daemon.serve(SETTINGS).await;
            eprintln!("{operation:?}, killed after {delay:?}: {outcome:?}");
            let is_inside = outcome.is_err();
            check(&daemon, &mut subject, operation, &target, outcome.ok()).await;
            if is_inside {
                break;
            }
            assert!(attempt < 3, "no kill landed inside a {operation:?}");
            (delay, too_late) = (delay / 4, too_late + 1);
        }
    }
    let note = format!("{kills} kills landed inside operations, and {too_late} after a reply... ");
    std::io::stderr().write_all(note.as_bytes()).unwrap();
}

/// Returns the sandbox to operate on.
async fn prepare(
    daemon: &Daemon,
    subject: &Subject,
    operation: Operation,
    random: &mut fastrand::Rng,
) -> String {
    let target = match operation {
        Delete => daemon.children(&subject.counter.sandbox, 1).await.remove(0),
        _ => subject.counter.sandbox.clone(),
    };
    if operation == Wake || (operation == Delete && random.bool()) {
        daemon.suspend(&target).await.unwrap();
    }
    if operation == Rollback {
        daemon.saved(&target).await;
    }
    target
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
    let lock = fs::File::open(daemon.state().join("lock")).unwrap();
    lock.lock().unwrap();
    thread::spawn(move || {
        thread::sleep(Duration::from_secs(1));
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
        Create | Checkpoint | Delete | Rollback => 1,
        Fork => CHILDREN,
        Suspend | Wake | Pause => 0,
    };
    match acknowledged {
        Some(made) => {
            assert_eq!(found, made.into_iter().collect());
            let expected = match operation {
                Suspend => State::Suspended,
                Pause => State::Paused,
                _ => State::Running,
            };
            assert_eq!(state, expected);
        }
        None => assert!(found.is_empty() || found.len() == whole, "{found:?}"),
    }
    assert!(operation != Rollback || found.len() == 1, "its checkpoint is lost");
    assert!(operation != Delete || found.iter().all(|id| id == target));

    let states = others.iter().map(|it| it.state).chain([state]);
    let suspended = states.filter(|state| *state == State::Suspended).count();
    daemon.await_ready(0, 1).await;
    daemon.await_vms(others.len() + 2 - suspended).await;
    daemon.await_snapshots(suspended + checkpoints.len()).await;
    let vmms = host::vmms(daemon.state());
    let uids: BTreeSet<_> = vmms.iter().map(|vmm| host::status(*vmm, "Uid")).collect();
    let slot = |vmm: &u32| fs::read_link(format!("/proc/{vmm}/ns/net")).unwrap();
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

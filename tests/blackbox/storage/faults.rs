//! Kills the daemon during uploads, evictions, collections and attaches. `make test-faults` does it
//! 100 times.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::{Duration, Instant};

use kindling_client::Result;
use kindling_client::model::State;
use rustix::process::Signal;

use super::artifacts::{settings, template_objects};
use super::{mounting, new_volume, writer};
use crate::harness::engines::Minio;
use crate::harness::{Daemon, eventually, host, setting};
use crate::lifecycle::Counter;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Operation {
    Upload,
    Evict,
    Download,
    Collect,
    Attach,
    Detach,
}

use Operation::*;

const OPERATIONS: [Operation; 6] = [Upload, Evict, Download, Collect, Attach, Detach];

/// A sandbox whose count must never slip, and a volume that must keep each line.
struct Subjects {
    counter: Counter,
    count: u32,
    lines: usize,
}

#[tokio::test]
async fn a_killed_daemon_loses_nothing_that_it_acknowledged_and_leaves_no_garbage() {
    let kills = setting("KINDLING_TEST_KILLS").parse::<usize>().unwrap().max(OPERATIONS.len());
    let (minio, mut random) = (Minio::start().await, fastrand::Rng::with_seed(15));
    let mut daemon = minio.daemon(&settings()).await;
    let at_first = template_objects(&minio).await;
    new_volume(&daemon, "work").await;
    let counter = Counter::start(&daemon, &daemon.new_sandbox().await).await;
    let mut subjects = Subjects { counter, count: 0, lines: 0 };
    let (mut spans, mut inside) = (BTreeMap::new(), 0);

    // Each operation is first timed without a kill, so that the kills spread over all of it.
    for operation in OPERATIONS.into_iter().cycle().take(OPERATIONS.len() + kills) {
        let target = prepare(&daemon, &mut subjects, operation).await;
        let (began, pid) = (Instant::now(), daemon.pid());
        let killer =
            spans.get(&operation).map(|span: &Duration| span.mul_f64(random.f64())).map(|delay| {
                std::thread::spawn(move || {
                    std::thread::sleep(delay);
                    host::signal(pid, Signal::KILL);
                })
            });
        let outcome = perform(&daemon, operation, &target).await;
        assert!(!matches!(outcome, Err(kindling_client::Error::Refused { .. })), "{outcome:?}");
        if let Some(killer) = killer {
            killer.join().unwrap();
            daemon.end(Signal::KILL);
            daemon.serve(&settings()).await;
            inside += usize::from(outcome.is_err());
        }
        spans.entry(operation).or_insert(began.elapsed());
        eprintln!("{operation:?}: {outcome:?}");
        check(&daemon, &mut subjects, operation, outcome.is_ok()).await;
    }
    let note = format!("{inside} of {kills} kills landed inside operations... ");
    std::io::stderr().write_all(note.as_bytes()).unwrap();
    assert!(inside > 0);

    daemon.delete(&subjects.counter.sandbox).await.unwrap();
    daemon.delete_volume("work").await.unwrap();
    eventually(true, async || minio.names().await == at_first).await;
    daemon.await_snapshots(0).await;
}

/// Returns the id of what to operate on.
async fn prepare(daemon: &Daemon, subjects: &mut Subjects, operation: Operation) -> String {
    let id = subjects.counter.sandbox.clone();
    match operation {
        Upload | Attach => {}
        Evict => drop(daemon.suspend(&id).await.unwrap()),
        Download => {
            daemon.suspend(&id).await.unwrap();
            daemon.evict_all().await;
        }
        Collect => return daemon.saved(&id).await,
        Detach => {
            let id = writer(daemon, "work").await;
            daemon.sh(&id, "echo line >> /data/log").await;
            subjects.lines += 1;
            return id;
        }
    }
    id
}

async fn perform(daemon: &Daemon, operation: Operation, id: &str) -> Result<()> {
    match operation {
        Upload => daemon.suspend(id).await.map(drop),
        Evict => daemon.prune_store().await.map(drop),
        Download => daemon.wake(id, &Default::default()).await.map(drop),
        Attach => daemon.create_with(&mounting("work", false)).await.map(drop),
        Detach => daemon.delete(id).await,
        Collect => {
            let deleted = async || {
                let text = daemon.send("GET", "/metrics", &[], "").await?.bytes().await?;
                let text = String::from_utf8(text).unwrap();
                Result::Ok(
                    text.lines()
                        .find(|it| it.starts_with("kindling_artifact_deleted_objects"))
                        .unwrap()
                        .to_owned(),
                )
            };
            let before = deleted().await?;
            daemon.delete_checkpoint(id).await?;
            let began = Instant::now();
            while deleted().await? == before {
                assert!(began.elapsed() < crate::harness::DEADLINE, "nothing is collected");
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            Ok(())
        }
    }
}

/// It leaves only the subjects, with the sandbox running.
async fn check(
    daemon: &Daemon,
    subjects: &mut Subjects,
    operation: Operation,
    is_acknowledged: bool,
) {
    let mut others = daemon.sandboxes(&[]).await.unwrap();
    let (own, checkpoints) = (others.remove(0), daemon.checkpoints(None).await.unwrap());
    let writer_found = daemon.volume("work").await.unwrap().attached_to;
    assert_eq!(writer_found, others.first().map(|it| it.id.clone()));
    if is_acknowledged {
        assert_eq!(own.state == State::Suspended, matches!(operation, Upload | Evict));
        assert_eq!((others.len(), checkpoints.len()), (usize::from(operation == Attach), 0));
    }
    for other in others {
        daemon.delete(&other.id).await.unwrap();
    }
    for checkpoint in checkpoints {
        daemon.delete_checkpoint(&checkpoint.id).await.unwrap();
    }
    if own.state == State::Suspended {
        daemon.evict_all().await;
    }
    subjects.count += 1;
    assert_eq!(subjects.counter.next(daemon).await, subjects.count);
    if operation == Detach {
        assert_eq!(super::read(daemon, "work", "log").await.lines().count(), subjects.lines);
    }
    daemon.await_vms(1).await;
}

//! Histories with one violation planted in each, which the checker must find.

use std::time::Duration;

use kindling_client::model::State;

use super::history::Call::{self, *};
use super::history::Outcome::{self, *};
use super::history::Violation::{self, *};
use super::history::{Entry, History};
use crate::fleet::witness::Sighting;

const CREATE: Call = Create { writes_volume: false };
const FAILED: Call = Get(Some(State::Failed));
const RUNNING: Call = Get(Some(State::Running));

/// Each call takes one second, and a node's fault lasts throughout.
fn history(calls: &[(&str, Call, Outcome)]) -> History {
    let entries = calls.iter().cloned().zip(0..).map(|((sandbox, call, outcome), at)| {
        let time = Duration::from_secs(2 * at)..Duration::from_secs(2 * at + 1);
        Entry { time, sandbox: sandbox.into(), call, outcome }
    });
    let node_faults = std::iter::once(Duration::ZERO..Duration::MAX).collect();
    History { entries: entries.collect(), node_faults, quota: 2, ..History::default() }
}

fn of_one_sandbox(calls: &[Call]) -> History {
    history(&calls.iter().map(|call| ("a", call.clone(), Done)).collect::<Vec<_>>())
}

fn found(history: &History) -> Vec<Violation> {
    history.violations().into_iter().map(|(violation, _)| violation).collect()
}

#[test]
fn lost_state_is_found() {
    for (calls, expected) in [
        (&[Write(1), Suspend, Read(Some(1))][..], None),
        (&[Write(1), Suspend, Read(Some(0))], Some(LostSuspend)),
        (&[Write(1), Suspend, FAILED], Some(LostSuspend)),
        (&[Write(1), Suspend, Read(Some(1)), FAILED], None),
        (&[Write(1), Checkpoint, Write(2), FAILED, Wake, Read(Some(1))], None),
        (&[Write(1), Checkpoint, Write(2), Read(Some(1))], Some(LostWrite)),
        (
            &[Write(1), Checkpoint, Write(2), Checkpoint, FAILED, Wake, Read(Some(1))],
            Some(LostCheckpoint),
        ),
        (&[Checkpoint, ListCheckpoints(false)], Some(LostCheckpoint)),
    ] {
        assert_eq!(found(&of_one_sandbox(calls)), Vec::from_iter(expected), "{calls:?}");
    }
}

#[test]
fn refusals_that_break_a_promise_are_found_and_unknown_outcomes_promise_nothing() {
    let (unknown, refused) = (|| Unknown("503".into()), |status| Refused(status, "no".into()));
    for (calls, expected) in [
        (vec![(Checkpoint, Done), (FAILED, Done), (Wake, refused(409))], Some(LostCheckpoint)),
        (vec![(Checkpoint, unknown()), (FAILED, Done), (Wake, refused(409))], None),
        (vec![(Suspend, unknown()), (FAILED, Done)], None),
        (vec![(Suspend, Done), (Read(None), unknown()), (FAILED, Done)], None),
        (vec![(Write(1), Done), (Write(2), unknown()), (Read(Some(1)), Done)], None),
        (vec![(Suspend, Done), (Get(None), refused(404))], Some(LostSandbox)),
        (vec![(Delete, unknown()), (Delete, refused(404))], None),
    ] {
        let calls: Vec<_> = calls.into_iter().map(|(call, outcome)| ("a", call, outcome)).collect();
        assert_eq!(found(&history(&calls)), Vec::from_iter(expected), "{calls:?}");
    }
    let mut spread = of_one_sandbox(&[CREATE, Write(1), FAILED]);
    spread.node_faults[0].end = Duration::from_secs(1);
    assert_eq!(found(&spread), [FailedWithNoNodeFault]);
}

#[test]
fn an_exceeded_quota_and_a_second_writer_are_found() {
    let run = |calls: &[(&'static str, Call)]| {
        found(&history(
            &calls.iter().map(|(id, call)| (*id, call.clone(), Done)).collect::<Vec<_>>(),
        ))
    };
    let (a, b, c) = (("a", CREATE), ("b", CREATE), ("c", CREATE));
    let all_run = [("a", RUNNING), ("b", RUNNING), ("c", RUNNING)];
    assert_eq!(run(&[&[a.clone(), b.clone(), c.clone()], &all_run[..]].concat()), [QuotaExceeded]);
    assert_eq!(run(&[&[a, b, ("a", RUNNING), ("a", Delete), c], &all_run[1..]].concat()), []);
    let writer = |id| (id, Create { writes_volume: true });
    assert_eq!(run(&[writer("a"), writer("b"), ("a", RUNNING)]), [TwoWriters]);
    assert_eq!(run(&[writer("a"), ("a", Delete), writer("b"), ("b", RUNNING)]), []);
}

#[test]
fn two_live_copies_are_found() {
    let run = |calls: &[Call], sightings: &[(u8, u64, u64)]| {
        let sightings = sightings.iter().map(|&(node, first, last)| Sighting {
            sandbox: "a".into(),
            node: [198, 51, 100, node].into(),
            first: Duration::from_secs(first),
            last: Duration::from_secs(last),
        });
        found(&History { sightings: sightings.collect(), ..of_one_sandbox(calls) })
    };
    assert_eq!(run(&[], &[(1, 0, 5), (2, 6, 9), (1, 10, 12)]), []);
    assert_eq!(run(&[], &[(1, 0, 7), (2, 6, 9)]), [TwoOwners]);
    // A stale copy that runs for an instant is enough.
    assert_eq!(run(&[], &[(1, 0, 5), (2, 6, 20), (1, 10, 10)]), [TwoOwners]);
    assert_eq!(run(&[Delete], &[(1, 0, 9)]), [RanAfterDelete]);
}

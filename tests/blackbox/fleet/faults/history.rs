//! What clients did and saw during the faults, and the rules that it must obey.
//!
//! Each sandbox has one client, which makes one call at a time. It keeps a number in the guest's
//! memory and on its disk, and only ever raises it. A call with no definite reply may take effect at
//! any later time, or never.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use kindling_client::model::State;

use crate::fleet::witness::Sighting;

#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    /// Only creates that succeeded are recorded.
    Create {
        writes_volume: bool,
    },
    Write(u64),
    /// With the lower of the two numbers that came back.
    Read(Option<u64>),
    Get(Option<State>),
    Suspend,
    Checkpoint,
    /// With whether it has the last checkpoint that was acknowledged.
    ListCheckpoints(bool),
    /// Only sent to a sandbox that has failed.
    Wake,
    Delete,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Done,
    /// A refusal that is not retryable, with its status.
    Refused(u16, String),
    Unknown(String),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub time: Range<Duration>,
    pub sandbox: String,
    pub call: Call,
    pub outcome: Outcome,
}

#[derive(Default)]
pub struct History {
    /// In order of their ends.
    pub entries: Vec<Entry>,
    pub sightings: Vec<Sighting>,
    /// From each fault that may lose a node until the fleet was whole again.
    pub node_faults: Vec<Range<Duration>>,
    pub quota: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Violation {
    LostSuspend,
    LostCheckpoint,
    LostWrite,
    LostSandbox,
    FailedWithNoNodeFault,
    TwoOwners,
    RanAfterDelete,
    TwoWriters,
    QuotaExceeded,
}

/// What the acknowledged calls on one sandbox have promised.
#[derive(Default)]
struct Promises {
    /// The least that a read may give.
    value: u64,
    /// The value in the last checkpoint.
    checkpoint: Option<u64>,
    /// Nothing that wakes it has been sent since a suspend.
    is_suspended: bool,
    /// A call that wakes it has no definite reply, and so may arrive after a suspend.
    may_be_woken: bool,
    /// What it is if the next read gives too little.
    breach: Option<Violation>,
    /// When it was last known not to have failed.
    sound_at: Duration,
}

impl History {
    pub fn violations(&self) -> Vec<(Violation, String)> {
        let (mut found, mut promises) = (Vec::new(), BTreeMap::<_, Promises>::new());
        for entry in &self.entries {
            let broken = self.apply(promises.entry(&entry.sandbox).or_default(), entry);
            found.extend(broken.map(|violation| (violation, format!("{entry:?}"))));
        }
        for sighting in &self.sightings {
            let rival = self.sightings.iter().find(|other| sighting.is_second_copy_of(other));
            found.extend(rival.map(|it| (Violation::TwoOwners, format!("{it:?} {sighting:?}"))));
            let deleted = self.deletes(&sighting.sandbox).find(|it| it.outcome == Outcome::Done);
            if deleted.is_some_and(|it| it.time.end + Duration::from_secs(2) < sighting.last) {
                found.push((Violation::RanAfterDelete, format!("{deleted:?} {sighting:?}")));
            }
        }
        let is_any = |call: &Call| matches!(call, Call::Create { .. });
        let is_writer = |call: &Call| *call == Call::Create { writes_volume: true };
        found.extend(self.excess(is_any, self.quota).map(|it| (Violation::QuotaExceeded, it)));
        found.extend(self.excess(is_writer, 1).map(|it| (Violation::TwoWriters, it)));
        found
    }

    fn apply(&self, promised: &mut Promises, entry: &Entry) -> Option<Violation> {
        let was_suspended = promised.is_suspended && !promised.may_be_woken;
        if matches!(entry.call, Call::Write(_) | Call::Read(_) | Call::Wake) {
            promised.is_suspended = false;
            promised.may_be_woken |=
                matches!(&entry.outcome, Outcome::Unknown(why) if why == NO_REPLY);
        }
        match (&entry.call, &entry.outcome) {
            (Call::Delete, _) | (_, Outcome::Unknown(_)) => return None,
            (_, Outcome::Refused(404, _)) => return Some(Violation::LostSandbox),
            (Call::Wake, Outcome::Refused(..)) => {
                return promised.checkpoint.map(|_| Violation::LostCheckpoint);
            }
            (_, Outcome::Refused(_, why)) => {
                return why.contains("snapshot_unusable").then_some(Violation::LostSuspend);
            }
            (Call::Get(Some(State::Failed)), _) => {
                (promised.value, promised.is_suspended) = (promised.checkpoint.unwrap_or(0), false);
                promised.breach = Some(Violation::LostCheckpoint);
                let is_since = |fault: &Range<_>| {
                    fault.end > promised.sound_at && fault.start < entry.time.end
                };
                return match was_suspended {
                    true => Some(Violation::LostSuspend),
                    false if self.node_faults.iter().any(is_since) => None,
                    false => Some(Violation::FailedWithNoNodeFault),
                };
            }
            (Call::Get(_), _) => return None,
            (Call::ListCheckpoints(has_it), _) => {
                return (!has_it).then_some(Violation::LostCheckpoint);
            }
            (Call::Read(value), _) => {
                let least = std::mem::replace(&mut promised.value, value.unwrap_or(0));
                let breach = promised.breach.take().unwrap_or(Violation::LostWrite);
                if promised.value < least {
                    return Some(breach);
                }
            }
            (Call::Write(value), _) => (promised.value, promised.breach) = (*value, None),
            (Call::Suspend, _) => {
                (promised.is_suspended, promised.breach) = (true, Some(Violation::LostSuspend));
            }
            (Call::Checkpoint, _) => promised.checkpoint = Some(promised.value),
            (Call::Create { .. } | Call::Wake, _) => {}
        }
        promised.sound_at = entry.time.start;
        None
    }

    fn deletes(&self, sandbox: &str) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |it| it.call == Call::Delete && it.sandbox == sandbox)
    }

    /// A sandbox surely counts from the reply to its create until the start of the last call that
    /// found it sound.
    fn excess(&self, is_counted: impl Fn(&Call) -> bool, most: usize) -> Option<String> {
        let (mut changes, mut alive) = (Vec::new(), BTreeSet::new());
        for create in self.entries.iter().filter(|it| is_counted(&it.call)) {
            let own = self.entries.iter().filter(|it| it.sandbox == create.sandbox);
            let mut end = create.time.end;
            for entry in own {
                match (&entry.call, &entry.outcome) {
                    (Call::Delete | Call::Get(Some(State::Failed)), _) => break,
                    (_, Outcome::Done) => end = end.max(entry.time.start),
                    _ => {}
                }
            }
            changes
                .extend([(create.time.end, false, &create.sandbox), (end, true, &create.sandbox)]);
        }
        changes.sort();
        changes.into_iter().find_map(|(time, is_end, sandbox)| {
            let _ = if is_end { alive.remove(sandbox) } else { alive.insert(sandbox) };
            (alive.len() > most).then(|| format!("at {time:?}: {alive:?}"))
        })
    }
}

/// The reason of an [`Outcome::Unknown`] whose client gave up waiting.
pub const NO_REPLY: &str = "no reply in time";

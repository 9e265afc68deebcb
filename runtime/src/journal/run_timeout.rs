//! A limit on how long a sandbox runs at a stretch, which is what E2B calls its timeout.
//!
//! Unlike `ttl_s`, it stops while a client has the sandbox paused or suspended. It keeps counting if
//! the host suspended the sandbox, for a drain or for idleness, since no client asked for that.

use std::time::Duration;

use jiff::Timestamp;
use kindling_model::State;
use serde::{Deserialize, Serialize};

use crate::clock::now;

/// A wake raises a timeout to this, so that it does not end the request that caused the wake.
const MIN_SECONDS_AFTER_WAKE: u32 = 300;

/// The renamed fields have the names under which journal format 3 stores them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunTimeout {
    #[serde(rename = "since")]
    pub started_at: Timestamp,
    #[serde(rename = "term_s")]
    pub seconds: u32,
    /// At the deadline the sandbox is suspended, and not deleted.
    pub suspends: bool,
    #[serde(rename = "rested_at")]
    pub suspended_at: Timestamp,
    /// Whether the last suspend was the host's, of a running sandbox.
    pub is_suspended_by_host: bool,
    /// A suspend at the deadline sets `boots_at_next_wake`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub drops_memory: bool,
    /// If the sandbox is suspended, a wake boots it from its disk.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub boots_at_next_wake: bool,
    /// The sandbox is deleted once it has been suspended for this long.
    pub retention_s: Option<u32>,
    /// Settings that only E2B's API reads.
    pub notes: serde_json::Value,
}

/// Only `RestartOrSet` affects a sandbox that has no timeout.
pub enum TimeoutChange {
    /// Restarts it with this many seconds.
    Restart(u32),
    /// The same, unless that would bring the deadline closer.
    Extend(u32),
    /// Restarts it with this one's seconds, or gives the sandbox this one.
    RestartOrSet(RunTimeout),
    Retention(Option<u32>),
    Notes(serde_json::Value),
}

impl RunTimeout {
    pub fn deadline(&self) -> Timestamp {
        after(self.started_at, self.seconds)
    }

    /// When a sandbox in this state is deleted or suspended, if ever.
    pub fn due_at(&self, state: State) -> Option<Timestamp> {
        match state {
            State::Running | State::Failed => Some(self.deadline()),
            State::Paused => None,
            State::Suspended if self.is_suspended_by_host && !self.suspends => {
                Some(self.deadline())
            }
            State::Suspended => Some(after(self.stopped_at(), self.retention_s?)),
        }
    }

    /// For a suspended sandbox: when the timeout stopped counting.
    pub fn stopped_at(&self) -> Timestamp {
        if self.is_suspended_by_host { self.deadline() } else { self.suspended_at }
    }

    /// Whether it is still counting although the sandbox is suspended.
    pub fn counts_while_suspended(&self, state: State) -> bool {
        let has_stopped = self.suspends && self.deadline() <= now();
        state == State::Suspended && self.is_suspended_by_host && !has_stopped
    }

    pub fn restart(&mut self, seconds: u32) {
        (self.started_at, self.seconds) = (now(), seconds);
    }

    /// For a sandbox that is about to be woken from `state`.
    pub fn note_wake(&mut self, state: State) {
        self.boots_at_next_wake = false;
        if !self.counts_while_suspended(state) {
            self.restart(self.seconds.max(MIN_SECONDS_AFTER_WAKE));
        }
    }

    pub fn note_suspend(&mut self, is_by_host: bool) {
        (self.suspended_at, self.is_suspended_by_host) = (now(), is_by_host);
    }
}

impl TimeoutChange {
    pub fn apply(self, timeout: &mut Option<RunTimeout>) {
        match (self, timeout) {
            (Self::RestartOrSet(new), timeout) => {
                let seconds = new.seconds;
                timeout.get_or_insert(new).restart(seconds);
            }
            (_, None) => {}
            (Self::Extend(seconds), Some(it)) if it.deadline() >= after(now(), seconds) => {}
            (Self::Extend(seconds) | Self::Restart(seconds), Some(it)) => it.restart(seconds),
            (Self::Retention(seconds), Some(it)) => it.retention_s = seconds,
            (Self::Notes(notes), Some(it)) => it.notes = notes,
        }
    }
}

fn after(time: Timestamp, seconds: u32) -> Timestamp {
    time.checked_add(Duration::from_secs(seconds.into())).unwrap_or(Timestamp::MAX)
}

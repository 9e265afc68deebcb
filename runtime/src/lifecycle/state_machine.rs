//! The one function that moves a sandbox from one phase to another.
//!
//! The journal is written first, and only then is the old phase's VM or snapshot released. So
//! whenever the daemon dies, the next one finds one of the two phases intact.

use std::sync::Arc;

use kindling_model::{LifeEventKind as Kind, SnapshotId};

use super::entry::{Reservations, Turn};
use super::phase::Phase;
use super::vms::{Vms, open_network};
use crate::clock::now;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::journal::{Change, EventRecord, Journal, Status};
use crate::metrics::Metrics;

pub struct StateMachine {
    pub(super) journal: Arc<dyn Journal>,
    pub(super) events: Arc<Events>,
    pub(super) metrics: Arc<Metrics>,
}

pub struct Transition<V: Vms> {
    pub next: Phase<V>,
    /// The event to publish.
    pub kind: Kind,
    /// The checkpoint that the new VM started from.
    pub checkpoint: Option<SnapshotId>,
    /// What the next phase needs and the last one did not hold.
    pub reservations: Reservations,
}

impl<V: Vms> Transition<V> {
    pub fn to(next: Phase<V>, kind: Kind) -> Self {
        Self { next, kind, checkpoint: None, reservations: Reservations::default() }
    }
}

impl StateMachine {
    /// If the journal cannot be written, the sandbox stays as it was, and the next phase is released.
    /// If only the sync fails, the error is returned although the transition has happened.
    pub async fn transition<V: Vms>(
        &self,
        Turn { entry, .. }: &Turn<V>,
        Transition { next, kind, checkpoint, reservations }: Transition<V>,
    ) -> Result<()> {
        let (last, status) = {
            let current = entry.current.lock();
            let old = &current.record.status;
            let status = Status {
                state: next.stored(),
                checkpoint: checkpoint.or(old.checkpoint),
                rolled_back_at: checkpoint.map(|_| now()).or(old.rolled_back_at),
            };
            (current.phase.clone(), status)
        };
        let commit = async {
            next.keep()?;
            self.journal.commit(vec![Change::StatusChanged(entry.id, status.clone())]).await
        };
        // A failure has happened whether or not it can be recorded.
        let committed =
            commit.await.or_else(|e| if kind == Kind::Failed { Ok(()) } else { Err(e) });
        let synced = match (&committed, kind) {
            (Ok(()), Kind::Suspended | Kind::RolledBack) => self.journal.sync().await,
            _ => Ok(()),
        };

        let mut current = entry.current.lock();
        if let Err(error) = entry.check_exists().and(committed) {
            // Until a delete is committed, the journal may refer to the next phase.
            let reason = error.clone();
            drop(self.journal.commit_then(Vec::new(), move || next.release(Some(&last), reason)));
            return Err(error);
        }
        if let Some(vm) = next.vm() {
            // The policy may have changed while the VM started.
            open_network(&**vm, &current.record);
        }
        last.release(Some(&next), Error::Interrupted(interruption(kind).into()));
        let (held, state) = (std::mem::take(&mut current.reservations), next.state());
        current.reservations = held.for_state(reservations, state, &entry.owner, entry.size);
        let (state, message) = (Some(state), status.state.failure().map(Into::into));
        self.events.publish(EventRecord { state, checkpoint, message, ..entry.event(kind) });
        (current.record.status, current.phase) = (status, next);
        entry.changed.send_replace(());
        synced
    }

    /// Moves the sandbox to `Failed` if its VM has failed.
    pub async fn record_failure<V: Vms>(&self, turn: &Turn<V>) {
        let (entry, phase) = (&turn.entry, turn.entry.phase());
        if let (Phase::Failed(reason, _), Some(_)) = (&phase, entry.vm()) {
            self.metrics.note_failure("sandbox");
            tracing::warn!(sandbox = %entry.id, "failed: {reason}");
            let _ = self.transition(turn, Transition::to(phase, Kind::Failed)).await;
        }
    }
}

/// What the readers of the old VM's commands are told.
fn interruption(kind: Kind) -> &'static str {
    match kind {
        Kind::Suspended => "the sandbox was suspended; attach again, and its commands go on",
        _ => "the sandbox was rolled back to a checkpoint",
    }
}

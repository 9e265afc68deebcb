//! The one function that moves a sandbox from one phase to another.
//!
//! The journal is written first, and only then is the old phase's VM or snapshot released. So
//! whenever the daemon dies, the next one finds one of the two phases intact.

use std::sync::Arc;

use kindling_model::{LifeEventKind as Kind, SnapshotId, State};

use super::entry::{Entry, Reservations, Turn};
use super::phase::Phase;
use super::vms::{Snapshot, Vms, open_network};
use crate::clock::now;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::journal::{Change, EventRecord, Journal, Status, private_mib};
use crate::meter::Occasion;
use crate::metrics::Metrics;
use crate::tenants::disk_usage;
use crate::volume_claims::VolumeClaims;

pub struct StateMachine<V> {
    pub(super) vms: Arc<V>,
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
    /// What has the sandbox's disk in the next phase, if its VM does not yet, or no longer.
    pub disk: Option<Arc<V::Snapshot>>,
    /// Whether the sandbox goes on with private copies of the volumes that it wrote to.
    pub detaches_volumes: bool,
}

impl<V: Vms> Transition<V> {
    pub fn to(next: Phase<V>, kind: Kind) -> Self {
        let (checkpoint, reservations, disk) = Default::default();
        Self { next, kind, checkpoint, reservations, disk, detaches_volumes: false }
    }
}

impl<V: Vms> StateMachine<V> {
    /// If the journal cannot be written, the sandbox stays as it was, and the next phase is released.
    /// If only the sync fails, the error is returned although the transition has happened.
    pub async fn transition(
        &self,
        Turn { entry, .. }: &Turn<V>,
        Transition { next, kind, checkpoint, reservations, disk, detaches_volumes }: Transition<V>,
    ) -> Result<()> {
        // If the daemon dies below, the next one counts all time since this in the state that it finds.
        entry.observe(&self.vms, Occasion::Change);
        let (last, status) = {
            let current = entry.current.lock();
            let old = &current.record.status;
            let status = Status {
                state: next.stored(),
                checkpoint: checkpoint.or(old.checkpoint),
                rolled_back_at: checkpoint.map(|_| now()).or(old.rolled_back_at),
                disk: disk.as_ref().map(|it| it.id()),
            };
            (current.phase.clone(), status)
        };
        let commit = async {
            next.keep()?;
            disk.iter().for_each(|it| it.set_kept(true));
            let detached = detaches_volumes.then(|| Change::VolumesDetached(entry.id));
            let changed = Change::StatusChanged(entry.id, status.clone());
            self.journal.commit([changed].into_iter().chain(detached).collect()).await
        };
        // A failure has happened whether or not it can be recorded.
        let committed =
            commit.await.or_else(|e| if kind == Kind::Failed { Ok(()) } else { Err(e) });
        let synced = match (&committed, kind) {
            (Ok(()), Kind::Suspended | Kind::RolledBack) => self.journal.sync().await,
            (Ok(()), _) if detaches_volumes => self.journal.sync().await,
            _ => Ok(()),
        };

        let mut current = entry.current.lock();
        if let Err(error) = entry.check_exists().and(committed) {
            // Until a delete is committed, the journal may refer to the next phase.
            let (reason, is_deleted) = (error.clone(), entry.deleted.is_cancelled());
            drop(self.journal.commit_then(Vec::new(), move || {
                next.release(Some(&last), reason);
                disk.iter().filter(|_| is_deleted).for_each(|it| it.set_kept(false));
            }));
            return Err(error);
        }
        current.observe(&entry.owner, &self.vms, Occasion::Change);
        if let Some(vm) = next.vm() {
            // The policy may have changed while the VM started.
            open_network(&**vm, &current.record);
        }
        last.release(Some(&next), Error::Interrupted(interruption(kind).into()));
        current.disk.iter().for_each(|old| old.set_kept(false));
        disk.iter().for_each(|it| it.set_kept(true));
        if detaches_volumes {
            let copies = current.record.details.private_volumes();
            let quota = Some(entry.owner.charge(disk_usage(private_mib(&copies))));
            (current.record.details.volumes, current.volumes) =
                (copies, VolumeClaims { writers: Vec::new(), _quota: quota });
            // A change to the details that came meanwhile had the old mounts.
            self.journal.queue(Change::DetailsChanged(entry.id, current.record.details.clone()));
        }
        let (held, state) = (std::mem::take(&mut current.reservations), next.state());
        current.reservations =
            held.for_state(reservations, state, disk.is_some(), &entry.owner, entry.size);
        if let Phase::Failed(reason, _) = &next {
            self.report_failure(entry, reason.clone());
        } else {
            let state = Some(state);
            self.events.publish(EventRecord { state, checkpoint, ..entry.event(kind) });
        }
        (current.record.status, current.phase, current.disk) = (status, next, disk);
        entry.changed.send_replace(());
        synced
    }

    /// Moves the sandbox to `Failed` if its VM has failed, and keeps its disk.
    pub async fn record_failure(&self, turn: &Turn<V>) {
        let (entry, phase) = (&turn.entry, turn.entry.phase());
        if let (Phase::Failed(..), Some(vm)) = (&phase, entry.vm()) {
            let disk = self.vms.rescued_disk(&vm).await.or_else(|| entry.disk());
            disk.iter().for_each(|_| entry.note_restorable());
            let _ = self
                .transition(turn, Transition { disk, ..Transition::to(phase, Kind::Failed) })
                .await;
        }
    }

    /// Call it once for each VM that has failed, as the sandbox gives that VM up.
    pub(super) fn report_failure(&self, entry: &Entry<V>, reason: String) {
        self.metrics.note_failure("sandbox");
        tracing::warn!(sandbox = %entry.id, "failed: {reason}");
        let (state, message) = (Some(State::Failed), Some(reason));
        self.events.publish(EventRecord { state, message, ..entry.event(Kind::Failed) });
    }

    /// Lets go of the snapshot that a woken sandbox came from, once its own disk is durable.
    pub async fn release_old_disk(&self, Turn { entry, .. }: &Turn<V>) -> Result<()> {
        let (Some(vm), Some(old)) = (entry.vm(), entry.disk()) else { return Ok(()) };
        self.vms.sync_disks(&vm).await?;
        let status = Status { disk: None, ..entry.record().status };
        self.journal.commit(vec![Change::StatusChanged(entry.id, status.clone())]).await?;
        self.journal.sync().await?;
        let mut current = entry.current.lock();
        (current.record.status, current.disk) = (status, None);
        old.set_kept(false);
        Ok(())
    }
}

/// What the readers of the old VM's commands are told.
fn interruption(kind: Kind) -> &'static str {
    match kind {
        Kind::Suspended => "the sandbox was suspended; attach again, and its commands go on",
        _ => "the sandbox was rolled back to a checkpoint",
    }
}

//! Deleting checkpoints.
//!
//! A checkpoint's files are freed even if the journal cannot be written, as on a full disk. The
//! delete then returns an error, and its commit is retried.

use std::sync::Arc;

use kindling_model::{LifeEventKind as Kind, SandboxId, SnapshotId};

use super::super::vms::{Snapshot, Vms};
use super::{Checkpoint, Checkpoints};
use crate::clock::now;
use crate::error::Result;
use crate::journal::{Change, CheckpointRecord, EventRecord};
use crate::tenants::Caller;

impl<V: Vms> Checkpoints<V> {
    /// Sandboxes that started from the checkpoint are not affected.
    pub async fn delete(self: &Arc<Self>, caller: &Caller, id: SnapshotId) -> Result<()> {
        if !self.unrecorded.lock().get(&id).is_some_and(|tenant| caller.sees(tenant)) {
            self.find(caller, id)?;
        }
        self.discard(id).await?;
        self.journal.sync().await
    }

    /// The delete goes on if the future is dropped.
    pub(super) fn discard(
        self: &Arc<Self>,
        id: SnapshotId,
    ) -> impl Future<Output = Result<()>> + use<V> {
        let (this, removed) = (self.clone(), Vec::from_iter(self.index.remove(id)));
        let commit = self.journal.commit(vec![Change::CheckpointDeleted(id)]);
        self.operations.spawn(async move {
            let outcome = commit.await;
            this.finish_deletions(removed, outcome.is_ok());
            outcome.map(|()| drop(this.unrecorded.lock().remove(&id)))
        })
    }

    /// Takes a sandbox's rolling checkpoints out of the index, to be deleted together with it.
    pub(crate) fn remove_rolling(&self, sandbox: SandboxId) -> Vec<Arc<Checkpoint<V>>> {
        self.index.rolling_of(sandbox).into_iter().filter_map(|id| self.index.remove(id)).collect()
    }

    pub(crate) fn deletions(removed: &[Arc<Checkpoint<V>>]) -> impl Iterator<Item = Change> {
        removed.iter().map(|checkpoint| Change::CheckpointDeleted(checkpoint.record.id))
    }

    /// Frees checkpoints that are out of the index, once the commit of their deletion has been tried.
    pub(crate) fn finish_deletions(&self, removed: Vec<Arc<Checkpoint<V>>>, is_committed: bool) {
        for checkpoint in removed {
            let CheckpointRecord { id, sandbox_id, tenant, .. } = &checkpoint.record;
            if !is_committed {
                self.unrecorded.lock().insert(*id, tenant.clone());
            }
            checkpoint.snapshot.set_kept(false);
            checkpoint.quota.lock().take();
            let event = EventRecord::new(Kind::CheckpointDeleted, *sandbox_id, tenant.clone());
            self.events.publish(EventRecord { checkpoint: Some(*id), ..event });
        }
    }

    /// Also retries the deletions that could not be committed.
    pub(crate) fn delete_expired(self: &Arc<Self>) {
        let (time, mut due) = (now(), Vec::from_iter(self.unrecorded.lock().keys().copied()));
        let is_expired =
            |it: &Arc<Checkpoint<V>>| it.record.expires_at.is_some_and(|end| end <= time);
        due.extend(self.index.all().into_iter().filter(is_expired).map(|it| it.record.id));
        due.into_iter().for_each(|id| drop(self.discard(id)));
    }

    /// Deletes each sandbox's rolling checkpoints, except its newest and its recovery point. Returns
    /// their snapshots.
    pub(crate) async fn prune_rolling(self: &Arc<Self>) -> Vec<Arc<V::Snapshot>> {
        let mut pruned = Vec::new();
        for entry in self.directory.all() {
            let needed = self.recovery_point(&entry).map(|it| it.record.id);
            for id in self.index.rolling_of(entry.id).into_iter().rev().skip(1) {
                let Some(old) = self.index.get(id).filter(|_| Some(id) != needed) else { continue };
                // A commit that fails is retried.
                let _ = self.discard(id).await;
                pruned.push(old.snapshot.clone());
            }
        }
        pruned
    }
}

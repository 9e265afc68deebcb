//! Deleting sandboxes.
//!
//! A delete frees the VM and the snapshot even if the journal cannot be written, as on a full disk.
//! It then returns an error, and the sandbox is listed as failed until a retry is committed.

use std::collections::BTreeSet;
use std::sync::Arc;

use kindling_model::{LifeEventKind as Kind, SandboxId, State};
use parking_lot::Mutex;

use super::checkpoints::Checkpoints;
use super::directory::Directory;
use super::entry::Reservations;
use super::operations::Operations;
use super::phase::Phase;
use super::vms::Vms;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::journal::{Change, Journal};
use crate::tenants::Caller;

const DELETED: &str = "it was deleted";

pub struct Deleter<V: Vms> {
    /// Sandboxes whose delete could not be committed.
    pub(super) failed: Mutex<BTreeSet<SandboxId>>,
    pub(super) directory: Arc<Directory<V>>,
    pub(super) checkpoints: Arc<Checkpoints<V>>,
    pub(super) vms: Arc<V>,
    pub(super) journal: Arc<dyn Journal>,
    pub(super) events: Arc<Events>,
    pub(super) operations: Arc<Operations>,
}

impl<V: Vms> Deleter<V> {
    /// When the future has succeeded, the delete is committed and the guest has stopped.
    /// The delete goes on if the future is dropped.
    pub fn delete(
        self: &Arc<Self>,
        caller: &Caller,
        id: SandboxId,
    ) -> Result<impl Future<Output = Result<()>> + use<V>> {
        self.directory.find(caller, id)?;
        self.remove(id)
    }

    pub(super) fn remove(
        self: &Arc<Self>,
        id: SandboxId,
    ) -> Result<impl Future<Output = Result<()>> + use<V>> {
        let entry = self.directory.get(id)?;
        tracing::debug!(sandbox = %id, "delete began");
        let mut current = entry.current.lock();
        // One whose delete has failed stays listed, since a restart would bring it back.
        let is_retry = entry.deleted.is_cancelled();
        if !is_retry {
            self.directory.remove(id)?;
            entry.deleted.cancel();
        }
        let last = std::mem::replace(&mut current.phase, Phase::Failed(DELETED.into(), None));
        current.reservations = Reservations::default();
        let rolling = self.checkpoints.remove_rolling(id);
        let changes =
            Checkpoints::deletions(&rolling).chain([Change::SandboxDeleted(id)]).collect();
        let release = move || last.release(None, Error::SandboxLost(DELETED.into()));
        let commit = self.journal.commit_then(changes, release);
        drop(current);

        let this = self.clone();
        Ok(self.operations.spawn(async move {
            if let Err(error) = commit.await {
                let reason = format!("{DELETED}, but that is not recorded yet: {error}");
                entry.current.lock().phase = Phase::Failed(reason, None);
                if !is_retry {
                    this.directory.insert(entry);
                }
                this.checkpoints.finish_deletions(rolling, false);
                this.failed.lock().insert(id);
                return Err(error);
            }
            this.checkpoints.finish_deletions(rolling, true);
            if !is_retry || this.directory.remove(id).is_ok() {
                this.events.publish(entry.event(Kind::Deleted));
            }
            // The sync comes first, so that no power cut brings the sandbox back without its secrets.
            if entry.is_restorable() {
                this.journal.sync().await?;
            }
            // The next daemon deletes any secrets that are left.
            let _ = this.vms.delete_secrets(id).await;
            Ok(())
        }))
    }

    pub(super) fn retry_failed(self: &Arc<Self>) {
        let failed = std::mem::take(&mut *self.failed.lock());
        failed.into_iter().for_each(|id| drop(self.remove(id)));
    }

    /// Of the failed sandboxes that have no checkpoint to go back to, keeps only the newest `keep`.
    pub(super) fn delete_old_failures(self: &Arc<Self>, keep: usize) {
        if self.directory.count() > keep {
            let mut failed = self.directory.all();
            failed.retain(|it| {
                it.state() == State::Failed && self.checkpoints.index.of(it.id).is_empty()
            });
            failed.iter().rev().skip(keep).for_each(|entry| drop(self.remove(entry.id)));
        }
    }
}

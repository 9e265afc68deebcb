//! Deleting sandboxes.
//!
//! A delete frees the VM and the snapshot even if the journal cannot be written, as on a full disk.
//! It then returns an error, and the sandbox is listed as failed until a retry is committed.
//!
//! A sandbox that writes to volumes first waits for its turn, and saves them. If that fails, it
//! stays as it was.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::Either;
use kindling_model::{LifeEventKind as Kind, SandboxId, State};
use parking_lot::Mutex;

use super::checkpoints::Checkpoints;
use super::directory::Directory;
use super::entry::{Entry, Reservations};
use super::operations::Operations;
use super::phase::Phase;
use super::state_machine::StateMachine;
use super::states::resume_after_error;
use super::vms::{Snapshot, Vm, Vms};
use super::volume_saver::VolumeSaver;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::journal::{Change, EventRecord, Journal};
use crate::meter::Occasion;
use crate::tenants::Caller;
use crate::volume_claims::Writer;

const DELETED: &str = "it was deleted";

pub struct Deleter<V: Vms> {
    /// Sandboxes whose delete could not be committed.
    pub(super) failed: Mutex<BTreeSet<SandboxId>>,
    pub(super) directory: Arc<Directory<V>>,
    pub(super) checkpoints: Arc<Checkpoints<V>>,
    pub(super) machine: Arc<StateMachine<V>>,
    pub(super) volumes: Arc<VolumeSaver<V>>,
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
        let (entry, this) = (self.directory.get(id)?, self.clone());
        tracing::debug!(sandbox = %id, "delete began");
        if !entry.writes_volumes() || entry.deleted.is_cancelled() {
            return self.remove_now(entry).map(Either::Left);
        }
        entry.current.lock().volumes.set_writer(Writer::Brief);
        Ok(Either::Right(self.operations.spawn(this.save_and_remove(entry))))
    }

    /// For a delete whose failure no client would hear of.
    pub fn remove_or_retry(self: &Arc<Self>, id: SandboxId) {
        let (Ok(removal), this) = (self.remove(id), self.clone()) else { return };
        tokio::spawn(
            async move { removal.await.inspect_err(|_| _ = this.failed.lock().insert(id)) },
        );
    }

    /// Like [`Self::remove_or_retry`], and then no listing has the sandbox, unless a write has failed.
    pub async fn discard(self: &Arc<Self>, id: SandboxId) {
        self.remove_or_retry(id);
        // A node repeats a write that has failed.
        let _ = self.journal.share_submitted().await;
    }

    async fn save_and_remove(self: Arc<Self>, entry: Arc<Entry<V>>) -> Result<()> {
        let save = async {
            let turn = entry.turn().await?;
            match (self.volumes.save(&turn, true).await, entry.phase()) {
                (failed @ Err(_), Phase::Running(vm)) => resume_after_error(&vm, failed).await,
                (outcome, _) => outcome,
            }
            .map(|()| turn)
        };
        let saved = save.await;
        let _turn = saved
            .inspect_err(|_| entry.current.lock().volumes.set_writer(Writer::Sandbox(entry.id)))?;
        self.remove_now(entry.clone())?.await
    }

    fn remove_now(
        self: &Arc<Self>,
        entry: Arc<Entry<V>>,
    ) -> Result<impl Future<Output = Result<()>> + use<V>> {
        let id = entry.id;
        let mut current = entry.current.lock();
        // One whose delete has failed stays listed, since a restart would bring it back.
        let is_retry = entry.deleted.is_cancelled();
        if !is_retry {
            self.directory.remove(id)?;
            entry.deleted.cancel();
            current.observe(&entry.owner, &self.vms, Occasion::Change);
        }
        let last = std::mem::replace(&mut current.phase, Phase::Failed(DELETED.into(), None));
        // A client can see a failure, and delete the sandbox, before the transition to `Failed`.
        if let Some(reason) = last.vm().and_then(|vm| vm.failure()) {
            self.machine.report_failure(&entry, reason.into());
        }
        current.reservations = Reservations::default();
        let rolling = self.checkpoints.remove_rolling(id);
        let changes =
            Checkpoints::deletions(&rolling).chain([Change::SandboxDeleted(id)]).collect();
        let (disk, is_disposable) = (current.disk.take(), current.record.details.is_disposable);
        let release = move || {
            last.release(None, Error::SandboxLost(DELETED.into()));
            disk.iter().for_each(|it| it.set_kept(false));
        };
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
                let message = entry.delete_reason.get().map(|it| it.to_string());
                this.events.publish(EventRecord { message, ..entry.event(Kind::Deleted) });
            }
            if !is_disposable {
                this.vms.flush_usage().await;
            }
            // The sync comes first, so that no power cut brings the sandbox back without its secrets.
            let synced = if entry.is_restorable() { this.journal.sync().await } else { Ok(()) };
            drop(std::mem::take(&mut entry.current.lock().volumes));
            synced?;
            // The next daemon deletes any secrets that are left.
            let _ = this.vms.delete_secrets(id).await;
            Ok(())
        }))
    }

    pub(super) fn retry_failed(self: &Arc<Self>) {
        let failed = std::mem::take(&mut *self.failed.lock());
        failed.into_iter().for_each(|id| self.remove_or_retry(id));
    }

    /// Of the failed sandboxes that have no disk and no checkpoint, keeps only the newest `keep`.
    pub(super) fn delete_old_failures(self: &Arc<Self>, keep: usize) {
        if self.directory.count() > keep {
            let mut failed = self.directory.all();
            failed.retain(|it| {
                it.state() == State::Failed
                    && it.disk().is_none()
                    && self.checkpoints.index.of(it.id).is_empty()
            });
            failed.iter().rev().skip(keep).for_each(|entry| drop(self.remove(entry.id)));
        }
    }
}

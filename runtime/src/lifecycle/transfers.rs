//! For a node of a fleet: lets sandboxes leave for another node and arrive from one, and pauses all
//! VMs while another node may be given them.

use std::sync::Arc;

use kindling_model::{SandboxId, SnapshotId, State};

use super::adopt::Adopter;
use super::checkpoints::Checkpoints;
use super::directory::Directory;
use super::entry::{Reservations, Turn};
use super::phase::Phase;
use super::states::States;
use super::vms::{Snapshot, Vm, Vms};
use crate::error::{Error, Result};
use crate::journal::{Change, CheckpointRecord, Journal, SandboxRecord, StoredState};
use crate::meter::Occasion;
use crate::tenants::Caller;

const MOVED: &str = "it has moved to another node";

pub struct Transfers<V: Vms> {
    pub(super) adopter: Arc<Adopter<V>>,
    pub(super) directory: Arc<Directory<V>>,
    pub(super) checkpoints: Arc<Checkpoints<V>>,
    pub(super) states: Arc<States<V>>,
    pub(super) vms: Arc<V>,
    pub(super) journal: Arc<dyn Journal>,
}

/// A sandbox that has no VM, and gets none while this is held.
pub struct Departure<V: Vms> {
    turn: Turn<V>,
    /// The state that it was in.
    pub was: State,
}

impl<V: Vms> Transfers<V> {
    /// Suspends the sandbox if it has a VM and `may_suspend`. Otherwise a VM is an error.
    pub async fn prepare_departure(
        &self,
        id: SandboxId,
        may_suspend: bool,
    ) -> Result<Departure<V>> {
        let turn = self.directory.get(id)?.turn().await?;
        self.states.machine.record_failure(&turn).await;
        let (was, details) = (turn.entry.state(), turn.entry.record().details);
        if details.is_disposable {
            return Err(Error::Busy("it belongs to a request that is still under way".into()));
        }
        if turn.entry.phase().vm().is_none() {
            return Ok(Departure { turn, was });
        }
        if !may_suspend {
            return Err(Error::Conflict("it has been woken".into()));
        }
        Ok(Departure { turn: self.states.suspend_for_host(turn).await?, was })
    }

    /// Removes what another node now has. No event is published, and no secret deleted.
    pub async fn forget(
        &self,
        sandbox: Option<Departure<V>>,
        checkpoints: &[SnapshotId],
    ) -> Result<()> {
        let removed: Vec<_> =
            checkpoints.iter().filter_map(|id| self.checkpoints.index.remove(*id)).collect();
        removed.iter().for_each(|it| drop(it.quota.lock().take()));
        let mut changes: Vec<_> = Checkpoints::deletions(&removed).collect();
        let mut snapshots: Vec<_> = removed.iter().map(|it| it.snapshot.clone()).collect();
        if let Some(entry) = sandbox.as_ref().map(|it| &it.turn.entry) {
            let mut current = entry.current.lock();
            current.observe(&entry.owner, &self.vms, Occasion::Change);
            let _ = self.directory.remove(entry.id);
            entry.deleted.cancel();
            let last = std::mem::replace(&mut current.phase, Phase::Failed(MOVED.into(), None));
            if let Phase::Suspended(snapshot) = last {
                snapshots.push(snapshot);
            }
            snapshots.extend(current.disk.take());
            (current.reservations, current.volumes) = (Reservations::default(), Default::default());
            changes.push(Change::SandboxDeleted(entry.id));
        }
        // If this fails, the next daemon finds that they are another node's.
        self.journal
            .commit_then(changes, move || snapshots.iter().for_each(|it| it.set_kept(false)))
            .await
    }

    /// Takes over records whose snapshots the caller holds. A sandbox that had a VM has failed, for
    /// the reason `why_lost`.
    pub async fn admit(
        &self,
        owner: &Caller,
        sandbox: Option<SandboxRecord>,
        checkpoints: Vec<CheckpointRecord>,
        why_lost: String,
    ) -> Result<()> {
        let mut changes: Vec<_> =
            checkpoints.iter().map(|it| Change::CheckpointCreated(it.clone().into())).collect();
        if let Some(record) = &sandbox {
            changes.push(Change::SandboxCreated(record.clone().into()));
            changes.push(Change::StatusChanged(record.id, record.status.clone()));
        }
        if let Some(record) = &sandbox {
            // Its last node has counted the time so far.
            self.vms.observe(owner, record, State::Failed, None, Occasion::Skip);
            self.vms.flush_usage().await;
        }
        self.journal.commit(changes).await?;
        checkpoints.into_iter().for_each(|record| self.checkpoints.adopt(record, owner));
        if let Some(record) = sandbox {
            // That of a sandbox which had a VM is older than what it has written since.
            let disk = record
                .status
                .disk
                .filter(|_| !matches!(record.status.state, StoredState::HasVm { .. }));
            let disk = disk.map(|id| self.vms.stored_snapshot(id, owner));
            self.adopter.adopt_sandbox(record, owner.clone(), Err(why_lost), disk);
        }
        Ok(())
    }

    /// It waits for no operation, so one that is under way may let its guest run again.
    pub async fn pause_all_vms(&self) {
        let vms = self.directory.all().into_iter().filter_map(|entry| entry.vm());
        futures_util::future::join_all(vms.map(async |vm| vm.set_paused(true).await)).await;
    }

    /// Undoes [`Self::pause_all_vms`]. It does not wait.
    pub fn resume_all_vms(&self) {
        for entry in self.directory.all() {
            tokio::spawn(async move {
                let _turn = entry.turn_even_if_store_full().await?;
                let Phase::Running(vm) = entry.phase() else { return Ok(()) };
                vm.set_paused(false).await?;
                vm.claim_after_resume().await
            });
        }
    }
}

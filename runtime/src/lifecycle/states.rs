//! Pause, suspend, wake and rollback.

use std::sync::Arc;

use kindling_model::{LifeEventKind as Kind, Rollback, Sandbox, SandboxId, State, Usage};

use super::checkpoints::Checkpoints;
use super::directory::Directory;
use super::entry::{Entry, Reservations, Turn};
use super::operations::Operations;
use super::phase::Phase;
use super::sandboxes::Sandboxes;
use super::state_machine::{StateMachine, Transition};
use super::vms::{RestoreKind, Snapshot, Vm, Vms, VolumeSource, claim_after_resume_later};
use super::volume_saver::VolumeSaver;
use crate::activity::ActivityGuard;
use crate::capacity::Capacity;
use crate::error::{Error, Result};
use crate::journal::RunTimeout;
use crate::meter::Occasion;
use crate::tenants::{Caller, disk_usage, sandbox_usage, vm_usage};

pub struct States<V: Vms> {
    pub(super) directory: Arc<Directory<V>>,
    pub(super) sandboxes: Arc<Sandboxes<V>>,
    pub(super) checkpoints: Arc<Checkpoints<V>>,
    pub(super) machine: Arc<StateMachine<V>>,
    pub(super) volumes: Arc<VolumeSaver<V>>,
    pub(super) vms: Arc<V>,
    pub(super) capacity: Arc<Capacity>,
    pub(super) operations: Arc<Operations>,
}

/// A request's access to a running sandbox, which is not idle while this is held.
pub struct Access<V: Vms> {
    pub vm: Arc<V::Vm>,
    pub active: ActivityGuard,
}

/// Who wants a suspend. That decides whether the sandbox's timeout keeps counting.
#[derive(Clone, Copy, PartialEq)]
pub enum Requester {
    /// Directly, or through a timeout that suspends.
    Client,
    /// The same, and only the disks are saved, so the sandbox boots when it is woken.
    ClientWithoutMemory,
    /// For a drain, or for idleness.
    Host,
}

/// What a new VM for an existing sandbox starts from.
struct Restart<'a, V: Vms> {
    snapshot: &'a Arc<V::Snapshot>,
    is_checkpoint: bool,
    disk_only: bool,
    kind: Kind,
}

impl<V: Vms> States<V> {
    /// A suspended sandbox stays suspended.
    pub async fn pause(self: &Arc<Self>, caller: &Caller, id: SandboxId) -> Result<Sandbox> {
        let (turn, this) = (self.directory.find(caller, id)?.turn().await?, self.clone());
        let pause = async move { this.reply(&turn, this.pause_now(&turn).await) };
        self.operations.run("pause", id, pause).await
    }

    pub async fn suspend(self: &Arc<Self>, caller: &Caller, id: SandboxId) -> Result<Sandbox> {
        self.suspend_in(self.directory.find(caller, id)?.turn().await?, Requester::Client).await
    }

    /// Like [`Self::suspend`], and the next wake boots from the disk. The sandbox must have a timeout.
    pub async fn suspend_without_memory(
        self: &Arc<Self>,
        caller: &Caller,
        id: SandboxId,
    ) -> Result<Sandbox> {
        self.suspend_in(
            self.directory.find(caller, id)?.turn().await?,
            Requester::ClientWithoutMemory,
        )
        .await
    }

    /// A failed sandbox goes back to its last checkpoint, or with `disk_only` boots from its own disk.
    pub async fn wake(
        self: &Arc<Self>,
        caller: &Caller,
        id: SandboxId,
        disk_only: bool,
    ) -> Result<Sandbox> {
        let entry = self.directory.find(caller, id)?;
        let _active = entry.activity.enter();
        self.reply(&self.wake_in(entry.turn().await?, disk_only).await?, Ok(()))
    }

    pub async fn roll_back(
        self: &Arc<Self>,
        caller: &Caller,
        id: SandboxId,
        to: Rollback,
    ) -> Result<Sandbox> {
        let entry = self.directory.find(caller, id)?;
        let (_active, turn, this) = (entry.activity.enter(), entry.turn().await?, self.clone());
        let checkpoint = self.checkpoints.find(caller, to.checkpoint.parse()?)?;
        if checkpoint.record.sandbox_id != id {
            return Err(Error::Conflict(format!(
                "{} is another sandbox's checkpoint; create a sandbox from it instead",
                to.checkpoint
            )));
        }
        let roll_back = async move {
            let (snapshot, disk_only) = (&checkpoint.snapshot, to.disk_only == Some(true));
            let from = Restart { snapshot, is_checkpoint: true, disk_only, kind: Kind::RolledBack };
            this.reply(&turn, this.restart(&turn, from).await)
        };
        self.operations.run("rollback", id, roll_back).await
    }

    /// Wakes the sandbox if it is paused or suspended. A failed one is an error.
    pub(crate) async fn access(self: &Arc<Self>, entry: &Arc<Entry<V>>) -> Result<Access<V>> {
        let active = entry.activity.enter();
        entry.owner.check_key_not_revoked()?;
        entry.phase().vm().map_or(Ok(()), |vm| vm.check_room())?;
        let mut turn = entry.turn().await?;
        loop {
            match entry.phase() {
                Phase::Running(vm) => return Ok(Access { vm, active }),
                Phase::Failed(reason, _) => {
                    return Err(self.checkpoints.failure_error(entry, reason));
                }
                Phase::Paused(_) | Phase::Suspended(_) => turn = self.wake_in(turn, false).await?,
            }
        }
    }

    pub(super) fn suspend_in(
        self: &Arc<Self>,
        turn: Turn<V>,
        requester: Requester,
    ) -> impl Future<Output = Result<Sandbox>> + use<V> {
        let (id, this) = (turn.entry.id, self.clone());
        let suspend = async move { this.reply(&turn, this.suspend_now(&turn, requester).await) };
        self.operations.run("suspend", id, suspend)
    }

    /// Returns the turn, so that nothing wakes the sandbox afterwards.
    pub(super) fn suspend_for_host(
        self: &Arc<Self>,
        turn: Turn<V>,
    ) -> impl Future<Output = Result<Turn<V>>> + use<V> {
        let (id, this) = (turn.entry.id, self.clone());
        let suspend = async move { this.suspend_now(&turn, Requester::Host).await.map(|()| turn) };
        self.operations.run("suspend", id, suspend)
    }

    /// Returns the turn, so that no operation comes between a wake and the request that caused it.
    fn wake_in(
        self: &Arc<Self>,
        turn: Turn<V>,
        disk_only: bool,
    ) -> impl Future<Output = Result<Turn<V>>> + use<V> {
        let (id, this) = (turn.entry.id, self.clone());
        self.operations.run("wake", id, async move {
            let outcome = this.wake_now(&turn, disk_only).await;
            turn.entry.check_exists().and(outcome).map(|()| turn)
        })
    }

    pub(super) async fn pause_now(&self, turn: &Turn<V>) -> Result<()> {
        match turn.entry.phase() {
            Phase::Running(vm) => {
                vm.set_paused(true).await?;
                let paused = Transition {
                    disk: turn.entry.disk(),
                    ..Transition::to(Phase::Paused(vm.clone()), Kind::Paused)
                };
                resume_after_error(&vm, self.machine.transition(turn, paused).await).await
            }
            Phase::Paused(_) => Ok(()),
            Phase::Suspended(_) => self.stop_timeout(&turn.entry).await,
            Phase::Failed(reason, _) => Err(self.checkpoints.failure_error(&turn.entry, reason)),
        }
    }

    async fn suspend_now(&self, turn: &Turn<V>, requester: Requester) -> Result<()> {
        let (entry, phase) = (&turn.entry, turn.entry.phase());
        let (vm, was_running) = match phase {
            Phase::Running(vm) => (vm, true),
            Phase::Paused(vm) => (vm, false),
            Phase::Suspended(_) if requester == Requester::Host => return Ok(()),
            // An earlier suspend may have failed at its sync.
            Phase::Suspended(_) => {
                let boots = requester == Requester::ClientWithoutMemory;
                self.edit_timeout(entry, |timeout| timeout.boots_at_next_wake |= boots).await?;
                return self.stop_timeout(entry).await;
            }
            Phase::Failed(reason, _) => return Err(self.checkpoints.failure_error(entry, reason)),
        };
        let suspend = async {
            let snapshot = match requester {
                Requester::ClientWithoutMemory => self.vms.snapshot_disks(&vm).await?,
                Requester::Client | Requester::Host => self.vms.snapshot(&vm, false).await?.0,
            };
            snapshot.clone().sync().await?;
            self.vms.save_volumes(&entry.record(), VolumeSource::Snapshot(&snapshot)).await?;
            entry.note_restorable();
            let is_by_host = was_running && requester == Requester::Host;
            let note = |timeout: &mut RunTimeout| {
                timeout.note_suspend(is_by_host);
                timeout.boots_at_next_wake = requester == Requester::ClientWithoutMemory;
            };
            self.edit_timeout(entry, note).await?;
            let suspended = Transition::to(Phase::Suspended(snapshot), Kind::Suspended);
            self.machine.transition(turn, suspended).await
        };
        match suspend.await {
            Ok(()) => {
                vm.gone().await;
                Ok(())
            }
            failed if was_running => resume_after_error(&vm, failed).await,
            failed => failed,
        }
    }

    /// A client has asked to pause or suspend a sandbox that is suspended already. If that was the
    /// host's doing, its timeout has been counting.
    async fn stop_timeout(&self, entry: &Entry<V>) -> Result<()> {
        let stop = |timeout: &mut RunTimeout| {
            if timeout.counts_while_suspended(State::Suspended) {
                timeout.note_suspend(false);
            }
        };
        self.edit_timeout(entry, stop).await?;
        self.sandboxes.sync_if_restorable(entry).await
    }

    async fn wake_now(&self, turn: &Turn<V>, disk_only: bool) -> Result<()> {
        let (entry, kind) = (&turn.entry, Kind::Woken);
        match entry.phase() {
            Phase::Running(_) => Ok(()),
            Phase::Paused(vm) => {
                vm.check_room()?;
                entry.owner.check_key()?;
                self.renew_timeout(entry).await?;
                let running = Transition {
                    disk: entry.disk(),
                    ..Transition::to(Phase::Running(vm.clone()), kind)
                };
                self.machine.transition(turn, running).await?;
                vm.set_paused(false).await?;
                vm.claim_after_resume().await
            }
            Phase::Suspended(snapshot) => {
                let (snapshot, timeout) = (&snapshot, entry.record().details.run_timeout);
                let disk_only = disk_only || timeout.is_some_and(|it| it.boots_at_next_wake);
                self.restart(turn, Restart { snapshot, is_checkpoint: false, disk_only, kind })
                    .await
            }
            Phase::Failed(reason, _) => {
                self.machine.record_failure(turn).await;
                if let Some(snapshot) = &entry.disk().filter(|_| disk_only) {
                    return self
                        .restart(turn, Restart { snapshot, is_checkpoint: false, disk_only, kind })
                        .await;
                }
                let lost = || self.checkpoints.failure_error(entry, reason);
                let point = self.checkpoints.recovery_point(entry).ok_or_else(lost)?;
                let snapshot = &point.snapshot;
                self.restart(turn, Restart { snapshot, is_checkpoint: true, disk_only, kind }).await
            }
        }
    }

    /// Gives the sandbox a new VM. An old one is kept, paused, until the new one has answered.
    async fn restart(&self, turn: &Turn<V>, from: Restart<'_, V>) -> Result<()> {
        let (entry, template) = (&turn.entry, turn.entry.record().template);
        self.capacity.check_not_drained()?;
        entry.owner.check_key()?;
        self.machine.journal.share().await?;
        // A sandbox that has no VM is seldom observed, and that time must not pass for running time.
        entry.observe(&self.vms, Occasion::Change);

        let kind = RestoreKind::of_one(from.disk_only);
        let restorable = self.vms.inspect(from.snapshot, kind, &template, entry.size).await?;
        self.machine.record_failure(turn).await;
        let (last, detaches_volumes) =
            (entry.phase(), from.is_checkpoint && entry.writes_volumes());
        let replace = async {
            if detaches_volumes {
                self.volumes.save(turn, true).await?;
            }
            let reservations = match last.vm() {
                Some(old) => old.set_paused(true).await.map(|()| Reservations::default())?,
                None => entry.owner.within_quota(|| self.reserve_for_restart(entry)).await?,
            };
            let (record, old) = (entry.record(), last.vm().map(|vm| &**vm));
            let vm = entry.unless_deleted(self.vms.restore(&restorable, &record, old)).await??;
            if old.is_none() {
                self.capacity.check_not_drained()?;
            }
            if last.state() != State::Running {
                self.renew_timeout(entry).await?;
            }
            let (next, kind) = (Phase::Running(vm), from.kind);
            let checkpoint = from.is_checkpoint.then(|| from.snapshot.id());
            let disk = (!from.is_checkpoint).then(|| from.snapshot.clone());
            entry.owner.check_key_not_revoked()?;
            self.vms.flush_usage().await;
            let restarted =
                Transition { next, kind, checkpoint, reservations, disk, detaches_volumes };
            self.machine.transition(turn, restarted).await
        };
        match (&last, replace.await) {
            (Phase::Running(old), outcome) => resume_after_error(old, outcome).await?,
            (_, outcome) => outcome?,
        }
        // Otherwise the loss of this node could bring the old snapshot back without a word.
        self.machine.journal.share().await
    }

    /// For a sandbox that is suspended or has failed.
    fn reserve_for_restart(&self, entry: &Entry<V>) -> Result<Reservations> {
        let (owner, size) = (&entry.owner, entry.size);
        let is_counted = entry.current.lock().reservations.sandbox.is_some();
        // A failed sandbox's disk counts already, if it has one.
        let counted_mib = if entry.disk().is_some() { size.disk_mib.into() } else { 0 };
        let reserve = || {
            let mut quota = owner.reserve(Usage {
                disk_mib: u64::from(size.disk_mib) - counted_mib,
                ..sandbox_usage(size)
            })?;
            quota.merge(owner.charge(disk_usage(counted_mib)));
            Ok::<_, Error>(quota)
        };
        let sandbox = (!is_counted).then(reserve).transpose()?;
        let vm = Some(self.capacity.reserve(owner.reserve(vm_usage(size))?, size.memory_mib)?);
        Ok(Reservations { sandbox, vm, _stored: None })
    }

    /// It comes before the wake, so that no crash leaves a sandbox running past its deadline.
    async fn renew_timeout(&self, entry: &Entry<V>) -> Result<()> {
        let state = entry.state();
        self.edit_timeout(entry, |timeout| timeout.note_wake(state)).await
    }

    async fn edit_timeout(
        &self,
        entry: &Entry<V>,
        edit: impl FnOnce(&mut RunTimeout),
    ) -> Result<()> {
        self.sandboxes.edit_timeout(entry, |timeout| _ = timeout.as_mut().map(edit)).await
    }

    /// An operation that a delete has overtaken fails as if it had come after the delete.
    fn reply(&self, turn: &Turn<V>, outcome: Result<()>) -> Result<Sandbox> {
        turn.entry.check_exists().and(outcome).map(|()| self.sandboxes.describe(&turn.entry))
    }
}

pub(super) async fn resume_after_error(vm: &Arc<impl Vm>, outcome: Result<()>) -> Result<()> {
    if outcome.is_err() && vm.set_paused(false).await.is_ok() {
        claim_after_resume_later(vm);
    }
    outcome
}

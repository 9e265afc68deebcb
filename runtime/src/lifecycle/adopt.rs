//! Takes over what the last daemon left: its checkpoints, its sandboxes and their VMs.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use kindling_model::{LifeEventKind as Kind, SandboxId, SnapshotId, State, TenantName};
use tokio::runtime::Handle;

use super::checkpoints::Checkpoints;
use super::delete::Deleter;
use super::entry::{Current, Entry, Reservations};
use super::operations::Operations;
use super::phase::Phase;
use super::registrar::Registrar;
use super::vms::{Snapshot, Vm, Vms, claim_after_resume_later, open_network};
use super::volume_saver::VolumeSaver;
use crate::capacity::Capacity;
use crate::events::Events;
use crate::journal::{
    Change, CheckpointRecord, EventRecord, Journal, SandboxRecord, StoredState, private_mib,
};
use crate::metrics::Metrics;
use crate::tenants::{Caller, disk_usage, sandbox_usage, vm_usage};
use crate::volume_claims::VolumeClaims;

/// A VM with the shard that its task runs on, or else the reason why it cannot be adopted.
type FoundVm<T> = Result<(Arc<T>, Handle), String>;

const VM_IS_GONE: &str = "its VM ended while no daemon ran, as when the host goes down";

/// What the last daemon left outside the journal.
pub struct Leftovers<V: Vms> {
    pub vms: HashMap<SandboxId, FoundVm<V::Vm>>,
    /// The snapshots that have the disks of VMs which are gone.
    pub disks: HashMap<SandboxId, SnapshotId>,
    /// All that are stored, but for those of volumes.
    pub snapshots: Vec<SnapshotId>,
    /// The account of each tenant that the journal names.
    pub owners: HashMap<TenantName, Caller>,
    /// Runs the timers of the sandboxes that have no VM.
    pub shard: Handle,
}

pub struct Adopter<V: Vms> {
    pub registrar: Arc<Registrar<V>>,
    pub checkpoints: Arc<Checkpoints<V>>,
    pub deleter: Arc<Deleter<V>>,
    pub volumes: Arc<VolumeSaver<V>>,
    pub vms: Arc<V>,
    pub capacity: Arc<Capacity>,
    pub journal: Arc<dyn Journal>,
    pub events: Arc<Events>,
    pub operations: Arc<Operations>,
    pub metrics: Arc<Metrics>,
}

impl<V: Vms> Adopter<V> {
    pub fn adopt(
        &self,
        sandboxes: Vec<SandboxRecord>,
        checkpoints: Vec<CheckpointRecord>,
        mut leftovers: Leftovers<V>,
    ) {
        let (disposable, sandboxes): (Vec<_>, Vec<_>) =
            sandboxes.into_iter().partition(|it| !it.details.is_kept());
        disposable.iter().for_each(|it| self.journal.queue(Change::SandboxDeleted(it.id)));

        let ids: HashSet<_> = sandboxes.iter().map(|it| it.id).collect();
        let stored: HashSet<_> = leftovers.snapshots.iter().collect();
        let disk_of = |record: &SandboxRecord| {
            let disk = leftovers.disks.get(&record.id).copied().or(record.status.disk);
            disk.filter(|id| stored.contains(id))
        };
        let disks: HashMap<_, _> =
            sandboxes.iter().filter_map(|it| Some((it.id, disk_of(it)?))).collect();
        let of_suspended = sandboxes.iter().filter_map(|it| it.status.state.snapshot());
        let mut in_use: HashSet<_> = of_suspended.chain(disks.values().copied()).collect();
        for record in checkpoints {
            // A delete frees a checkpoint's files even if it cannot be committed.
            let is_freed = !stored.contains(&record.id);
            if is_freed || (record.is_rolling && !ids.contains(&record.sandbox_id)) {
                self.journal.queue(Change::CheckpointDeleted(record.id));
            } else {
                in_use.insert(record.id);
                let owner = &leftovers.owners[&record.tenant];
                self.checkpoints.adopt(record, owner);
            }
        }
        for unused in leftovers.snapshots.iter().filter(|id| !in_use.contains(id)) {
            self.vms.stored_snapshot(*unused, &Caller::new(TenantName::admin())).set_kept(false);
        }

        for record in sandboxes {
            let vm = leftovers.vms.remove(&record.id).unwrap_or_else(|| Err(VM_IS_GONE.into()));
            let shard = vm.as_ref().map_or(&leftovers.shard, |(_, shard)| shard).clone();
            let (_on_the_shard, owner) = (shard.enter(), leftovers.owners[&record.tenant].clone());
            let disk = disks.get(&record.id).map(|id| self.vms.stored_snapshot(*id, &owner));
            self.adopt_sandbox(record, owner, vm.map(|(vm, _)| vm), disk);
        }
    }

    /// Limits that have been lowered meanwhile end no VM.
    pub(super) fn adopt_sandbox(
        &self,
        mut record: SandboxRecord,
        owner: Caller,
        vm: Result<Arc<V::Vm>, String>,
        disk: Option<Arc<V::Snapshot>>,
    ) {
        let phase: Phase<V> = match (&record.status.state, vm) {
            (StoredState::Failed(reason), _) => Phase::Failed(reason.clone(), None),
            (StoredState::Suspended(id), _) => {
                Phase::Suspended(self.vms.stored_snapshot(*id, &owner))
            }
            (StoredState::HasVm { is_paused: true, .. }, Ok(vm)) => Phase::Paused(vm),
            (StoredState::HasVm { is_paused: false, .. }, Ok(vm)) => Phase::Running(vm),
            (StoredState::HasVm { .. }, Err(reason)) => Phase::Failed(reason, None),
        };
        let (size, state) = (record.details.size, phase.state());
        let has_failed =
            std::mem::replace(&mut record.status.state, phase.stored()).state() != state;
        let charge_vm = |_| self.capacity.charge(owner.charge(vm_usage(size)), size.memory_mib);
        let (sandbox, vm) = (Some(owner.charge(sandbox_usage(size))), phase.vm().map(charge_vm));
        let reservations = Reservations { sandbox, vm, _stored: None };
        let reservations =
            reservations.for_state(Reservations::default(), state, disk.is_some(), &owner, size);
        if let Some(vm) = phase.vm() {
            open_network(&**vm, &record);
        }

        if state == State::Failed && disk.is_none() && record.details.writes_volumes() {
            // It has nothing to save, so it need not keep others from its volumes.
            record.details.volumes = record.details.private_volumes();
            self.journal.queue(Change::DetailsChanged(record.id, record.details.clone()));
        }
        record.status.disk = disk.as_ref().map(|it| it.id());
        let (status, is_disposable) = (record.status.clone(), record.details.is_disposable);
        let quota = Some(owner.charge(disk_usage(private_mib(&record.details.volumes))));
        let volumes = VolumeClaims { writers: self.vms.claim_volumes(&record), _quota: quota };
        let entry = Entry::new(owner, Current { record, phase, disk, reservations, volumes });
        if state == State::Suspended
            || entry.disk().is_some()
            || entry.writes_volumes()
            || !self.checkpoints.index.of(entry.id).is_empty()
        {
            entry.note_restorable();
        }
        let event = |kind| EventRecord { state: Some(state), ..entry.event(kind) };
        if has_failed {
            self.metrics.note_failure("sandbox");
            let message = status.state.failure().map(Into::into);
            self.journal.queue(Change::StatusChanged(entry.id, status));
            self.events.publish(EventRecord { message, ..event(Kind::Failed) });
        }
        if let Some(vm) = entry.vm() {
            self.events.publish(event(Kind::Adopted));
            let turn = entry.first_turn();
            // The last daemon may have died between pausing the VM and committing that. The journal
            // decides.
            drop(self.operations.run("adopt", entry.id, async move {
                vm.force_pause_state(state == State::Paused).await?;
                drop(turn);
                if state == State::Running {
                    claim_after_resume_later(&vm);
                }
                Ok(())
            }));
        }
        self.registrar.insert(entry.clone());
        if is_disposable {
            self.deleter.remove_or_retry(entry.id);
        } else if state == State::Failed && entry.writes_volumes() {
            let volumes = self.volumes.clone();
            tokio::spawn(async move { volumes.save_latest(entry.id).await });
        }
    }
}

//! Takes over what the last daemon left: its checkpoints, its sandboxes and their VMs.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Context;
use kindling_model::{LifeEventKind as Kind, State, Usage};
use kindling_vmm::Vm;

use super::entry::{Entry, Now};
use super::shelf::Checkpoint;
use super::{Live, Phase};
use crate::journal::{Change, Record};
use crate::snapshot::{Blueprint, Saved};
use crate::vm::Instance;
use crate::workshop::{Estate, Machine};
use crate::{Runtime, Shards};

const VM_IS_GONE: &str = "its VM ended while no daemon ran, as when the host goes down";

impl Runtime {
    /// It waits for no guest. This blocks.
    pub(crate) fn adopt(self: &Arc<Self>, estate: Estate, shards: &Shards) -> anyhow::Result<()> {
        let Estate { contents, mut vms } = estate;
        let (runs, records): (Vec<_>, Vec<_>) =
            contents.sandboxes.into_iter().partition(|it| it.details.is_disposable);
        for run in runs {
            self.workshop.journal.note(Change::Deleted { id: run.sandbox.id });
        }
        let sandboxes: HashSet<_> = records.iter().map(|it| &it.sandbox.id).collect();
        let mut named: HashSet<_> =
            records.iter().filter_map(|it| it.details.snapshot.clone()).collect();
        for (about, details) in contents.checkpoints {
            if about.rolling && !sandboxes.contains(&about.sandbox_id) {
                self.workshop.journal.note(Change::CheckpointDeleted { id: about.id });
                continue;
            }
            let share = Some(self.tenants.owner(&about.tenant).hold(details.size.saved())).into();
            let saved = Saved::from_journal(&self.workshop, about.id.clone());
            named.insert(about.id.clone());
            self.shelf.add(Checkpoint { about, details, saved, share }.into());
        }
        // Each goes in the background.
        for stray in
            self.workshop.store.snapshot_ids()?.into_iter().filter(|id| !named.contains(id))
        {
            Saved::from_journal(&self.workshop, stray).set_journalled(false);
        }
        for (record, shard) in records.into_iter().zip(shards.handles().iter().cycle()) {
            let _on_the_shard = shard.enter();
            let vm = record.details.jail.as_ref().and_then(|jail| vms.remove(jail));
            self.adopt_sandbox(record, vm);
        }
        Ok(())
    }

    fn adopt_sandbox(self: &Arc<Self>, mut record: Record, vm: Option<anyhow::Result<Vm>>) {
        let (owner, was) = (self.tenants.owner(&record.sandbox.tenant), record.sandbox.state);
        let phase = match (&record.sandbox.failure, &record.details.snapshot) {
            (Some(reason), _) => Phase::Failed(reason.clone(), None),
            (_, Some(id)) => Phase::Suspended(Saved::from_journal(&self.workshop, id.clone())),
            _ => match vm.context(VM_IS_GONE).and_then(|vm| self.adopt_vm(vm?, &record)) {
                Ok(live) if was == State::Paused => Phase::Paused(live),
                Ok(live) => Phase::Running(live),
                Err(error) => Phase::Failed(format!("{error:#}"), None),
            },
        };
        let (state, standing) = (phase.state(), phase.standing(&record));
        record.stand(standing.clone());
        let share = (state != State::Failed).then(|| owner.hold(record.details.size.at_rest()));
        let entry = Entry::new(owner, Now { record, phase, share });
        if state != was {
            self.workshop.metrics.note_failure("sandbox");
            self.events.tell(&entry, Kind::Failed, Some(state), None, standing.failure.clone());
            self.workshop.journal.note(Change::Moved { id: entry.id.clone(), standing });
        }
        if let Some(live) = entry.live() {
            self.events.tell(&entry, Kind::Adopted, Some(state), None, None);
            let turn = entry.first_turn();
            // The last daemon may have died between the VM and the journal, and the journal counts.
            drop(self.operate("adopt", async move {
                live.instance.settle(state == State::Paused).await?;
                drop(turn);
                if state == State::Running {
                    tokio::spawn(live.catch_up());
                }
                Ok(())
            }));
        }
        self.enter(entry);
    }

    /// Limits that are lower now end no VM.
    fn adopt_vm(&self, vm: Vm, record: &Record) -> anyhow::Result<Arc<Live>> {
        let blueprint = Blueprint::read(&vm.manifest()).inspect_err(|_| vm.keep(false))?;
        let (memory_mib, workshop) = (record.details.size.memory_mib, &self.workshop);
        let berth = workshop.workers.defer(Machine::new(vm));
        *berth.memory.lock() = self.admission.spare_memory(memory_mib);
        let instance = Instance::adopt(workshop, berth.into(), record.sandbox.id.clone());
        let live = Live::inherit(instance, blueprint.into(), record);
        let memory = Usage { memory_mib: memory_mib.into(), ..Usage::default() };
        let share = self.tenants.owner(&record.sandbox.tenant).hold(memory);
        *live.ticket.lock() = Some(self.admission.readmit(share, memory_mib));
        live.open_network(&record.sandbox);
        Ok(live)
    }
}

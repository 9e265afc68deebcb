//! Starts a VM from a sandbox's snapshot: for a wake, a rollback, a fork or a create.

use std::sync::Arc;
use std::time::Duration;

use kindling_pool::PromotionSignal;
use kindling_snapfs::pages::Paging;
use kindling_vmm::{Kind, Memory, Origin, Priority, Program, Purpose, Shortage};
use tokio::time::timeout;

use super::sandbox_vm::SandboxVm;
use crate::capacity::{Capacity, with_max_wait};
use crate::catalog::Pools;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::journal::SandboxRecord;
use crate::lifecycle::{Snapshot, Vm, open_network};
use crate::machine::Berth;
use crate::snapshot::{Manifest, Requirements, SnapshotHandle, VmSpec};
use crate::template::{BOOT_TIMEOUT, BootSpec, boot_files};
use crate::vm::Instance;

const DISK_REMEDY: &str = "`disk_only` boots from its disk, without its processes";

/// A tenant's guest may never answer. It holds up other restores only for this long.
const MAX_PERMIT_HOLD: Duration = Duration::from_secs(5);

pub struct Restorer {
    pub host: Arc<Host>,
    pub capacity: Arc<Capacity>,
    pub pools: Arc<Pools>,
}

/// A snapshot that is intact, and that this host can start from.
pub struct Restorable {
    snapshot: Arc<SnapshotHandle>,
    spec: Arc<VmSpec>,
    /// The VMM that loads it, or `None` if the guest is to boot from its disk.
    program: Option<Program>,
    has_working_set: bool,
}

impl Restorer {
    pub async fn inspect(
        &self,
        snapshot: Arc<SnapshotHandle>,
        disk_only: bool,
    ) -> Result<Restorable> {
        let host = self.host.clone();
        let inspect = move || {
            let (own, files) = (host.program(), &snapshot.files);
            let unusable = |why| Error::Unusable(format!("the snapshot {} {why}", snapshot.id()));
            let manifest = Manifest::read(files)
                .map_err(|error| unusable(format!("cannot be used: {error:#}")))?;
            let mut spec = manifest.spec.clone();
            let program = if disk_only {
                spec.platform = Requirements::of(own, &host.cpu);
                None
            } else {
                let found = manifest
                    .check_memory(files)
                    .and_then(|()| spec.platform.program(own, &host.cpu, &host.store.vmm_dir()));
                let explain = |e| unusable(format!("cannot be loaded: {e:#}; {DISK_REMEDY}"));
                Some(found.map_err(explain)?)
            };
            let has_working_set = files.working_set.exists();
            Ok(Restorable { snapshot, spec: spec.into(), program, has_working_set })
        };
        self.host.workers.call(inspect).await
    }

    pub async fn restore(
        &self,
        from: &Restorable,
        record: &SandboxRecord,
        replaces: Option<&SandboxVm>,
    ) -> Result<Arc<SandboxVm>> {
        let recipe = &from.spec.recipe;
        let turn = self.capacity.restore_turn().await?;
        let memory = match replaces {
            Some(old) => old.instance.berth()?.memory.lock().clone(),
            None => {
                Some(with_max_wait(self.pools.free_memory(recipe.shape.memory_mib)).await?.into())
            }
        };
        let (berth, agent_timeout) = match &from.program {
            Some(program) => (self.berth_to_load(from, program).await?, self.host.agent_timeout()),
            None => (self.berth_to_boot(from).await?, BOOT_TIMEOUT),
        };
        *berth.memory.lock() = memory;
        let stream = berth.vm.start().await.map_err(|error| match Shortage::of(&error) {
            // After a shortage the host is at fault, and not the snapshot.
            None if from.program.is_some() => Error::Unusable(format!("{error:#}; {DISK_REMEDY}")),
            _ => error.into(),
        })?;
        let instance = Instance::attach(&self.host, berth.into(), record.id, stream, agent_timeout);
        let vm = SandboxVm::with_history(instance, from.spec.clone(), record.details.env.clone());
        open_network(&*vm, record);
        let mut answer = vm.claim_after_resume();
        let early = timeout(MAX_PERMIT_HOLD, &mut answer).await;
        drop(turn);
        let answered = match early {
            Ok(answered) => answered,
            Err(_) => (&mut answer).await,
        };
        drop(answer);
        answered.map_err(Error::at_start)?;
        if let Some(script) = recipe.service.start.as_ref().filter(|_| from.program.is_none()) {
            // The user is after the files, so a server that does not start again is no error.
            drop(vm.instance.start_command(recipe.spawn(script), Default::default()));
        }
        Ok(vm)
    }

    /// A Firecracker that waits for a template can load this snapshot instead, which saves its start.
    async fn berth_to_load(&self, from: &Restorable, program: &Program) -> Result<Berth> {
        let (host, shape) = (self.host.clone(), from.spec.recipe.shape);
        let memory = match host.is_paged() && from.has_working_set {
            true => Memory::Userfaultfd(Paging::PrefetchOnce),
            false => Memory::File,
        };
        let origin = Origin::Restore(from.snapshot.files.clone(), memory);
        let can_reuse =
            program.kind == Kind::Firecracker && program.version == host.program().version;
        let Some(mut berth) = can_reuse.then(|| self.pools.ready_berth(shape)).flatten() else {
            return Ok(host
                .prepare_with(program.clone(), shape, origin, PromotionSignal::raised())
                .await?);
        };
        let change_origin = move || {
            host.space.check()?;
            berth.vm.set_priority(Priority::Normal);
            host.hypervisor.change_origin(&mut berth.vm, &origin).map(|()| berth)
        };
        self.host.workers.call(change_origin).await
    }

    async fn berth_to_boot(&self, from: &Restorable) -> Result<Berth> {
        let (host, snapshot, spec) = (self.host.clone(), from.snapshot.clone(), from.spec.clone());
        let gather = move || {
            let boot = BootSpec {
                disk: &snapshot.files.disk,
                purpose: Purpose::Sandbox(serde_json::to_string(&*spec)?),
                defaults: Some(&spec.recipe.defaults),
                extra_disks: Vec::new(),
            };
            boot_files(&host, boot)
        };
        let gathered = self.host.workers.run(Priority::Normal, gather).await?;
        Ok(self.host.prepare(from.spec.recipe.shape, Origin::Boot(gathered.0.clone())).await?)
    }
}

//! Starts a VM from a sandbox's snapshot: for a wake, a rollback, a fork or a create.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use kindling_pool::PromotionSignal;
use kindling_snapfs::Snapshot as SnapshotFiles;
use kindling_snapfs::pages::{Paging, WorkingSet};
use kindling_vmm::{
    Kind, Memory, Origin, Priority, Program, Purpose, RESCUED_MANIFEST, Shape, Shortage,
    split_qemu_state,
};
use tempfile::TempDir;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::sandbox_vm::SandboxVm;
use super::volume_drives::to_mounts;
use crate::capacity::{Capacity, with_max_wait};
use crate::catalog::Pools;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::journal::SandboxRecord;
use crate::lifecycle::{RestoreKind, Snapshot, Vm, open_network};
use crate::machine::Berth;
use crate::snapshot::{
    LocalFiles, Manifest, Need, Requirements, SnapshotHandle, SnapshotStore, VmSpec, fetch,
};
use crate::template::{BOOT_TIMEOUT, BootSpec, Recipe, boot_files};
use crate::tenants::Tenants;
use crate::vm::Instance;
use crate::workers::Deferred;

const DISK_REMEDY: &str = "`disk_only` boots from its disk, without its processes";

/// A tenant's guest may never answer. It holds up other restores only for this long.
const MAX_PERMIT_HOLD: Duration = Duration::from_secs(5);

pub struct Restorer {
    host: Arc<Host>,
    capacity: Arc<Capacity>,
    pools: Arc<Pools>,
    snapshots: Arc<SnapshotStore>,
    tenants: Arc<Tenants>,
    shards: Vec<Handle>,
    next_shard: AtomicUsize,
}

/// A snapshot that is intact, and that this host can start from.
pub struct Restorable {
    pub is_shared: bool,
    snapshot: LocalFiles,
    spec: Arc<VmSpec>,
    /// The VMM that loads it and what that loads, or `None` if the guest is to boot from its disk.
    load: Option<(Program, Origin)>,
    /// Holds the files that were made for `load`, if any were.
    _scratch: Option<Deferred<TempDir>>,
}

impl Restorer {
    pub fn new(
        host: Arc<Host>,
        capacity: Arc<Capacity>,
        pools: Arc<Pools>,
        snapshots: Arc<SnapshotStore>,
        tenants: Arc<Tenants>,
        shards: &[Handle],
    ) -> Arc<Self> {
        Arc::new(Self {
            host,
            capacity,
            pools,
            snapshots,
            tenants,
            shards: shards.into(),
            next_shard: 0.into(),
        })
    }

    /// `fallback` is for a failed sandbox's disk whose own recipe a crash of the host has lost.
    pub async fn inspect(
        &self,
        snapshot: &Arc<SnapshotHandle>,
        kind: RestoreKind,
        fallback: Option<Recipe>,
    ) -> Result<Arc<Restorable>> {
        let host = self.host.clone();
        let can_wait =
            kind == RestoreKind::DiskOnly || (kind == RestoreKind::Single && host.is_paged());
        let snapshot =
            fetch(snapshot, if can_wait { Need::AllButMemory } else { Need::All }).await?;
        if kind == RestoreKind::Single && snapshot.partial().is_some_and(|it| !it.can_be_paged()) {
            fetch(&snapshot, Need::All).await?;
        }
        let inspect = move || {
            let (own, files) = (host.program(), &snapshot.files);
            let unusable = |why| Error::Unusable(format!("the snapshot {} {why}", snapshot.id()));
            if let Some(recipe) = fallback.filter(|_| is_rescued_disk(files)) {
                let platform = Requirements::of(own, &host.cpu);
                let spec = match VmSpec::read(&snapshot.directory().join(RESCUED_MANIFEST)) {
                    Ok(spec) => VmSpec { platform, ..spec },
                    Err(_) => VmSpec { recipe, platform, template_id: None },
                };
                return Ok(Restorable {
                    is_shared: false,
                    snapshot,
                    spec: spec.into(),
                    load: None,
                    _scratch: None,
                }
                .into());
            }
            let manifest = Manifest::read(files)
                .map_err(|error| unusable(format!("cannot be used: {error:#}")))?;
            let (mut spec, is_shared) = (manifest.spec.clone(), kind == RestoreKind::Shared);
            let (load, _scratch) = if kind == RestoreKind::DiskOnly || !manifest.has_memory(files) {
                spec.platform = Requirements::of(own, &host.cpu);
                (None, None)
            } else {
                let found = manifest
                    .check_memory(files)
                    .and_then(|()| spec.platform.program(own, &host.cpu, &host.store.vmm_dir()));
                let explain = |e| unusable(format!("cannot be loaded: {e:#}; {DISK_REMEDY}"));
                let program = found.map_err(explain)?;
                let (origin, scratch) = origin(&host, files, &spec, is_shared)?;
                (Some((program, origin)), scratch.map(|it| host.workers.defer(it)))
            };
            Ok(Restorable { is_shared, snapshot, spec: spec.into(), load, _scratch }.into())
        };
        self.host.workers.call(inspect).await
    }

    /// The shards take turns, so that a fork's children start, and are later served, on all cores.
    pub async fn restore_on_next_shard(
        self: &Arc<Self>,
        from: Arc<Restorable>,
        record: SandboxRecord,
    ) -> Result<Arc<SandboxVm>> {
        let shard = &self.shards[self.next_shard.fetch_add(1, Relaxed) % self.shards.len()];
        let this = self.clone();
        let task = shard.spawn(async move { this.restore(&from, &record, None).await });
        AbortOnDropHandle::new(task).await.map_err(|_| Error::stopping())?
    }

    pub async fn restore(
        &self,
        from: &Restorable,
        record: &SandboxRecord,
        replaces: Option<&SandboxVm>,
    ) -> Result<Arc<SandboxVm>> {
        let (recipe, owner) = (&from.spec.recipe, self.tenants.owner(&record.tenant));
        let is_own = from.snapshot.owner.tenant() == owner.tenant();
        if !is_own {
            fetch(&from.snapshot, Need::All).await?;
        }
        let turn = self.capacity.restore_turn().await?;
        let memory = match replaces {
            Some(old) => old.instance.berth()?.memory.lock().clone(),
            None => {
                Some(with_max_wait(self.pools.free_memory(recipe.shape.memory_mib)).await?.into())
            }
        };
        let (berth, agent_timeout) = match from.load.clone() {
            Some(load) => {
                (self.berth_to_load(recipe.shape, load).await?, self.host.agent_timeout())
            }
            None => (self.berth_to_boot(from).await?, BOOT_TIMEOUT),
        };
        *berth.memory.lock() = memory;
        let needs_parent =
            self.snapshots.artifacts.takes_data_of(&owner) || from.snapshot.partial().is_some();
        let (berth, parent) = (Arc::new(berth), from.snapshot.clone());
        let mut bases = Vec::new();
        if is_own && needs_parent {
            let berth = berth.clone();
            let keep_parent =
                move || berth.vm.set_parent(&parent.artifact()).map(|()| parent.as_bases());
            bases = self.host.workers.call(keep_parent).await?;
        }
        let stream = berth.vm.start().await.map_err(|error| match Shortage::of(&error) {
            // After a shortage the host is at fault, and not the snapshot.
            None if from.load.is_some() => Error::Unusable(format!("{error:#}; {DISK_REMEDY}")),
            _ => error.into(),
        })?;
        let instance = Instance::attach(&self.host, berth, record.id, stream, agent_timeout);
        let vm = SandboxVm::with_history(
            instance,
            from.spec.clone(),
            (owner, record.details.env.clone()),
            bases,
        );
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
        if from.load.is_none() && !record.details.volumes.is_empty() {
            vm.instance.mount(to_mounts(0, &record.details.volumes)).await?;
        }
        if let Some(script) = recipe.service.start.as_ref().filter(|_| from.load.is_none()) {
            // The user is after the files, so a server that does not start again is no error.
            drop(vm.instance.start_command(recipe.spawn(script), Default::default()));
        }
        Ok(vm)
    }

    /// A Firecracker that waits for a template can load this snapshot instead, which saves its start.
    async fn berth_to_load(
        &self,
        shape: Shape,
        (program, origin): (Program, Origin),
    ) -> Result<Berth> {
        let host = self.host.clone();
        let can_reuse =
            program.kind == Kind::Firecracker && program.version == host.program().version;
        let Some(mut berth) = can_reuse.then(|| self.pools.blank_berth(shape)).flatten() else {
            return Ok(host
                .prepare_with(program, shape, origin, PromotionSignal::raised())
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

/// This blocks.
fn is_rescued_disk(files: &SnapshotFiles) -> bool {
    files.disk.exists() && !files.manifest.exists() && !files.vm_state.exists()
}

/// Chooses how a snapshot's memory gets into its VMs. Also returns the folder of any files that it
/// has made for that. This blocks.
///
/// VMs that share a snapshot map its file, since they then share its clean pages and one read of
/// it. For a single VM, copying the working set is faster than faulting it in.
fn origin(
    host: &Host,
    files: &Arc<SnapshotFiles>,
    spec: &VmSpec,
    is_shared: bool,
) -> anyhow::Result<(Origin, Option<TempDir>)> {
    let files = &match spec.platform.has_volume_drives() {
        true => files.clone(),
        false => SnapshotFiles { volumes: Vec::new(), ..SnapshotFiles::clone(files) }.into(),
    };
    if is_shared && host.choice.kind == Kind::Qemu {
        let _room = host.space.reserve(files.vm_state.metadata()?.len())?;
        let scratch = host.store.scratch("fork")?;
        let SnapshotFiles { memory, vm_state, .. } = SnapshotFiles::in_folder(scratch.path());
        split_qemu_state(&files.vm_state, spec.recipe.shape.memory_mib, &memory, &vm_state)?;
        let split = SnapshotFiles { memory, vm_state, ..SnapshotFiles::clone(files) };
        return Ok((Origin::Restore(split.into(), Memory::File), Some(scratch)));
    }
    WorkingSet::read_ahead(files);
    let memory = match host.is_paged() && !is_shared && files.working_set.exists() {
        true => Memory::Userfaultfd(Paging::PrefetchOnce),
        false => Memory::File,
    };
    Ok((Origin::Restore(files.clone(), memory), None))
}

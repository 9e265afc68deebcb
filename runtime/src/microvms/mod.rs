//! The lifecycle's [`Vms`], implemented with real microVMs.

mod from_template;
mod restore;
mod sandbox_vm;
mod take_snapshot;
mod volume_drives;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use kindling_gateway::Scope;
use kindling_model::{SandboxId, Size, SnapshotId, State, VolumeMount};
use kindling_vmm::{Shape, Vm, rescued_name};
use tokio::runtime::Handle;

use self::restore::{Restorable, Restorer};
pub use self::sandbox_vm::SandboxVm;
use self::take_snapshot::SnapshotWriter;
pub(crate) use self::volume_drives::{VolumeDrives, to_mounts};
use crate::capacity::Capacity;
use crate::catalog::{Catalog, TemplatePool, archive};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::journal::{Env, SandboxRecord};
use crate::lifecycle::{RestoreKind, Snapshot, StartedVm, Vm as _, Vms, VolumeSource};
use crate::machine::Machine;
use crate::meter::{Meter, Occasion};
use crate::metrics::Phases;
use crate::request::{self, SizeRequest};
use crate::snapshot::{Base, LocalFiles, SnapshotHandle, SnapshotStore, VmSpec, resume_download};
use crate::template::Recipe;
use crate::tenants::{Caller, QuotaReservation, Tenants};
use crate::vm::Instance;
use crate::volume_claims::{Writer, WriterClaim};
use crate::volume_store::VolumeStore;

pub struct MicroVms {
    host: Arc<Host>,
    capacity: Arc<Capacity>,
    catalog: Arc<Catalog>,
    snapshots: Arc<SnapshotStore>,
    writer: SnapshotWriter,
    restorer: Arc<Restorer>,
    pub(crate) drives: VolumeDrives,
    pub(crate) meter: Arc<Meter>,
}

impl MicroVms {
    pub(crate) fn new(
        host: Arc<Host>,
        capacity: Arc<Capacity>,
        catalog: Arc<Catalog>,
        (snapshots, volumes): (Arc<SnapshotStore>, Arc<VolumeStore>),
        tenants: Arc<Tenants>,
        meter: Arc<Meter>,
        shards: &[Handle],
    ) -> Self {
        let writer = SnapshotWriter::new(snapshots.clone(), host.agent_timeout(), shards.len());
        let pools = catalog.pools.clone();
        let restorer = Restorer::new(
            host.clone(),
            capacity.clone(),
            pools,
            snapshots.clone(),
            tenants,
            shards,
        );
        let drives = VolumeDrives {
            volumes,
            snapshots: snapshots.clone(),
            sync_timeout: 2 * host.agent_timeout(),
        };
        Self { host, capacity, catalog, snapshots, writer, restorer, drives, meter }
    }

    /// Takes over a VM of the last daemon's, on the shard that has been entered. This blocks.
    pub(crate) fn adopt(
        &self,
        vm: Vm,
        record: &SandboxRecord,
        owner: Caller,
    ) -> anyhow::Result<Arc<SandboxVm>> {
        let read = || anyhow::Ok((VmSpec::read(&vm.manifest())?, self.adopt_parent(&vm, &owner)?));
        let (spec, bases) =
            read().inspect_err(|_| vm.rescue_disks(self.host.store.snapshots_dir()))?;
        let berth = self.host.workers.defer(Machine::new(vm));
        *berth.memory.lock() =
            self.capacity.spare_memory(record.details.size.memory_mib).map(Arc::new);
        let instance = Instance::adopt(&self.host, berth.into(), record.id);
        Ok(SandboxVm::with_history(
            instance,
            spec.into(),
            (owner, record.details.env.clone()),
            bases,
        ))
    }

    /// This blocks.
    fn adopt_parent(&self, vm: &Vm, owner: &Caller) -> anyhow::Result<Vec<Base>> {
        let id = vm.parent().filter(|id| self.host.store.snapshot_dir(id).exists());
        let Some(id) = id.and_then(|id| id.parse().ok()) else { return Ok(Vec::new()) };
        // The adoption of the records decides whether it stays kept.
        let parent = LocalFiles::hold(&self.stored_snapshot(id, owner));
        resume_download(&parent).map(|()| parent.as_bases())
    }
}

#[async_trait]
impl Vms for MicroVms {
    type Vm = SandboxVm;
    type Snapshot = SnapshotHandle;
    type Template = Arc<TemplatePool>;
    type Restorable = Arc<Restorable>;

    async fn find_template(
        &self,
        caller: &Caller,
        name: &str,
        size: SizeRequest,
    ) -> Result<(Arc<TemplatePool>, Size)> {
        let mut pool = match self.catalog.find_pool(caller, name) {
            Ok(pool) => pool,
            Err(_) => Box::pin(archive::open_pool(&self.catalog, caller, name)).await?,
        };
        if size != SizeRequest::default() {
            pool = Box::pin(self.catalog.sizes.find_or_make(caller, pool, size)).await?;
        }
        let size = pool.size;
        Ok((pool, size))
    }

    fn reserve_quota(&self, owner: &Caller, size: Size) -> Result<QuotaReservation> {
        self.host.space.check()?;
        self.catalog.sizes.reserve_quota(owner, size)
    }

    async fn start(
        &self,
        pool: &Arc<TemplatePool>,
        owner: &Caller,
        env: Vec<(String, String)>,
        phases: &mut Phases,
    ) -> Result<StartedVm<SandboxVm>> {
        let (instance, source) =
            from_template::start(pool, &self.capacity, &self.catalog.pools, phases).await?;
        Ok(StartedVm {
            id: instance.id,
            source,
            vm: SandboxVm::new(instance, pool.spec.clone(), owner.clone(), Env::Clear(env)),
        })
    }

    async fn snapshot(
        &self,
        vm: &Arc<SandboxVm>,
        resume: bool,
    ) -> Result<(Arc<SnapshotHandle>, Duration)> {
        self.writer.take(vm, resume).await
    }

    async fn snapshot_disks(&self, vm: &Arc<SandboxVm>) -> Result<Arc<SnapshotHandle>> {
        self.writer.take_disks(vm).await
    }

    fn stored_snapshot(&self, id: SnapshotId, owner: &Caller) -> Arc<SnapshotHandle> {
        let snapshot = self.snapshots.handle(id, owner);
        snapshot.set_kept(true);
        snapshot
    }

    async fn rescued_disk(&self, vm: &SandboxVm) -> Option<Arc<SnapshotHandle>> {
        vm.gone().await;
        let bases = std::mem::take(&mut *vm.bases.lock());
        let id = rescued_name(vm.jail_id()).parse().ok().filter(|_| vm.instance.rescued.claim())?;
        let (snapshots, owner) = (self.snapshots.clone(), vm.owner.clone());
        let disk = self.host.workers.call(move || Ok(snapshots.handle(id, &owner))).await.ok()?;
        disk.set_kept(disk.is_local());
        *disk.bases.lock() = bases.iter().filter_map(Base::resolve).collect();
        self.snapshots.artifacts.note_work();
        disk.is_local().then_some(disk)
    }

    async fn sync_disks(&self, vm: &SandboxVm) -> Result<()> {
        let berth = vm.instance.berth()?;
        self.host.workers.call(move || berth.vm.sync_disks()).await
    }

    fn check_volumes(&self, owner: &Caller, mounts: &[VolumeMount]) -> Result<Vec<SandboxId>> {
        let mut writers = Vec::new();
        for mount in mounts {
            let volume = self.drives.volumes.find_own(owner, &mount.name)?;
            match mount.read_only {
                true => writers.extend(volume.attached_to()),
                false => volume.check_no_writer()?,
            }
        }
        writers.dedup();
        Ok(writers)
    }

    async fn attach_volumes(
        &self,
        vm: &SandboxVm,
        record: &mut SandboxRecord,
        mounts: &[VolumeMount],
    ) -> Result<Vec<WriterClaim>> {
        self.drives.attach(vm, record, mounts).await
    }

    fn claim_volumes(&self, record: &SandboxRecord) -> Vec<WriterClaim> {
        let written = self.drives.written_by(record).into_iter();
        written
            .filter_map(|(_, volume)| {
                WriterClaim::try_new(&volume.writer, Writer::Sandbox(record.id))
            })
            .collect()
    }

    async fn save_volumes(
        &self,
        record: &SandboxRecord,
        from: VolumeSource<'_, Self>,
    ) -> Result<()> {
        let written = self.drives.written_by(record);
        match from {
            VolumeSource::Running(vm) => self.drives.save_from_vm(vm, written, false).await,
            VolumeSource::Ending(vm) => self.drives.save_from_vm(vm, written, true).await,
            VolumeSource::Snapshot(snapshot) => {
                self.drives.save_from_snapshot(snapshot, written).await
            }
        }
    }

    async fn inspect(
        &self,
        snapshot: &Arc<SnapshotHandle>,
        kind: RestoreKind,
        template: &str,
        Size { vcpus, memory_mib, .. }: Size,
    ) -> Result<Arc<Restorable>> {
        let fallback = (kind == RestoreKind::DiskOnly).then(|| {
            let (shape, pool) =
                (Shape { vcpus, memory_mib }, self.catalog.find_pool(&snapshot.owner, template));
            pool.map_or_else(
                |_| Recipe::empty(shape),
                |pool| Recipe { shape, ..pool.recipe.clone() },
            )
        });
        self.restorer.inspect(snapshot, kind, fallback).await
    }

    async fn restore(
        &self,
        from: &Arc<Restorable>,
        record: &SandboxRecord,
        replaces: Option<&SandboxVm>,
    ) -> Result<Arc<SandboxVm>> {
        match from.is_shared {
            true => self.restorer.restore_on_next_shard(from.clone(), record.clone()).await,
            false => self.restorer.restore(from, record, replaces).await,
        }
    }

    fn observe(
        &self,
        owner: &Caller,
        record: &SandboxRecord,
        state: State,
        vm: Option<&SandboxVm>,
        occasion: Occasion,
    ) {
        self.meter.observe(owner, record, state, vm.map(|it| &it.instance), occasion);
    }

    async fn flush_usage(&self) {
        const LONGEST_WAIT: std::time::Duration = std::time::Duration::from_secs(1);
        let _ = tokio::time::timeout(LONGEST_WAIT, self.meter.flush()).await;
    }

    fn check_secrets(&self, caller: &Caller, names: &[String]) -> Result<()> {
        request::check_secrets(self.host.gateway.vault(), caller, names)
    }

    async fn copy_secrets(&self, parent: &SandboxRecord, children: &[SandboxId]) -> Result<()> {
        let (vault, most) = (self.host.gateway.vault(), self.host.config.limits.secrets);
        let more = children.len() * vault.count(&scope(parent.id));
        if more > 0 && vault.list(Some(parent.tenant.as_str())).len() + more > most {
            return Err(Error::Limit(format!(
                "the children need {more} more secrets, and limits.secrets is {most}"
            )));
        }
        for child in children {
            vault.copy(&scope(parent.id), &scope(*child)).await?;
        }
        Ok(())
    }

    async fn delete_secrets(&self, sandbox: SandboxId) -> Result<()> {
        let (vault, scope) = (self.host.gateway.vault(), scope(sandbox));
        if vault.has(&scope, None) {
            vault.delete(scope, None).await?;
        }
        Ok(())
    }
}

fn scope(sandbox: SandboxId) -> Scope {
    Scope::Sandbox(sandbox.to_string())
}

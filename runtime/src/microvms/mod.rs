//! The lifecycle's [`Vms`], implemented with real microVMs.

mod from_template;
mod restore;
mod sandbox_vm;
mod take_snapshot;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use kindling_gateway::Scope;
use kindling_model::{SandboxId, Size, SnapshotId};
use kindling_vmm::Vm;
use tokio::runtime::Handle;

use self::restore::{Restorable, Restorer};
pub use self::sandbox_vm::SandboxVm;
use self::take_snapshot::SnapshotWriter;
use crate::capacity::Capacity;
use crate::catalog::{Catalog, TemplatePool};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::journal::SandboxRecord;
use crate::lifecycle::{RestoreKind, Snapshot, StartedVm, Vms};
use crate::machine::Machine;
use crate::metrics::Phases;
use crate::request::{self, SizeRequest};
use crate::snapshot::{SnapshotHandle, SnapshotStore, VmSpec};
use crate::tenants::{Caller, QuotaReservation};
use crate::vm::Instance;

pub struct MicroVms {
    host: Arc<Host>,
    capacity: Arc<Capacity>,
    catalog: Arc<Catalog>,
    snapshots: Arc<SnapshotStore>,
    writer: SnapshotWriter,
    restorer: Arc<Restorer>,
}

impl MicroVms {
    pub(crate) fn new(
        host: Arc<Host>,
        capacity: Arc<Capacity>,
        catalog: Arc<Catalog>,
        snapshots: Arc<SnapshotStore>,
        shards: &[Handle],
    ) -> Self {
        let writer = SnapshotWriter::new(snapshots.clone(), host.agent_timeout(), shards.len());
        let pools = catalog.pools.clone();
        let restorer = Restorer::new(host.clone(), capacity.clone(), pools, shards);
        Self { host, capacity, catalog, snapshots, writer, restorer }
    }

    /// Takes over a VM of the last daemon's, on the shard that has been entered. This blocks.
    pub(crate) fn adopt(&self, vm: Vm, record: &SandboxRecord) -> anyhow::Result<Arc<SandboxVm>> {
        let spec = VmSpec::read(&vm.manifest()).inspect_err(|_| vm.keep(false))?;
        let berth = self.host.workers.defer(Machine::new(vm));
        *berth.memory.lock() =
            self.capacity.spare_memory(record.details.size.memory_mib).map(Arc::new);
        let instance = Instance::adopt(&self.host, berth.into(), record.id);
        Ok(SandboxVm::with_history(instance, spec.into(), record.details.env.clone()))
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
        let mut pool = self.catalog.find_pool(caller, name)?;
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
        env: Vec<(String, String)>,
        phases: &mut Phases,
    ) -> Result<StartedVm<SandboxVm>> {
        let (instance, source) =
            from_template::start(pool, &self.capacity, &self.catalog.pools, phases).await?;
        Ok(StartedVm {
            id: instance.id,
            source,
            vm: SandboxVm::new(instance, pool.spec.clone(), env),
        })
    }

    async fn snapshot(
        &self,
        vm: &Arc<SandboxVm>,
        resume: bool,
    ) -> Result<(Arc<SnapshotHandle>, Duration)> {
        self.writer.take(vm, resume).await
    }

    fn stored_snapshot(&self, id: SnapshotId) -> Arc<SnapshotHandle> {
        let snapshot = self.snapshots.handle(id);
        snapshot.set_kept(true);
        snapshot
    }

    async fn inspect(
        &self,
        snapshot: &Arc<SnapshotHandle>,
        kind: RestoreKind,
    ) -> Result<Arc<Restorable>> {
        self.restorer.inspect(snapshot.clone(), kind).await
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

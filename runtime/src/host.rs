//! What it takes to make a VM on this host: the store, the network slots, the gateway and the VMM.
//! It knows nothing about sandboxes, pools or quotas.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Result, ensure};
use kindling_gateway::Gateway;
use kindling_netfast::Slots;
use kindling_pool::PromotionSignal;
use kindling_snapfs::pages::Paging;
use kindling_snapfs::{Snapshot, Store};
use kindling_vmm::{
    DiskLimits, Hypervisor, Kind, Memory, Origin, Priority, Program, Shape, Vm, VmmChoice,
};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio_util::sync::CancellationToken;

use crate::config::{Config, MAX_VMS, MemoryBackend};
use crate::journal::{Contents, SqliteJournal};
use crate::machine::{Berth, Machine};
use crate::store::{StoreGuard, StoreSpace};
use crate::workers::Workers;

/// Enough for the most sandboxes, pooled VMs, berths and spare slots at once.
const UIDS: u32 = 4 * MAX_VMS as u32;

/// What the last daemon left. Dropping it leaves its VMs running.
pub struct RecoveredState {
    pub(crate) journal: SqliteJournal,
    pub(crate) contents: Contents,
    /// By the id of the jail.
    pub(crate) vms: HashMap<String, Result<Vm>>,
}

pub struct Host {
    pub config: Arc<Config>,
    /// The program that is PID 1 in every guest.
    pub(crate) agent: &'static [u8],
    pub(crate) choice: VmmChoice,
    pub(crate) cpu: String,
    pub(crate) hypervisor: Hypervisor,
    pub(crate) slots: Slots,
    pub gateway: Arc<Gateway>,
    pub workers: Arc<Workers>,
    pub store: Arc<Store>,
    pub space: Arc<StoreSpace>,
    pub(crate) store_guard: Arc<StoreGuard>,
    /// Cancelling it ends every VM that is not kept for the next daemon.
    pub closing: CancellationToken,
    /// Set when a VM fails, so that housekeeping looks for dead VMs in the pools.
    pub(crate) has_failed_vm: AtomicBool,
}

/// Lets this process have as many descriptors as it may.
pub fn raise_file_limit() -> Result<()> {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    Ok(setrlimit(Resource::Nofile, files)?)
}

impl Host {
    /// Takes over a store, and ends the VMs in it that belong to no sandbox. This blocks.
    pub fn open(
        store: Store,
        config: Config,
        agent: &'static [u8],
    ) -> Result<(Arc<Self>, RecoveredState)> {
        config.check()?;
        let is_restoring = store.state().unfinished_restore().exists();
        ensure!(!is_restoring, "a restore was interrupted; run `kindling restore` again");
        // Each VM holds about ten descriptors.
        raise_file_limit()?;

        let choice = VmmChoice::new(config.vmm.kind());
        let program = Program::find(choice.kind, &store.vmm_dir())?;
        let (journal, contents) = SqliteJournal::open(&store.state().journal())?;
        let persistent = contents.sandboxes.iter().filter(|it| it.details.is_kept());
        let wanted = persistent.filter_map(|it| it.status.state.jail()).collect();
        let disk_limits = DiskLimits {
            bytes: u64::from(config.limits.disk_mib_per_s) << 20,
            operations: config.limits.disk_operations_per_s.into(),
        };
        let (hypervisor, survivors) = Hypervisor::new(program, &store, disk_limits, &wanted)?;
        let slots = Slots::new(config.first_uid.get()..config.first_uid.get() + UIDS);
        let vms =
            survivors.into_iter().map(|it| (it.jail_id.clone(), hypervisor.adopt(it, &slots)));
        let recovered = RecoveredState { vms: vms.collect(), journal, contents };
        store.clear_shared()?;
        store.remove_old_versions()?;
        let space = Arc::new(StoreSpace::new(store.state(), config.limits.store_reserve_mib)?);
        let host = Self {
            cpu: kindling_vmm::cpu_model(),
            gateway: Gateway::start(store.state(), &config.gateway)?.into(),
            workers: Workers::new()?.into(),
            store_guard: StoreGuard::start(space.clone())?,
            closing: CancellationToken::new(),
            has_failed_vm: false.into(),
            config: config.into(),
            store: store.into(),
            agent,
            choice,
            hypervisor,
            slots,
            space,
        };
        Ok((host.into(), recovered))
    }

    pub fn program(&self) -> &Program {
        self.hypervisor.program()
    }

    /// Ends every VM that is not kept, and waits for the teardowns.
    pub async fn close(&self) {
        self.closing.cancel();
        self.workers.finish().await;
        self.gateway.audit().flush().await;
        self.hypervisor.close();
    }

    /// Whether restored guests get their memory through userfaultfd.
    pub(crate) fn is_paged(&self) -> bool {
        self.choice.kind == Kind::Firecracker && self.config.memory == MemoryBackend::Uffd
    }

    pub(crate) fn agent_timeout(&self) -> Duration {
        Duration::from_secs(self.config.agent_timeout_s.get().into())
    }

    /// A berth for restoring a template's snapshot.
    pub(crate) async fn berth(
        self: &Arc<Self>,
        shape: Shape,
        snapshot: &Arc<Snapshot>,
        promotion: PromotionSignal,
    ) -> Result<Berth> {
        let memory =
            if self.is_paged() { Memory::Userfaultfd(Paging::Prefetch) } else { Memory::File };
        let origin = Origin::Restore(snapshot.clone(), memory);
        self.prepare_with(self.program().clone(), shape, origin, promotion).await
    }

    /// A berth that somebody is waiting for.
    pub(crate) async fn prepare(self: &Arc<Self>, shape: Shape, origin: Origin) -> Result<Berth> {
        self.prepare_with(self.program().clone(), shape, origin, PromotionSignal::raised()).await
    }

    pub(crate) async fn prepare_with(
        self: &Arc<Self>,
        program: Program,
        shape: Shape,
        origin: Origin,
        promotion: PromotionSignal,
    ) -> Result<Berth> {
        let priority = if promotion.is_raised() { Priority::Normal } else { Priority::Background };
        let this = self.clone();
        let job = move || {
            ensure!(!this.closing.is_cancelled(), "the daemon is stopping");
            this.space.check_room(0)?;
            let (slot, is_urgent) = (this.slots.take()?, || promotion.is_raised());
            this.hypervisor.prepare(&program, slot, shape, &origin, &is_urgent).map(Machine::new)
        };
        self.workers.run(priority, job).await
    }
}

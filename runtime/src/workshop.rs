//! All that it takes to make a VM on this host: the store, the slots, the gateway and the VMM.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use kindling_gateway::Gateway;
use kindling_netfast::Slots;
use kindling_pool::PromotionSignal;
use kindling_snapfs::pages::Paging;
use kindling_snapfs::{Snapshot, Store};
use kindling_vmm::{Choice, Hypervisor, Kind, Memory, Origin, Priority, Program, Shape, Vm};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::config::MAX_VMS;
use crate::journal::{Contents, Journal};
use crate::metrics::Metrics;
use crate::workers::{Deferred, Workers};
use crate::{Config, Error, MemoryBackend};

/// Room for the most sandboxes, pooled VMs, berths and spare slots at once.
const UIDS: u32 = 4 * MAX_VMS as u32;

/// A VM, with its share of the host's memory, which is given back only once the VM is gone.
pub struct Machine {
    pub vm: Vm,
    pub memory: Mutex<Option<OwnedSemaphorePermit>>,
    /// Cancelled when all that is given back.
    pub gone: CancellationToken,
    _last: DropGuard,
}

impl Machine {
    pub fn new(vm: Vm) -> Self {
        let gone = CancellationToken::new();
        Self { vm, memory: Mutex::default(), _last: gone.clone().drop_guard(), gone }
    }
}

/// What the last daemon left. Its VMs, which are by jail, go on if this is dropped.
#[derive(Default)]
pub struct Estate {
    pub contents: Contents,
    pub vms: HashMap<String, Result<Vm>>,
}

/// A jail whose VMM waits to be started.
pub type Berth = Deferred<Machine>;

pub struct Promise(Arc<Workshop>, u64);

impl Drop for Promise {
    fn drop(&mut self) {
        self.0.promised_bytes.fetch_sub(self.1, Relaxed);
    }
}

pub struct Workshop {
    pub(crate) config: Config,
    /// The program that is PID 1 in every guest.
    pub(crate) agent: &'static [u8],
    pub(crate) choice: Choice,
    pub(crate) hypervisor: Hypervisor,
    pub(crate) slots: Slots,
    pub(crate) gateway: Gateway,
    pub(crate) workers: Workers,
    pub(crate) store: Store,
    pub(crate) journal: Journal,
    pub(crate) estate: Mutex<Estate>,
    /// Ends every VM that is not kept for the next daemon.
    pub(crate) closing: CancellationToken,
    /// Set when a VM fails, so that housekeeping looks for dead ones in the pools.
    pub(crate) casualty: AtomicBool,
    pub(crate) metrics: Metrics,
    store_free_mib: AtomicU64,
    /// What the snapshots that are being written may yet take.
    promised_bytes: AtomicU64,
    pub(crate) store_size_bytes: AtomicU64,
}

impl Workshop {
    /// Takes over a store, and clears away the VMs that are no sandbox's. This blocks.
    pub fn open(store: Store, config: Config, agent: &'static [u8]) -> Result<Arc<Self>> {
        config.check()?;
        // Each VM holds about ten descriptors.
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        setrlimit(Resource::Nofile, files)?;

        let choice = Choice::new(config.vmm.kind());
        let program = Program::find(choice.kind, &store.vmm_dir())?;
        let (journal, contents) = Journal::open(&store.state().journal())?;
        let lasting = contents.sandboxes.iter().filter(|it| !it.details.is_disposable);
        let wanted = lasting.filter_map(|it| it.details.jail.as_deref()).collect();
        let (hypervisor, survivors) = Hypervisor::new(program, store.jails_dir(), &wanted)?;
        let slots = Slots::new(config.first_uid.get()..config.first_uid.get() + UIDS);
        let vms =
            survivors.into_iter().map(|it| (it.jail_id.clone(), hypervisor.adopt(it, &slots)));
        let estate = Estate { vms: vms.collect(), contents }.into();
        store.clear_shared()?;
        store.collect()?;
        Ok(Arc::new(Self {
            slots,
            journal,
            estate,
            gateway: Gateway::start(store.state(), &config.gateway)?,
            workers: Workers::new()?,
            closing: CancellationToken::new(),
            metrics: Metrics::default(),
            casualty: AtomicBool::new(false),
            store_free_mib: AtomicU64::new(store.state().free_bytes()? >> 20),
            promised_bytes: AtomicU64::new(0),
            store_size_bytes: AtomicU64::new(store.state().size_bytes()?),
            config,
            agent,
            choice,
            hypervisor,
            store,
        }))
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn program(&self) -> &Program {
        self.hypervisor.program()
    }

    /// Ends every VM that is not kept, and waits until all that they held is given back.
    pub async fn close(&self) {
        self.closing.cancel();
        self.workers.finish().await;
        self.gateway.audit().flush().await;
        self.hypervisor.close();
    }

    pub(crate) fn is_paged(&self) -> bool {
        self.choice.kind == Kind::Firecracker && self.config.memory == MemoryBackend::Uffd
    }

    pub(crate) fn agent_timeout(&self) -> Duration {
        Duration::from_secs(self.config.agent_timeout_s.get().into())
    }

    pub(crate) async fn berth(
        self: &Arc<Self>,
        shape: Shape,
        snapshot: &Arc<Snapshot>,
        promotion: PromotionSignal,
    ) -> crate::Result<Berth> {
        let memory =
            if self.is_paged() { Memory::Userfaultfd(Paging::Prefetch) } else { Memory::File };
        Ok(self.prepare(shape, Origin::Restore(snapshot.clone(), memory), promotion).await?)
    }

    pub(crate) async fn prepare(
        self: &Arc<Self>,
        shape: Shape,
        origin: Origin,
        promotion: PromotionSignal,
    ) -> Result<Berth> {
        self.prepare_with(self.program().clone(), shape, origin, promotion).await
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
            this.check_room(0)?;
            let is_urgent = || promotion.is_raised();
            let vm = this.hypervisor.prepare(
                &program,
                this.slots.take()?,
                shape,
                &origin,
                &is_urgent,
            )?;
            Ok(Machine::new(vm))
        };
        self.workers.run(priority, job).await
    }

    /// This blocks. [`Self::check_store`] goes by the last measure, and does not.
    pub(crate) fn measure_store(&self) -> Result<()> {
        self.store_free_mib.store(self.store.state().free_bytes()? >> 20, Relaxed);
        self.store_size_bytes.store(self.store.state().size_bytes()?, Relaxed);
        Ok(())
    }

    pub(crate) fn store_free_mib(&self) -> u64 {
        self.store_free_mib.load(Relaxed)
    }

    /// Whether a file that is being written to the store may be this long.
    pub(crate) fn check_blob(&self, len: u64) -> crate::Result<()> {
        let most = self.config.limits.upload_mib;
        if len > u64::from(most) << 20 {
            return Err(Error::Invalid(format!(
                "it is over {most} MiB, which is limits.upload_mib"
            )));
        }
        self.check_store()
    }

    /// All caches together take no more than the store has free. This blocks.
    pub(crate) fn trim_cache(&self, tenant: &str) -> Result<()> {
        self.store.cache(tenant).trim(u64::from(self.config.limits.build_cache_mib) << 20);
        self.measure_store()?;
        self.store.trim_caches(self.store_free_mib() << 20);
        Ok(())
    }

    /// Whether `bytes` fit above the reserve. This blocks.
    pub(crate) fn check_room(&self, bytes: u64) -> crate::Result<()> {
        self.measure_store()?;
        self.check_free(bytes.div_ceil(1 << 20))
    }

    /// Like [`Self::check_room`], and nobody else is promised that room meanwhile.
    pub(crate) fn promise_room(self: Arc<Self>, bytes: u64) -> crate::Result<Promise> {
        let all = bytes + self.promised_bytes.fetch_add(bytes, Relaxed);
        let promise = Promise(self, bytes);
        promise.0.check_room(all).map(|()| promise)
    }

    pub(crate) fn check_store(&self) -> crate::Result<()> {
        self.check_free(0)
    }

    fn check_free(&self, mib: u64) -> crate::Result<()> {
        let (free, reserve) = (self.store_free_mib(), self.config.limits.store_reserve_mib);
        if free >= u64::from(reserve) + mib {
            return Ok(());
        }
        let needs = if mib > 0 { format!(", this may take {mib}") } else { String::new() };
        Err(Error::StoreFull(format!(
            "the store is full: {free} MiB are free{needs}, and limits.store_reserve_mib keeps \
             {reserve}; delete sandboxes or checkpoints, or see `kindling store`"
        )))
    }
}

//! The daemon's shared state: its start, its housekeeping and its end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use dashmap::DashMap;
use kindling_keys::random;
use kindling_model::{Capacity, DEFAULT_TEMPLATE, Slots, State, Status, Tenant};
use kindling_snapfs::write_private;
use kindling_vmm::Priority;
use tokio::sync::Semaphore;
use tokio::time::{MissedTickBehavior, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::admission::Admission;
use crate::builds::Builds;
use crate::catalog::Catalog;
use crate::events::Events;
use crate::metrics::Stored;
use crate::sandbox::{Entry, Shelf};
use crate::sizes::split_name;
use crate::vm::Instance;
use crate::{Caller, Config, Error, Result, Shards, Tenants, Workshop, template};

/// For `base`, if nothing sets it. Other templates have no pool unless asked.
const DEFAULT_POOL_SIZE: usize = 4;

const HOUSEKEEPING: Duration = Duration::from_secs(1);

/// How long a stop waits for operations under way. The next daemon sorts out any that it cuts off.
const LAST_OPERATIONS: Duration = Duration::from_secs(60);

pub struct Runtime {
    pub tenants: Tenants,
    pub(crate) workshop: Arc<Workshop>,
    pub(crate) admission: Admission,
    pub(crate) catalog: Catalog,
    pub(crate) builds: Builds,
    pub(crate) directory: DashMap<String, Arc<Entry>>,
    pub(crate) shelf: Shelf,
    pub(crate) events: Events,
    /// For writing snapshots, and for walking through the store.
    pub(crate) snapshot_turns: Semaphore,
    pub(crate) survey_turns: Semaphore,
    pub(crate) is_draining: AtomicBool,
    /// From then on no operation begins.
    pub(crate) stopping: CancellationToken,
    operations: TaskTracker,
    shards: usize,
    pub(crate) cpu: String,
}

impl Runtime {
    /// Adopts the last daemon's sandboxes, loads the templates, and starts to fill the pools. It
    /// blocks at times, so it is not for a shard.
    pub async fn start(workshop: Arc<Workshop>, shards: &Shards) -> anyhow::Result<Arc<Self>> {
        let (config, count) = (&workshop.config, shards.handles().len());
        let estate = std::mem::take(&mut *workshop.estate.lock());
        let stored = workshop.store.template_names()?.into_iter();
        let (other_sizes, names): (Vec<_>, Vec<_>) =
            stored.partition(|it| split_name(it).1.is_some());
        ensure!(!names.is_empty(), "the store holds no template; run `kindling setup`");
        for name in config.pools.keys() {
            let (template, size) = split_name(name);
            ensure!(
                names.contains(&template.into()),
                "a pool is set for {name:?}, which is no template"
            );
            size.unwrap_or_default()
                .check(&config.limits)
                .with_context(|| format!("the pool {name:?}"))?;
        }
        let mut sizes = BTreeMap::from([(DEFAULT_TEMPLATE.to_owned(), DEFAULT_POOL_SIZE)]);
        sizes.extend(estate.contents.pools.iter().cloned().chain(config.pools.clone()));
        let runtime = Arc::new(Self {
            tenants: Tenants::open(&workshop.store.state().tenants(), config.quota)?,
            admission: Admission::new(&config.limits, count),
            directory: DashMap::new(),
            shards: count,
            cpu: kindling_vmm::cpu_model(),
            catalog: Catalog::new(shards.handles(), sizes, &config.limits),
            builds: Builds::new(&config.limits),
            shelf: Shelf::default(),
            events: Events::new(),
            snapshot_turns: Semaphore::new(2 * count),
            survey_turns: Semaphore::new(2 * count),
            is_draining: false.into(),
            stopping: CancellationToken::new(),
            operations: TaskTracker::new(),
            workshop,
        });
        runtime.adopt(estate, shards)?;
        for name in other_sizes {
            if let Err(error) = runtime.load_size(&name) {
                tracing::warn!("cannot load {name}: {error:#}");
            }
        }
        for name in names {
            let served = runtime.serve_template(&name, shards).await;
            match served.with_context(|| format!("cannot load the template {name}")) {
                Err(error) if name != DEFAULT_TEMPLATE => tracing::warn!("{error:#}"),
                result => result?,
            }
        }
        shards.handles()[0].spawn(runtime.clone().keep_house());
        for scope in runtime.vault().scopes() {
            runtime.drop_if_orphaned(scope).await?;
        }
        Ok(runtime)
    }

    /// Only the default template is waited for, if its snapshot must be made again.
    async fn serve_template(self: &Arc<Self>, name: &str, shards: &Shards) -> anyhow::Result<()> {
        let version = self.workshop.store.template(name).context("it does not exist")?;
        if name == DEFAULT_TEMPLATE || template::is_current(&self.workshop, &version)? {
            return self.install(name, template::load(&self.workshop, name).await?);
        }
        self.list(
            name,
            &version,
            Err(Error::Busy(format!("the snapshot of {name} is being made again"))),
        )?;
        shards.handles()[0].spawn(self.clone().refresh(name.into()));
        Ok(())
    }

    async fn keep_house(self: Arc<Self>) {
        let mut ticks = tokio::time::interval(HOUSEKEEPING);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut complaint = None;
        while self.workshop.closing.run_until_cancelled(ticks.tick()).await.is_some() {
            let casualty = self.workshop.casualty.swap(false, Relaxed);
            for supply in self.catalog.supplies() {
                supply.berths.retain(|berth| !berth.vm.is_lost());
                if casualty {
                    supply.vms.retain(Instance::is_alive);
                }
            }
            self.forget_failures(self.config().limits.sandboxes);
            self.expire_checkpoints();
            self.catalog
                .sizes
                .evict_unused_for(Duration::from_secs(self.config().limits.size_idle_s.into()));
            let workshop = self.workshop.clone();
            let chores = move || {
                workshop.measure_store()?;
                workshop.slots.keep_spare(workshop.config.spare_slots)
            };
            let error = self.workshop.workers.run(Priority::Background, chores).await.err();
            let error = error.map(|error| format!("{error:#}"));
            if let Some(error) = error.as_ref().filter(|_| error != complaint) {
                tracing::warn!("{error}");
            }
            complaint = error;
        }
    }

    /// Begins an operation, which runs to its end whether or not the future is waited for.
    pub(crate) fn operate<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        name: &'static str,
        operation: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let (workshop, stopping) = (self.workshop.clone(), self.stopping.clone());
        let task = self.operations.spawn(async move {
            let began = Instant::now();
            let outcome =
                if stopping.is_cancelled() { Err(Error::stopping()) } else { operation.await };
            let code = outcome.as_ref().map_or_else(Error::code, |_| "ok");
            workshop.metrics.note_operation(name, code, began.elapsed());
            outcome
        });
        async { task.await.map_err(|error| Error::Host(error.to_string()))? }
    }

    /// Returns once all that the journal was given would survive a crash of the host.
    pub(crate) async fn sync_journal(&self) -> Result<()> {
        let workshop = self.workshop.clone();
        self.workshop.workers.call(move || workshop.journal.sync_now()).await
    }

    /// Leaves the sandboxes' VMs to the next daemon, and ends all others.
    pub async fn stop(&self) {
        self.stopping.cancel();
        for supply in self.catalog.supplies() {
            supply.vms.close();
            supply.berths.close();
        }
        self.operations.close();
        let _ = timeout(LAST_OPERATIONS, self.operations.wait()).await;
        // A delete stops its VM only after its commit.
        let _ = self.workshop.journal.record(crate::journal::Change::Nothing).await;
        self.workshop.close().await;
    }

    /// It is the same for every daemon on this state folder.
    pub fn preview_key(&self) -> anyhow::Result<Vec<u8>> {
        const PREFIX: &str = "hmac-sha256-v1:";
        let path = self.workshop.store.state().preview_key();
        if !path.exists() {
            write_private(&path, &format!("{PREFIX}{}\n", hex::encode(random::<32>())))?;
        }
        let text = std::fs::read_to_string(&path).unwrap_or_default();
        let key = text.trim().strip_prefix(PREFIX).and_then(|key| hex::decode(key).ok());
        key.filter(|key| key.len() == 32).with_context(|| {
            format!("{} is no key; remove it, which ends every preview's link", path.display())
        })
    }

    pub fn config(&self) -> &Config {
        &self.workshop.config
    }

    pub fn status(&self) -> Status {
        let (workshop, slots) = (&self.workshop, self.workshop.slots.counts());
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            vmm: workshop.choice.kind.name().into(),
            vmm_version: workshop.program().version.clone(),
            vmm_reason: workshop.choice.reason.clone(),
            accelerator: workshop.choice.accelerator().into(),
            memory_backend: if workshop.is_paged() { "uffd" } else { "file" }.into(),
            cpu: self.cpu.clone(),
            shards: self.shards,
            capacity: Capacity {
                sandboxes: self.admission.sandboxes(),
                max_sandboxes: self.config().limits.sandboxes,
                memory_mib: self.admission.resident_mib() as u64,
                max_memory_mib: self.admission.memory_mib as u64,
                store_free_mib: workshop.store_free_mib(),
                waiting: self.admission.waiting(),
            },
            slots: Slots { in_use: slots.in_use, free: slots.free },
            drained: self.is_draining.load(Relaxed),
        }
    }

    /// A tenant learns nothing of what the others use.
    pub fn status_for(&self, caller: &Caller) -> Status {
        let host = self.status();
        if caller.is_admin() {
            return host;
        }
        let Tenant { quota, usage, .. } = caller.describe();
        let capacity = Capacity {
            sandboxes: usage.sandboxes as usize,
            max_sandboxes: quota
                .sandboxes
                .map_or(host.capacity.max_sandboxes, |most| most as usize),
            memory_mib: usage.memory_mib,
            max_memory_mib: quota.memory_mib.map_or(host.capacity.max_memory_mib, u64::from),
            store_free_mib: quota.disk_mib.map_or(host.capacity.store_free_mib, |most| {
                u64::from(most).saturating_sub(usage.disk_mib)
            }),
            waiting: 0,
        };
        Status { slots: Slots { in_use: capacity.sandboxes, free: 0 }, capacity, ..host }
    }

    /// In the OpenMetrics text format, which Prometheus reads.
    pub fn metrics(&self) -> String {
        let pages = self.workshop.hypervisor.page_counts();
        self.workshop.metrics.encode(
            &self.status(),
            &self.pools(),
            pages,
            self.workshop.gateway.audit().counts(),
            Stored {
                size_bytes: self.workshop.store_size_bytes.load(Relaxed),
                suspended: self.entries(|entry| entry.state() == State::Suspended).len(),
                checkpoints: self.shelf.matching(|_| true).len(),
            },
        )
    }
}

//! What all pools share: their wanted sizes, their refill tasks, and the host's memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use kindling_model::{PoolName, Size, TemplateKey};
use kindling_pool::Bounds;
use kindling_vmm::Shape;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::template_pool::TemplatePool;
use crate::capacity::Capacity;
use crate::host::Host;
use crate::machine::Berth;
use crate::metrics::Metrics;
use crate::template::Loaded;
use crate::vm::Instance;

/// How long an evicted VM gets to free its memory before another is evicted.
const EVICTION_GAP: Duration = Duration::from_millis(100);

pub struct Pools {
    host: Arc<Host>,
    capacity: Arc<Capacity>,
    metrics: Arc<Metrics>,
    shards: Vec<Handle>,
    /// For VMs, and for berths. At most half of the cores refill at once, so requests find some free.
    refill_turns: [Semaphore; 2],
    wanted_sizes: Mutex<BTreeMap<PoolName, Bounds>>,
    started: Mutex<Vec<Weak<TemplatePool>>>,
}

impl Pools {
    pub(crate) fn new(
        host: Arc<Host>,
        capacity: Arc<Capacity>,
        metrics: Arc<Metrics>,
        shards: &[Handle],
        wanted_sizes: BTreeMap<PoolName, Bounds>,
    ) -> Self {
        Self {
            refill_turns: [(); 2].map(|()| Semaphore::new(shards.len().div_ceil(2))),
            shards: shards.into(),
            wanted_sizes: wanted_sizes.into(),
            started: Mutex::default(),
            host,
            capacity,
            metrics,
        }
    }

    /// The pool is refilled until it is retired. This blocks.
    pub(super) fn start(
        self: &Arc<Self>,
        name: PoolName,
        loaded: Loaded,
    ) -> anyhow::Result<Arc<TemplatePool>> {
        let (host, metrics) = (self.host.clone(), self.metrics.clone());
        let pool = Arc::new(TemplatePool::new(host, metrics, name, loaded, self.shards.len())?);
        // With this lock, no resize falls between reading the size and listing the pool.
        let wanted_sizes = self.wanted_sizes.lock();
        pool.resize(wanted_sizes.get(&pool.name).copied().unwrap_or_default());
        self.started.lock().push(Arc::downgrade(&pool));
        for shard in &self.shards {
            let (this, pool) = (self.clone(), pool.clone());
            shard.spawn(async move { pool.fill(&this.capacity, &this.refill_turns).await });
        }
        Ok(pool)
    }

    /// Those that are not retired: the templates' own by name, and then those of other sizes.
    pub(crate) fn all(&self) -> Vec<Arc<TemplatePool>> {
        let mut started = self.started.lock();
        started.retain(|pool| pool.strong_count() > 0);
        let mut all: Vec<_> = started.iter().filter_map(Weak::upgrade).collect();
        drop(started);
        all.retain(|pool| !pool.is_retired());
        all.sort_by_key(|pool| (pool.name.size.is_some(), pool.name.clone()));
        all
    }

    /// Returns the pool, if its snapshot exists. `record` is called before any later resize.
    pub(super) fn resize<T>(
        &self,
        name: &PoolName,
        bounds: Bounds,
        record: impl FnOnce() -> T,
    ) -> (Option<Arc<TemplatePool>>, T) {
        let mut wanted_sizes = self.wanted_sizes.lock();
        wanted_sizes.insert(name.clone(), bounds);
        let mut pools = self.all();
        pools.retain(|pool| pool.name == *name);
        pools.iter().for_each(|pool| pool.resize(bounds));
        (pools.pop(), record())
    }

    /// Forgets the sizes of all of a template's pools, and returns their names.
    pub(super) fn forget(&self, template: &TemplateKey) -> Vec<PoolName> {
        let mut wanted_sizes = self.wanted_sizes.lock();
        wanted_sizes.extract_if(.., |name, _| name.template == *template).map(|it| it.0).collect()
    }

    /// Those of a template's pools that have been given a size.
    pub(super) fn names_of(&self, template: &TemplateKey) -> Vec<PoolName> {
        self.wanted_sizes.lock().keys().filter(|name| name.template == *template).cloned().collect()
    }

    pub(super) fn is_wanted(&self, name: &PoolName) -> bool {
        self.wanted_sizes.lock().get(name).is_some_and(|bounds| bounds.max > 0)
    }

    /// The other sizes of a template that are to have warm VMs.
    pub(super) fn wanted_other_sizes(&self, template: &TemplateKey) -> Vec<Size> {
        let wanted_sizes = self.wanted_sizes.lock();
        let own = wanted_sizes
            .iter()
            .filter(|(name, bounds)| name.template == *template && bounds.max > 0);
        own.filter_map(|(name, _)| name.size).collect()
    }

    /// Waits for memory for a VM, and evicts pooled VMs until it is there.
    pub async fn free_memory(&self, mib: u32) -> OwnedSemaphorePermit {
        let mut memory = std::pin::pin!(self.capacity.memory(mib));
        loop {
            if let Ok(permit) = timeout(EVICTION_GAP, &mut memory).await {
                return permit;
            }
            drop(self.all().iter().find_map(|pool| pool.take()));
        }
    }

    /// A berth that can load any snapshot of this shape, from any pool.
    pub(crate) fn blank_berth(&self, shape: Shape) -> Option<Berth> {
        self.all()
            .iter()
            .filter(|it| it.recipe.shape == shape)
            .find_map(|it| it.berths.take_blank())
    }

    /// Has dead berths replaced, and dead VMs too if any VM has failed.
    pub(crate) fn replace_dead(&self, has_failed_vm: bool) {
        for pool in self.all() {
            pool.berths.replace_dead();
            if has_failed_vm {
                pool.vms.retain(Instance::is_alive);
            }
        }
    }

    /// Shrinks the pools that have had more VMs than they needed since the last call.
    pub(crate) fn give_up_unused(&self) {
        self.all().iter().for_each(|pool| pool.vms.give_up_unused());
    }

    /// Empties all pools for good, and keeps their snapshots.
    pub(crate) fn close(&self) {
        self.all().iter().for_each(|pool| pool.close());
    }

    /// A shard for tasks that must outlive the thread that starts them.
    pub(super) fn shard(&self) -> &Handle {
        &self.shards[0]
    }
}

//! One template at one size: its warm VMs, its berths, and how both are refilled.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use kindling_model::{PoolDetails, PoolName, Size};
use kindling_pool::{Bounds, Pool, PromotionSignal, Refill};
use kindling_snapfs::TemplateVersion;
use kindling_vmm::{Priority, Shape};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::berths::Berths;
use crate::capacity::Capacity;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::machine::{Berth, MAX_BACKGROUND};
use crate::metrics::Metrics;
use crate::shard;
use crate::snapshot::VmSpec;
use crate::template::{Loaded, Recipe, warm_up};
use crate::vm::Instance;

pub struct TemplatePool {
    pub name: PoolName,
    pub recipe: Recipe,
    pub size: Size,
    pub version: TemplateVersion,
    pub(crate) spec: Arc<VmSpec>,
    pub(crate) vms: Pool<Instance>,
    pub(crate) berths: Berths,
    host: Arc<Host>,
    metrics: Arc<Metrics>,
    is_retired: AtomicBool,
}

impl TemplatePool {
    /// It differs for each snapshot that is built.
    pub fn template_id(&self) -> Option<String> {
        self.spec.template_id.clone()
    }

    /// This blocks.
    pub(crate) fn new(
        host: Arc<Host>,
        metrics: Arc<Metrics>,
        name: PoolName,
        Loaded { recipe, snapshot, version }: Loaded,
        shards: usize,
    ) -> anyhow::Result<Self> {
        let Shape { vcpus, memory_mib } = recipe.shape;
        let disk_mib = (snapshot.disk.metadata()?.len() >> 20).try_into()?;
        Ok(Self {
            size: Size { vcpus, memory_mib, disk_mib },
            spec: VmSpec::read(&snapshot.manifest)?.into(),
            vms: Pool::new(shards, 0).refilling_on_resize(host.config.refills_on_resize),
            berths: Berths::new(host.clone(), recipe.shape, snapshot, shards),
            is_retired: false.into(),
            name,
            recipe,
            version,
            host,
            metrics,
        })
    }

    /// With no pool, a tenant's template keeps no berths, and a resized shared template keeps
    /// one.
    pub(crate) fn resize(&self, bounds: Bounds) {
        let berths = match self.host.config.berths {
            all if bounds.max > 0 => all,
            _ if self.name.template.tenant.is_some() => 0,
            all if self.name.size.is_some() => all.min(1),
            all => all,
        };
        self.vms.resize(bounds);
        self.berths.resize(berths);
    }

    /// Ends the warm VMs and the berths, and stops refilling.
    pub(crate) fn close(&self) {
        self.vms.close();
        self.berths.close();
    }

    /// Closes the pool. Its snapshot is deleted once no create is using it.
    pub(crate) fn retire(&self) {
        self.is_retired.store(true, Relaxed);
        self.close();
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }

    /// Takes a warm VM from this shard, or else from another. Dead VMs are skipped.
    pub(crate) fn take(&self) -> Option<Instance> {
        std::iter::from_fn(|| self.vms.take(shard::current())).find(Instance::is_alive)
    }

    /// Returns before the agent has answered.
    pub(crate) async fn restore(
        &self,
        berth: Berth,
        memory: OwnedSemaphorePermit,
    ) -> Result<Instance> {
        *berth.memory.lock() = Some(memory.into());
        berth.vm.set_priority(Priority::Normal);
        Instance::launch(&self.host, berth.into(), self.host.agent_timeout()).await
    }

    /// Keeps this shard's lane of both pools full, until they close.
    pub(crate) async fn fill(&self, capacity: &Capacity, [vm_turns, berth_turns]: &[Semaphore; 2]) {
        let lane = shard::current();
        let vms = self.vms.fill(lane, vm_turns, async |promotion| {
            match capacity.spare_memory(self.recipe.shape.memory_mib) {
                Some(memory) => {
                    let began = Instant::now();
                    let warmed = self.warm_vm(memory, promotion).await;
                    let note = |_: &_| self.metrics.note_refill(began.elapsed());
                    self.outcome("pool", warmed.inspect(note))
                }
                None => Refill::NoRoom,
            }
        });
        let berths = self.berths.fill(berth_turns, |berth| self.outcome("berths", berth));
        tokio::join!(vms, berths);
    }

    /// Restores a VM and runs its warm-up commands, at background priority. The VM then gets normal
    /// priority, so that a hit has nothing left to do.
    async fn warm_vm(
        &self,
        memory: OwnedSemaphorePermit,
        promotion: PromotionSignal,
    ) -> Result<Instance> {
        let berth = self.berths.take_for_refill(&promotion).await?;
        *berth.memory.lock() = Some(memory.into());
        berth.vm.set_priority(Priority::Background);
        let berth = Arc::new(berth);
        let mut warm = std::pin::pin!(async {
            let agent_timeout = self.host.agent_timeout();
            let instance = Instance::start(&self.host, berth.clone(), agent_timeout).await?;
            warm_up(&instance, &self.recipe, &promotion).await?;
            if !promotion.is_raised() {
                instance.keep_claim_current().await?;
            }
            Ok(instance)
        });
        let done = tokio::select! {
            result = &mut warm => Some(result),
            _ = timeout(MAX_BACKGROUND, promotion.wait()) => None,
        };
        berth.vm.set_priority(Priority::Normal);
        match done {
            Some(result) => result,
            None => warm.await,
        }
    }

    fn outcome<T>(&self, what: &str, result: Result<T>) -> Refill<T> {
        match result {
            Ok(item) => Refill::Made(item),
            Err(Error::StoreFull(_)) => Refill::NoRoom,
            Err(_) if self.host.closing.is_cancelled() => Refill::NoRoom,
            Err(error) => {
                self.metrics.note_failure("refill");
                tracing::warn!(template = %self.name, "cannot refill the {what}: {error}");
                Refill::Failed(error.to_string())
            }
        }
    }

    pub(crate) fn describe(&self) -> PoolDetails {
        let Bounds { min, max } = self.vms.bounds();
        PoolDetails {
            min_size: Some(min),
            max_size: Some(max),
            template: self.name.to_string(),
            size: self.vms.size(),
            ready: self.vms.ready(),
            berths_ready: self.berths.ready(),
            error: self.vms.error().or_else(|| self.berths.error()),
        }
    }
}

impl Drop for TemplatePool {
    fn drop(&mut self) {
        if !self.is_retired() {
            return;
        }
        let (store, version, name) =
            (self.host.store.clone(), self.version.clone(), self.name.clone());
        // If this fails, the next daemon deletes the version.
        self.host.workers.later(move || {
            let _ = store.remove_version(&version);
            if name.size.is_some() {
                store.forget_template(&name.to_string());
            }
        });
    }
}

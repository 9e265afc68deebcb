//! A template's supply of VMs: its warm pool, its berths, and how both are refilled.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use kindling_model as model;
use kindling_pool::{Pool, PromotionSignal, Refill};
use kindling_snapfs::{Snapshot, TemplateVersion};
use kindling_vmm::Priority;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::admission::Admission;
use crate::journal::Size;
use crate::snapshot::Blueprint;
use crate::template::{Loaded, Recipe, warm_up};
use crate::vm::Instance;
use crate::workshop::Berth;
use crate::{Error, Result, Workshop, shard};

/// A refill that takes longer is promoted, since on a busy host the background gets next to no
/// time at all.
const MAX_BACKGROUND: Duration = Duration::from_secs(3);

pub struct Supply {
    pub name: String,
    pub recipe: Recipe,
    pub blueprint: Arc<Blueprint>,
    pub size: Size,
    pub version: TemplateVersion,
    pub vms: Pool<Instance>,
    pub berths: Pool<Berth>,
    snapshot: Arc<Snapshot>,
    workshop: Arc<Workshop>,
    is_retired: AtomicBool,
}

impl Supply {
    pub fn new(
        workshop: &Arc<Workshop>,
        name: String,
        Loaded { recipe, snapshot, version }: Loaded,
        shards: usize,
    ) -> anyhow::Result<Self> {
        let disk_mib = (snapshot.disk.metadata()?.len() >> 20).try_into()?;
        let size =
            Size { vcpus: recipe.shape.vcpus, memory_mib: recipe.shape.memory_mib, disk_mib };
        let blueprint = Blueprint::read(&snapshot.manifest)?.into();
        let (vms, berths, is_retired) = (Pool::new(shards, 0), Pool::new(shards, 0), false.into());
        let (snapshot, workshop) = (snapshot.into(), workshop.clone());
        Ok(Self {
            name,
            recipe,
            blueprint,
            size,
            version,
            vms,
            berths,
            snapshot,
            workshop,
            is_retired,
        })
    }

    /// With no pool, a tenant's template has no berths, and another size of a shared one has one.
    pub fn resize(&self, size: usize) {
        let berths = match self.workshop.config.berths {
            all if size > 0 => all,
            _ if self.name.contains('@') => 0,
            all if self.recipe.resized_from.is_some() => all.min(1),
            all => all,
        };
        self.vms.resize(size);
        self.berths.resize(berths);
    }

    /// Empties the pools. The version's files go when the last holder lets go.
    pub fn retire(&self) {
        self.is_retired.store(true, Relaxed);
        self.vms.close();
        self.berths.close();
    }

    /// A warm VM from this shard, or from another. One that has died is passed over.
    pub fn take(&self) -> Option<Instance> {
        std::iter::from_fn(|| self.vms.take(shard::current())).find(Instance::is_alive)
    }

    pub fn ready_berth(&self) -> Option<Berth> {
        std::iter::from_fn(|| self.berths.take(shard::current())).find(|berth| !berth.vm.is_lost())
    }

    /// A berth that is ready, one that is being built, or else a new one.
    pub async fn berth(&self, promotion: &PromotionSignal) -> Result<Berth> {
        if let Some(berth) = self.ready_berth() {
            return Ok(berth);
        }
        if promotion.is_raised()
            && let Some(berth) = self.berths.intercept(shard::current()).await
        {
            return Ok(berth);
        }
        self.workshop.berth(self.recipe.shape, &self.snapshot, promotion.clone()).await
    }

    /// Returns before the agent has answered.
    pub async fn restore(&self, berth: Berth, memory: OwnedSemaphorePermit) -> Result<Instance> {
        *berth.memory.lock() = Some(memory);
        berth.vm.set_priority(Priority::Normal);
        Instance::launch(&self.workshop, berth.into(), self.workshop.agent_timeout()).await
    }

    /// Keeps this shard's lane of both pools full, until they close.
    pub async fn fill(&self, admission: &Admission, [vm_turns, berth_turns]: &[Semaphore; 2]) {
        let lane = shard::current();
        let vms = self.vms.fill(lane, vm_turns, async |promotion| {
            match admission.spare_memory(self.recipe.shape.memory_mib) {
                Some(memory) => {
                    let began = Instant::now();
                    let warmed = self.warm_vm(memory, promotion).await;
                    let note = |_: &_| self.workshop.metrics.note_refill(began.elapsed());
                    self.outcome("pool", warmed.inspect(note))
                }
                None => Refill::NoRoom,
            }
        });
        let berths = self.berths.fill(lane, berth_turns, async |promotion| {
            self.outcome(
                "berths",
                self.workshop.berth(self.recipe.shape, &self.snapshot, promotion).await,
            )
        });
        tokio::join!(vms, berths);
    }

    /// Restores and rehearses a VM in the background, and promotes it, so a hit has nothing to do.
    async fn warm_vm(
        &self,
        memory: OwnedSemaphorePermit,
        promotion: PromotionSignal,
    ) -> Result<Instance> {
        let berth = self.berth(&promotion).await?;
        *berth.memory.lock() = Some(memory);
        berth.vm.set_priority(Priority::Background);
        let berth = Arc::new(berth);
        let mut warm = std::pin::pin!(async {
            let patience = self.workshop.agent_timeout();
            let instance = Instance::start(&self.workshop, berth.clone(), patience).await?;
            warm_up(&instance, &self.recipe, &promotion).await?;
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
            Err(_) if self.workshop.closing.is_cancelled() => Refill::NoRoom,
            Err(error) => {
                self.workshop.metrics.note_failure("refill");
                tracing::warn!(template = self.name, "cannot refill the {what}: {error}");
                Refill::Failed(error.to_string())
            }
        }
    }

    pub fn describe(&self) -> model::Pool {
        model::Pool {
            template: self.name.clone(),
            size: self.vms.size(),
            ready: self.vms.ready(),
            berths_ready: self.berths.ready(),
            error: self.vms.error().or_else(|| self.berths.error()),
        }
    }
}

impl Drop for Supply {
    fn drop(&mut self) {
        let (workshop, version) = (self.workshop.clone(), self.version.clone());
        if *self.is_retired.get_mut() {
            // What cannot be removed now goes at the next start.
            let size = self.recipe.resized_from.map(|_| self.name.clone());
            self.workshop.workers.later(move || {
                let _ = workshop.store.remove_version(&version);
                size.inspect(|name| workshop.store.forget_template(name));
            });
        }
    }
}

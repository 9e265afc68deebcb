//! A template's supply of VMs: its warm pool, its berths, and how both are refilled.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kindling_client::model;
use kindling_pool::{Hurry, Pool, Refill};
use kindling_snapfs::Snapshot;
use kindling_vmm::{Priority, Shape};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::admission::Admission;
use crate::template::{Recipe, rehearse};
use crate::vm::Instance;
use crate::workshop::Berth;
use crate::{Error, Result, Workshop, shard};

/// A refill that takes longer is promoted, since on a busy host the background gets next to no
/// time at all.
const MAX_BACKGROUND: Duration = Duration::from_secs(3);

pub struct Supply {
    pub name: String,
    pub recipe: Recipe,
    pub disk_mib: u32,
    pub vms: Pool<Instance>,
    pub berths: Pool<Berth>,
    snapshot: Arc<Snapshot>,
    workshop: Arc<Workshop>,
}

impl Supply {
    pub fn new(
        workshop: &Arc<Workshop>,
        name: String,
        (recipe, snapshot): (Recipe, Snapshot),
        shards: usize,
        size: usize,
    ) -> anyhow::Result<Self> {
        let disk_mib = (snapshot.disk.metadata()?.len() >> 20).try_into()?;
        let (vms, berths) = (Pool::new(shards, size), Pool::new(shards, workshop.config.berths));
        let (snapshot, workshop) = (snapshot.into(), workshop.clone());
        Ok(Self { name, recipe, disk_mib, vms, berths, snapshot, workshop })
    }

    /// A warm VM from this shard, or from another. One that has died is passed over.
    pub fn take(&self) -> Option<Instance> {
        std::iter::from_fn(|| self.vms.take(shard::current())).find(Instance::is_alive)
    }

    /// A berth that is ready, one that is being built, or else a new one.
    pub async fn berth(&self, hurry: &Hurry) -> Result<Berth> {
        let home = shard::current();
        let mut ready = std::iter::from_fn(|| self.berths.take(home));
        if let Some(berth) = ready.find(|berth| !berth.vm.is_lost()) {
            return Ok(berth);
        }
        if hurry.is_wanted()
            && let Some(berth) = self.berths.intercept(home).await
        {
            return Ok(berth);
        }
        self.workshop.berth(self.recipe.shape, &self.snapshot, hurry.clone()).await
    }

    /// Returns before the agent has answered.
    pub async fn restore(
        &self,
        mut berth: Berth,
        memory: OwnedSemaphorePermit,
    ) -> Result<Instance> {
        berth.memory = Some(memory);
        berth.vm.set_priority(Priority::Normal);
        Instance::launch(&self.workshop, berth.into(), self.workshop.agent_timeout()).await
    }

    /// Keeps this shard's lane of both pools full, until they close.
    pub async fn fill(&self, admission: &Admission, [vm_turns, berth_turns]: &[Semaphore; 2]) {
        let lane = shard::current();
        let vms = self.vms.fill(lane, vm_turns, async |hurry| {
            match admission.spare_memory(self.recipe.shape.memory_mib) {
                Some(memory) => {
                    let began = Instant::now();
                    let warmed = self.warm_vm(memory, hurry).await;
                    let note = |_: &_| self.workshop.metrics.note_refill(began.elapsed());
                    self.outcome("pool", warmed.inspect(note))
                }
                None => Refill::NoRoom,
            }
        });
        let berths = self.berths.fill(lane, berth_turns, async |hurry| {
            self.outcome(
                "berths",
                self.workshop.berth(self.recipe.shape, &self.snapshot, hurry).await,
            )
        });
        tokio::join!(vms, berths);
    }

    /// Restores and rehearses a VM in the background, and promotes it, so a hit has nothing to do.
    async fn warm_vm(&self, memory: OwnedSemaphorePermit, hurry: Hurry) -> Result<Instance> {
        let mut berth = self.berth(&hurry).await?;
        berth.memory = Some(memory);
        berth.vm.set_priority(Priority::Background);
        let berth = Arc::new(berth);
        let mut warm = std::pin::pin!(async {
            let patience = self.workshop.agent_timeout();
            let instance = Instance::start(&self.workshop, berth.clone(), patience).await?;
            rehearse(&instance, &self.recipe.warm_up, &hurry).await?;
            Ok(instance)
        });
        let done = tokio::select! {
            result = &mut warm => Some(result),
            _ = timeout(MAX_BACKGROUND, hurry.wanted()) => None,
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

    pub fn template(&self) -> model::Template {
        let Shape { vcpus, memory_mib } = self.recipe.shape;
        model::Template { name: self.name.clone(), vcpus, memory_mib, disk_mib: self.disk_mib }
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

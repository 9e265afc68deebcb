//! A template's berths: jailed VMMs whose guests have not run yet.
//!
//! A *loaded* berth has the template's snapshot and working set in place, so a miss only resumes it.
//! A *blank* one can still take any snapshot, and so serves wakes and forks too.

use std::sync::Arc;

use kindling_pool::{Pool, PromotionSignal, Refill};
use kindling_snapfs::Snapshot;
use kindling_snapfs::pages::WorkingSet;
use kindling_vmm::{Kind, Priority, Shape};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::error::Result;
use crate::host::Host;
use crate::machine::{Berth, MAX_BACKGROUND};
use crate::shard;

/// The most memory that a loaded berth may hold, since no limit counts it.
const MAX_LOADED_BYTES: u64 = 64 << 20;

pub struct Berths {
    loaded: Pool<Berth>,
    blank: Pool<Berth>,
    can_load: bool,
    host: Arc<Host>,
    shape: Shape,
    snapshot: Arc<Snapshot>,
}

impl Berths {
    /// This blocks.
    pub fn new(host: Arc<Host>, shape: Shape, snapshot: Snapshot, shards: usize) -> Self {
        let pool = || Pool::new(shards, 0).refilling_on_resize(host.config.refills_on_resize);
        let copied_bytes = |set: WorkingSet| -> u64 {
            let copied = if host.is_paged() { set.runs } else { set.written };
            copied.iter().map(|run| run.end - run.start).sum()
        };
        let can_load =
            WorkingSet::of(&snapshot).is_some_and(|it| copied_bytes(it) <= MAX_LOADED_BYTES);
        Self { can_load, loaded: pool(), blank: pool(), snapshot: snapshot.into(), host, shape }
    }

    /// Half are loaded. On QEMU all are, as it cannot change its snapshot once it has started.
    pub fn resize(&self, count: usize) {
        let loaded = match self.host.choice.kind {
            _ if !self.can_load => 0,
            Kind::Qemu => count,
            Kind::Firecracker => count / 2,
        };
        self.loaded.resize(loaded);
        self.blank.resize(count - loaded);
    }

    pub fn close(&self) {
        self.both().into_iter().for_each(Pool::close);
    }

    pub fn replace_dead(&self) {
        self.both().into_iter().for_each(|pool| pool.retain(|berth| !berth.vm.is_lost()));
    }

    pub fn ready(&self) -> usize {
        self.loaded.ready() + self.blank.ready()
    }

    pub fn error(&self) -> Option<String> {
        self.both().into_iter().find_map(Pool::error)
    }

    pub fn take_blank(&self) -> Option<Berth> {
        take_ready(&self.blank)
    }

    /// A berth that is ready, one that is being made, or else a new one.
    pub async fn take_for_miss(&self) -> Result<Berth> {
        if let Some(berth) = self.both().into_iter().find_map(take_ready) {
            return Ok(berth);
        }
        for pool in self.both() {
            if let Some(berth) = pool.take_in_progress(shard::current()).await {
                return Ok(berth);
            }
        }
        self.make_blank(PromotionSignal::raised()).await
    }

    /// Prefers a blank berth, and so leaves the loaded ones to misses.
    pub async fn take_for_refill(&self, promotion: &PromotionSignal) -> Result<Berth> {
        if promotion.is_raised() {
            return self.take_for_miss().await;
        }
        match self.both().into_iter().rev().find_map(take_ready) {
            Some(berth) => Ok(berth),
            None => self.make_blank(promotion.clone()).await,
        }
    }

    /// Keeps this shard's lanes full, until they close.
    pub async fn fill(&self, turns: &Semaphore, outcome: impl Fn(Result<Berth>) -> Refill<Berth>) {
        let lane = shard::current();
        tokio::join!(
            self.loaded.fill(lane, turns, async |it| outcome(self.make_loaded(it).await)),
            self.blank.fill(lane, turns, async |it| outcome(self.make_blank(it).await)),
        );
    }

    async fn make_blank(&self, promotion: PromotionSignal) -> Result<Berth> {
        Ok(self.host.berth(self.shape, &self.snapshot, promotion).await?)
    }

    async fn make_loaded(&self, promotion: PromotionSignal) -> Result<Berth> {
        let berth = self.make_blank(promotion.clone()).await?;
        if promotion.is_raised() {
            return Ok(berth);
        }
        let promote = async {
            let _ = timeout(MAX_BACKGROUND, promotion.wait()).await;
            berth.vm.set_priority(Priority::Normal);
            std::future::pending().await
        };
        tokio::select! {
            loaded = berth.vm.load() => loaded?,
            () = promote => {}
        }
        if promotion.is_raised() {
            return Ok(berth);
        }
        let fault_in = move || {
            // This only saves time, and a hardened host may forbid it.
            if let Err(error) = berth.vm.fault_in_working_set() {
                tracing::debug!("{error:#}");
            }
            Ok(berth)
        };
        self.host.workers.call(fault_in).await
    }

    fn both(&self) -> [&Pool<Berth>; 2] {
        [&self.loaded, &self.blank]
    }
}

/// Dead berths are skipped.
fn take_ready(pool: &Pool<Berth>) -> Option<Berth> {
    std::iter::from_fn(|| pool.take(shard::current())).find(|berth| !berth.vm.is_lost())
}

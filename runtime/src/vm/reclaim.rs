//! Takes back the memory that a guest has freed, on a Firecracker whose guests do not report it by
//! themselves: it inflates the balloon over the guest's free pages, and deflates it again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use kindling_vmm::Priority;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::connection::ConnectionState;
use super::session::Request;
use crate::host::Host;
use crate::machine::Berth;

const CHECK_INTERVAL: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// A guest that has used more CPU time than this in an interval will soon use its memory again.
const MAX_IDLE_CPU_TIME: Duration = Duration::from_secs(1);

/// Less than this is not worth an inflation, which itself costs the guest memory and time.
const MIN_BYTES: u64 = 64 << 20;

/// The free memory that the balloon leaves, so that the guest drops none of its cache.
const SPARE_BYTES: u64 = 24 << 20;

/// An inflation ends when it has gained nothing for the first time, or has lasted the second.
const MAX_STALL: Duration = Duration::from_secs(2);
const MAX_INFLATED_TIME: Duration = Duration::from_secs(60);

pub struct Reclaimer<'a> {
    pub host: &'a Host,
    pub berth: &'a Arc<Berth>,
    pub connection: &'a ConnectionState,
    pub requests: &'a UnboundedSender<Request>,
}

impl Reclaimer<'_> {
    /// Returns if the guest needs no help.
    pub async fn run(&self) -> Result<()> {
        // The sum of what the VMM holds and what the guest has free grows by what the guest has
        // used and freed, and by nothing that it still uses.
        let (mut last_cpu_time, mut sum_after_reclaim) = (Duration::ZERO, 0u64);
        let vm = &self.berth.vm;
        loop {
            self.connection.has_new_work.store(false, Relaxed);
            sleep(CHECK_INTERVAL).await;
            // A VM that is not kept is in a pool, or ends with its request.
            if !vm.is_kept() || !self.is_left_alone() {
                continue;
            }
            let (cpu_time, held_bytes) = self.measure().await?;
            let busy_time =
                cpu_time.saturating_sub(std::mem::replace(&mut last_cpu_time, cpu_time));
            if held_bytes < MIN_BYTES || busy_time > MAX_IDLE_CPU_TIME {
                continue;
            }
            if !vm.needs_inflations().await {
                return Ok(());
            }
            let Some(free_bytes) = self.free_bytes().await else { continue };
            if held_bytes.saturating_add(free_bytes).saturating_sub(sum_after_reclaim) < MIN_BYTES {
                continue;
            }
            let inflated = self.inflate(free_bytes).await;
            drop(vm.deflate_balloon().await);
            if inflated? {
                let held_bytes;
                (last_cpu_time, held_bytes) = self.measure().await?;
                sum_after_reclaim = held_bytes.saturating_add(free_bytes);
            }
        }
    }

    /// Returns false if a request or a pause has interrupted it.
    async fn inflate(&self, mut least_free: u64) -> Result<bool> {
        let mib = least_free.saturating_sub(SPARE_BYTES) >> 20;
        self.berth.vm.inflate_balloon(mib).await?;
        let (began, mut gained_at) = (Instant::now(), Instant::now());
        while least_free > SPARE_BYTES * 3 / 2
            && gained_at.elapsed() < MAX_STALL
            && began.elapsed() < MAX_INFLATED_TIME
        {
            sleep(POLL_INTERVAL).await;
            match self.free_bytes().await.filter(|_| self.is_left_alone()) {
                Some(free) if free < least_free => (least_free, gained_at) = (free, Instant::now()),
                Some(_) => {}
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    fn is_left_alone(&self) -> bool {
        !*self.connection.is_paused.borrow() && !self.connection.has_new_work.load(Relaxed)
    }

    async fn free_bytes(&self) -> Option<u64> {
        let (answer, bytes) = oneshot::channel();
        self.requests.send(Request::MeasureMemory(answer)).ok()?;
        timeout(ANSWER_TIMEOUT, bytes).await.ok()?.ok()
    }

    async fn measure(&self) -> Result<(Duration, u64)> {
        let berth = self.berth.clone();
        let read = move || Ok(berth.vm.cpu_time_and_own_bytes());
        self.host.workers.run(Priority::Background, read).await.map(|usage| *usage)
    }
}

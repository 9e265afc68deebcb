//! Frees, in the store, the blocks of files that a guest has deleted.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use kindling_vmm::Priority;
use kindling_wire::disks::{Disk, VOLUME_DRIVES};
use kindling_wire::{DISKS_VERSION, ToGuest};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::connection::{ConnectionState, Excuse};
use super::session::{self, Request};
use crate::machine::Berth;
use crate::workers::Workers;

const CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// Less than this is not worth holding up the guest's writes.
const MIN_BYTES: u64 = 32 << 20;

/// The agent first writes out the disk's cache. For this long its silence does not fail the VM.
const MAX_EXCUSED_TIME: Duration = Duration::from_secs(240);

#[derive(Clone)]
pub struct Trimmer {
    pub workers: Arc<Workers>,
    pub berth: Arc<Berth>,
    pub connection: Arc<ConnectionState>,
    pub requests: UnboundedSender<Request>,
}

/// What the last look at a disk found.
#[derive(Clone, Copy, Default)]
struct Seen {
    usage: Option<(u64, i64)>,
    /// What the disk takes beyond its files, however it is trimmed: its journal, for one.
    overhead_bytes: u64,
}

impl Trimmer {
    /// Asks the guest only about a disk that has changed. It returns only with an error.
    pub async fn run(&self) -> Result<()> {
        let disks: Vec<_> =
            [Disk::Root].into_iter().chain((0..VOLUME_DRIVES).map(Disk::Volume)).collect();
        let mut seen = vec![Seen::default(); disks.len()];
        loop {
            sleep(CHECK_INTERVAL).await;
            let is_paused = *self.connection.is_paused.borrow();
            if !self.berth.vm.is_kept()
                || is_paused
                || self.connection.guest_version.load(Relaxed) < DISKS_VERSION
            {
                continue;
            }
            let (berth, all) = (self.berth.clone(), disks.clone());
            let measure =
                move || Ok(all.into_iter().map(|it| berth.vm.disk_usage(it)).collect::<Vec<_>>());
            let usages = self.workers.run(Priority::Background, measure).await?.clone();
            for ((disk, seen), usage) in disks.iter().zip(&mut seen).zip(usages) {
                let has_changed = std::mem::replace(&mut seen.usage, usage) != usage;
                let most =
                    usage.and_then(|(bytes, _)| bytes.checked_sub(seen.overhead_bytes + MIN_BYTES));
                if let Some(max_used_bytes) = most.filter(|_| has_changed) {
                    seen.overhead_bytes =
                        self.trim(*disk, max_used_bytes).await?.unwrap_or(seen.overhead_bytes);
                }
            }
        }
    }

    /// If the disk's files take at most `max_used_bytes`, this trims it, and returns what it then
    /// takes beyond them. It goes on if the future is dropped.
    pub async fn trim(&self, disk: Disk, max_used_bytes: u64) -> Result<Option<u64>> {
        let this = self.clone();
        tokio::spawn(async move { this.run_steps(disk, max_used_bytes).await }).await?
    }

    async fn run_steps(&self, disk: Disk, max_used_bytes: u64) -> Result<Option<u64>> {
        let (_turn, (answer, mut blocks)) =
            (self.connection.trim_turn.lock().await, oneshot::channel());
        // An agent that hangs already gets no excuse.
        session::ping(&self.requests).await.context("the VM has ended")?;
        let _ = self.requests.send(Request::BeginTrim { disk, max_used_bytes, answer });
        let mut excuse = Some(Excuse::new(&self.connection));
        let blocks = match timeout(MAX_EXCUSED_TIME, &mut blocks).await {
            Ok(blocks) => blocks,
            Err(_) => {
                excuse.take();
                blocks.await
            }
        };
        let (blocks, berth) = (blocks.context("the VM has ended")?, self.berth.clone());
        if blocks.runs.is_empty() {
            let _ = self.requests.send(Request::Tell(ToGuest::EndTrim));
            return Ok(None);
        }
        let free = move || {
            berth.vm.free_blocks(disk, &blocks.runs)?;
            Ok(berth.vm.disk_usage(disk).map(|(bytes, _)| bytes.saturating_sub(blocks.used_bytes)))
        };
        let freed = self.workers.call(free).await;
        let _ = self.requests.send(Request::Tell(ToGuest::EndTrim));
        Ok(freed?)
    }
}

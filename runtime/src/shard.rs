//! Shards: a thread pinned to each core, with a single-threaded tokio runtime of its own.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

/// The index of the shard that runs this code.
pub fn current() -> usize {
    CURRENT.get()
}

/// Dropping this stops the threads and all their tasks.
pub struct Shards {
    handles: Vec<Handle>,
    threads: Vec<JoinHandle<()>>,
    stop: CancellationToken,
}

impl Shards {
    /// Starts `count` shards, or one for each core that this process may use.
    pub fn start(count: Option<NonZeroUsize>) -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).collect();
        let count = count.map_or(cores.len(), NonZeroUsize::get);
        let mut shards = Self { handles: vec![], threads: vec![], stop: CancellationToken::new() };
        for (index, core) in cores.into_iter().cycle().take(count).enumerate() {
            shards.add(index, core).context("cannot start a shard")?;
        }
        Ok(shards)
    }

    pub fn handles(&self) -> &[Handle] {
        &self.handles
    }

    fn add(&mut self, index: usize, core: usize) -> Result<()> {
        let (runtime, stop) =
            (Builder::new_current_thread().enable_all().build()?, self.stop.clone());
        self.handles.push(runtime.handle().clone());
        let thread =
            std::thread::Builder::new().name(format!("shard-{index}")).spawn(move || {
                let mut only = CpuSet::new();
                only.set(core);
                if let Err(error) = sched_setaffinity(None, &only) {
                    tracing::warn!("shard {index} is not pinned: {error}");
                }
                CURRENT.set(index);
                runtime.block_on(stop.cancelled());
            })?;
        self.threads.push(thread);
        Ok(())
    }
}

impl Drop for Shards {
    fn drop(&mut self) {
        self.stop.cancel();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

//! Thread pools for blocking work. One runs the jobs that requests wait on. Two have lower
//! priority: one prepares VMs ahead of demand and one tears them down, so that neither queues
//! behind the other.

use std::ops::{Deref, DerefMut};

use anyhow::{Context, Result};
use kindling_vmm::Priority;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

pub struct Workers {
    urgent: ThreadPool,
    background: ThreadPool,
    disposal: ThreadPool,
    builders: ThreadPool,
    unfinished: TaskTracker,
}

impl Workers {
    /// Must be called on a thread that is not pinned to a core.
    pub fn new() -> Result<Self> {
        let cores = std::thread::available_parallelism()?.get();
        Ok(Self {
            // Admission control bounds the number of urgent jobs.
            urgent: ThreadPool::new("urgent", 1024, 0)?,
            // These jobs mostly wait for a VMM, so there are more of them than cores.
            background: ThreadPool::new("background", 2 * cores + 2, 19)?,
            disposal: ThreadPool::new("disposal", 2 * cores, 19)?,
            builders: ThreadPool::new("builder", crate::config::MAX_BUILDS, 5)?,
            unfinished: TaskTracker::new(),
        })
    }

    /// The job runs to completion even if the caller stops waiting. Its result is then dropped in
    /// the background.
    pub async fn run<T: Send + 'static>(
        &self,
        priority: Priority,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Deferred<T>> {
        let pool = if priority == Priority::Normal { &self.urgent } else { &self.background };
        let (token, disposal) = (self.unfinished.token(), self.disposal.handle.clone());
        let job = move || Ok(Deferred { held: Some((job()?, token)), disposal });
        pool.handle.spawn_blocking(job).await.context("a worker failed")?
    }

    /// Runs a job that a request waits on. Its result must be safe to drop on a shard.
    pub async fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> crate::error::Result<T> {
        let token = self.unfinished.token();
        let done = self.urgent.handle.spawn_blocking(move || (job(), drop(token)).0);
        Ok(done.await.context("a worker failed")??)
    }

    pub fn defer<T: Send>(&self, value: T) -> Deferred<T> {
        Deferred {
            held: Some((value, self.unfinished.token())),
            disposal: self.disposal.handle.clone(),
        }
    }

    /// Runs a clean-up job that nobody waits for.
    pub fn later(&self, job: impl FnOnce() + Send + 'static) {
        let token = self.unfinished.token();
        self.disposal.handle.spawn_blocking(move || (job(), drop(token)));
    }

    /// Runs `work` on a thread and a runtime of its own, so that it may block.
    pub async fn build<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let job = || Builder::new_current_thread().enable_all().build()?.block_on(work());
        self.builders.handle.spawn_blocking(job).await.context("a builder failed")?
    }

    /// Waits until every job has run and every abandoned result has been dropped.
    pub async fn finish(&self) {
        self.unfinished.close();
        self.unfinished.wait().await;
    }
}

/// Owns a value whose drop blocks, and drops it in the background. A shard may therefore drop it at
/// any point, as it does when a request is cancelled.
pub struct Deferred<T: Send + 'static> {
    held: Option<(T, TaskTrackerToken)>,
    disposal: Handle,
}

impl<T: Send> Deref for Deferred<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.held.as_ref().expect("only drop takes the value").0
    }
}

impl<T: Send> DerefMut for Deferred<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.held.as_mut().expect("only drop takes the value").0
    }
}

impl<T: Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        let held = self.held.take();
        self.disposal.spawn_blocking(move || drop(held));
    }
}

/// A tokio runtime of which only the blocking pool is used.
struct ThreadPool {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl ThreadPool {
    fn new(name: &str, threads: usize, nice: i32) -> Result<Self> {
        let cores = rustix::thread::sched_getaffinity(None)?;
        let runtime = Builder::new_current_thread()
            .thread_name(name)
            .max_blocking_threads(threads)
            // A worker inherits the CPU affinity of the shard that spawned it, and would pass that
            // on to the VMMs it starts.
            .on_thread_start(move || {
                let _ = rustix::thread::sched_setaffinity(None, &cores);
                let _ = rustix::process::setpriority_process(None, nice);
            })
            .build()?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

//! The host's limits on VMs: their count, their memory, and how many are restored at once.
//!
//! A create that would exceed a limit gets 429 at once, since waiting cannot help. A create that
//! misses the pool joins a bounded queue, and is served in order. Pools get only the memory that no
//! request is waiting for.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::config::Limits;
use crate::error::{Error, Result};
use crate::tenants::QuotaReservation;

/// The longest wait in the queue, and the longest wait for memory after that.
const MAX_WAIT: Duration = Duration::from_secs(120);

pub struct Capacity {
    limits: Limits,
    pub memory_mib: usize,
    sandboxes: Arc<Semaphore>,
    /// Memory reserved for sandboxes.
    reserved: Arc<Semaphore>,
    /// Memory held by VMs: sandboxes, pooled ones, and those that are being torn down.
    resident: Arc<Semaphore>,
    queue: Semaphore,
    queue_len: usize,
    restores: Semaphore,
    pub max_restores: usize,
    is_drained: AtomicBool,
}

/// A VM's share of the host's limits and of its tenant's memory quota. Dropping it frees both.
pub struct CapacityReservation {
    _permits: [Option<OwnedSemaphorePermit>; 2],
    _quota: QuotaReservation,
}

/// The right to restore a VM now.
pub struct RestoreTurn<'a> {
    _permits: [SemaphorePermit<'a>; 2],
}

impl Capacity {
    pub fn new(limits: &Limits, shards: usize) -> Self {
        let host_mib = limits.memory_mib.map_or_else(host_memory_mib, u64::from);
        let memory_mib = (host_mib as f64 * limits.memory_overcommit) as usize;
        let max_restores = limits.restores.map_or(2 * shards, usize::from);
        let queue_len = max_restores + limits.waiting_creates;
        Self {
            sandboxes: Arc::new(Semaphore::new(limits.sandboxes)),
            reserved: Arc::new(Semaphore::new(memory_mib)),
            resident: Arc::new(Semaphore::new(memory_mib)),
            queue: Semaphore::new(queue_len),
            restores: Semaphore::new(max_restores),
            limits: limits.clone(),
            is_drained: false.into(),
            memory_mib,
            queue_len,
            max_restores,
        }
    }

    pub fn reserve(&self, quota: QuotaReservation, memory_mib: u32) -> Result<CapacityReservation> {
        let count = self.sandboxes.clone().try_acquire_owned().map_err(|_| {
            let most = self.limits.sandboxes;
            Error::HostFull(format!("the host has {most} sandboxes, which is limits.sandboxes"))
        })?;
        let memory = self.reserved.clone().try_acquire_many_owned(memory_mib).map_err(|_| {
            let could_fit = memory_mib as usize <= self.memory_mib;
            let kind = if could_fit { Error::HostFull } else { Error::HostTooSmall };
            kind(format!(
                "a sandbox needs {memory_mib} MiB, and {} are left of the {} that \
                 limits.memory_mib and limits.memory_overcommit allow",
                self.reserved.available_permits(),
                self.memory_mib
            ))
        })?;
        Ok(CapacityReservation { _permits: [Some(count), Some(memory)], _quota: quota })
    }

    /// Counts a VM that is running already, as far as it fits.
    pub fn charge(&self, quota: QuotaReservation, memory_mib: u32) -> CapacityReservation {
        let count = self.sandboxes.clone().try_acquire_owned().ok();
        let memory = self.reserved.clone().try_acquire_many_owned(memory_mib).ok();
        CapacityReservation { _permits: [count, memory], _quota: quota }
    }

    pub async fn restore_turn(&self) -> Result<RestoreTurn<'_>> {
        let place = self.queue.try_acquire().map_err(|_| {
            let most = self.limits.waiting_creates;
            Error::Busy(format!("{most} creates are waiting, which is limits.waiting_creates"))
        })?;
        let turn = with_max_wait(self.restores.acquire()).await?.expect("it is never closed");
        Ok(RestoreTurn { _permits: [turn, place] })
    }

    /// Memory for a VM, if it is free and no request is waiting for it.
    pub fn spare_memory(&self, mib: u32) -> Option<OwnedSemaphorePermit> {
        self.resident.clone().try_acquire_many_owned(mib).ok()
    }

    /// Memory for the holder of a reservation. It waits until pooled or deleted VMs have freed it.
    pub async fn memory(&self, mib: u32) -> OwnedSemaphorePermit {
        self.resident.clone().acquire_many_owned(mib).await.expect("it is never closed")
    }

    pub fn set_drained(&self, is_drained: bool) {
        self.is_drained.store(is_drained, SeqCst);
    }

    pub fn is_drained(&self) -> bool {
        self.is_drained.load(SeqCst)
    }

    pub fn check_not_drained(&self) -> Result<()> {
        if self.is_drained() {
            return Err(Error::Busy(
                "the host is drained; `kindling drain --undo` ends that".into(),
            ));
        }
        Ok(())
    }

    pub fn sandboxes(&self) -> usize {
        self.limits.sandboxes - self.sandboxes.available_permits()
    }

    pub fn has_room(&self, memory_mib: u32) -> bool {
        self.sandboxes.available_permits() > 0
            && self.reserved.available_permits() >= memory_mib as usize
    }

    pub fn reserved_mib(&self) -> usize {
        self.memory_mib - self.reserved.available_permits()
    }

    pub fn resident_mib(&self) -> usize {
        self.memory_mib - self.resident.available_permits()
    }

    pub fn waiting(&self) -> usize {
        self.queue_len - self.queue.available_permits()
    }
}

/// Bounds a request's wait for its turn or its memory.
pub async fn with_max_wait<T>(wait: impl Future<Output = T>) -> Result<T> {
    let late = |_| Error::Busy(format!("no VM came free in {} s", MAX_WAIT.as_secs()));
    timeout(MAX_WAIT, wait).await.map_err(late)
}

fn host_memory_mib() -> u64 {
    let info = rustix::system::sysinfo();
    (info.totalram * u64::from(info.mem_unit)) >> 20
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;
    use std::pin::pin;
    use std::task::{Context, Poll, Waker};

    use super::*;

    fn poll<F: Future>(future: std::pin::Pin<&mut F>) -> Poll<F::Output> {
        future.poll(&mut Context::from_waker(Waker::noop()))
    }

    #[tokio::test]
    async fn the_queue_is_bounded_and_served_in_order() {
        let limits =
            Limits { restores: NonZeroUsize::new(1), waiting_creates: 2, ..Limits::default() };
        let capacity = Capacity::new(&limits, 1);
        let first = poll(pin!(capacity.restore_turn()));
        let (mut second, mut third) =
            (pin!(capacity.restore_turn()), pin!(capacity.restore_turn()));
        assert!(poll(second.as_mut()).is_pending() && poll(third.as_mut()).is_pending());
        assert!(matches!(poll(pin!(capacity.restore_turn())), Poll::Ready(Err(Error::Busy(_)))));
        drop(first);
        assert!(poll(third).is_pending());
        assert!(matches!(poll(second), Poll::Ready(Ok(_))));
    }

    #[test]
    fn freed_memory_goes_to_a_waiting_create_and_not_to_a_pool() {
        let limits = Limits { memory_mib: Some(512), memory_overcommit: 1.0, ..Limits::default() };
        let capacity = Capacity::new(&limits, 1);
        let pooled = capacity.spare_memory(512).unwrap();
        let mut waiting = pin!(capacity.memory(512));
        assert!(poll(waiting.as_mut()).is_pending());
        drop(pooled);
        assert!(capacity.spare_memory(512).is_none());
        assert!(poll(waiting).is_ready());
    }
}

//! Who gets a VM, and when.
//!
//! What waiting cannot cure is refused at once. A create that misses the pool joins a bounded
//! queue, and is served in order. Pools get only the memory that nobody waits for.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use crate::tenants::Share;
use crate::{Error, Limits, Result};

pub struct Admission {
    limits: Limits,
    pub memory_mib: usize,
    sandboxes: Arc<Semaphore>,
    /// Memory promised to sandboxes.
    promised: Arc<Semaphore>,
    /// Memory held by VMs: sandboxes, pooled ones, and those that are being torn down.
    resident: Arc<Semaphore>,
    places: Semaphore,
    place_count: usize,
    turns: Semaphore,
    pub turn_count: usize,
}

/// A VM's share of the limits. Dropping it gives that back.
pub struct Ticket {
    _permits: [Option<OwnedSemaphorePermit>; 2],
    _share: Share,
}

/// The right to restore a VM now.
pub struct Turn<'a> {
    _permits: [SemaphorePermit<'a>; 2],
}

impl Admission {
    pub fn new(limits: &Limits, shards: usize) -> Self {
        let host_mib = limits.memory_mib.map_or_else(host_memory_mib, u64::from);
        let memory_mib = (host_mib as f64 * limits.memory_overcommit) as usize;
        let turns = limits.restores.map_or(2 * shards, usize::from);
        let place_count = turns + limits.waiting_creates;
        Self {
            sandboxes: Arc::new(Semaphore::new(limits.sandboxes)),
            promised: Arc::new(Semaphore::new(memory_mib)),
            resident: Arc::new(Semaphore::new(memory_mib)),
            places: Semaphore::new(place_count),
            turns: Semaphore::new(turns),
            limits: limits.clone(),
            memory_mib,
            place_count,
            turn_count: turns,
        }
    }

    pub fn admit(&self, _share: Share, memory_mib: u32) -> Result<Ticket> {
        let count = self.sandboxes.clone().try_acquire_owned().map_err(|_| {
            let most = self.limits.sandboxes;
            Error::Limit(format!("the host has {most} sandboxes, which is limits.sandboxes"))
        })?;
        let memory = self.promised.clone().try_acquire_many_owned(memory_mib).map_err(|_| {
            Error::Limit(format!(
                "a sandbox needs {memory_mib} MiB, and {} are left of the {} that \
                 limits.memory_mib and limits.memory_overcommit allow",
                self.promised.available_permits(),
                self.memory_mib
            ))
        })?;
        Ok(Ticket { _permits: [Some(count), Some(memory)], _share })
    }

    /// For a VM that runs already, whether or not it fits.
    pub fn readmit(&self, _share: Share, memory_mib: u32) -> Ticket {
        let count = self.sandboxes.clone().try_acquire_owned().ok();
        let memory = self.promised.clone().try_acquire_many_owned(memory_mib).ok();
        Ticket { _permits: [count, memory], _share }
    }

    pub async fn turn(&self) -> Result<Turn<'_>> {
        let place = self.places.try_acquire().map_err(|_| {
            let most = self.limits.waiting_creates;
            Error::Busy(format!("{most} creates are waiting, which is limits.waiting_creates"))
        })?;
        let turn = self.turns.acquire().await.expect("it is never closed");
        Ok(Turn { _permits: [turn, place] })
    }

    /// Memory for a VM, if it is free and nobody waits for it.
    pub fn spare_memory(&self, mib: u32) -> Option<OwnedSemaphorePermit> {
        self.resident.clone().try_acquire_many_owned(mib).ok()
    }

    /// Memory for a ticket's holder. It comes once pooled and deleted VMs are gone.
    pub async fn memory(&self, mib: u32) -> OwnedSemaphorePermit {
        self.resident.clone().acquire_many_owned(mib).await.expect("it is never closed")
    }

    pub fn sandboxes(&self) -> usize {
        self.limits.sandboxes - self.sandboxes.available_permits()
    }

    pub fn resident_mib(&self) -> usize {
        self.memory_mib - self.resident.available_permits()
    }

    pub fn waiting(&self) -> usize {
        self.place_count - self.places.available_permits()
    }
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

    #[test]
    fn the_queue_is_bounded_and_served_in_order() {
        let limits =
            Limits { restores: NonZeroUsize::new(1), waiting_creates: 2, ..Limits::default() };
        let admission = Admission::new(&limits, 1);
        let first = poll(pin!(admission.turn()));
        let (mut second, mut third) = (pin!(admission.turn()), pin!(admission.turn()));
        assert!(poll(second.as_mut()).is_pending() && poll(third.as_mut()).is_pending());
        assert!(matches!(poll(pin!(admission.turn())), Poll::Ready(Err(Error::Busy(_)))));
        drop(first);
        assert!(poll(third).is_pending());
        assert!(matches!(poll(second), Poll::Ready(Ok(_))));
    }

    #[test]
    fn freed_memory_goes_to_a_waiting_create_and_not_to_a_pool() {
        let limits = Limits { memory_mib: Some(512), memory_overcommit: 1.0, ..Limits::default() };
        let admission = Admission::new(&limits, 1);
        let pooled = admission.spare_memory(512).unwrap();
        let mut waiting = pin!(admission.memory(512));
        assert!(poll(waiting.as_mut()).is_pending());
        drop(pooled);
        assert!(admission.spare_memory(512).is_none());
        assert!(poll(waiting).is_ready());
    }
}

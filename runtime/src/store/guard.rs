//! Keeps guests from filling the store, where their writes would fail and their files be lost.
//!
//! Disks are sparse, so any guest's write can need room. A thread measures the store, the more often
//! the less is free. Below the reserve it stops each VMM that keeps writing, and close to no room at
//! all it stops every VMM. They run again when there is room.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::StoreSpace;
use crate::machine::{Berth, DiskState};

/// What a guest may still write below the reserve, so that one which writes little is not stopped.
const ALLOWANCE_BYTES: u64 = 16 << 20;

/// The store is measured often enough to catch guests that together write this fast.
const FASTEST_MIB_PER_MS: u64 = 2;
const MIN_INTERVAL: Duration = Duration::from_millis(50);
const MAX_INTERVAL: Duration = Duration::from_secs(1);

/// How often each VM is checked for a failed write, even if the store was never seen full.
const LOST_WRITE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pressure {
    None,
    BelowReserve,
    Exhausted,
}

pub struct StoreGuard {
    space: Arc<StoreSpace>,
    vms: Mutex<Vec<Arc<Guarded>>>,
}

struct Guarded {
    berth: Weak<Berth>,
    /// How much the VMM had written when it was first seen with the store below its reserve.
    written_before: Mutex<Option<u64>>,
    lost_write_checked_at: Mutex<Option<Instant>>,
}

impl StoreGuard {
    /// The thread ends when the guard is dropped.
    pub fn start(space: Arc<StoreSpace>) -> std::io::Result<Arc<Self>> {
        let guard = Arc::new(Self { space, vms: Mutex::default() });
        let weak = Arc::downgrade(&guard);
        std::thread::Builder::new().name("store-guard".into()).spawn(move || {
            let mut pressure = Pressure::None;
            while let Some(interval) = weak.upgrade().map(|guard| guard.poll(&mut pressure)) {
                std::thread::park_timeout(interval);
            }
        })?;
        Ok(guard)
    }

    /// Guards a VM until it is gone. This does not block.
    pub fn add(&self, berth: &Arc<Berth>) {
        if self.pressure() == Pressure::Exhausted {
            berth.set_disk_state(DiskState::WaitingForRoom);
        }
        let (written_before, lost_write_checked_at) = Default::default();
        let guarded =
            Guarded { berth: Arc::downgrade(berth), written_before, lost_write_checked_at };
        self.vms.lock().push(guarded.into());
    }

    /// Returns the time until the next poll.
    fn poll(&self, last: &mut Pressure) -> Duration {
        // After an error the last measurement stands, and the next create reports the error.
        let _ = self.space.measure();
        let (pressure, free_mib) = (self.pressure(), self.space.free_mib());
        let before = std::mem::replace(last, pressure);
        match pressure {
            _ if pressure == before => {}
            Pressure::None => tracing::info!(free_mib, "the store has room again"),
            Pressure::BelowReserve => tracing::warn!(free_mib, "the store is below its reserve"),
            Pressure::Exhausted => tracing::warn!(free_mib, "the store is full, and all VMs wait"),
        }
        let vms = {
            let mut vms = self.vms.lock();
            vms.retain(|vm| vm.berth.strong_count() > 0);
            vms.clone()
        };
        vms.iter().for_each(|vm| vm.regulate(pressure, pressure != before));
        let headroom_mib = free_mib.saturating_sub(self.space.reserve_mib);
        Duration::from_millis(headroom_mib / FASTEST_MIB_PER_MS).clamp(MIN_INTERVAL, MAX_INTERVAL)
    }

    fn pressure(&self) -> Pressure {
        pressure(self.space.free_mib(), self.space.reserve_mib)
    }
}

fn pressure(free_mib: u64, reserve_mib: u64) -> Pressure {
    if free_mib < (reserve_mib / 4).clamp(32, 256) {
        Pressure::Exhausted
    } else if free_mib < reserve_mib {
        Pressure::BelowReserve
    } else {
        Pressure::None
    }
}

impl Guarded {
    fn regulate(&self, pressure: Pressure, has_changed: bool) {
        let Some(berth) = self.berth.upgrade() else { return };
        let mut written_before = self.written_before.lock();
        let must_wait = match pressure {
            Pressure::None => {
                *written_before = None;
                false
            }
            Pressure::BelowReserve => {
                let written = berth.vm.written_bytes();
                written.saturating_sub(*written_before.get_or_insert(written)) > ALLOWANCE_BYTES
            }
            Pressure::Exhausted => true,
        };
        berth.set_disk_state(if must_wait { DiskState::WaitingForRoom } else { DiskState::Usable });
        // Something else on the host can fill the store between two polls, or while no daemon runs.
        let mut checked_at = self.lost_write_checked_at.lock();
        if has_changed || checked_at.is_none_or(|time| time.elapsed() > LOST_WRITE_INTERVAL) {
            *checked_at = Some(Instant::now());
            if berth.vm.has_lost_write() {
                berth.set_disk_state(DiskState::WriteLost);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_vms_stop_before_the_store_is_full_whatever_the_reserve() {
        use Pressure::*;
        let at = |reserve| [0, 31, 255, 1023, 1024].map(|free| pressure(free, reserve));
        assert_eq!(at(1024), [Exhausted, Exhausted, Exhausted, BelowReserve, None]);
        assert_eq!(at(0), [Exhausted, Exhausted, None, None, None]);
    }
}

//! A jailed VMM, with the host's memory that is set aside for it.

use std::sync::Arc;
use std::time::Duration;

use kindling_vmm::Vm;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::workers::Deferred;

/// A refill that takes longer gets normal priority, since on a busy host background work gets almost
/// no CPU time.
pub const MAX_BACKGROUND: Duration = Duration::from_secs(3);

/// A jail with its VMM, which is started already or waits to be. Dropping it tears both down in the
/// background.
pub type Berth = Deferred<Machine>;

/// The fields are dropped in order, so the memory is given back only once the VMM has exited.
pub struct Machine {
    pub vm: Vm,
    /// During a rollback the old VM and the new one share a permit.
    pub memory: Mutex<Option<Arc<OwnedSemaphorePermit>>>,
    pub disk_state: watch::Sender<DiskState>,
    /// Cancelled when the teardown is complete.
    pub gone: CancellationToken,
    _cancels_gone: DropGuard,
}

#[derive(Clone, Copy, PartialEq)]
pub enum DiskState {
    Usable,
    /// The store is full, and the VMM is stopped.
    WaitingForRoom,
    /// The store was full, and the guest got an I/O error. This state is final.
    WriteLost,
}

impl Machine {
    pub fn new(vm: Vm) -> Self {
        let (gone, disk_state) = (CancellationToken::new(), watch::Sender::new(DiskState::Usable));
        let _cancels_gone = gone.clone().drop_guard();
        Self { vm, memory: Mutex::default(), disk_state, gone, _cancels_gone }
    }

    pub fn set_disk_state(&self, next: DiskState) {
        self.disk_state.send_if_modified(|state| {
            let is_change = *state != next && *state != DiskState::WriteLost;
            if is_change {
                *state = next;
                self.vm.set_held(next != DiskState::Usable);
            }
            is_change
        });
    }
}

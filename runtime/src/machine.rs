//! A jailed VMM, with the host's memory that is set aside for it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kindling_snapfs::{Store, remove_tree};
use kindling_vmm::{Vm, rescued_name};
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
    pub rescued: Arc<RescuedDisks>,
    /// During a rollback the old VM and the new one share a permit.
    pub memory: Mutex<Option<Arc<OwnedSemaphorePermit>>>,
    pub disk_state: watch::Sender<DiskState>,
    /// Cancelled when the teardown is complete.
    pub gone: CancellationToken,
    _cancels_gone: DropGuard,
}

/// The snapshot that a failed VM's teardown makes. Dropping this deletes it, unless it is claimed.
#[derive(Default)]
pub struct RescuedDisks(Mutex<Option<PathBuf>>);

impl RescuedDisks {
    /// Returns whether there is one.
    pub fn claim(&self) -> bool {
        self.0.lock().take().is_some()
    }
}

impl Drop for RescuedDisks {
    fn drop(&mut self) {
        // This happens only if the sandbox is deleted before its failure is recorded.
        if let Some(directory) = self.0.get_mut().take() {
            let _ = std::thread::Builder::new().spawn(move || remove_tree(&directory));
        }
    }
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
        Self {
            vm,
            rescued: Arc::default(),
            memory: Mutex::default(),
            disk_state,
            gone,
            _cancels_gone,
        }
    }

    /// For a VM that has failed. If it was a sandbox's, its teardown saves its disks.
    pub fn rescue_disks_if_kept(&self, store: &Store) {
        if self.vm.is_kept() {
            *self.rescued.0.lock() = Some(store.snapshot_dir(&rescued_name(self.vm.jail_id())));
            self.vm.rescue_disks(store.snapshots_dir());
        }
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

//! All that outlives a simulated daemon: its VMs, its store, its journal and its secrets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kindling_model::{SandboxId, SnapshotId};
use parking_lot::{Mutex, MutexGuard};

use crate::error::{Error, Result};
use crate::journal::{Contents, NetworkRules};

#[derive(Default)]
pub struct State {
    /// By jail.
    pub vms: BTreeMap<String, VmState>,
    pub snapshots: BTreeMap<SnapshotId, SnapshotState>,
    /// The journal as the next daemon would find it, and as it would be after a power cut.
    pub committed: Contents,
    pub synced: Contents,
    /// The sandboxes that have a secret of their own.
    pub secrets: BTreeSet<SandboxId>,
    /// The chance that any one step of a VM fails, and that any one commit does.
    pub vm_fault_rate: f64,
    pub journal_fault_rate: f64,
    /// Whether every VM waits for room in the store.
    pub is_full: bool,
    /// The clock, while no daemon runs.
    pub time: Timestamp,
    /// Counts the daemons that have died.
    generation: u32,
}

#[derive(Clone, Debug)]
pub struct VmState {
    pub sandbox: SandboxId,
    /// Stands for all of the guest's memory and files.
    pub data: u64,
    pub is_kept: bool,
    pub is_paused: bool,
    pub network: Option<NetworkRules>,
}

#[derive(Clone, Debug)]
pub struct SnapshotState {
    pub data: u64,
    pub is_synced: bool,
}

/// One daemon's way to the state.
#[derive(Clone, Default)]
pub struct World {
    state: Arc<Mutex<State>>,
    generation: u32,
}

impl World {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Destructors check this, since those of a killed process do not run.
    pub fn is_daemon_alive(&self) -> bool {
        self.state().generation == self.generation
    }

    pub fn kill_daemon(&mut self) {
        self.generation += 1;
        self.state().generation = self.generation;
    }

    /// What was not synced may or may not have reached the disk.
    pub fn cut_power(&self) {
        let mut state = self.state();
        state.vms.clear();
        state.snapshots.retain(|_, snapshot| snapshot.is_synced);
        if fastrand::u8(..4) > 0 {
            state.committed = state.synced.clone();
        }
        state.synced = state.committed.clone();
    }

    /// A step that takes time, and may fail.
    pub async fn step(&self) -> Result<()> {
        delay().await;
        let fails = fastrand::f64() < self.state().vm_fault_rate;
        if fails { Err(Error::Host("a simulated fault".into())) } else { Ok(()) }
    }
}

/// Lets other tasks in, as any real I/O does.
pub async fn delay() {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(1..6))).await;
}

//! Saves what a sandbox has written to its volumes.
//!
//! A writer works on its own copy of each. That copy becomes the volume's contents when the sandbox
//! is suspended, fails, goes back to a checkpoint or is deleted, and whenever another needs the
//! volume as it is now.

use std::sync::Arc;

use kindling_model::SandboxId;

use super::directory::Directory;
use super::entry::Turn;
use super::operations::Operations;
use super::phase::Phase;
use super::state_machine::StateMachine;
use super::vms::{Vm, Vms, VolumeSource};
use crate::error::{Error, Result};

pub struct VolumeSaver<V: Vms> {
    pub(super) directory: Arc<Directory<V>>,
    pub(super) machine: Arc<StateMachine<V>>,
    pub(super) vms: Arc<V>,
    pub(super) operations: Arc<Operations>,
}

impl<V: Vms> VolumeSaver<V> {
    /// The sandbox stays in the state that it is in. One that is gone has saved them already.
    pub async fn save_latest(self: &Arc<Self>, id: SandboxId) -> Result<()> {
        let save = async {
            let (turn, this) = (self.directory.get(id)?.turn().await?, self.clone());
            self.operations.spawn(async move { this.save(&turn, false).await }).await
        };
        save.await.or_else(|error| if let Error::NotFound(_) = error { Ok(()) } else { Err(error) })
    }

    /// With `is_last`, see [`VolumeSource::Ending`].
    pub(super) async fn save(&self, turn: &Turn<V>, is_last: bool) -> Result<()> {
        let (entry, record) = (&turn.entry, turn.entry.record());
        if !record.details.writes_volumes() {
            return Ok(());
        }
        if let Phase::Running(vm) | Phase::Paused(vm) = entry.phase() {
            let from = if is_last { VolumeSource::Ending(&vm) } else { VolumeSource::Running(&vm) };
            let saved = self.vms.save_volumes(&record, from).await;
            if vm.failure().is_none() {
                return saved;
            }
        }
        self.machine.record_failure(turn).await;
        // A suspend has saved them, and the disk of a failed sandbox is what its guest had synced.
        let Some(disk) = entry.disk() else { return Ok(()) };
        self.vms.save_volumes(&record, VolumeSource::Snapshot(&disk)).await
    }
}

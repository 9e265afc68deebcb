//! Suspends every sandbox, as before a reboot, and keeps new VMs from starting.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use kindling_model::{Drained, SandboxId};

use super::directory::Directory;
use super::entry::Entry;
use super::states::{Requester, States};
use super::vms::Vms;
use crate::capacity::Capacity;
use crate::error::{Error, Result};
use crate::journal::Journal;

pub struct Drainer<V: Vms> {
    pub(super) directory: Arc<Directory<V>>,
    pub(super) states: Arc<States<V>>,
    pub(super) capacity: Arc<Capacity>,
    pub(super) journal: Arc<dyn Journal>,
}

impl<V: Vms> Drainer<V> {
    /// The host stays drained until [`Self::undo`], or until the daemon restarts.
    pub async fn drain(&self) -> Drained {
        self.capacity.set_drained(true);
        let (mut drained, mut seen) = (Drained::default(), HashSet::new());
        // The second pass finds sandboxes whose create was being committed when the drain began.
        for _ in 0..2 {
            let entries = self.directory.all().into_iter().filter(|entry| seen.insert(entry.id));
            let suspends: Vec<_> = entries.map(|it| suspend(self.states.clone(), it)).collect();
            let mut outcomes = stream::iter(suspends).buffer_unordered(self.capacity.max_restores);
            while let Some((id, outcome)) = outcomes.next().await {
                match outcome {
                    Ok(had_vm) => drained.suspended += usize::from(had_vm),
                    Err(Error::NotFound(_)) => {}
                    Err(error) => drop(drained.failures.insert(id.to_string(), error.to_string())),
                }
            }
            let _ = self.journal.sync().await;
        }
        drained
    }

    pub fn undo(&self) {
        self.capacity.set_drained(false);
    }
}

/// Returns whether the sandbox had a VM.
async fn suspend<V: Vms>(
    states: Arc<States<V>>,
    entry: Arc<Entry<V>>,
) -> (SandboxId, Result<bool>) {
    let suspend = async {
        let turn = entry.turn().await?;
        if entry.phase().vm().is_none() {
            return Ok(false);
        }
        states.suspend_in(turn, Requester::Host).await.map(|_| true)
    };
    (entry.id, suspend.await)
}

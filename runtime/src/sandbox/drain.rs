//! Suspends every sandbox, as before a reboot, and keeps new VMs from starting.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::{StreamExt, stream};
use kindling_model::Drained;

use super::Entry;
use crate::{Error, Result, Runtime};

impl Runtime {
    /// It lasts until [`Self::end_drain`], or the daemon's next start.
    pub async fn drain(self: &Arc<Self>) -> Drained {
        self.is_draining.store(true, SeqCst);
        let (mut drained, mut seen) = (Drained::default(), HashSet::new());
        // A second look finds any that a create entered just as this began.
        for _ in 0..2 {
            let mut entries = self.entries(|_| true);
            entries.retain(|entry| seen.insert(entry.id.clone()));
            let suspends: Vec<_> =
                entries.into_iter().map(|it| self.clone().put_away(it)).collect();
            let mut outcomes = stream::iter(suspends).buffer_unordered(self.admission.turn_count);
            while let Some((id, outcome)) = outcomes.next().await {
                match outcome {
                    Ok(had_vm) => drained.suspended += usize::from(had_vm),
                    Err(Error::NotFound(_)) => {}
                    Err(error) => drop(drained.failures.insert(id, error.to_string())),
                }
            }
            let _ = self.sync_journal().await;
        }
        drained
    }

    pub fn end_drain(&self) {
        self.is_draining.store(false, SeqCst);
    }

    /// Returns whether it had a VM.
    async fn put_away(self: Arc<Self>, entry: Arc<Entry>) -> (String, Result<bool>) {
        let suspend = async {
            let turn = entry.turn().await?;
            match entry.phase().live() {
                Some(_) => self.suspend_in(turn).await.map(|_| true),
                None => Ok(false),
            }
        };
        (entry.id.clone(), suspend.await)
    }

    /// Whether a sandbox may get a VM.
    pub(crate) fn check_open(&self) -> Result<()> {
        match self.is_draining.load(SeqCst) {
            true => {
                Err(Error::Busy("the host is drained; `kindling drain --undo` ends that".into()))
            }
            false => Ok(()),
        }
    }
}

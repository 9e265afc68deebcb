//! What a new VM waits for: its admission, its turn and its memory.

use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::admission::{Ticket, Turn};
use crate::journal::Size;
use crate::tenants::Share;
use crate::{Caller, Error, Result, Runtime};

/// The longest wait in the queue, and then for memory.
const MAX_WAIT: Duration = Duration::from_secs(120);

/// How long an evicted VM is given to free its memory before another follows.
const EVICTION_GAP: Duration = Duration::from_millis(100);

impl Runtime {
    /// For one new sandbox of `count`: what it holds for its life, and what it holds while it has
    /// a VM.
    pub(crate) fn admit(
        &self,
        owner: &Caller,
        size: Size,
        count: usize,
    ) -> Result<(Share, Ticket)> {
        self.check_open()?;
        self.workshop.check_store()?;
        let most = self.config().limits.all_sandboxes;
        if self.directory.len() + count > most {
            return Err(Error::Limit(format!(
                "the host would have over {most} sandboxes, which is limits.all_sandboxes"
            )));
        }
        let mut share = self.catalog.sizes.admit(owner, size.memory_mib, size.disk_mib)?;
        let ticket = self.admission.admit(share.split_off_memory(), size.memory_mib)?;
        Ok((share, ticket))
    }

    pub(crate) async fn turn_to_restore(&self) -> Result<Turn<'_>> {
        timeout(MAX_WAIT, self.admission.turn()).await.map_err(|_| late())?
    }

    pub(crate) async fn await_memory(&self, mib: u32) -> Result<OwnedSemaphorePermit> {
        timeout(MAX_WAIT, self.memory(mib)).await.map_err(|_| late())
    }

    /// Pools give way: pooled VMs are evicted until the memory is there.
    pub(crate) async fn memory(&self, mib: u32) -> OwnedSemaphorePermit {
        let mut memory = std::pin::pin!(self.admission.memory(mib));
        loop {
            if let Ok(permit) = timeout(EVICTION_GAP, &mut memory).await {
                return permit;
            }
            drop(self.catalog.supplies().iter().find_map(|supply| supply.take()));
        }
    }
}

fn late() -> Error {
    Error::Busy(format!("no VM came free in {} s", MAX_WAIT.as_secs()))
}

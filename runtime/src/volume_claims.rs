//! Who writes to a volume, and what a sandbox holds for its volumes.

use std::sync::Arc;

use kindling_model::SandboxId;
use tokio::sync::watch;

use crate::error;
use crate::journal::{MountRecord, private_mib};
use crate::tenants::{Caller, QuotaReservation, disk_usage};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Writer {
    #[default]
    None,
    Sandbox(SandboxId),
    /// A file request, a delete of the volume, or a sandbox that is being deleted. Others wait.
    Brief,
}

pub type WriterSlot = Arc<watch::Sender<Writer>>;

/// The right to write to a volume. Dropping it frees the volume.
pub struct WriterClaim(WriterSlot);

impl WriterClaim {
    /// `None` if the volume has a writer.
    pub fn try_new(slot: &WriterSlot, writer: Writer) -> Option<Self> {
        let take = |present: &mut Writer| {
            let is_free = *present == Writer::None;
            if is_free {
                *present = writer;
            }
            is_free
        };
        slot.send_if_modified(take).then(|| Self(slot.clone()))
    }
}

impl Drop for WriterClaim {
    fn drop(&mut self) {
        self.0.send_replace(Writer::None);
    }
}

#[derive(Default)]
pub struct VolumeClaims {
    pub writers: Vec<WriterClaim>,
    /// For the private copies.
    pub _quota: Option<QuotaReservation>,
}

impl VolumeClaims {
    /// Fails if the private copies among these do not fit in the quota.
    pub fn for_copies(owner: &Caller, mounts: &[MountRecord]) -> error::Result<Self> {
        Ok(Self {
            writers: Vec::new(),
            _quota: Some(owner.reserve(disk_usage(private_mib(mounts)))?),
        })
    }

    pub fn set_writer(&self, writer: Writer) {
        self.writers.iter().for_each(|claim| _ = claim.0.send_replace(writer));
    }
}

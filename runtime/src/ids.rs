//! New ids. In unit tests they come from `fastrand`, so that a seed repeats a run.

#[cfg(not(test))]
use kindling_keys::random;
use kindling_model::{SandboxId, SnapshotId, VolumeId};

#[cfg(test)]
fn random() -> [u8; 8] {
    fastrand::u64(..).to_be_bytes()
}

pub fn new_sandbox_id() -> SandboxId {
    SandboxId::from_bytes(random())
}

pub fn new_snapshot_id() -> SnapshotId {
    SnapshotId::from_bytes(random())
}

pub fn new_volume_id() -> VolumeId {
    VolumeId::from_bytes(random())
}

//! The parts of the messages about a guest's disks.

use serde::{Deserialize, Serialize};

/// How many drives a sandbox has for volumes. They are its last ones, and are empty until used.
pub const VOLUME_DRIVES: u8 = 3;

pub const BLOCK_BYTES: u64 = 4096;

/// This many runs fit in one message.
pub const MAX_FREE_RUNS: usize = 5000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Disk {
    Root,
    Volume(u8),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub drive: u8,
    /// The drive's size, which the guest's kernel may be yet to learn of.
    pub bytes: u64,
    pub path: String,
    pub is_read_only: bool,
    /// Makes the root disk read-only, so that no symlink in the volume leads a write there.
    pub protects_root: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FreeBlocks {
    pub used_bytes: u64,
    /// The first block and the length of the longest free runs.
    pub runs: Vec<(u32, u32)>,
}

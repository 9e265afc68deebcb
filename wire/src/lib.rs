//! The protocol between the daemon and a guest's agent. It does no I/O of its own.
//!
//! Snapshots and restarts cut the byte stream and lose what was in flight, so messages are
//! numbered and kept until acknowledged: each arrives once and in order, across any number of
//! connections. [`HostLink`] trusts nothing that it reads; [`GuestLink`] trusts the host.

#![forbid(unsafe_code)]

pub mod bare_channel;
pub mod build;
mod cobs;
pub mod disks;
mod frame;
mod link;
mod message;
pub mod net;
pub mod path;
pub mod tool;
mod window;

pub use link::{GuestLink, HostLink};
pub use message::{Claim, Exit, Mode, Program, Recalled, Size, Spawn, Stream, ToGuest, ToHost};

/// The protocol's version. Snapshots contain old agents, so a host supports every earlier version.
pub const VERSION: u32 = 7;

/// The first version that has [`ToGuest::Freeze`].
pub const FREEZE_VERSION: u32 = 4;

/// The first version that mounts volumes, and lists its disks' free blocks.
pub const DISKS_VERSION: u32 = 6;

/// The first version that has files' metadata, and entries in the events of a watch.
pub const METADATA_VERSION: u32 = 7;

/// Where the initramfs has `e2fsck` and its libraries, if the root disk may need a repair.
pub const REPAIR_FOLDER: &str = "/repair";

/// The vsock port on which the agent listens.
pub const VSOCK_PORT: u32 = 1024;

/// Where a guest that stays in its initramfs mounts its disk.
pub const DISK_FOLDER: &str = "/disk";

/// The most input or output that one message carries.
pub const MAX_CHUNK_BYTES: usize = 60 * 1024;

/// How much of a command's input, or of its output, may be sent before the reader grants more.
pub const WINDOW_BYTES: u32 = 256 * 1024;

/// How many commands each end remembers, running or not.
pub const MAX_REMEMBERED: usize = 256;

/// How much output each end keeps: of one command, and of all of a sandbox's.
pub const MAX_KEPT_BYTES: usize = 1 << 20;
pub const MAX_SHARED_BYTES: usize = 8 << 20;

/// How much of its command's flow-control window a chunk uses. The fixed part keeps many tiny
/// chunks from holding more of the host's memory than a few large ones.
pub fn chunk_cost(len: usize) -> u32 {
    u32::try_from(len).unwrap_or(u32::MAX).saturating_add(64)
}

/// A way in which the peer broke the protocol, or a message that cannot be sent.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum Error {
    #[error("a frame is larger than {0} bytes")]
    Oversized(usize),
    #[error("a frame is corrupt")]
    Corrupt,
    #[error("a frame holds no known message")]
    Unknown,
    #[error("message {got} arrived where {expected} was due")]
    Gap { expected: u64, got: u64 },
    #[error("a message was acknowledged before it was sent")]
    FalseAck,
    #[error("the agent speaks protocol version {0}, and this host speaks up to {VERSION}")]
    Version(u32),
    #[error("no greeting came within {0} bytes")]
    NoGreeting(usize),
    #[error("too many messages are waiting to be acknowledged")]
    Backlog,
}

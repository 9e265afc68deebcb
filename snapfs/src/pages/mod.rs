//! The page server: a process of its own that fills restored VMs' memory through userfaultfd.
//!
//! The daemon starts it and hands it one *session* per VM, as a datagram of descriptors. A thread
//! serves each session until its VMM ends. If serving stops sooner, for whatever reason, the
//! session's FIFO closes, and the daemon fails the VM, which would otherwise hang on a fault. A
//! page server outlives its daemon for as long as it has a VM.

mod client;
mod counters;
mod descriptors;
pub mod download;
mod image;
mod removed;
mod server;
mod service;
mod session;
mod working_set;

pub use client::{PageServer, Paging};
pub use counters::PageCounts;
pub use server::serve;
pub use service::Service;
pub use working_set::WorkingSet;

pub const PAGE_BYTES: u64 = 4096;

/// A request is one byte, the mode, which says what its fourth descriptor is for.
const PREFETCH: u8 = 0;
const RECORD: u8 = 1;
const PREFETCH_ONCE: u8 = 2;
const DOWNLOADING: u8 = 3;

/// A request's descriptors: the session's FIFO, the listener, the memory file, the working set or
/// log or download directory, and the VMM's pidfd.
const REQUEST_FDS: usize = 5;

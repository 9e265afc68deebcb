//! The page server's counters, in shared memory that the daemon can read at any time.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::MemfdFlags;

const BYTES: usize = 2 * size_of::<u64>();

#[derive(Clone, Copy)]
pub struct PageCounts {
    pub faults: u64,
    pub prefetched_bytes: u64,
}

pub fn create() -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create("page-counters", MemfdFlags::CLOEXEC)?);
    file.set_len(BYTES as u64).map(|()| file)
}

pub fn read(file: &File) -> PageCounts {
    let mut counts = [[0; 8]; 2];
    let _ = file.read_exact_at(counts.as_flattened_mut(), 0);
    let [faults, prefetched_bytes] = counts.map(u64::from_ne_bytes);
    PageCounts { faults, prefetched_bytes }
}

/// The page server's writable mapping of the counters.
pub struct Counters(MmapRaw);

impl Counters {
    pub fn map(file: BorrowedFd) -> io::Result<Self> {
        MmapOptions::new().len(BYTES).map_raw(&file).map(Self)
    }

    pub fn faulted(&self) {
        self.counts()[0].fetch_add(1, Relaxed);
    }

    pub fn prefetched(&self, bytes: u64) {
        self.counts()[1].fetch_add(bytes, Relaxed);
    }

    fn counts(&self) -> &[AtomicU64; 2] {
        // SAFETY: the mapping is aligned to a page, is this long, and is written only through here.
        unsafe { &*self.0.as_mut_ptr().cast() }
    }
}

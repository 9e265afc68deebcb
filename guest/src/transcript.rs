//! A command's latest output, kept for a host that has not seen it.
//!
//! The output is in the guest's memory, so it outlives the daemon and is part of every snapshot.

use std::collections::VecDeque;
use std::time::SystemTime;

use kindling_wire::{MAX_KEPT_BYTES, Program, Stream, chunk_cost};

pub struct Transcript {
    pub summary: String,
    pub started_at_us: u64,
    chunks: VecDeque<(Stream, Vec<u8>)>,
    /// How many earlier chunks were discarded.
    dropped: u64,
    bytes: usize,
}

impl Transcript {
    pub fn new(program: &Program) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (summary, started_at_us) = (program.summary(), now.as_micros() as u64);
        Self { summary, started_at_us, chunks: VecDeque::new(), dropped: 0, bytes: 0 }
    }

    pub fn add(&mut self, stream: Stream, bytes: &[u8]) {
        self.bytes += chunk_cost(bytes.len()) as usize;
        self.chunks.push_back((stream, bytes.into()));
        self.discard_oldest(self.bytes.saturating_sub(MAX_KEPT_BYTES));
    }

    /// Discards the oldest `excess` bytes. Returns how much of `excess` is left over.
    pub fn discard_oldest(&mut self, mut excess: usize) -> usize {
        while excess > 0
            && let Some((_, bytes)) = self.chunks.pop_front()
        {
            let cost = chunk_cost(bytes.len()) as usize;
            (self.bytes, self.dropped) = (self.bytes - cost, self.dropped + 1);
            excess = excess.saturating_sub(cost);
        }
        excess
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many chunks were discarded, and how many are kept.
    pub fn chunk_counts(&self) -> (u64, usize) {
        (self.dropped, self.chunks.len())
    }

    pub fn chunk(&self, index: usize) -> Option<&(Stream, Vec<u8>)> {
        self.chunks.get(index)
    }
}

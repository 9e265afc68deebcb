//! A command's latest output, kept for a host that has not seen it.
//!
//! It is in the guest's memory, so it outlives the daemon, and every snapshot holds it as it was.

use std::collections::VecDeque;
use std::time::SystemTime;

use kindling_wire::{MAX_KEPT_BYTES, Program, Stream, chunk_cost};

pub struct Transcript {
    pub summary: String,
    pub started_at_us: u64,
    chunks: VecDeque<(Stream, Vec<u8>)>,
    /// The chunks that came before those.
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
        self.shed(self.bytes.saturating_sub(MAX_KEPT_BYTES));
    }

    /// Drops the oldest `excess` bytes. Returns how many of those it did not have.
    pub fn shed(&mut self, mut excess: usize) -> usize {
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

    /// How many chunks are gone, and how many are kept.
    pub fn extent(&self) -> (u64, usize) {
        (self.dropped, self.chunks.len())
    }

    pub fn chunk(&self, index: usize) -> Option<&(Stream, Vec<u8>)> {
        self.chunks.get(index)
    }
}

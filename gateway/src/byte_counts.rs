//! How many bytes a guest has sent and received on one connection, or in one request.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub enum Direction {
    FromGuest,
    ToGuest,
}

#[derive(Default)]
pub struct ByteCounts([AtomicU64; 2]);

impl ByteCounts {
    pub fn add(&self, direction: Direction, len: usize) {
        self.0[direction as usize].fetch_add(len as u64, Relaxed);
    }

    pub fn get(&self, direction: Direction) -> u64 {
        self.0[direction as usize].load(Relaxed)
    }
}

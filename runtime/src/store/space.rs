//! How much room the store has. New work is refused once that falls below the reserve.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use kindling_snapfs::{PendingWrites, StateDir};

use crate::error::{Error, Result};

pub struct StoreSpace {
    state: StateDir,
    pending_writes: PendingWrites,
    /// The setting `limits.store_reserve_mib`.
    pub reserve_mib: u64,
    free_mib: AtomicU64,
    size_bytes: AtomicU64,
    /// What the snapshots that are being written may still take.
    reserved_bytes: AtomicU64,
}

/// Room for a snapshot that is being written. Dropping it gives the room back.
pub struct DiskReservation(Arc<StoreSpace>, u64);

impl Drop for DiskReservation {
    fn drop(&mut self) {
        self.0.reserved_bytes.fetch_sub(self.1, Relaxed);
    }
}

impl StoreSpace {
    /// This blocks.
    pub fn new(state: &StateDir, reserve_mib: u32) -> anyhow::Result<Self> {
        let space = Self {
            state: state.clone(),
            pending_writes: PendingWrites::of(&state.store()),
            reserve_mib: reserve_mib.into(),
            free_mib: 0.into(),
            size_bytes: 0.into(),
            reserved_bytes: 0.into(),
        };
        space.measure().map(|_| space)
    }

    /// Returns the free MiB. This blocks.
    pub fn measure(&self) -> anyhow::Result<u64> {
        let free_mib = self.state.free_bytes()?.saturating_sub(self.pending_writes.bytes()) >> 20;
        self.free_mib.store(free_mib, Relaxed);
        self.size_bytes.store(self.state.size_bytes()?, Relaxed);
        Ok(free_mib)
    }

    /// As last measured, which is at most a second ago.
    pub fn free_mib(&self) -> u64 {
        self.free_mib.load(Relaxed)
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes.load(Relaxed)
    }

    /// Fails if the store was below its reserve when it was last measured. It does not block.
    pub fn check(&self) -> Result<()> {
        self.check_free(0)
    }

    /// Fails unless `bytes` fit above the reserve right now. This blocks.
    pub fn check_room(&self, bytes: u64) -> Result<()> {
        self.measure()?;
        self.check_free(bytes.div_ceil(1 << 20))
    }

    /// Like [`Self::check_room`], and no other reservation can count on the same room.
    pub fn reserve(self: &Arc<Self>, bytes: u64) -> Result<DiskReservation> {
        let all = bytes + self.reserved_bytes.fetch_add(bytes, Relaxed);
        let reservation = DiskReservation(self.clone(), bytes);
        self.check_room(all).map(|()| reservation)
    }

    fn check_free(&self, mib: u64) -> Result<()> {
        let (free, reserve) = (self.free_mib(), self.reserve_mib);
        if free >= reserve + mib {
            return Ok(());
        }
        let needs = if mib > 0 { format!(", this may take {mib}") } else { String::new() };
        Err(Error::StoreFull(format!(
            "the store is full: {free} MiB are free{needs}, and limits.store_reserve_mib keeps \
             {reserve}; delete sandboxes or checkpoints, or see `kindling store`"
        )))
    }
}

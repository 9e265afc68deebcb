//! Counts the round trips to VMMs' control sockets.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static COUNT: AtomicU64 = AtomicU64::new(0);

pub fn count_request() {
    COUNT.fetch_add(1, Relaxed);
}

/// How many requests this process has sent to VMMs.
pub fn vmm_requests() -> u64 {
    COUNT.load(Relaxed)
}

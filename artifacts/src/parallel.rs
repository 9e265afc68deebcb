//! Runs requests to a bucket side by side, since each mostly waits.

use anyhow::Result;
use parking_lot::Mutex;

/// Each request in flight holds about three copies of a chunk.
pub const REQUESTS: usize = 8;

/// Takes no further item after an error, and returns that error.
pub fn for_each<T>(
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let threads = items.size_hint().1.map_or(REQUESTS, |most| most.min(REQUESTS));
    let (items, outcome) = (Mutex::new(items), Mutex::new(Ok(())));
    let run = || {
        let has_failed = || outcome.lock().is_err();
        let next = || if has_failed() { None } else { items.lock().next() };
        if let Err(error) = std::iter::from_fn(next).try_for_each(&work) {
            *outcome.lock() = Err(error);
        }
    };
    std::thread::scope(|scope| {
        // With fewer threads it is only slower.
        (1..threads).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, run)));
        run();
    });
    outcome.into_inner()
}

//! A pool's size, which follows demand between two bounds.
//!
//! Each miss adds one item, so a burst that comes again finds all that it needs. Items that a whole
//! period had no use for are given up, half of them at a time.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bounds {
    pub min: usize,
    pub max: usize,
}

impl From<usize> for Bounds {
    fn from(size: usize) -> Self {
        Self { min: size, max: size }
    }
}

#[derive(Default)]
pub struct Demand {
    /// Locked for each change of `size`.
    bounds: Mutex<Bounds>,
    size: AtomicUsize,
    /// The fewest items that a take has left in this period.
    fewest_ready: AtomicUsize,
}

impl Demand {
    pub fn bounds(&self) -> Bounds {
        *self.bounds.lock()
    }

    pub fn size(&self) -> usize {
        self.size.load(Relaxed)
    }

    /// The size starts at the minimum.
    pub fn set_bounds(&self, new: Bounds) {
        let mut bounds = self.bounds.lock();
        *bounds = new;
        self.size.store(new.min, Relaxed);
    }

    pub fn note_take(&self, still_ready: usize) {
        self.fewest_ready.fetch_min(still_ready, Relaxed);
    }

    /// Returns whether the size has changed.
    pub fn note_miss(&self) -> bool {
        self.note_take(0);
        self.change_size(|size| size + 1)
    }

    /// Returns whether the size has changed.
    pub fn end_period(&self) -> bool {
        let unused = self.fewest_ready.swap(usize::MAX, Relaxed);
        self.change_size(|size| size - unused.min(size).div_ceil(2))
    }

    fn change_size(&self, change: impl FnOnce(usize) -> usize) -> bool {
        let bounds = self.bounds.lock();
        let new = change(self.size()).min(bounds.max).max(bounds.min);
        self.size.swap(new, Relaxed) != new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_grows_with_misses_stays_while_it_is_used_and_then_shrinks() {
        let demand = Demand::default();
        demand.set_bounds(Bounds { min: 2, max: 12 });
        assert_eq!((0..20).filter(|_| demand.note_miss()).count(), 10);
        let after_period = |fewest_ready: Option<usize>| {
            fewest_ready.into_iter().for_each(|ready| demand.note_take(ready));
            demand.end_period();
            demand.size()
        };
        assert_eq!(
            [None, Some(0), Some(4), None, None, None].map(after_period),
            [12, 12, 10, 5, 2, 2]
        );
    }
}

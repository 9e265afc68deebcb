//! Keeps garbage collection from deleting what an upload needs.
//!
//! An upload pins each object before it writes or refers to it, until its manifest is in the index.
//! A collection spares all that was pinned at any time since it began.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::Digest;

#[derive(Default)]
pub struct Collector {
    state: Mutex<State>,
    batch_deleted: Condvar,
    turn: Mutex<()>,
}

#[derive(Default)]
struct State {
    pins: HashMap<Digest, usize>,
    /// Set during a collection.
    spared: Option<HashSet<Digest>>,
    being_deleted: HashSet<Digest>,
}

/// Dropping it releases the objects.
pub struct Pins<'a> {
    collector: &'a Collector,
    held: HashSet<Digest>,
}

pub struct Collection<'a> {
    collector: &'a Collector,
    _turn: MutexGuard<'a, ()>,
}

impl Collector {
    pub fn pins(&self) -> Pins<'_> {
        Pins { collector: self, held: HashSet::new() }
    }

    /// Call it before reading which manifests exist.
    pub fn begin(&self) -> Collection<'_> {
        let (_turn, mut state) = (self.turn.lock(), self.state.lock());
        state.spared = Some(state.pins.keys().copied().collect());
        Collection { collector: self, _turn }
    }
}

impl Pins<'_> {
    /// Waits if the object is being deleted just now. Returns false if this holds it already.
    pub fn add(&mut self, id: Digest) -> bool {
        let is_new = self.held.insert(id);
        if is_new {
            let mut state = self.collector.state.lock();
            self.collector
                .batch_deleted
                .wait_while(&mut state, |it| it.being_deleted.contains(&id));
            *state.pins.entry(id).or_default() += 1;
            state.spared.as_mut().map(|spared| spared.insert(id));
        }
        is_new
    }
}

impl Drop for Pins<'_> {
    fn drop(&mut self) {
        let pins = &mut self.collector.state.lock().pins;
        for id in &self.held {
            pins.entry(*id).and_modify(|count| *count -= 1);
            if pins.get(id) == Some(&0) {
                pins.remove(id);
            }
        }
    }
}

impl Collection<'_> {
    /// Calls `delete` with those of the objects that are not spared. Returns whether that was all.
    pub fn delete<T>(
        &self,
        objects: &[(Digest, T)],
        delete: impl FnOnce(Vec<&T>) -> Result<()>,
    ) -> Result<bool> {
        let mut state = self.collector.state.lock();
        let is_spared = |id| state.spared.as_ref().is_some_and(|it| it.contains(id));
        let (ids, doomed): (_, Vec<_>) =
            objects.iter().filter(|it| !is_spared(&it.0)).map(|(id, it)| (*id, it)).unzip();
        state.being_deleted = ids;
        let is_all = doomed.len() == objects.len();
        let outcome = MutexGuard::unlocked(&mut state, || delete(doomed));
        state.being_deleted.clear();
        self.collector.batch_deleted.notify_all();
        outcome.map(|()| is_all)
    }
}

impl Drop for Collection<'_> {
    fn drop(&mut self) {
        self.collector.state.lock().spared = None;
    }
}

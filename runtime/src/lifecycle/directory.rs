//! The sandboxes that exist, by id and by age. Any shard can look one up.

use std::sync::Arc;

use dashmap::DashMap;
use kindling_model::{List, SandboxId};

use super::entry::Entry;
use super::vms::Vms;
use crate::age_index::{AgeIndex, Page};
use crate::error::Result;
use crate::tenants::Caller;

pub struct Directory<V: Vms> {
    by_id: DashMap<SandboxId, Arc<Entry<V>>>,
    /// It is changed while the id's slot in `by_id` is locked, so the two agree.
    by_age: AgeIndex<Entry<V>>,
}

impl<V: Vms> Default for Directory<V> {
    fn default() -> Self {
        Self { by_id: DashMap::new(), by_age: AgeIndex::default() }
    }
}

impl<V: Vms> Directory<V> {
    pub fn insert(&self, entry: Arc<Entry<V>>) {
        let _slot = self.by_id.entry(entry.id).insert(entry.clone());
        self.by_age.insert(&entry.cursor, entry.clone());
    }

    pub fn remove(&self, id: SandboxId) -> Result<Arc<Entry<V>>> {
        let removed = self.by_id.remove_if(&id, |_, entry| {
            self.by_age.remove(&entry.cursor);
            true
        });
        Ok(removed.ok_or_else(|| id.unknown())?.1)
    }

    /// Another tenant's sandbox gives the same error as one that does not exist.
    pub fn find(&self, caller: &Caller, id: SandboxId) -> Result<Arc<Entry<V>>> {
        let entry = self.by_id.get(&id).filter(|entry| caller.sees(entry.owner.tenant()));
        Ok(entry.ok_or_else(|| id.unknown())?.clone())
    }

    pub fn get(&self, id: SandboxId) -> Result<Arc<Entry<V>>> {
        Ok(self.by_id.get(&id).ok_or_else(|| id.unknown())?.clone())
    }

    pub fn contains(&self, id: SandboxId) -> bool {
        self.by_id.contains_key(&id)
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Arc<Entry<V>>> {
        self.by_age.all()
    }

    pub fn page<T>(&self, page: &Page, select: impl Fn(&Entry<V>) -> Option<T>) -> List<T> {
        self.by_age.page(page, select)
    }
}

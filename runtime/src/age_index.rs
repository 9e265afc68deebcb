//! Keeps sandboxes or checkpoints in order of age, so that a page costs only its own length.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use jiff::Timestamp;
use kindling_model::List;
use parking_lot::Mutex;

/// A scan takes this many items at a time, so that it never holds the lock against a create.
const BATCH: usize = 128;

/// An item's key, which is also the cursor of the page that follows the item.
pub fn cursor(created_at: Timestamp, id: impl Display) -> String {
    format!("{:018}-{id}", created_at.as_microsecond())
}

/// Which part of a listing to return.
#[derive(Clone, Default)]
pub struct Page {
    pub cursor: Option<String>,
    pub limit: usize,
    pub is_newest_first: bool,
}

pub struct AgeIndex<T>(Mutex<BTreeMap<Arc<str>, Arc<T>>>);

impl<T> Default for AgeIndex<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> AgeIndex<T> {
    pub fn insert(&self, cursor: &str, item: Arc<T>) {
        self.0.lock().insert(cursor.into(), item);
    }

    pub fn remove(&self, cursor: &str) {
        self.0.lock().remove(cursor);
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Arc<T>> {
        self.scan(None, false).map(|(_, item)| item).collect()
    }

    /// `select` returns what to list for an item, or `None` to leave it out.
    pub fn page<U>(&self, page: &Page, select: impl Fn(&T) -> Option<U>) -> List<U> {
        let items = self.scan(page.cursor.as_deref().map(Into::into), page.is_newest_first);
        let mut selected = items.filter_map(|(cursor, item)| Some((select(&item)?, cursor)));
        let (data, cursors): (Vec<_>, Vec<_>) = selected.by_ref().take(page.limit).unzip();
        let next_cursor = selected.next().and(cursors.last()).map(|cursor| cursor.to_string());
        List { data, next_cursor }
    }

    fn scan(
        &self,
        mut after: Option<Arc<str>>,
        is_newest_first: bool,
    ) -> impl Iterator<Item = (Arc<str>, Arc<T>)> {
        let next_batch = move || {
            let (items, start) = (self.0.lock(), after.as_deref().map_or(Unbounded, Excluded));
            let copy = |(cursor, item): (&Arc<str>, &Arc<T>)| (cursor.clone(), item.clone());
            let batch: Vec<_> = if is_newest_first {
                items.range::<str, _>((Unbounded, start)).rev().take(BATCH).map(copy).collect()
            } else {
                items.range::<str, _>((start, Unbounded)).take(BATCH).map(copy).collect()
            };
            after = Some(batch.last()?.0.clone());
            Some(batch)
        };
        std::iter::from_fn(next_batch).flatten()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn paging_through_all_items_looks_at_each_about_once() {
        for (count, is_newest_first) in [(1000, false), (10_000, false), (10_000, true)] {
            let index = AgeIndex::default();
            for number in 0..count {
                index.insert(&cursor(Timestamp::from_second(number).unwrap(), "id"), number.into());
            }
            let mut page = Page { cursor: None, limit: 100, is_newest_first };
            let (looked_at, mut listed) = (Cell::new(0), Vec::new());
            loop {
                let found = index.page(&page, |number| {
                    looked_at.set(looked_at.get() + 1);
                    Some(*number)
                });
                listed.extend(found.data);
                let Some(cursor) = found.next_cursor else { break };
                page.cursor = Some(cursor);
            }
            if is_newest_first {
                listed.reverse();
            }
            assert!(listed.into_iter().eq(0..count));
            assert_eq!(looked_at.get(), count + count / 100 - 1);
        }
    }
}

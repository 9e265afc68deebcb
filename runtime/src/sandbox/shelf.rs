//! The checkpoints that exist.

use std::collections::HashMap;
use std::sync::Arc;

use kindling_model::{self as model, List};
use parking_lot::Mutex;

use super::entry::cursor;
use crate::journal::Details;
use crate::snapshot::Saved;
use crate::tenants::Share;
use crate::{Caller, Error, Result};

pub struct Checkpoint {
    pub about: model::Checkpoint,
    pub details: Details,
    pub saved: Arc<Saved>,
    /// Its disk, in its tenant's quota.
    pub share: Mutex<Option<Share>>,
}

/// By sandbox, and then oldest first.
#[derive(Default)]
pub struct Shelf(Mutex<HashMap<String, Vec<Arc<Checkpoint>>>>);

impl Shelf {
    pub fn add(&self, checkpoint: Arc<Checkpoint>) {
        let mut all = self.0.lock();
        let own = all.entry(checkpoint.about.sandbox_id.clone()).or_default();
        let at = own.partition_point(|it| it.about.created_at <= checkpoint.about.created_at);
        own.insert(at, checkpoint);
    }

    /// Returns whether it was there.
    pub fn remove(&self, about: &model::Checkpoint) -> bool {
        let mut all = self.0.lock();
        let Some(own) = all.get_mut(&about.sandbox_id) else { return false };
        let found = own.iter().position(|it| it.about.id == about.id).map(|at| own.remove(at));
        if own.is_empty() {
            all.remove(&about.sandbox_id);
        }
        found.is_some()
    }

    pub fn of(&self, sandbox: &str) -> Vec<Arc<Checkpoint>> {
        self.0.lock().get(sandbox).cloned().unwrap_or_default()
    }

    pub fn matching(&self, wanted: impl Fn(&model::Checkpoint) -> bool) -> Vec<Arc<Checkpoint>> {
        self.0.lock().values().flatten().filter(|it| wanted(&it.about)).cloned().collect()
    }

    /// Another tenant's is one that does not exist.
    pub fn find(&self, caller: &Caller, id: &str) -> Result<Arc<Checkpoint>> {
        let found = self.matching(|it| it.id == id && caller.sees(&it.tenant)).pop();
        found.ok_or_else(|| Error::NotFound(format!("there is no checkpoint {id:?}")))
    }

    /// Oldest first.
    pub fn page(
        &self,
        wanted: impl Fn(&model::Checkpoint) -> bool,
        after: Option<String>,
        limit: usize,
    ) -> List<model::Checkpoint> {
        let place = |it: &model::Checkpoint| Some(cursor(it.created_at, &it.id));
        let mut found = self.matching(|it| wanted(it) && place(it) > after);
        found.sort_by_cached_key(|it| place(&it.about));
        let data: Vec<_> = found.iter().take(limit).map(|it| it.about.clone()).collect();
        List { next_cursor: data.last().filter(|_| found.len() > limit).and_then(place), data }
    }
}

//! The checkpoints that exist: by id, by sandbox and by age.

use std::collections::HashMap;
use std::sync::Arc;

use kindling_model::{List, SandboxId, SnapshotId};
use parking_lot::Mutex;

use super::super::vms::Vms;
use crate::age_index::{AgeIndex, Page, cursor};
use crate::journal::CheckpointRecord;
use crate::tenants::{Caller, QuotaReservation};

pub struct Checkpoint<V: Vms> {
    pub record: CheckpointRecord,
    pub owner: Caller,
    pub snapshot: Arc<V::Snapshot>,
    /// A delete takes it, so that a restore which is under way does not keep the quota used.
    pub quota: Mutex<Option<QuotaReservation>>,
}

pub struct CheckpointIndex<V: Vms> {
    tables: Mutex<Tables<V>>,
    /// It is changed while `tables` is locked.
    by_age: AgeIndex<Checkpoint<V>>,
}

struct Tables<V: Vms> {
    by_id: HashMap<SnapshotId, Arc<Checkpoint<V>>>,
    /// Oldest first.
    by_sandbox: HashMap<SandboxId, Vec<Arc<Checkpoint<V>>>>,
}

impl<V: Vms> Default for CheckpointIndex<V> {
    fn default() -> Self {
        let tables = Tables { by_id: HashMap::new(), by_sandbox: HashMap::new() };
        Self { tables: tables.into(), by_age: AgeIndex::default() }
    }
}

impl<V: Vms> CheckpointIndex<V> {
    pub fn insert(&self, checkpoint: Arc<Checkpoint<V>>) {
        let CheckpointRecord { id, sandbox_id, created_at, .. } = checkpoint.record;
        let mut tables = self.tables.lock();
        let own = tables.by_sandbox.entry(sandbox_id).or_default();
        own.insert(
            own.partition_point(|it| it.record.created_at <= created_at),
            checkpoint.clone(),
        );
        self.by_age.insert(&cursor(created_at, id), checkpoint.clone());
        tables.by_id.insert(id, checkpoint);
    }

    pub fn remove(&self, id: SnapshotId) -> Option<Arc<Checkpoint<V>>> {
        let mut tables = self.tables.lock();
        let checkpoint = tables.by_id.remove(&id)?;
        let CheckpointRecord { sandbox_id, created_at, .. } = checkpoint.record;
        self.by_age.remove(&cursor(created_at, id));
        let own = tables.by_sandbox.entry(sandbox_id).or_default();
        own.retain(|it| it.record.id != id);
        if own.is_empty() {
            tables.by_sandbox.remove(&sandbox_id);
        }
        Some(checkpoint)
    }

    pub fn get(&self, id: SnapshotId) -> Option<Arc<Checkpoint<V>>> {
        self.tables.lock().by_id.get(&id).cloned()
    }

    /// Oldest first.
    pub fn of(&self, sandbox: SandboxId) -> Vec<Arc<Checkpoint<V>>> {
        self.tables.lock().by_sandbox.get(&sandbox).cloned().unwrap_or_default()
    }

    /// Oldest first.
    pub fn rolling_of(&self, sandbox: SandboxId) -> Vec<SnapshotId> {
        let all = self.of(sandbox);
        all.iter().filter(|it| it.record.is_rolling).map(|it| it.record.id).collect()
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Arc<Checkpoint<V>>> {
        self.by_age.all()
    }

    pub fn page<T>(&self, page: &Page, select: impl Fn(&CheckpointRecord) -> Option<T>) -> List<T> {
        self.by_age.page(page, |checkpoint| select(&checkpoint.record))
    }
}

//! Keeps a request from changing a record while that moves to another node.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};
use tokio::time::timeout;

use crate::error::{Error, Result};

const MAX_WAIT: Duration = Duration::from_secs(120);

/// A lock for each unit, which exists only while it is used.
#[derive(Default)]
pub struct UnitLocks(Mutex<HashMap<String, Weak<RwLock<()>>>>);

/// While it is held, the records stay on this node.
pub type Stay = OwnedRwLockReadGuard<()>;

impl UnitLocks {
    pub async fn stay(&self, unit: &str) -> Result<Stay> {
        timeout(MAX_WAIT, self.of(unit).read_owned()).await.map_err(|_| busy(unit))
    }

    pub async fn for_move(&self, unit: &str) -> Result<OwnedRwLockWriteGuard<()>> {
        timeout(MAX_WAIT, self.of(unit).write_owned()).await.map_err(|_| busy(unit))
    }

    fn of(&self, unit: &str) -> Arc<RwLock<()>> {
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|_, lock| lock.strong_count() > 0);
        }
        all.get(unit).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lock = Arc::default();
            all.insert(unit.into(), Arc::downgrade(&lock));
            lock
        })
    }
}

fn busy(unit: &str) -> Error {
    Error::Busy(format!("{unit} is still moving between nodes, or a request keeps it from that"))
}

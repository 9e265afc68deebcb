//! The policies that the operator has put above those of tenants' sandboxes.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::RwLock;
use tokio::sync::watch;

use crate::policy::Policy;

#[derive(Default)]
pub struct Ceilings {
    by_tenant: RwLock<HashMap<String, Arc<Policy>>>,
    revision: AtomicU64,
    changes: watch::Sender<()>,
}

impl Ceilings {
    /// Open connections that it does not allow are closed.
    pub fn set(&self, tenant: &str, ceiling: Option<Policy>) {
        match ceiling {
            Some(policy) => self.by_tenant.write().insert(tenant.into(), policy.into()),
            None => self.by_tenant.write().remove(tenant),
        };
        self.revision.fetch_add(1, SeqCst);
        self.changes.send_replace(());
    }

    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// It rises with each change.
    pub(crate) fn revision(&self) -> u64 {
        self.revision.load(SeqCst)
    }

    pub(crate) fn of(&self, tenant: &str) -> Option<Arc<Policy>> {
        self.by_tenant.read().get(tenant).cloned()
    }
}

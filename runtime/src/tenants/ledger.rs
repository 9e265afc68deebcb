//! In a fleet: the tenants whose usage on this node PostgreSQL does not have yet.

use std::collections::BTreeSet;
use std::sync::Arc;

use kindling_metastore::Session;
use kindling_model::TenantName;
use parking_lot::Mutex;

pub struct Ledger {
    pub session: Arc<Session>,
    pub changed: Mutex<BTreeSet<TenantName>>,
}

impl Ledger {
    pub fn new(session: Arc<Session>) -> Arc<Self> {
        Arc::new(Self { session, changed: Mutex::default() })
    }
}

//! Locks that keep two jobs from changing one template at once, and that share builds out fairly.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use kindling_model::{PoolName, TemplateKey, TenantName};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};

#[derive(PartialEq, Eq, Hash)]
pub enum Subject {
    /// Held by whoever builds or deletes this snapshot.
    Snapshot(PoolName),
    /// A tenant runs one build at a time, and makes one new size at a time.
    BuildsOf(TenantName),
    SizesOf(TenantName),
}

pub struct Locks {
    locks: Mutex<HashMap<Subject, Arc<tokio::sync::Mutex<()>>>>,
    builds: Arc<Semaphore>,
}

/// The right to build one template now.
pub struct BuildTurn {
    _template: OwnedMutexGuard<()>,
    _tenant: Option<OwnedMutexGuard<()>>,
    _permit: OwnedSemaphorePermit,
}

impl Locks {
    pub fn new(max_builds: usize) -> Self {
        Self { locks: Mutex::default(), builds: Semaphore::new(max_builds).into() }
    }

    pub fn of(&self, subject: Subject) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| Arc::strong_count(lock) > 1);
        locks.entry(subject).or_default().clone()
    }

    pub async fn build_turn(&self, key: &TemplateKey) -> BuildTurn {
        let _template = self.of(Subject::Snapshot(key.clone().into())).lock_owned().await;
        let tenant = key.tenant.clone().map(|it| self.of(Subject::BuildsOf(it)).lock_owned());
        let _tenant = OptionFuture::from(tenant).await;
        let _permit = self.builds.clone().acquire_owned().await.expect("it is never closed");
        BuildTurn { _template, _tenant, _permit }
    }
}

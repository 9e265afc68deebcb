//! The background work on artifacts: uploads, evictions and garbage collection. Each has a task of
//! its own, so that a slow bucket holds up no eviction.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kindling_model::{PoolName, TemplateKey};
use tokio::time::{sleep, timeout};

use crate::catalog::{Catalog, archive};
use crate::error::{Error, Result};
use crate::lifecycle::Directory;
use crate::microvms::MicroVms;
use crate::snapshot::{self, SnapshotStore};
use crate::tenants::Tenants;

/// How often a job runs if nothing asks for it, and how long it waits after a failure.
const PERIOD: Duration = Duration::from_secs(5);

/// The pause between two runs of a job. A collection takes at most a tenth of the time.
const MIN_PAUSE: Duration = Duration::from_millis(200);
const PAUSE_FACTOR: u32 = 9;
const MAX_PAUSE: Duration = Duration::from_secs(600);

/// For a tenant with a key of its own: how long a template that no VM uses stays in the clear, and
/// how long an entry of its build cache does.
const TEMPLATE_IDLE_TIME: Duration = Duration::from_secs(60);
const BUILD_CACHE_IDLE_TIME: Duration = Duration::from_secs(15 * 60);

pub struct Maintenance {
    pub snapshots: Arc<SnapshotStore>,
    pub catalog: Arc<Catalog>,
    pub directory: Arc<Directory<MicroVms>>,
    pub tenants: Arc<Tenants>,
}

impl Maintenance {
    pub async fn run(self: Arc<Self>) {
        // A fleet spaces its collections out itself.
        let pause_factor = if self.snapshots.artifacts.fleet.is_some() { 0 } else { PAUSE_FACTOR };
        tokio::join!(
            self.repeat("an upload", 0, || self.upload()),
            self.repeat("an eviction", 0, || self.evict()),
            self.repeat("garbage collection", pause_factor, || self.collect()),
        );
    }

    async fn repeat<F: Future<Output = Result<()>>>(
        &self,
        what: &str,
        pause_factor: u32,
        job: impl Fn() -> F,
    ) {
        let artifacts = &self.snapshots.artifacts;
        let (mut work, mut last_error) = (artifacts.work.subscribe(), None);
        loop {
            let began = Instant::now();
            let is_needed = artifacts.is_in_use() || !self.tenants.with_own_keys().is_empty();
            let error = if is_needed { job().await.err().map(|it| it.to_string()) } else { None };
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!("{what} will be tried again: {error}");
            }
            let pause = if error.is_some() { PERIOD } else { began.elapsed() * pause_factor };
            last_error = error;
            sleep(pause.clamp(MIN_PAUSE, MAX_PAUSE)).await;
            let _ = timeout(PERIOD, work.changed()).await;
        }
    }

    /// One that fails does not keep the others from being tried, unless the bucket is at fault.
    async fn upload(&self) -> Result<()> {
        let mut outcome = Ok(());
        let mut note = |next: Result<()>| match next {
            Err(error @ Error::Busy(_)) => Err(error),
            next => {
                outcome = outcome.clone().and(next);
                Ok(())
            }
        };
        for key in archive::needing_upload(&self.catalog) {
            note(archive::upload(&self.catalog, &key).await.map(drop))?;
        }
        let mut due = self.snapshots.all();
        due.retain(|it| it.is_kept() && it.needs_upload());
        for snapshot in due.into_iter().map(|it| Arc::downgrade(&it)).collect::<Vec<_>>() {
            if let Some(snapshot) = snapshot.upgrade() {
                note(snapshot::upload(&snapshot).await)?;
            }
        }
        for key in self.catalog.keys() {
            if (key.is_default() || archive::is_pooled(&self.catalog, &key))
                && self.catalog.owner_of(&key).check_key().is_ok()
            {
                note(archive::unarchive(self.catalog.clone(), key).await)?;
            }
        }
        outcome
    }

    async fn evict(&self) -> Result<()> {
        let (snapshots, owners) = (self.snapshots.clone(), self.tenants.with_own_keys());
        let evict = move || {
            for snapshot in snapshots.all().iter().filter(|it| it.owner.has_own_key()) {
                snapshot::evict(snapshot)?;
            }
            for owner in owners {
                snapshots
                    .store
                    .cache(owner.tenant().as_str())
                    .remove_unused_for(BUILD_CACHE_IDLE_TIME);
            }
            snapshot::trim_cache(&snapshots)
        };
        self.snapshots.workers.call(evict).await?;
        let not_uploaded = archive::needing_upload(&self.catalog);
        let mut uploaded = self.catalog.keys();
        uploaded.retain(|key| !not_uploaded.contains(key));
        for key in uploaded {
            let is_idle =
                archive::unused_for(&self.catalog, &key).is_some_and(|it| it > TEMPLATE_IDLE_TIME);
            if is_idle && self.catalog.owner_of(&key).has_own_key() && !self.is_in_use(&key) {
                // One that is being built is archived later.
                let _ = archive::archive(&self.catalog, &key).await;
            }
        }
        Ok(())
    }

    /// Whether the template has a pool, or a VM that started from it.
    pub fn is_in_use(&self, key: &TemplateKey) -> bool {
        let name_of = |id: &String| id.split_once('=')?.0.parse::<PoolName>().ok();
        let mut vms = self.directory.all().into_iter().filter_map(|entry| entry.vm());
        archive::is_pooled(&self.catalog, key)
            || vms.any(|vm| {
                vm.spec.template_id.as_ref().and_then(name_of).is_some_and(|it| it.template == *key)
            })
    }

    async fn collect(&self) -> Result<()> {
        let (catalog, repository) =
            (self.catalog.clone(), self.snapshots.artifacts.repository.clone());
        let collect = move || {
            archive::remove_outdated_artifacts(&catalog)?;
            repository.collect_if_due()
        };
        self.snapshots.workers.call(collect).await
    }
}

//! Seals what a tenant has stored: when it adopts a key, and when that key is revoked.

use std::sync::Arc;
use std::time::Duration;

use kindling_gateway::Gateway;
use kindling_model::TemplateKey;
use kindling_snapfs::scrub_database;

use crate::catalog::archive;
use crate::error::{Error, Result};
use crate::lifecycle::TenantData;
use crate::maintenance::Maintenance;
use crate::microvms::MicroVms;
use crate::snapshot;
use crate::template::template_id_of;
use crate::tenants::Caller;

pub struct Sealer {
    pub maintenance: Arc<Maintenance>,
    pub tenant_data: Arc<TenantData<MicroVms>>,
    pub gateway: Arc<Gateway>,
}

impl Sealer {
    /// Opens the tenant's secrets, and seals those and the variables that are not sealed yet.
    pub async fn unlock(&self, owner: &Caller) -> Result<()> {
        if let Some(key) = owner.data_key()? {
            self.gateway.vault().unlock(owner.tenant().to_string(), key).await?;
        }
        self.tenant_data.seal_records(owner).await
    }

    /// Seals all that no VM is using.
    pub async fn seal_stored(&self, owner: &Caller) -> Result<()> {
        self.unlock(owner).await?;
        self.seal_files(owner, |key| !self.maintenance.is_in_use(key)).await?;
        self.remove_traces(owner).await
    }

    /// Ends the tenant's VMs, and succeeds once nothing of it is in the clear. After an error it has
    /// done all that it could, which without the key is little.
    pub async fn seal_all(&self, owner: &Caller) -> Result<()> {
        let suspended = self.tenant_data.suspend_all(owner).await;
        let recorded = self.tenant_data.seal_records(owner).await;
        suspended.and(recorded).and(self.seal_files(owner, |_| true).await)?;
        let snapshots = self.maintenance.snapshots.clone();
        let is_local =
            snapshots.all().iter().any(|it| it.owner.tenant() == owner.tenant() && it.is_local());
        if is_local || owner.describe().usage.memory_mib > 0 {
            return Err(Error::Busy("a request of the tenant's has yet to end".into()));
        }
        self.remove_traces(owner).await
    }

    async fn seal_files(
        &self,
        owner: &Caller,
        may_archive: impl Fn(&TemplateKey) -> bool,
    ) -> Result<()> {
        let (Maintenance { snapshots, catalog, .. }, mut outcome) = (&*self.maintenance, Ok(()));
        let is_own = |key: &TemplateKey| key.tenant.as_ref() == Some(owner.tenant());
        let repository = &snapshots.artifacts.repository;
        for name in
            repository.names().into_iter().filter(|it| repository.is_sealed(it) == Some(false))
        {
            if template_id_of(&name).is_some_and(|(_, pool)| is_own(&pool.template)) {
                let (repository, owner) = (repository.clone(), owner.clone());
                let seal =
                    move || owner.data_key()?.map_or(Ok(()), |key| repository.seal(&name, &key));
                outcome = outcome.and(snapshots.workers.call(seal).await);
            }
        }
        let mut own = snapshots.all();
        own.retain(|it| it.owner.tenant() == owner.tenant() && (it.is_kept() || it.is_uploaded()));
        for snapshot in &own {
            outcome = outcome.and(snapshot::upload(snapshot).await);
        }
        let evict = move || own.into_iter().try_for_each(|it| snapshot::evict(&it).map(drop));
        outcome = outcome.and(snapshots.workers.call(evict).await);
        for key in catalog.keys().into_iter().filter(is_own) {
            outcome = outcome.and(match may_archive(&key) {
                true => archive::archive(catalog, &key).await,
                false => archive::upload(catalog, &key).await.map(drop),
            });
        }
        outcome
    }

    /// Removes the build cache, the chunks that have been replaced, and the databases' old rows.
    async fn remove_traces(&self, owner: &Caller) -> Result<()> {
        let (snapshots, tenant) = (self.maintenance.snapshots.clone(), owner.tenant().clone());
        let remove = move || {
            let (store, repository) = (&snapshots.store, &snapshots.artifacts.repository);
            store.cache(tenant.as_str()).remove_unused_for(Duration::ZERO);
            snapshots.journal.sync_blocking()?;
            [store.state().journal(), store.state().secrets()]
                .iter()
                .try_for_each(|it| scrub_database(it))?;
            snapshots.await_deletions();
            // This also waits for a collection that is under way.
            repository.collect()?;
            store.reclaim()
        };
        self.maintenance.snapshots.workers.call(remove).await
    }
}

//! Deletes a tenant with all that it has. A delete that has failed leaves the tenant with no keys and
//! a quota of nothing, and can be repeated.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use kindling_model::Quota;
use kindling_peer::protocol::Call;

use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::fleet::Node;
use crate::lifecycle::{CheckpointFilter, Checkpoints, Deleter, Page, SandboxFilter};
use crate::listings::Listings;
use crate::metering::Metering;
use crate::microvms::MicroVms;
use crate::shared_settings::{SettingKind, SharedSettings};
use crate::tenant_remains::TenantRemains;
use crate::tenants::Caller;
use crate::volumes::Volumes;

const CONCURRENT_DELETES: usize = 8;

/// How long another node gets to cancel the tenant's builds.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(30);

/// How long work that began before the delete may take to end.
const SETTLE_CHECK: Duration = Duration::from_millis(200);
const SETTLE_CHECKS: u32 = 300;

pub struct TenantDeleter {
    pub(crate) listings: Arc<Listings>,
    pub(crate) deleter: Arc<Deleter<MicroVms>>,
    pub(crate) checkpoints: Arc<Checkpoints<MicroVms>>,
    pub(crate) volumes: Arc<Volumes>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) metering: Arc<Metering>,
    pub(crate) remains: Arc<TenantRemains>,
    pub(crate) fleet: Option<(Arc<Node>, Arc<SharedSettings>)>,
}

impl TenantDeleter {
    /// The first step: from now on the tenant can start nothing.
    pub async fn lock_out(&self, owner: &Caller) -> Result<()> {
        let (tenants, name) = (&self.remains.tenants, owner.tenant().as_str());
        for key in tenants.keys.list().into_iter().filter(|key| key.tenant == name) {
            ignore_missing(tenants.keys.revoke(key.id).await)?;
        }
        tenants
            .set_quota(name, Quota { sandboxes: Some(0), memory_mib: Some(0), disk_mib: Some(0) })
            .await?;
        if let Some((_, shared)) = &self.fleet {
            shared.announce().await;
        }
        Ok(())
    }

    /// The tenant is locked out, and has no builds on this host.
    pub async fn delete(&self, owner: &Caller) -> Result<()> {
        let (tenants, tenant) = (&self.remains.tenants, owner.tenant());
        if let Some((node, _)) = &self.fleet {
            let call = Call::DeleteBuilds { tenant: tenant.to_string() };
            node.logs.tell_others(&call, CANCEL_TIMEOUT).await;
        }
        self.delete_records(owner).await?;
        for key in self.catalog.keys().into_iter().filter(|key| key.tenant.as_ref() == Some(tenant))
        {
            ignore_missing(self.catalog.delete(&tenants.admin(), &key.to_string()).await)?;
        }
        for (_, name) in tenants.notes.names().into_iter().filter(|(own, _)| own == tenant) {
            tenants.notes.delete(tenant, &name).await?;
        }
        if let Some((node, _)) = &self.fleet {
            node.logs.store_all_audit().await;
        }
        self.metering.delete_history_of(tenant).await?;
        if let Some((node, shared)) = &self.fleet {
            node.logs.feed.forget_tenant(tenant);
            self.remains.host.gateway.vault().delete_tenant(tenant.to_string()).await?;
            shared.delete(SettingKind::CustomerKey, tenant.as_str()).await?;
            shared.delete(SettingKind::Tenant, tenant.as_str()).await?;
        }
        self.remains.delete(tenant).await
    }

    /// Returns once the tenant has no sandbox, checkpoint or volume, and none is being made.
    async fn delete_records(&self, owner: &Caller) -> Result<()> {
        let mut checks = 0;
        loop {
            // A create counts before it is listed.
            let mut tenant = [owner.describe()];
            self.listings.complete_usage(&mut tenant).await?;
            let ids = self.some_records(owner).await?;
            if ids.is_empty() && tenant[0].usage.sandboxes == 0 && tenant[0].usage.memory_mib == 0 {
                return Ok(());
            }
            if ids.is_empty() {
                checks += 1;
                if checks > SETTLE_CHECKS {
                    return Err(Error::Busy("some of the tenant's work has not ended yet".into()));
                }
                tokio::time::sleep(SETTLE_CHECK).await;
            }
            let deletes: Vec<_> = ids.iter().map(|id| self.delete_record(owner, id)).collect();
            stream::iter(deletes).buffer_unordered(CONCURRENT_DELETES).try_collect::<()>().await?;
        }
    }

    /// Sandboxes come first, since they hold on to volumes.
    async fn some_records(&self, owner: &Caller) -> Result<Vec<String>> {
        let (listings, page) =
            (&self.listings, &Page { cursor: None, limit: 1000, is_newest_first: false });
        let sandboxes = listings.sandboxes(owner, &SandboxFilter::default(), page).await?.data;
        if !sandboxes.is_empty() {
            return Ok(sandboxes.into_iter().map(|it| it.sandbox.id).collect());
        }
        let checkpoints = listings
            .checkpoints(owner, &CheckpointFilter { sandbox: None, metadata: None }, page)
            .await?
            .data;
        let volumes = listings.volumes(owner, page).await?.data;
        Ok(checkpoints
            .into_iter()
            .map(|it| it.id)
            .chain(volumes.into_iter().map(|it| it.id))
            .collect())
    }

    async fn delete_record(&self, owner: &Caller, id: &str) -> Result<()> {
        let delete = async {
            match (&self.fleet, id.parse(), id.parse()) {
                (Some((node, _)), ..) => node.delete(id).await,
                (None, Ok(sandbox), _) => self.deleter.delete(owner, sandbox)?.await,
                (None, _, Ok(checkpoint)) => self.checkpoints.delete(owner, checkpoint).await,
                _ => self.volumes.delete(owner, &self.volumes.locate(id.parse()?)?.1).await,
            }
        };
        let outcome = delete.await;
        // Another node's listing may lag.
        if matches!(outcome, Err(Error::NotFound(_))) {
            tokio::time::sleep(SETTLE_CHECK).await;
        }
        ignore_missing(outcome)
    }
}

fn ignore_missing(outcome: Result<()>) -> Result<()> {
    if matches!(outcome, Err(Error::NotFound(_))) { Ok(()) } else { outcome }
}

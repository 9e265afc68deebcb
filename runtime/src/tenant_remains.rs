//! What each host keeps of a tenant besides its sandboxes, checkpoints, volumes and templates.

use std::sync::Arc;
use std::time::Duration;

use kindling_model::TenantName;

use crate::customer_keys::CustomerKeys;
use crate::error::Result;
use crate::events::Events;
use crate::host::Host;
use crate::meter::Meter;
use crate::replies::Replies;
use crate::tenants::Tenants;

pub struct TenantRemains {
    pub host: Arc<Host>,
    pub tenants: Arc<Tenants>,
    pub customer_keys: Arc<CustomerKeys>,
    pub meter: Arc<Meter>,
    pub replies: Arc<Replies>,
    pub events: Arc<Events>,
}

impl TenantRemains {
    /// The account goes last, so that a delete which has failed can be repeated.
    pub async fn delete(&self, tenant: &TenantName) -> Result<()> {
        let (gateway, cache) = (&self.host.gateway, self.host.store.cache(tenant.as_str()));
        self.customer_keys.forget(tenant).await?;
        gateway.vault().delete_tenant(tenant.to_string()).await?;
        gateway.audit().delete_tenant(tenant.to_string()).await?;
        gateway.ceilings().set(tenant.as_str(), None);
        self.replies.forget_tenant(tenant);
        self.events.forget_tenant(tenant);
        let name = tenant.to_string();
        self.meter.with_tables(move |it| it.delete_history_of(&name)).await?;
        self.host
            .workers
            .call(move || {
                cache.remove_unused_for(Duration::ZERO);
                Ok(())
            })
            .await?;
        self.tenants.forget(tenant.clone()).await
    }
}

//! What each host keeps of a tenant besides its sandboxes, checkpoints, volumes and templates.

use std::sync::Arc;
use std::time::Duration;

use kindling_model::TenantName;

use crate::customer_keys::CustomerKeys;
use crate::error::Result;
use crate::host::Host;
use crate::tenants::Tenants;

pub struct TenantRemains {
    pub host: Arc<Host>,
    pub tenants: Arc<Tenants>,
    pub customer_keys: Arc<CustomerKeys>,
}

impl TenantRemains {
    /// The account goes last, so that a delete which has failed can be repeated.
    pub async fn delete(&self, tenant: &TenantName) -> Result<()> {
        let (gateway, cache) = (&self.host.gateway, self.host.store.cache(tenant.as_str()));
        self.customer_keys.forget(tenant).await?;
        gateway.vault().delete_tenant(tenant.to_string()).await?;
        gateway.audit().delete_tenant(tenant.to_string()).await?;
        gateway.ceilings().set(tenant.as_str(), None);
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

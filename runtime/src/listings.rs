//! What spans all sandboxes: listings, events, the audit log and tenants' usage. One host answers from
//! its own parts, and a node for its whole fleet.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kindling_gateway::{AuditFilter, Gateway};
use kindling_model::{self as model, AuditDetails, List};
use kindling_peer::protocol::Call;

use crate::age_index::Page;
use crate::error::Result;
use crate::events::{Events, Subscription};
use crate::fleet::Node;
use crate::lifecycle::{CheckpointFilter, Checkpoints, SandboxDetails, SandboxFilter, Sandboxes};
use crate::microvms::MicroVms;
use crate::tenants::{Caller, Tenants, add_usage};
use crate::volume_store::VolumeStore;

const KEY_USES_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Listings {
    pub(crate) node: Option<Arc<Node>>,
    pub(crate) sandboxes: Arc<Sandboxes<MicroVms>>,
    pub(crate) checkpoints: Arc<Checkpoints<MicroVms>>,
    pub(crate) volumes: Arc<VolumeStore>,
    pub(crate) events: Arc<Events>,
    pub(crate) tenants: Arc<Tenants>,
    pub(crate) gateway: Arc<Gateway>,
}

impl Listings {
    pub async fn sandboxes(
        &self,
        caller: &Caller,
        filter: &SandboxFilter,
        page: &Page,
    ) -> Result<List<SandboxDetails>> {
        match &self.node {
            Some(node) => node.pages.sandboxes(caller, filter, page).await,
            None => Ok(self.sandboxes.list(caller, filter, page)),
        }
    }

    pub async fn checkpoints(
        &self,
        caller: &Caller,
        filter: &CheckpointFilter,
        page: &Page,
    ) -> Result<List<model::Checkpoint>> {
        match &self.node {
            Some(node) => node.pages.checkpoints(caller, filter, page).await,
            None => Ok(self.checkpoints.list(caller, filter, page)),
        }
    }

    pub async fn volumes(&self, caller: &Caller, page: &Page) -> Result<List<model::Volume>> {
        match &self.node {
            Some(node) => node.pages.volumes(caller, page).await,
            None => Ok(self.volumes.list(caller, page)),
        }
    }

    /// See [`Feed::subscribe`](crate::events::Feed::subscribe).
    pub async fn events(
        &self,
        caller: Caller,
        sandbox: Option<String>,
        after: Option<u64>,
    ) -> Result<Subscription> {
        match &self.node {
            Some(node) => node.logs.subscribe(caller, sandbox, after).await,
            None => Ok(self.events.feed.subscribe(caller, sandbox, after)),
        }
    }

    pub async fn audit(
        &self,
        caller: &Caller,
        mut filter: AuditFilter,
    ) -> Result<List<AuditDetails>> {
        if let Some(own) = caller.visible_tenant()
            && *filter.tenant.get_or_insert_with(|| own.to_string()) != own.as_str()
        {
            return Ok(Vec::new().into());
        }
        match &self.node {
            Some(node) => node.logs.audit(filter).await,
            None => Ok(self.gateway.audit().list(filter).await?),
        }
    }

    /// Oldest first.
    pub async fn keys(&self) -> Result<Vec<model::KeyDetails>> {
        let mut keys = self.tenants.keys.list();
        if let Some(node) = &self.node
            && node.check_database().await.is_ok()
        {
            node.logs.tell_others(&Call::StoreKeyUses, KEY_USES_TIMEOUT).await;
            let uses: HashMap<_, _> = node.store().key_uses().await?.into_iter().collect();
            for key in &mut keys {
                let elsewhere =
                    uses.get(&key.id).and_then(|time| Timestamp::from_second(*time).ok());
                key.last_used_at = key.last_used_at.max(elsewhere);
            }
        }
        Ok(keys)
    }

    pub async fn tenants(&self, caller: &Caller) -> Result<Vec<model::Tenant>> {
        let mut tenants = self.tenants.list(caller);
        self.complete_usage(&mut tenants).await.map(|()| tenants)
    }

    /// Adds to what tenants use on this host what they use on the other nodes.
    pub async fn complete_usage(&self, tenants: &mut [model::Tenant]) -> Result<()> {
        if let Some(node) = &self.node {
            let elsewhere = node.usage_elsewhere().await?;
            for tenant in tenants {
                add_usage(
                    &mut tenant.usage,
                    elsewhere.get(&tenant.name).copied().unwrap_or_default(),
                );
            }
        }
        Ok(())
    }
}

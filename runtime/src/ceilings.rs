//! A tenant's ceiling: a policy that must allow each connection of its sandboxes and builds, too.

use std::sync::Arc;

use kindling_gateway::{Gateway, Policy};
use kindling_model::{Network, TenantName};

use crate::config::Config;
use crate::error::{Error, Result};
use crate::journal::NetworkRules;

use crate::request;
use crate::tenants::{Caller, Tenants};

const NOTE: &str = "ceiling";

pub struct Ceilings {
    pub(crate) tenants: Arc<Tenants>,
    pub(crate) gateway: Arc<Gateway>,

    pub(crate) config: Arc<Config>,
}

/// Call it before any sandbox has a network.
pub fn load_all(tenants: &Tenants, gateway: &Gateway) {
    tenants
        .notes
        .names()
        .iter()
        .filter(|(_, name)| name == NOTE)
        .for_each(|(tenant, _)| load(tenants, gateway, tenant));
}

/// Rules that do not parse allow nothing.
fn load(tenants: &Tenants, gateway: &Gateway, tenant: &TenantName) {
    let rules = tenants.notes.get::<NetworkRules>(tenant, NOTE);
    gateway
        .ceilings()
        .set(tenant.as_str(), rules.map(|it| Policy::parse(&it.into()).unwrap_or_default()));
}

impl Ceilings {
    pub fn get(&self, caller: &Caller, name: &str) -> Result<Network> {
        let rules = self
            .tenants
            .notes
            .get::<NetworkRules>(self.tenants.find_named(caller, name)?.tenant(), NOTE);
        rules
            .map(Into::into)
            .ok_or_else(|| Error::NotFound(format!("the tenant {name} has no ceiling")))
    }

    /// Connections that it does not allow are closed. It goes on if the future is dropped.
    pub async fn set(self: &Arc<Self>, name: &str, ceiling: Option<Network>) -> Result<()> {
        let (this, tenant) =
            (self.clone(), self.tenants.find_named(&self.tenants.admin(), name)?.tenant().clone());
        ceiling.as_ref().map(|it| request::policy(it, &self.config.limits)).transpose()?;
        let set = async move {
            this.tenants
                .notes
                .update(&tenant, NOTE, |_| ceiling.map(NetworkRules::from))
                .await
                .map(|()| this.reload(&tenant))
        };
        tokio::spawn(set).await?
    }

    /// Puts into force what the tenant's notes say.
    pub(crate) fn reload(&self, tenant: &TenantName) {
        load(&self.tenants, &self.gateway, tenant);
    }

    /// Whether a fleet's setting of this name is a ceiling.
    pub(crate) fn is_setting(name: &str) -> bool {
        name.split_once(' ').is_some_and(|(_, name)| name == NOTE)
    }
}

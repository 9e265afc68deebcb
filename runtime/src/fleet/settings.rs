//! Applies the fleet's settings to this node's parts, and spreads the pools.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kindling_gateway::{Gateway, Vault};
use kindling_metastore::{NodeRow, block_on};
use kindling_model::{DEFAULT_TEMPLATE, NodeState, PoolName, TemplateKey};
use kindling_peer::placement::pool_share;
use kindling_pool::Bounds;
use parking_lot::Mutex;

use super::lease::Lease;
use super::membership::{FIRST_NODE, Membership};
use crate::catalog::{Catalog, shared, startup};
use crate::ceilings::Ceilings;
use crate::customer_keys::CustomerKeys;
use crate::error::Result;
use crate::events::Feed;
use crate::shared_settings::{Setting, SettingKind, SharedSettings};
use crate::tenant_remains::TenantRemains;
use crate::tenants::Tenants;

pub struct Settings {
    pub node: String,
    pub shared: Arc<SharedSettings>,
    pub lease: Arc<Lease>,
    pub tenants: Arc<Tenants>,
    pub customer_keys: Arc<CustomerKeys>,
    pub gateway: Arc<Gateway>,
    pub catalog: Arc<Catalog>,
    pub ceilings: Arc<Ceilings>,
    pub remains: Arc<TenantRemains>,
    pub feed: Arc<Feed>,
    pub progress: tokio::sync::Mutex<Progress>,
    pub pools: Mutex<BTreeMap<PoolName, FleetPool>>,
}

#[derive(Default)]
pub struct Progress {
    revision: i64,
    /// What has been read and not yet applied, with the last error.
    pending: BTreeMap<(SettingKind, String), (Setting, Option<String>)>,
    has_base: bool,
}

pub struct FleetPool {
    bounds: Bounds,
    /// This node's part, once that has been set.
    share: Option<Bounds>,
}

/// Does for a node's secrets what [`Settings::start`] does for the rest. It comes before the VMs of
/// the last daemon get their networks back, so that they cannot use a secret that has been revoked.
pub async fn share_secrets(vault: &Vault, membership: &Membership) -> Result<()> {
    let (shared, is_joining) = (&membership.settings, membership.stored.is_joining);
    let mut own = BTreeSet::new();
    for (name, secret) in vault.shared_forms().await? {
        if is_joining {
            shared.add(SettingKind::Secret, &name, &secret).await?;
        }
        own.insert(name);
    }
    for setting in shared.since(0).await?.1.iter().filter(|it| it.kind == SettingKind::Secret) {
        own.remove(&setting.name);
        vault.apply(&setting.name, setting.value()?).await?;
    }
    for name in own {
        vault.apply(&name, None).await?;
    }
    let shared = shared.clone();
    let share = move |name: &str, secret: Option<_>| {
        Ok(block_on(shared.put(SettingKind::Secret, name, secret.as_ref()))?)
    };
    vault.share_with(Box::new(share));
    Ok(())
}

impl Settings {
    /// Gives the fleet what a host that joins has. `pools` are the sizes in its journal.
    pub async fn share_all(&self, pools: &[(PoolName, Bounds)]) -> Result<()> {
        self.tenants.share_all(&self.shared).await?;
        self.customer_keys.share_all(&self.shared).await?;
        for key in self.catalog.keys() {
            shared::publish(&self.catalog, &key, true).await?;
        }
        for (name, Bounds { min, max }) in pools {
            self.shared.add(SettingKind::Pool, &name.to_string(), &(min, max)).await?;
        }
        Ok(())
    }

    /// Also removes what was deleted so long ago that the fleet no longer says so.
    pub async fn start(
        &self,
        configured_pools: impl Iterator<Item = (&String, Bounds)>,
    ) -> Result<()> {
        for (name, Bounds { min, max }) in configured_pools {
            self.shared.put(SettingKind::Pool, name, Some(&(min, max))).await?;
        }
        let Bounds { min, max } = startup::DEFAULT_POOL;
        self.shared.add(SettingKind::Pool, DEFAULT_TEMPLATE, &(min, max)).await?;
        let keys = self.tenants.keys.list().into_iter().map(|key| (SettingKind::Key, key.id));
        let notes = self
            .tenants
            .notes
            .names()
            .into_iter()
            .map(|(tenant, name)| (SettingKind::Note, format!("{tenant} {name}")));
        let templates =
            self.catalog.keys().into_iter().map(|key| (SettingKind::Template, key.to_string()));
        let tenants = self.tenants.list(&self.tenants.admin()).into_iter().map(|it| it.name);
        let tenants = tenants.filter(|name| name != self.tenants.admin().tenant().as_str());
        let deletions = tenants
            .map(|name| (SettingKind::Tenant, name))
            .chain(keys)
            .chain(notes)
            .chain(templates)
            .map(|it| (it.clone(), (Setting::deleted(it.0, it.1), None)));
        self.progress.lock().await.pending.extend(deletions);
        self.pull().await
    }

    /// Does nothing unless the fleet is beyond the node, or something has yet to be applied.
    pub async fn catch_up(&self, revision: i64) -> Result<()> {
        let progress = self.progress.lock().await;
        let (is_behind, has_base) =
            (progress.revision < revision || !progress.pending.is_empty(), progress.has_base);
        drop(progress);
        if is_behind {
            self.pull().await?;
        } else if !has_base && self.is_first_node().await? {
            shared::publish(&self.catalog, &TemplateKey::default_template(), true).await?;
        }
        Ok(())
    }

    /// The fleet's `base` is that of its first node, or if that has gone, of any.
    async fn is_first_node(&self) -> Result<bool> {
        let first: Option<String> = self.shared.get(SettingKind::Fleet, FIRST_NODE).await?;
        let is_other = |it: &NodeRow| Some(&it.id) == first.as_ref() && it.id != self.node;
        let nodes = self.lease.nodes();
        Ok(!nodes.is_empty() && !nodes.iter().any(|it| is_other(it) && it.state != NodeState::Lost))
    }

    /// A setting that cannot be applied is tried again later, and is no error.
    pub async fn pull(&self) -> Result<()> {
        let progress = &mut *self.progress.lock().await;
        let (revision, settings) = self.shared.since(progress.revision).await?;
        progress.revision = revision;
        for setting in settings {
            progress.has_base |=
                setting.kind == SettingKind::Template && setting.name == DEFAULT_TEMPLATE;
            progress.pending.insert((setting.kind, setting.name.clone()), (setting, None));
        }
        // A request that is dropped may cut this short, so each is removed only once it is applied.
        for key in progress.pending.keys().cloned().collect::<Vec<_>>() {
            let (setting, last_error) = progress.pending.get_mut(&key).expect("it was just listed");
            match self.apply(setting).await.map_err(|error| error.to_string()) {
                Ok(()) => drop(progress.pending.remove(&key)),
                Err(error) if last_error.as_ref() == Some(&error) => {}
                Err(error) => {
                    tracing::info!(
                        "the fleet's {} {} is not applied yet: {error}",
                        key.0.name(),
                        key.1
                    );
                    *last_error = Some(error);
                }
            }
        }
        self.spread_pools();
        Ok(())
    }

    async fn apply(&self, setting: &Setting) -> Result<()> {
        match setting.kind {
            SettingKind::Fleet => Ok(()),
            SettingKind::Tenant => match (setting.name.parse()?, setting.value()?) {
                (tenant, Some(quota)) => self.tenants.apply_quota(tenant, quota).await,
                (tenant, None) if self.tenants.find(&tenant).is_some() => {
                    self.feed.forget_tenant(&tenant);
                    self.remains.delete(&tenant).await
                }
                _ => Ok(()),
            },
            SettingKind::Key => self.tenants.keys.apply(setting.clone()).await,
            SettingKind::Note => {
                let tenant = self.tenants.notes.apply(setting.clone()).await?;
                if Ceilings::is_setting(&setting.name) {
                    self.ceilings.reload(&tenant);
                }
                Ok(())
            }
            SettingKind::CustomerKey => self.customer_keys.apply(setting).await,
            SettingKind::Secret => {
                Ok(self.gateway.vault().apply(&setting.name, setting.value()?).await?)
            }
            SettingKind::Template => shared::apply(&self.catalog, setting).await,
            SettingKind::Pool => {
                let (min, max) = setting.value()?.unwrap_or_default();
                // The shares add up only if all nodes know of one that has just started.
                self.lease.refresh_nodes().await?;
                self.pools.lock().insert(
                    setting.name.parse()?,
                    FleetPool { bounds: Bounds { min, max }, share: None },
                );
                Ok(())
            }
        }
    }

    /// Each node works out its own part from the same list of nodes, and follows demand within that.
    pub fn spread_pools(&self) {
        let nodes = self.lease.nodes();
        self.pools.lock().retain(|name, pool| {
            let part = |total| {
                if total == 0 {
                    0
                } else {
                    pool_share(&nodes, &name.to_string(), &self.node, total)
                }
            };
            let share = Bounds { min: part(pool.bounds.min), max: part(pool.bounds.max) };
            if pool.share.replace(share) != Some(share) {
                shared::set_share(&self.catalog, name, share);
            }
            pool.bounds.max > 0
        });
    }
}

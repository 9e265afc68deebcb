//! The templates that the daemon serves, and their pools.
//!
//! The admin's templates are shared, and have their name as their key. A tenant's own has the key
//! `NAME@TENANT`, and for that tenant it hides a shared one of the same name.

use std::collections::BTreeMap;
use std::sync::Arc;

use kindling_client::model::{DEFAULT_TEMPLATE, Pool, Template, Usage};
use kindling_snapfs::{TemplateFile, TemplateVersion};
use kindling_vmm::Priority;
use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use crate::journal::Change;
use crate::supply::Supply;
use crate::template::{Loaded, Recipe};
use crate::tenants::Share;
use crate::{Caller, Error, Result, Runtime};

pub struct Catalog {
    table: RwLock<Table>,
    shards: Vec<Handle>,
    /// For VMs, and for berths. Half the cores at most refill at once, so requests find some free.
    turns: [Semaphore; 2],
}

struct Table {
    listings: BTreeMap<String, Listing>,
    sizes: BTreeMap<String, usize>,
}

struct Listing {
    about: Template,
    /// An error while its snapshot is being made again, or if that failed.
    supply: Result<Arc<Supply>>,
    _disk: Option<Share>,
}

impl Catalog {
    pub fn new(shards: &[Handle], sizes: BTreeMap<String, usize>) -> Self {
        let table = RwLock::new(Table { listings: BTreeMap::new(), sizes });
        let turns = [(); 2].map(|()| Semaphore::new(shards.len().div_ceil(2)));
        Self { table, shards: shards.into(), turns }
    }

    pub fn supplies(&self) -> Vec<Arc<Supply>> {
        self.table
            .read()
            .listings
            .values()
            .filter_map(|it| it.supply.as_ref().ok().cloned())
            .collect()
    }
}

pub fn key_of(caller: &Caller, name: &str) -> String {
    caller.horizon().map_or(name.into(), |tenant| format!("{name}@{tenant}"))
}

impl Table {
    fn find(&self, caller: &Caller, name: &str) -> Result<(&String, &Listing)> {
        let own = caller.horizon().and_then(|_| self.listings.get_key_value(&key_of(caller, name)));
        let named = self.listings.get_key_value(name).filter(|(_, it)| it.is_for(caller));
        own.or(named).ok_or_else(|| {
            let known: Vec<_> = self.visible(caller).map(|it| it.name).collect();
            Error::NotFound(format!(
                "there is no template {name:?}; this host has: {}",
                known.join(", ")
            ))
        })
    }

    fn visible(&self, caller: &Caller) -> impl Iterator<Item = Template> {
        self.listings.values().filter(|it| it.is_for(caller)).map(
            |Listing { about, supply, .. }| {
                let short = about.name.split('@').next().filter(|_| !caller.is_admin());
                let error = supply.as_ref().err().map(Error::to_string);
                Template { name: short.unwrap_or(&about.name).into(), error, ..about.clone() }
            },
        )
    }
}

impl Listing {
    fn is_for(&self, caller: &Caller) -> bool {
        self.about.tenant.as_ref().is_none_or(|tenant| caller.sees(tenant))
    }
}

impl Runtime {
    pub fn templates(&self, caller: &Caller) -> Vec<Template> {
        self.catalog.table.read().visible(caller).collect()
    }

    pub fn template(&self, caller: &Caller, name: &str) -> Result<Template> {
        Ok(self.catalog.table.read().find(caller, name)?.1.about.clone())
    }

    pub fn has_template(&self, caller: &Caller, name: &str) -> bool {
        self.catalog.table.read().find(caller, name).is_ok()
    }

    /// The account that a template's commands run as, if it names one.
    pub fn template_user(&self, caller: &Caller, name: &str) -> Result<Option<String>> {
        Ok(self.supply(caller, name)?.recipe.defaults.user.clone())
    }

    pub fn pools(&self) -> Vec<Pool> {
        self.catalog.supplies().iter().map(|supply| supply.describe()).collect()
    }

    pub async fn resize_pool(&self, template: &str, size: usize) -> Result<Pool> {
        self.check_pool_size(size)?;
        let (supply, recorded) = {
            let mut table = self.catalog.table.write();
            let supply = table.find(&self.tenants.admin(), template)?.1.supply.clone()?;
            table.sizes.insert(template.into(), size);
            supply.resize(size);
            (
                supply,
                self.workshop.journal.record(Change::Resized { template: template.into(), size }),
            )
        };
        recorded.await.map(|()| supply.describe())
    }

    pub(crate) fn check_pool_size(&self, size: usize) -> Result<()> {
        let most = self.config().limits.sandboxes;
        crate::request::require(size <= most, || {
            format!("size is {size}, and limits.sandboxes is {most}")
        })
    }

    /// Its sandboxes go on.
    pub async fn delete_template(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<()> {
        let key = self.catalog.table.read().find(caller, name)?.0.clone();
        if !caller.is_admin() && !key.contains('@') {
            return Err(Error::admin_only("changes to shared templates"));
        }
        if key == DEFAULT_TEMPLATE || self.config().pools.contains_key(&key) {
            return Err(Error::Conflict(format!(
                "{name} is the default template, or the configuration gives it a pool"
            )));
        }
        let turn = self.builds.lane(&key).try_lock_owned();
        let turn =
            turn.map_err(|_| Error::Conflict(format!("{name} is being built; cancel that first")))?;
        let this = self.clone();
        let delete = move || {
            let version = this.workshop.store.delete_template(&key)?;
            let mut table = this.catalog.table.write();
            let supply = table.listings.remove(&key).map(|old| old.supply);
            table.sizes.remove(&key);
            this.workshop.journal.note(Change::Resized { template: key, size: 0 });
            drop((table, turn));
            match (supply, version) {
                (Some(Ok(supply)), _) => supply.retire(),
                (_, Some(version)) => this.workshop.store.remove_version(&version)?,
                _ => {}
            }
            Ok(())
        };
        Ok(self.workshop.workers.run(Priority::Normal, delete).await.map(drop)?)
    }

    pub(crate) fn supply(&self, caller: &Caller, name: &str) -> Result<Arc<Supply>> {
        self.catalog.table.read().find(caller, name)?.1.supply.clone()
    }

    /// Serves a version from now on. The one before it goes, and its sandboxes go on.
    pub(crate) fn install(self: &Arc<Self>, key: &str, loaded: Loaded) -> anyhow::Result<()> {
        let supply =
            Arc::new(Supply::new(&self.workshop, key.into(), loaded, self.catalog.shards.len())?);
        self.list(key, &supply.version, Ok(supply.clone()))?;
        for shard in &self.catalog.shards {
            let (this, supply) = (self.clone(), supply.clone());
            shard.spawn(async move { supply.fill(&this.admission, &this.catalog.turns).await });
        }
        Ok(())
    }

    /// This blocks.
    pub(crate) fn list(
        &self,
        key: &str,
        version: &TemplateVersion,
        supply: Result<Arc<Supply>>,
    ) -> anyhow::Result<()> {
        let (shape, tenant) = (Recipe::of(version)?.shape, key.split_once('@').map(|it| it.1));
        let disk_mib: u32 =
            (version.file(TemplateFile::Root).metadata()?.len() >> 20).try_into()?;
        let about = Template {
            name: key.into(),
            vcpus: shape.vcpus,
            memory_mib: shape.memory_mib,
            tenant: tenant.map(Into::into),
            version: version.number(),
            error: None,
            disk_mib,
        };
        let disk = Usage { disk_mib: disk_mib.into(), ..Usage::default() };
        let _disk = tenant.and_then(|name| self.tenants.named(name)).map(|it| it.hold(disk));
        let mut table = self.catalog.table.write();
        supply.iter().for_each(|new| new.resize(table.sizes.get(key).copied().unwrap_or(0)));
        let old = table.listings.insert(key.into(), Listing { about, supply, _disk });
        drop(table);
        old.iter().flat_map(|old| &old.supply).for_each(|old| old.retire());
        Ok(())
    }
}

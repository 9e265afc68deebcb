//! The templates that the daemon serves, and their pools.
//!
//! The admin's templates are shared, and have their name as their key. A tenant's own has the key
//! `NAME@TENANT`, and for that tenant it hides a shared one of the same name.

use std::collections::BTreeMap;
use std::sync::Arc;

use kindling_model::{DEFAULT_TEMPLATE, Pool, PoolSpec, Template, Usage};
use kindling_snapfs::{TemplateFile, TemplateVersion};
use kindling_vmm::Priority;
use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use crate::journal::Change;
use crate::sizes::{SizeRequest, Sizes, sized_name, split_name};
use crate::supply::Supply;
use crate::template::{Loaded, Recipe};
use crate::tenants::Share;
use crate::{Caller, Error, Limits, Result, Runtime};

pub struct Catalog {
    table: RwLock<Table>,
    pub sizes: Sizes,
    shards: Vec<Handle>,
    /// For VMs, and for berths. Half the cores at most refill at once, so requests find some free.
    turns: [Semaphore; 2],
}

struct Table {
    listings: BTreeMap<String, Listing>,
    /// By a template's key, or by the name of one of its other sizes.
    pool_sizes: BTreeMap<String, usize>,
}

struct Listing {
    about: Template,
    /// An error while its snapshot is being made again, or if that failed.
    supply: Result<Arc<Supply>>,
    _disk: Option<Share>,
}

impl Catalog {
    pub fn new(shards: &[Handle], pool_sizes: BTreeMap<String, usize>, limits: &Limits) -> Self {
        let table = RwLock::new(Table { listings: BTreeMap::new(), pool_sizes });
        let turns = [(); 2].map(|()| Semaphore::new(shards.len().div_ceil(2)));
        Self { table, sizes: Sizes::new(limits), shards: shards.into(), turns }
    }

    /// Those of the templates, and then those of their other sizes.
    pub fn supplies(&self) -> Vec<Arc<Supply>> {
        let of_templates = |table: &Table| -> Vec<_> {
            table.listings.values().filter_map(|it| it.supply.as_ref().ok().cloned()).collect()
        };
        let of_templates = of_templates(&self.table.read());
        [of_templates, self.sizes.supplies()].concat()
    }

    /// The other sizes of a template that have a pool.
    pub fn pooled_sizes(&self, template: &str) -> Vec<SizeRequest> {
        let table = self.table.read();
        let pooled =
            table.pool_sizes.iter().filter(|(_, size)| **size > 0).map(|it| split_name(it.0));
        pooled.filter_map(|(own, size)| size.filter(|_| own == template)).collect()
    }

    pub fn has_pool(&self, name: &str) -> bool {
        self.table.read().pool_sizes.get(name).is_some_and(|size| *size > 0)
    }

    /// For tasks that must outlive the thread that starts them.
    pub fn shard(&self) -> &Handle {
        &self.shards[0]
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

    /// `name` is a template's, or a pool's as it is listed.
    pub async fn resize_pool(self: &Arc<Self>, name: &str, request: PoolSpec) -> Result<Pool> {
        let (PoolSpec { size, vcpus, memory_mib, disk_mib }, admin) =
            (request, self.tenants.admin());
        self.check_pool_size(size)?;
        let (template, named_size) = split_name(name);
        let wanted = named_size.unwrap_or(SizeRequest { vcpus, memory_mib, disk_mib });
        let template = self.supply(&admin, template)?;
        let name = match wanted.apply_to(template.size) {
            // A rebuild may have made the size of this pool the template's own.
            _ if named_size.is_some() && size == 0 => name.into(),
            own if own == template.size => template.name.clone(),
            other => sized_name(&template.name, other),
        };
        if size > 0 {
            self.supply_of_size(&admin, template, wanted.check(&self.config().limits)?).await?;
        }
        let (supply, recorded) = {
            let mut table = self.catalog.table.write();
            table.pool_sizes.insert(name.clone(), size);
            let own = table.listings.get(&name).and_then(|it| it.supply.clone().ok());
            let supply = own
                .or_else(|| self.catalog.sizes.supplies().into_iter().find(|it| it.name == name));
            supply.iter().for_each(|supply| supply.resize(size));
            (supply, self.workshop.journal.record(Change::Resized { template: name.clone(), size }))
        };
        let unmade = Pool { template: name, size, ready: 0, berths_ready: 0, error: None };
        recorded.await.map(|()| supply.map_or(unmade, |supply| supply.describe()))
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
        let is_configured = self.config().pools.keys().any(|pool| split_name(pool).0 == key);
        if key == DEFAULT_TEMPLATE || is_configured {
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
            for (pool, _) in table.pool_sizes.extract_if(.., |pool, _| split_name(pool).0 == key) {
                this.workshop.journal.note(Change::Resized { template: pool, size: 0 });
            }
            drop((table, turn));
            this.catalog.sizes.remove_of(&key, None);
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
        let supply = self.start_supply(key, loaded)?;
        self.list(key, &supply.version, Ok(supply.clone())).inspect_err(|_| supply.retire())?;
        self.catalog.sizes.remove_of(key, Some(supply.version.number()));
        self.make_pooled_sizes(&supply);
        Ok(())
    }

    /// Its pools fill until it is retired.
    pub(crate) fn start_supply(
        self: &Arc<Self>,
        name: &str,
        loaded: Loaded,
    ) -> anyhow::Result<Arc<Supply>> {
        let shards = &self.catalog.shards;
        let supply = Arc::new(Supply::new(&self.workshop, name.into(), loaded, shards.len())?);
        supply.resize(self.catalog.table.read().pool_sizes.get(name).copied().unwrap_or(0));
        for shard in shards {
            let (this, supply) = (self.clone(), supply.clone());
            shard.spawn(async move { supply.fill(&this.admission, &this.catalog.turns).await });
        }
        Ok(supply)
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
        supply.iter().for_each(|new| new.resize(table.pool_sizes.get(key).copied().unwrap_or(0)));
        let old = table.listings.insert(key.into(), Listing { about, supply, _disk });
        drop(table);
        old.iter().flat_map(|old| &old.supply).for_each(|old| old.retire());
        Ok(())
    }
}

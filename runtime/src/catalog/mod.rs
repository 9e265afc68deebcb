//! The templates that the daemon serves, and their pools.
//!
//! The admin's templates are shared. A tenant's own template hides a shared one of the same name from
//! that tenant.

pub mod archive;
mod berths;
mod build_notes;
mod locks;
mod pools;
pub mod shared;
mod sizes;
pub(crate) mod startup;
mod template_pool;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::Either;
use kindling_metastore::block_on;
use kindling_model::{PoolDetails, PoolName, PoolSpec, Size, Template, TemplateKey};
use kindling_pool::Bounds;
use kindling_snapfs::{TemplateFile, TemplateVersion};
use kindling_vmm::Shape;
use parking_lot::{Mutex, RwLock};

pub use self::build_notes::BuildNote;
pub use self::locks::BuildTurn;
use self::locks::{Locks, Subject};
pub use self::pools::Pools;
pub use self::sizes::Sizes;
pub use self::template_pool::TemplatePool;
use crate::artifacts::Artifacts;
use crate::capacity::Capacity;
use crate::error::{Error, Result, require};
use crate::host::Host;
use crate::journal::{Change, Journal};
use crate::request::SizeRequest;
use crate::shared_settings::{SettingKind, SharedSettings};
use crate::template::{self, ArchiveNote, Loaded, Recipe};
use crate::tenants::{Caller, TemplateCharge, Tenants};

const MAX_FLEET_POOL: usize = 1 << 20;

pub struct Catalog {
    listings: RwLock<Listings>,
    pub pools: Arc<Pools>,
    pub sizes: Arc<Sizes>,
    locks: Arc<Locks>,
    host: Arc<Host>,
    tenants: Arc<Tenants>,
    journal: Arc<dyn Journal>,
    artifacts: Arc<Artifacts>,
    /// In a fleet, a change goes there first.
    shared: Option<Arc<SharedSettings>>,
}

#[derive(Default)]
struct Listings(BTreeMap<TemplateKey, Listing>);

struct Listing {
    size: Size,
    version: u64,
    /// An error while it is archived or its snapshot is being rebuilt, or if that has failed.
    pool: Result<Arc<TemplatePool>>,
    /// Set while it is only in its artifact.
    archived: Option<ArchiveNote>,
    /// Kept only for a tenant's template.
    used_at: Mutex<Instant>,
    _quota: Option<TemplateCharge>,
}

impl Listings {
    fn find(&self, caller: &Caller, name: &str) -> Result<(&TemplateKey, &Listing)> {
        let find = |key: TemplateKey| {
            let own = key.tenant.is_none().then(|| caller.template_key(key.name.clone()));
            let mut keys = own.into_iter().chain([key]).filter(|key| is_visible(caller, key));
            keys.find_map(|key| self.0.get_key_value(&key))
        };
        name.parse().ok().and_then(find).ok_or_else(|| {
            let known: Vec<_> = self.visible(caller).map(|it| it.name).collect();
            let known = known.join(", ");
            Error::NotFound(format!("there is no template {name:?}; this host has: {known}"))
        })
    }

    fn visible(&self, caller: &Caller) -> impl Iterator<Item = Template> {
        let visible = self.0.iter().filter(|(key, _)| is_visible(caller, key));
        visible.map(|(key, listing)| {
            let Size { vcpus, memory_mib, disk_mib } = listing.size;
            Template {
                name: caller.template_name(key),
                tenant: key.tenant.as_ref().map(ToString::to_string),
                version: listing.version,
                error: listing
                    .pool
                    .as_ref()
                    .err()
                    .filter(|_| listing.archived.is_none())
                    .map(Error::to_string),
                vcpus,
                memory_mib,
                disk_mib,
            }
        })
    }
}

fn is_visible(caller: &Caller, key: &TemplateKey) -> bool {
    key.tenant.as_ref().is_none_or(|tenant| caller.sees(tenant))
}

impl Catalog {
    pub(crate) fn new(
        host: Arc<Host>,
        capacity: Arc<Capacity>,
        tenants: Arc<Tenants>,
        journal: Arc<dyn Journal>,
        pools: Arc<Pools>,
        artifacts: Arc<Artifacts>,
        shared: Option<Arc<SharedSettings>>,
    ) -> Self {
        let locks = Arc::new(Locks::new(host.config.limits.builds));
        let sizes =
            Sizes::new(host.clone(), capacity, tenants.clone(), pools.clone(), locks.clone());
        Self {
            listings: RwLock::default(),
            pools,
            sizes: sizes.into(),
            locks,
            host,
            tenants,
            journal,
            artifacts,
            shared,
        }
    }

    pub fn list(&self, caller: &Caller) -> Vec<Template> {
        self.listings.read().visible(caller).collect()
    }

    /// Those of all tenants.
    pub fn keys(&self) -> Vec<TemplateKey> {
        self.listings.read().0.keys().cloned().collect()
    }

    /// The template that this caller means by `name`.
    pub fn resolve(&self, caller: &Caller, name: &str) -> Result<TemplateKey> {
        Ok(self.listings.read().find(caller, name)?.0.clone())
    }

    /// Fails if the template is archived: see [`archive::open_pool`].
    pub(crate) fn find_pool(&self, caller: &Caller, name: &str) -> Result<Arc<TemplatePool>> {
        let listings = self.listings.read();
        let (key, listing) = listings.find(caller, name)?;
        if key.tenant.is_some() {
            *listing.used_at.lock() = Instant::now();
        }
        listing.pool.clone()
    }

    pub fn list_pools(&self) -> Vec<PoolDetails> {
        self.pools.all().iter().map(|pool| pool.describe()).collect()
    }

    /// `name` is a template's, or a pool's as it is listed.
    pub async fn resize_pool(
        self: &Arc<Self>,
        name: &str,
        request: PoolSpec,
    ) -> Result<PoolDetails> {
        let PoolSpec { size, max_size, vcpus, memory_mib, disk_mib } = request;
        let (max, most) = (max_size.unwrap_or(size), self.max_pool_size());
        self.check_pool_size(size)?;
        require((size..=most).contains(&max), || {
            format!("max_size is {max}, and must be from size to limits.sandboxes, which is {most}")
        })?;
        let (admin, parsed) = (self.tenants.admin(), name.parse::<PoolName>().ok());
        let template = parsed.as_ref().map_or(name.into(), |it| it.template.to_string());
        let (template, named_size) =
            (archive::open_pool(self, &admin, &template).await?, parsed.and_then(|it| it.size));
        let wanted = named_size.map_or(SizeRequest { vcpus, memory_mib, disk_mib }, Into::into);
        // A rebuild may have made a pool's size the template's own. That pool can still be emptied.
        let other_size = Some(wanted.apply_to(template.size)).filter(|it| *it != template.size);
        let other_size = other_size.or(named_size.filter(|_| max == 0));
        let name = PoolName { template: template.name.template.clone(), size: other_size };
        if max > 0 {
            let wanted = wanted.check(&self.host.config.limits)?;
            self.sizes.find_or_make(&admin, template, wanted).await?;
        }
        self.set_pool_size(name, Bounds { min: size, max }).await
    }

    /// The size takes effect even if the future is dropped, and on one host at once. The future ends when it is committed.
    pub fn set_pool_size(
        &self,
        name: PoolName,
        bounds: Bounds,
    ) -> impl Future<Output = Result<PoolDetails>> + use<> {
        let record = || self.journal.commit(vec![Change::PoolResized(name.clone(), bounds)]);
        let (pool, commit) = match self.shared.clone() {
            None => {
                let (pool, commit) = self.pools.resize(&name, bounds, record);
                (pool, Either::Left(commit))
            }
            Some(shared) => {
                let (name, sizes) = (name.to_string(), (bounds.min, bounds.max));
                let put = async move { shared.put(SettingKind::Pool, &name, Some(&sizes)).await };
                let put = self.pools.shard().spawn(put);
                (None, Either::Right(async { put.await? }))
            }
        };
        let unmade = PoolDetails {
            template: name.to_string(),
            size: bounds.min,
            min_size: Some(bounds.min),
            max_size: Some(bounds.max),
            ..PoolDetails::default()
        };
        async { commit.await.map(|()| pool.map_or(unmade, |pool| pool.describe())) }
    }

    pub fn check_pool_size(&self, size: usize) -> Result<()> {
        let most = self.max_pool_size();
        require(size <= most, || format!("size is {size}, and limits.sandboxes is {most}"))
    }

    /// A fleet's pool is spread over its nodes, each of which keeps to its own limit.
    fn max_pool_size(&self) -> usize {
        if self.shared.is_some() { MAX_FLEET_POOL } else { self.host.config.limits.sandboxes }
    }

    /// Sandboxes that were created from the template are not affected.
    pub async fn delete(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<()> {
        let key = self.resolve(caller, name)?;
        if !caller.is_admin() && key.tenant.is_none() {
            return Err(Error::admin_only("changes to shared templates"));
        }
        let configured = self.host.config.pools.keys().flat_map(|name| name.parse::<PoolName>());
        if key.is_default() || configured.into_iter().any(|pool| pool.template == key) {
            return Err(Error::Conflict(format!(
                "{name} is the default template, or the configuration gives it a pool"
            )));
        }
        let lock = self.locks.of(Subject::Snapshot(key.clone().into())).try_lock_owned();
        let lock =
            lock.map_err(|_| Error::Conflict(format!("{name} is being built; cancel that first")))?;
        self.edit_build_note(&key, |_| None).await?;
        if let Some(settings) = &self.shared {
            shared::withdraw(self, settings, &key).await?;
        }
        let this = self.clone();
        self.host.workers.call(move || this.remove(&key).map(|()| drop(lock))).await
    }

    /// The caller holds the template's lock. This blocks.
    fn remove(&self, key: &TemplateKey) -> anyhow::Result<()> {
        let version = self.host.store.delete_template(&key.to_string())?;
        let pool = self.listings.write().0.remove(key).map(|old| old.pool);
        for name in self.pools.forget(key) {
            self.journal.queue(Change::PoolResized(name, Bounds::default()));
        }
        self.artifacts.note_work();
        self.sizes.evict_all_of(key, None);
        match (pool, version) {
            (Some(Ok(pool)), _) => pool.retire(),
            (_, Some(version)) => self.host.store.remove_version(&version)?,
            _ => {}
        }
        Ok(())
    }

    /// Waits until nothing else changes this template, and there is room for another build.
    pub async fn build_turn(&self, key: &TemplateKey) -> BuildTurn {
        self.locks.build_turn(key).await
    }

    /// Serves a new version of a template, and deletes the old one. If this fails, it is the new one
    /// that is deleted. This blocks, also in a fleet, so that it cannot be cancelled halfway.
    pub fn install_built(
        self: &Arc<Self>,
        key: &TemplateKey,
        version: TemplateVersion,
        pool_size: Option<usize>,
        note: Option<BuildNote>,
    ) -> anyhow::Result<()> {
        let note = note.map(|new| new.replacing(self.build_note(key)));
        let install = || {
            // No crash may leave a note beside a template that was built from other steps.
            let fingerprint = note.as_ref().map(|it| it.fingerprint.clone());
            block_on(self.edit_build_note(key, move |old| {
                old.filter(|it| Some(&it.fingerprint) == fingerprint.as_ref())
            }))?;
            block_on(shared::publish(self, key, false))?;
            self.install(key, template::open(&self.host, version.clone())?)
        };
        install().inspect_err(|_| drop(self.host.store.remove_version(&version)))?;
        // The build has taken effect, so nothing may fail it any more.
        let _ = block_on(self.edit_build_note(key, |_| note));
        let resized = pool_size.map(|size| self.set_pool_size(key.clone().into(), size.into()));
        if let Some(shared) = &self.shared {
            let _ = resized.map(block_on);
            let shared = shared.clone();
            let _ = block_on(self.pools.shard().spawn(async move { shared.announce().await }));
        }
        Ok(())
    }

    /// This blocks.
    fn install(&self, key: &TemplateKey, loaded: Loaded) -> anyhow::Result<()> {
        let pool = self.pools.start(key.clone().into(), loaded)?;
        self.insert(key, &pool.version, Ok(pool.clone())).inspect_err(|_| pool.retire())?;
        self.sizes.evict_all_of(key, Some(pool.version.number()));
        self.sizes.make_pooled(&pool);
        Ok(())
    }

    /// This blocks.
    fn insert(
        &self,
        key: &TemplateKey,
        version: &TemplateVersion,
        pool: Result<Arc<TemplatePool>>,
    ) -> anyhow::Result<()> {
        let Shape { vcpus, memory_mib } = Recipe::of(version)?.shape;
        let disk_mib: u32 =
            (version.file(TemplateFile::Root).metadata()?.len() >> 20).try_into()?;
        self.set_listing(key, (Size { vcpus, memory_mib, disk_mib }, version.number()), pool, None);
        Ok(())
    }

    /// Retires the pool that the template had.
    fn set_listing(
        &self,
        key: &TemplateKey,
        (size, version): (Size, u64),
        pool: Result<Arc<TemplatePool>>,
        archived: Option<ArchiveNote>,
    ) {
        let owner = key.tenant.as_ref().and_then(|name| self.tenants.find(name));
        let _quota = owner.map(|owner| owner.charge_template(size.disk_mib.into()));
        let listing =
            Listing { size, version, pool, archived, used_at: Instant::now().into(), _quota };
        let old = self.listings.write().0.insert(key.clone(), listing);
        old.iter().flat_map(|old| &old.pool).for_each(|old| old.retire());
        self.artifacts.note_work();
    }

    /// The admin, for a shared template.
    pub(crate) fn owner_of(&self, key: &TemplateKey) -> Caller {
        key.tenant.as_ref().map_or_else(|| self.tenants.admin(), |name| self.tenants.owner(name))
    }

    /// Changes why a template cannot be used. Returns false if it has been rebuilt or deleted.
    fn update_error(&self, key: &TemplateKey, error: Error) -> bool {
        let mut listings = self.listings.write();
        let unusable = listings
            .0
            .get_mut(key)
            .filter(|listing| listing.pool.is_err() && listing.archived.is_none());
        unusable.map(|listing| listing.pool = Err(error)).is_some()
    }
}

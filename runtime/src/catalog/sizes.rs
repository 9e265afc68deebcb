//! Templates at other sizes than their own.
//!
//! A snapshot fixes its guest's vCPUs, memory and disk. So the first create of a new size boots the
//! template's root disk at that size and takes another snapshot, which later creates wait for. These
//! snapshots are a cache: one that has no warm VMs is deleted once it is unused, and made again when
//! it is next asked for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use kindling_model::{PoolName, Size, TemplateKey, TenantName};
use kindling_snapfs::{TemplateFile, allocated_bytes, clone_file};
use kindling_vmm::Shape;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use super::locks::{Locks, Subject};
use super::pools::Pools;
use super::template_pool::TemplatePool;
use crate::capacity::{Capacity, CapacityReservation, with_max_wait};
use crate::error::{Error, Result, require};
use crate::host::Host;
use crate::request::SizeRequest;
use crate::template::{self, Recipe};
use crate::tenants::{Caller, QuotaReservation, Tenants, disk_usage};

/// It holds `None` until the snapshot is made.
type Outcome = watch::Receiver<Option<Result<Arc<TemplatePool>>>>;

type Entries = BTreeMap<PoolName, Entry>;

/// How long a create waits for its size. The snapshot is finished even if the create gives up.
const MAX_WAIT: Duration = Duration::from_secs(300);

const DOES_NOT_START: &str = "the template does not start at this size";

pub struct Sizes {
    entries: Mutex<Entries>,
    /// As many are made at once as builds may run.
    turns: Semaphore,
    host: Arc<Host>,
    capacity: Arc<Capacity>,
    tenants: Arc<Tenants>,
    pools: Arc<Pools>,
    locks: Arc<Locks>,
}

struct Entry {
    /// The version of the template that it is made from.
    version: u64,
    /// Whose `limits.sizes` it counts against: the tenant that first asked for it.
    tenant: TenantName,
    used_at: Instant,
    outcome: Outcome,
    /// Whether it is being made because it is to have warm VMs.
    is_for_pool: bool,
    quota: Option<QuotaReservation>,
}

impl Entry {
    fn pool(&self) -> Option<Arc<TemplatePool>> {
        self.outcome.borrow().as_ref()?.as_ref().ok().cloned()
    }

    fn has_warm_vms(&self) -> bool {
        self.pool().map_or(self.is_for_pool, |pool| pool.vms.size() > 0)
    }

    fn can_be_evicted(&self) -> bool {
        self.pool().is_some() && !self.has_warm_vms()
    }
}

impl Sizes {
    pub(super) fn new(
        host: Arc<Host>,
        capacity: Arc<Capacity>,
        tenants: Arc<Tenants>,
        pools: Arc<Pools>,
        locks: Arc<Locks>,
    ) -> Self {
        let turns = Semaphore::new(host.config.limits.builds);
        Self { entries: Mutex::default(), turns, host, capacity, tenants, pools, locks }
    }

    pub(crate) fn evict_unused_for(&self, time: Duration) {
        evict(&mut self.entries.lock(), |_, it| {
            it.can_be_evicted() && it.used_at.elapsed() >= time
        });
    }

    /// Evicts a template's sizes, except those that are made from `kept_version`.
    pub(super) fn evict_all_of(&self, template: &TemplateKey, kept_version: Option<u64>) {
        evict(&mut self.entries.lock(), |name, entry| {
            name.template == *template && Some(entry.version) != kept_version
        });
    }

    /// Takes a sandbox's part of its tenant's quota. If the disk quota is too small, the tenant's
    /// sizes that count in it are evicted first.
    pub(crate) fn reserve_quota(&self, owner: &Caller, size: Size) -> Result<QuotaReservation> {
        owner.reserve_sandbox(size).or_else(|error| {
            if owner.has_disk_for(size.disk_mib) {
                return Err(error);
            }
            let counts = |it: &Entry| it.tenant == *owner.tenant() && it.quota.is_some();
            evict(&mut self.entries.lock(), |_, it| counts(it) && it.can_be_evicted());
            owner.reserve_sandbox(size)
        })
    }

    /// Reserves a sandbox's quota for a helper VM, such as a build's.
    pub fn reserve_vm(&self, owner: &Caller, size: Size) -> Result<CapacityReservation> {
        self.capacity.reserve(self.reserve_quota(owner, size)?, size.memory_mib)
    }

    pub(crate) async fn find_or_make(
        self: &Arc<Self>,
        caller: &Caller,
        template: Arc<TemplatePool>,
        wanted: SizeRequest,
    ) -> Result<Arc<TemplatePool>> {
        let (size, least) = (wanted.apply_to(template.size), template.size.disk_mib);
        if size == template.size {
            return Ok(template);
        }
        require(size.disk_mib >= least, || {
            format!("disk_mib is less than the template's {least}")
        })?;
        let mut outcome = self.find_or_begin(caller, template, size).await?;
        let made = tokio::time::timeout(MAX_WAIT, outcome.wait_for(Option::is_some)).await;
        let made = made.map_err(|_| Error::Busy("this size is still being made".into()))?;
        made.ok().and_then(|made| made.clone()).unwrap_or_else(|| Err(Error::stopping()))
    }

    async fn find_or_begin(
        self: &Arc<Self>,
        caller: &Caller,
        template: Arc<TemplatePool>,
        size: Size,
    ) -> Result<Outcome> {
        let name = PoolName { template: template.name.template.clone(), size: Some(size) };
        let (version, is_for_pool) = (template.version.number(), self.pools.is_wanted(&name));
        let find = |all: &mut Entries| {
            let entry = all.get_mut(&name).filter(|entry| entry.version >= version)?;
            entry.used_at = Instant::now();
            Some(entry.outcome.clone())
        };
        if let Some(outcome) = find(&mut self.entries.lock()) {
            return Ok(outcome);
        }
        // Reserving may evict, so the entries are not locked meanwhile.
        let is_open = self.capacity.check_not_drained().and_then(|()| self.host.space.check());
        let reservation =
            caller.within_quota(|| is_open.and_then(|()| self.reserve_vm(caller, size))).await;
        let mut all = self.entries.lock();
        if let Some(outcome) = find(&mut all) {
            return Ok(outcome);
        }
        let (reservation, tenant) = (reservation?, caller.tenant().clone());
        evict(&mut all, |other, _| *other == name);
        if !is_for_pool {
            make_room(&mut all, &tenant, self.host.config.limits.sizes)?;
        }
        let ((sender, own), lock) =
            (watch::channel(None), self.locks.of(Subject::SizesOf(tenant.clone())));
        let (this, outcome, used_at) = (self.clone(), own.clone(), Instant::now());
        let entry =
            Entry { version, tenant, used_at, outcome: own.clone(), is_for_pool, quota: None };
        all.insert(name.clone(), entry);
        self.pools.shard().spawn(async move {
            let _turn = (lock.lock().await, this.turns.acquire().await);
            let (made, quota) = match this.clone().make(name.clone(), template, size).await {
                Ok((pool, quota)) => (Ok(pool), quota),
                Err(error) => (Err(error), None),
            };
            drop(reservation);
            let mut all = this.entries.lock();
            // The template may have been rebuilt or deleted meanwhile.
            let entry = all.get_mut(&name).filter(|entry| entry.outcome.same_channel(&own));
            match (&made, entry) {
                (Ok(_), Some(entry)) => (entry.used_at, entry.quota) = (Instant::now(), quota),
                (Ok(pool), None) => pool.retire(),
                (Err(error), entry) => {
                    tracing::warn!("cannot make {name}: {error}");
                    entry.is_some().then(|| all.remove(&name));
                }
            }
            sender.send_replace(Some(made));
        });
        Ok(outcome)
    }

    async fn make(
        self: Arc<Self>,
        name: PoolName,
        template: Arc<TemplatePool>,
        size: Size,
    ) -> Result<(Arc<TemplatePool>, Option<QuotaReservation>)> {
        // The same size of an older version of the template may still be under way.
        let _lock = self.locks.of(Subject::Snapshot(name.clone())).lock_owned().await;
        let _memory = with_max_wait(self.pools.free_memory(size.memory_mib)).await?;
        let (workers, closing) = (self.host.workers.clone(), self.host.closing.clone());
        let make = async move {
            let (host, Size { vcpus, memory_mib, disk_mib }) = (&self.host, size);
            let scratch = host.store.scratch("size")?;
            let root = scratch.path().join("root");
            clone_file(&template.version.file(TemplateFile::Root), &root)?
                .set_len(u64::from(disk_mib) << 20)?;
            let (shape, resized_from) =
                (Shape { vcpus, memory_mib }, Some(template.version.number()));
            let recipe = Recipe { shape, resized_from, ..template.recipe.clone() };
            let version = template::build(host, &name, &root, recipe).await.map_err(|error| {
                host.store.forget_template(&name.to_string());
                let is_hosts_fault = error.is::<std::io::Error>();
                match Error::from(error) {
                    Error::Host(why) if !is_hosts_fault => {
                        Error::NotStarted(format!("{DOES_NOT_START}: {why}"))
                    }
                    error => error,
                }
            })?;
            let pool = template::open(host, version.clone())
                .and_then(|loaded| self.pools.start(name, loaded))
                .inspect_err(|_| drop(host.store.remove_version(&version)))?;
            let quota = self.charge_quota(&pool);
            anyhow::Ok((pool, quota))
        };
        let work =
            async move || closing.run_until_cancelled(make).await.ok_or_else(Error::stopping)?;
        Ok(workers.build(work).await?)
    }

    /// A tenant's own template can write any amount as it starts, so each of its sizes counts with
    /// what it adds to the root disk. This blocks.
    fn charge_quota(&self, pool: &TemplatePool) -> Option<QuotaReservation> {
        let owner = self.tenants.find(pool.name.template.tenant.as_ref()?)?;
        let bytes = |file| allocated_bytes(&pool.version.file(file));
        let written = bytes(TemplateFile::Disk).saturating_sub(bytes(TemplateFile::Root));
        let disk_mib = (written + bytes(TemplateFile::Memory) + bytes(TemplateFile::VmState)) >> 20;
        Some(owner.charge(disk_usage(disk_mib)))
    }

    /// Makes, in the background, each size of the template that is to have warm VMs.
    pub(super) fn make_pooled(self: &Arc<Self>, template: &Arc<TemplatePool>) {
        for size in self.pools.wanted_other_sizes(&template.name.template) {
            let (this, template) = (self.clone(), template.clone());
            self.pools.shard().spawn(async move {
                let (admin, name) = (this.tenants.admin(), template.name.clone());
                if let Err(error) = this.find_or_make(&admin, template, size.into()).await {
                    tracing::warn!(template = %name, "a size's pool waits for a create: {error}");
                }
            });
        }
    }

    /// Serves a size that an earlier daemon made, or deletes it if it is out of date. This blocks.
    pub(super) fn load(&self, name: PoolName) -> anyhow::Result<()> {
        let (host, store) = (&self.host, &self.host.store);
        let stored = store.template(&name.to_string()).context("it does not exist")?;
        let is_current = |version: &_| template::is_current(host, version).unwrap_or(false);
        let parent =
            store.template(&name.template.to_string()).filter(is_current).map(|it| it.number());
        let made_from = Recipe::of(&stored).ok().and_then(|recipe| recipe.resized_from);
        let Some(version) = parent.filter(|_| parent == made_from && is_current(&stored)) else {
            return store
                .remove_version(&stored)
                .map(|()| store.forget_template(&name.to_string()));
        };
        let pool = self.pools.start(name.clone(), template::open(host, stored)?)?;
        let tenant = name.template.tenant.clone().unwrap_or_else(TenantName::admin);
        let (quota, used_at) = (self.charge_quota(&pool), Instant::now());
        let outcome = watch::channel(Some(Ok(pool))).1;
        let entry = Entry { version, tenant, used_at, outcome, is_for_pool: false, quota };
        self.entries.lock().insert(name, entry);
        Ok(())
    }
}

fn evict(all: &mut Entries, is_chosen: impl Fn(&PoolName, &Entry) -> bool) {
    for (_, entry) in all.extract_if(.., |name, entry| is_chosen(name, entry)) {
        entry.pool().inspect(|pool| pool.retire());
    }
}

/// Evicts the tenant's least recently used size, if it has `most` that have no warm VMs.
fn make_room(all: &mut Entries, tenant: &TenantName, most: usize) -> Result<()> {
    let own = || all.iter().filter(|(_, entry)| entry.tenant == *tenant && !entry.has_warm_vms());
    if own().count() < most {
        return Ok(());
    }
    let oldest = own().filter(|(_, it)| it.can_be_evicted()).min_by_key(|(_, it)| it.used_at);
    let busy = || Error::Busy(format!("{most} new sizes are being made, which is limits.sizes"));
    let oldest = oldest.ok_or_else(busy)?.0.clone();
    evict(all, |name, _| *name == oldest);
    Ok(())
}

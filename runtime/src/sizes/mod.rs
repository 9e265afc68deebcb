//! Templates at other sizes than their own.
//!
//! A snapshot fixes its guest's processors, memory and disk. So the first create of a new size boots
//! the template's root disk at that size and takes another snapshot, for which later creates wait.
//! Each is stored as a template with a [name of its own](sized_name), and is a cache: one with no
//! pool is removed once it is unused, and made again when it is next asked for.

mod name;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use kindling_model::{Tenant, Usage};
use kindling_snapfs::{TemplateFile, allocated_bytes, clone_file};
use kindling_vmm::Shape;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

pub use self::name::{SizeRequest, sized_name, split_name};
use crate::journal::Size;
use crate::request::require;
use crate::supply::Supply;
use crate::template::{self, Recipe};
use crate::tenants::Share;
use crate::{Caller, Error, Limits, Result, Runtime};

/// It has nothing until the snapshot is made.
type Outcome = watch::Receiver<Option<Result<Arc<Supply>>>>;

/// How long a create waits for its size, which is made in any case.
const MAX_WAIT: Duration = Duration::from_secs(300);

const DOES_NOT_START: &str = "the template does not start at this size";

pub struct Sizes {
    /// By [`sized_name`].
    entries: Mutex<BTreeMap<String, Entry>>,
    /// As many are made at once as builds may run, and one for each tenant.
    turns: Semaphore,
}

struct Entry {
    /// The version of the template that it is made from.
    version: u64,
    /// Whose `limits.sizes` it counts against: the tenant that first asked for it.
    tenant: String,
    used_at: Instant,
    outcome: Outcome,
    /// It is being made for a pool.
    is_for_pool: bool,
    quota: Option<Share>,
}

impl Entry {
    fn supply(&self) -> Option<Arc<Supply>> {
        self.outcome.borrow().as_ref()?.as_ref().ok().cloned()
    }

    fn has_pool(&self) -> bool {
        self.supply().map_or(self.is_for_pool, |supply| supply.vms.size() > 0)
    }

    fn can_be_evicted(&self) -> bool {
        self.supply().is_some() && !self.has_pool()
    }
}

/// Removes the entries that `is_doomed` picks. Their files go with the last create that uses them.
fn evict(all: &mut BTreeMap<String, Entry>, is_doomed: impl Fn(&str, &Entry) -> bool) {
    for (_, entry) in all.extract_if(.., |name, entry| is_doomed(name, entry)) {
        entry.supply().inspect(|supply| supply.retire());
    }
}

impl Sizes {
    pub fn new(limits: &Limits) -> Self {
        Self { entries: Mutex::default(), turns: Semaphore::new(limits.builds) }
    }

    pub fn supplies(&self) -> Vec<Arc<Supply>> {
        self.entries.lock().values().filter_map(Entry::supply).collect()
    }

    pub fn evict_unused_for(&self, time: Duration) {
        evict(&mut self.entries.lock(), |_, entry| {
            entry.can_be_evicted() && entry.used_at.elapsed() >= time
        });
    }

    /// Takes a sandbox's or a build's share of the quota. If the disk is what is lacking, the sizes
    /// that count in it and have no pool are evicted first.
    pub fn admit(&self, owner: &Caller, memory_mib: u32, disk_mib: u32) -> Result<Share> {
        owner.admit(memory_mib, disk_mib).or_else(|error| {
            let Tenant { name, quota, usage } = owner.describe();
            let needed = usage.disk_mib + u64::from(disk_mib);
            if quota.disk_mib.is_none_or(|most| needed <= most.into()) {
                return Err(error);
            }
            let counts = |it: &Entry| it.tenant == name && it.quota.is_some();
            evict(&mut self.entries.lock(), |_, it| counts(it) && it.can_be_evicted());
            owner.admit(memory_mib, disk_mib)
        })
    }

    /// Removes a template's sizes, but for those that are made from `kept_version`.
    pub fn remove_of(&self, template: &str, kept_version: Option<u64>) {
        evict(&mut self.entries.lock(), |name, entry| {
            split_name(name).0 == template && Some(entry.version) != kept_version
        });
    }
}

impl Runtime {
    /// If the size has to be made, that goes on when the caller stops waiting.
    pub(crate) async fn supply_of_size(
        self: &Arc<Self>,
        caller: &Caller,
        template: Arc<Supply>,
        wanted: SizeRequest,
    ) -> Result<Arc<Supply>> {
        let (size, least) = (wanted.apply_to(template.size), template.size.disk_mib);
        if size == template.size {
            return Ok(template);
        }
        require(size.disk_mib >= least, || {
            format!("disk_mib is less than the template's {least}")
        })?;
        let mut outcome = self.find_or_make_size(caller, template, size)?;
        let made = tokio::time::timeout(MAX_WAIT, outcome.wait_for(Option::is_some)).await;
        let made = made.map_err(|_| Error::Busy("this size is still being made".into()))?;
        made.ok().and_then(|made| made.clone()).unwrap_or_else(|| Err(Error::stopping()))
    }

    fn find_or_make_size(
        self: &Arc<Self>,
        caller: &Caller,
        template: Arc<Supply>,
        size: Size,
    ) -> Result<Outcome> {
        let (name, version) = (sized_name(&template.name, size), template.version.number());
        let is_for_pool = self.catalog.has_pool(&name);
        let find = |all: &mut BTreeMap<String, Entry>| {
            let entry = all.get_mut(&name).filter(|entry| entry.version >= version)?;
            entry.used_at = Instant::now();
            Some(entry.outcome.clone())
        };
        if let Some(outcome) = find(&mut self.catalog.sizes.entries.lock()) {
            return Ok(outcome);
        }
        // Its VM counts as a sandbox until the snapshot is taken. This may evict, so it has no lock.
        let reservation = self.admit(caller, size, 1);
        let mut all = self.catalog.sizes.entries.lock();
        if let Some(outcome) = find(&mut all) {
            return Ok(outcome);
        }
        let reservation = reservation?;
        evict(&mut all, |other, _| other == name);
        if !is_for_pool {
            make_room(&mut all, caller.tenant(), self.config().limits.sizes)?;
        }
        let ((sender, own), tenant) = (watch::channel(None), caller.tenant().to_owned());
        let (this, outcome, used_at) = (self.clone(), own.clone(), Instant::now());
        let lane = self.builds.lane(&format!("+{tenant}"));
        let entry =
            Entry { version, tenant, used_at, outcome: own.clone(), is_for_pool, quota: None };
        all.insert(name.clone(), entry);
        self.catalog.shard().spawn(async move {
            let _turn = (lane.lock().await, this.catalog.sizes.turns.acquire().await);
            let (made, quota) = match this.make_size(&name, template, size).await {
                Ok((supply, quota)) => (Ok(supply), quota),
                Err(error) => (Err(error), None),
            };
            drop(reservation);
            let mut all = this.catalog.sizes.entries.lock();
            // The template may have been rebuilt or deleted meanwhile.
            let entry = all.get_mut(&name).filter(|entry| entry.outcome.same_channel(&own));
            match (&made, entry) {
                (Ok(_), Some(entry)) => (entry.used_at, entry.quota) = (Instant::now(), quota),
                (Ok(supply), None) => supply.retire(),
                (Err(error), entry) => {
                    tracing::warn!("cannot make {name}: {error}");
                    entry.is_some().then(|| all.remove(&name));
                }
            }
            sender.send_replace(Some(made));
        });
        Ok(outcome)
    }

    async fn make_size(
        self: &Arc<Self>,
        name: &str,
        template: Arc<Supply>,
        size: Size,
    ) -> Result<(Arc<Supply>, Option<Share>)> {
        // That of an older version of the template may still be under way.
        let _lane = self.builds.lane(name).lock_owned().await;
        let _memory = self.await_memory(size.memory_mib).await?;
        let (this, name) = (self.clone(), name.to_owned());
        let make = async move {
            let (workshop, Size { vcpus, memory_mib, disk_mib }) = (&this.workshop, size);
            let scratch = workshop.store.scratch("size")?;
            let root = scratch.path().join("root");
            clone_file(&template.version.file(TemplateFile::Root), &root)?
                .set_len(u64::from(disk_mib) << 20)?;
            let (shape, resized_from) =
                (Shape { vcpus, memory_mib }, Some(template.version.number()));
            let recipe = Recipe { shape, resized_from, ..template.recipe.clone() };
            let version = template::build(workshop, &name, &root, recipe).await;
            let version = version.map_err(|error| {
                workshop.store.forget_template(&name);
                let is_the_hosts = error.is::<std::io::Error>();
                match Error::from(error) {
                    Error::Host(why) if !is_the_hosts => {
                        Error::NotStarted(format!("{DOES_NOT_START}: {why}"))
                    }
                    error => error,
                }
            })?;
            let supply = template::open(workshop, version.clone())
                .and_then(|loaded| this.start_supply(&name, loaded))
                .inspect_err(|_| drop(workshop.store.remove_version(&version)))?;
            let quota = this.hold_quota(&supply);
            anyhow::Ok((supply, quota))
        };
        let closing = self.workshop.closing.clone();
        let work =
            async move || closing.run_until_cancelled(make).await.ok_or_else(Error::stopping)?;
        Ok(self.workshop.workers.build(work).await?)
    }

    /// A tenant's own template can write any amount as it starts, so each size counts with what it
    /// adds to the template's root. This blocks.
    fn hold_quota(&self, supply: &Supply) -> Option<Share> {
        let owner = self.tenants.named(split_name(&supply.name).0.split_once('@')?.1)?;
        let bytes = |file| allocated_bytes(&supply.version.file(file));
        let written = bytes(TemplateFile::Disk).saturating_sub(bytes(TemplateFile::Root));
        let disk_mib = (written + bytes(TemplateFile::Memory) + bytes(TemplateFile::VmState)) >> 20;
        Some(owner.hold(Usage { disk_mib, ..Usage::default() }))
    }

    /// Makes each size of the template that has a pool and no snapshot, in the background.
    pub(crate) fn make_pooled_sizes(self: &Arc<Self>, template: &Arc<Supply>) {
        for wanted in self.catalog.pooled_sizes(&template.name) {
            let (this, template) = (self.clone(), template.clone());
            self.catalog.shard().spawn(async move {
                let (admin, name) = (this.tenants.admin(), template.name.clone());
                if let Err(error) = this.supply_of_size(&admin, template, wanted).await {
                    tracing::warn!(template = name, "a size's pool waits for a create: {error}");
                }
            });
        }
    }

    /// Serves a size that an earlier daemon made, or removes it if it is out of date. This blocks.
    pub(crate) fn load_size(self: &Arc<Self>, name: &str) -> anyhow::Result<()> {
        let (workshop, template) = (&self.workshop, split_name(name).0);
        let stored = workshop.store.template(name).context("it does not exist")?;
        let is_current = |version: &_| template::is_current(workshop, version).unwrap_or(false);
        let parent = workshop.store.template(template).filter(is_current).map(|it| it.number());
        let made_from = Recipe::of(&stored).ok().and_then(|recipe| recipe.resized_from);
        let Some(version) = parent.filter(|_| parent == made_from && is_current(&stored)) else {
            return workshop
                .store
                .remove_version(&stored)
                .map(|()| workshop.store.forget_template(name));
        };
        let supply = self.start_supply(name, template::open(workshop, stored)?)?;
        let tenant = template.split_once('@').map_or(crate::tenants::ADMIN, |it| it.1).into();
        let (quota, used_at) = (self.hold_quota(&supply), Instant::now());
        let outcome = watch::channel(Some(Ok(supply))).1;
        let entry = Entry { version, tenant, used_at, outcome, is_for_pool: false, quota };
        self.catalog.sizes.entries.lock().insert(name.into(), entry);
        Ok(())
    }
}

/// Evicts the tenant's least recently used size, if it has `most` with no pool.
fn make_room(all: &mut BTreeMap<String, Entry>, tenant: &str, most: usize) -> Result<()> {
    let own = || all.iter().filter(|(_, entry)| entry.tenant == tenant && !entry.has_pool());
    if own().count() < most {
        return Ok(());
    }
    let oldest = own().filter(|(_, it)| it.can_be_evicted()).min_by_key(|(_, it)| it.used_at);
    let busy = || Error::Busy(format!("{most} new sizes are being made, which is limits.sizes"));
    let oldest = oldest.ok_or_else(busy)?.0.clone();
    evict(all, |name, _| name == oldest);
    Ok(())
}

//! Templates that are only in their artifacts: those of a tenant with a key of its own while no VM
//! uses them, and all after a restore from a backup.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use kindling_model::TemplateKey;
use tokio::time::{sleep, timeout};

use super::Catalog;
use super::locks::Subject;
use super::template_pool::TemplatePool;
use crate::error::{Error, Result};
use crate::template::{self, ArchiveNote, StoredTemplate, template_artifact, template_id_of};
use crate::tenants::Caller;

/// An archived version's directory goes with the last create or build that uses it.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);
const REMOVAL_CHECK: Duration = Duration::from_millis(50);

/// Like [`Catalog::find_pool`], and first brings an archived template back.
pub async fn open_pool(
    catalog: &Arc<Catalog>,
    caller: &Caller,
    name: &str,
) -> Result<Arc<TemplatePool>> {
    // The work goes on if the client leaves.
    let work = unarchive(catalog.clone(), catalog.resolve(caller, name)?);
    catalog.pools.shard().spawn(work).await??;
    catalog.find_pool(caller, name)
}

/// Does nothing unless the template is archived.
pub(crate) async fn unarchive(catalog: Arc<Catalog>, key: TemplateKey) -> Result<()> {
    let archived = || {
        catalog.listings.read().0.get(&key).and_then(|it| Some((it.version, it.archived.clone()?)))
    };
    if archived().is_none() {
        return Ok(());
    }
    let owner = catalog.owner_of(&key);
    owner.check_key()?;
    let lock = catalog.locks.of(Subject::Snapshot(key.clone().into())).lock_owned().await;
    let Some((number, note)) = archived() else { return Ok(()) };
    await_removal(&catalog, &key, number).await?;
    let workers = catalog.host.workers.clone();
    let work = async move || {
        let (_lock, host, repository) = (lock, &catalog.host, &catalog.artifacts.repository);
        host.space.check_room(0)?;
        let version =
            note.download(&host.store, repository, (&key.to_string(), number), owner.data_key()?)?;
        let loaded = host.closing.run_until_cancelled(template::load(host, &key)).await;
        let installed =
            loaded.ok_or_else(Error::stopping)?.and_then(|it| catalog.install(&key, it));
        // It stays archived, so that the next request tries again.
        installed.or_else(|error| {
            note.write(&host.store, &key.to_string(), number)?;
            host.store.remove_version(&version).and(Err(error))
        })
    };
    Ok(workers.build(work).await?)
}

pub(crate) fn no_usable_snapshot(name: &str) -> Error {
    Error::Busy(format!("{name} has no usable snapshot yet; wait, or build or delete it"))
}

/// Uploads a template's own snapshot, unless it is archived.
pub(crate) async fn upload(
    catalog: &Arc<Catalog>,
    key: &TemplateKey,
) -> Result<Option<StoredTemplate>> {
    let (this, name, owner) = (catalog.clone(), key.to_string(), catalog.owner_of(key));
    let upload = move || {
        if this.host.store.template(&name).is_none() {
            return Ok(None);
        }
        let stored = StoredTemplate::named(&this.host.store, &name);
        let stored = stored.ok_or_else(|| no_usable_snapshot(&name))?;
        stored.upload(&this.artifacts.repository, &owner).map(|()| Some(stored))
    };
    catalog.host.workers.call(upload).await
}

/// Uploads a template, and removes it and its other sizes from the store.
pub(crate) async fn archive(catalog: &Arc<Catalog>, key: &TemplateKey) -> Result<()> {
    let lock = catalog.locks.of(Subject::Snapshot(key.clone().into())).try_lock_owned();
    let lock = lock.map_err(|_| Error::Busy(format!("{key} is being built")))?;
    if let Some(StoredTemplate { version, note, .. }) = upload(catalog, key).await? {
        let (this, key) = (catalog.clone(), key.clone());
        let remove = move || {
            let _lock = lock;
            note.write(&this.host.store, &key.to_string(), version.number())?;
            let has_pool = this.listings.read().0.get(&key).is_some_and(|it| it.pool.is_ok());
            list(&this, &key, version.number(), note);
            this.sizes.evict_all_of(&key, None);
            if has_pool { Ok(()) } else { this.host.store.remove_version(&version) }
        };
        catalog.host.workers.call(remove).await?;
    }
    let number = catalog.listings.read().0.get(key).map(|it| it.version);
    await_removal(catalog, key, number.unwrap_or_default()).await
}

pub(super) fn list(catalog: &Catalog, key: &TemplateKey, number: u64, note: ArchiveNote) {
    let pool = Err(Error::Busy(format!("{key} is being brought back from its artifact")));
    catalog.set_listing(key, (note.size, number), pool, Some(note));
}

/// Whether it is to have warm VMs, at any size.
pub(crate) fn is_pooled(catalog: &Catalog, key: &TemplateKey) -> bool {
    catalog.pools.is_wanted(&key.clone().into())
        || !catalog.pools.wanted_other_sizes(key).is_empty()
}

/// How long ago a create or a build last asked for it. `None` if it is archived.
pub(crate) fn unused_for(catalog: &Catalog, key: &TemplateKey) -> Option<Duration> {
    catalog
        .listings
        .read()
        .0
        .get(key)
        .filter(|it| it.archived.is_none())
        .map(|it| it.used_at.lock().elapsed())
}

/// The templates that should be artifacts, and are not in the form that their owners need.
pub(crate) fn needing_upload(catalog: &Catalog) -> Vec<TemplateKey> {
    let needs_upload = |pool: &Arc<TemplatePool>| {
        let (owner, artifacts) = (catalog.owner_of(&pool.name.template), &catalog.artifacts);
        let is_sealed = |id: &String| artifacts.repository.is_sealed(&template_artifact(id));
        let is_done = pool
            .spec
            .template_id
            .as_ref()
            .and_then(is_sealed)
            .is_some_and(|it| it || !owner.has_own_key());
        // A fleet has each template from the node that built it, so the others need only seal theirs.
        let is_wanted = if artifacts.fleet.is_some() {
            owner.has_own_key()
        } else {
            artifacts.takes_data_of(&owner)
        };
        pool.name.size.is_none() && is_wanted && !is_done
    };
    catalog
        .pools
        .all()
        .into_iter()
        .filter(needs_upload)
        .map(|pool| pool.name.template.clone())
        .collect()
}

/// Removes the artifacts of versions that have been replaced or deleted. This blocks.
pub(crate) fn remove_outdated_artifacts(catalog: &Catalog) -> anyhow::Result<()> {
    let (store, repository) = (&catalog.host.store, &catalog.artifacts.repository);
    let names = repository.names();
    let served: HashSet<_> =
        catalog.pools.all().iter().filter_map(|it| it.spec.template_id.clone()).collect();
    for (artifact, (id, name)) in names.iter().filter_map(|it| Some((it, template_id_of(it)?))) {
        // With this lock the template is not being archived or brought back.
        let Ok(_lock) = catalog.locks.of(Subject::Snapshot(name.clone())).try_lock_owned() else {
            continue;
        };
        let archived = ArchiveNote::read(store, &name.to_string())
            .with_context(|| format!("{artifact} is kept"))?;
        let is_needed = served.contains(id)
            || archived.is_some_and(|(_, note)| note.template_id == id)
            || StoredTemplate::with_id(store, id).is_some();
        if !is_needed {
            repository.remove(artifact)?;
        }
    }
    Ok(())
}

async fn await_removal(catalog: &Catalog, key: &TemplateKey, number: u64) -> Result<()> {
    let removed = async {
        loop {
            let (store, name) = (catalog.host.store.clone(), key.to_string());
            if !catalog
                .host
                .workers
                .call(move || Ok(store.has_version_folder(&name, number)))
                .await?
            {
                return Ok(());
            }
            sleep(REMOVAL_CHECK).await;
        }
    };
    timeout(REMOVAL_TIMEOUT, removed)
        .await
        .map_err(|_| Error::Busy(format!("{key} is still in use")))?
}

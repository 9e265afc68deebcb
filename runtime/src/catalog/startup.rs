//! Loads the store's templates when the daemon starts, and rebuilds the snapshots that are out of date.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use kindling_model::{PoolName, TemplateKey};
use kindling_pool::Bounds;
use tokio::time::sleep;

use super::{Catalog, archive};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::request::SizeRequest;
use crate::template::{self, ArchiveNote};

/// For `base`, if nothing sets it. Other templates have no warm VMs unless they are asked for.
pub const DEFAULT_POOL: Bounds = Bounds { min: 4, max: 16 };

/// How often a rebuild that waits for room in the store looks for it.
const ROOM_CHECK: Duration = Duration::from_secs(1);

/// How long a rebuild waits after it has itself run out of room.
const RETRY: Duration = Duration::from_secs(30);

/// Every template in the store, at each of its sizes. This blocks.
pub fn stored_names(host: &Host) -> anyhow::Result<Vec<PoolName>> {
    let names: Vec<PoolName> =
        host.store.template_names()?.iter().flat_map(|it| it.parse()).collect();
    let has_template = names.iter().any(|name| name.size.is_none());
    ensure!(has_template, "the store holds no template; run `kindling setup`");
    Ok(names)
}

/// The configuration's sizes override those in the journal.
pub fn pool_sizes(
    host: &Host,
    stored: &[PoolName],
    saved: Vec<(PoolName, Bounds)>,
) -> anyhow::Result<BTreeMap<PoolName, Bounds>> {
    let mut sizes = BTreeMap::from([(TemplateKey::default_template().into(), DEFAULT_POOL)]);
    sizes.extend(saved);
    for (text, setting) in &host.config.pools {
        let is_stored = |name: &PoolName| stored.contains(&name.template.clone().into());
        let name = text.parse().ok().filter(is_stored);
        let name =
            name.with_context(|| format!("a pool is set for {text:?}, which is no template"))?;
        let request = name.size.map(SizeRequest::from).unwrap_or_default();
        request.check(&host.config.limits).with_context(|| format!("the pool {text:?}"))?;
        sizes.insert(name, setting.bounds());
    }
    Ok(sizes)
}

/// This blocks.
pub async fn load_all(catalog: &Arc<Catalog>, stored: Vec<PoolName>) -> anyhow::Result<()> {
    let (templates, other_sizes): (Vec<_>, Vec<_>) =
        stored.into_iter().partition(|it| it.size.is_none());
    for name in other_sizes {
        if let Err(error) = catalog.sizes.load(name.clone()) {
            tracing::warn!("cannot load {name}: {error:#}");
        }
    }
    for PoolName { template: key, .. } in templates {
        match load(catalog, &key).await.with_context(|| format!("cannot load the template {key}")) {
            Err(error) if !key.is_default() => tracing::warn!("{error:#}"),
            result => result?,
        }
    }
    Ok(())
}

/// Only the default template's rebuild is waited for, and only if the store has room. The operator
/// needs a running daemon to make room.
async fn load(catalog: &Arc<Catalog>, key: &TemplateKey) -> anyhow::Result<()> {
    if let Some((number, note)) = ArchiveNote::read(&catalog.host.store, &key.to_string())? {
        archive::list(catalog, key, number, note);
        // Any other comes back when it is first used, or if it has a pool. A node must first ask its
        // fleet, which may have another build.
        if key.is_default() && catalog.shared.is_none() {
            archive::unarchive(catalog.clone(), key.clone()).await?;
        }
        return Ok(());
    }
    let stored = || catalog.host.store.template(&key.to_string()).context("it does not exist");
    if key.is_default() || template::is_current(&catalog.host, &stored()?)? {
        match load_and_install(catalog, key).await {
            Err(Error::StoreFull(why)) => tracing::warn!("{key} waits for room: {why}"),
            result => return Ok(result?),
        }
    }
    let error = catalog.host.space.check().err().unwrap_or_else(|| being_rebuilt(key));
    catalog.insert(key, &stored()?, Err(error))?;
    let (closing, rebuild) = (catalog.host.closing.clone(), rebuild(catalog.clone(), key.clone()));
    catalog.pools.shard().spawn(closing.run_until_cancelled_owned(rebuild));
    Ok(())
}

/// This blocks.
async fn load_and_install(catalog: &Catalog, key: &TemplateKey) -> Result<()> {
    Ok(catalog.install(key, template::load(&catalog.host, key).await?)?)
}

/// Ends early if the template is deleted, or built by a client.
async fn rebuild(catalog: Arc<Catalog>, key: TemplateKey) {
    loop {
        let (error, wait) = match catalog.host.space.check() {
            Err(error) => (error, ROOM_CHECK),
            Ok(()) => match try_rebuild(&catalog, &key).await {
                Ok(()) => return,
                Err(error @ Error::StoreFull(_)) => (error, RETRY),
                Err(error) => {
                    tracing::warn!(template = %key, "cannot make its snapshot again: {error}");
                    let message = format!("{key} must be built again: {error}");
                    catalog.update_error(&key, Error::Conflict(message));
                    return;
                }
            },
        };
        if !catalog.update_error(&key, error) {
            return;
        }
        sleep(wait).await;
    }
}

async fn try_rebuild(catalog: &Arc<Catalog>, key: &TemplateKey) -> Result<()> {
    catalog.update_error(key, being_rebuilt(key));
    let turn = catalog.build_turn(key).await;
    if !catalog.update_error(key, being_rebuilt(key)) {
        return Ok(());
    }
    let (workers, catalog, key) = (&catalog.host.workers, catalog.clone(), key.clone());
    let work = async move || {
        let (_turn, load) = (turn, load_and_install(&catalog, &key));
        Ok(catalog.host.closing.run_until_cancelled(load).await.ok_or_else(Error::stopping)??)
    };
    Ok(workers.build(work).await?)
}

fn being_rebuilt(key: &TemplateKey) -> Error {
    Error::Busy(format!("the snapshot of {key} is being made again"))
}

//! Templates and pools in a fleet.
//!
//! A template is built on one node, and stored as an artifact. Every other node lists it as archived,
//! and so downloads it when it is first used there, or as soon as the node has a part of its pool.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use kindling_artifacts::split_name;
use kindling_metastore::SettingRow;
use kindling_model::{PoolName, TemplateKey};
use kindling_pool::Bounds;
use kindling_snapfs::write_private;
use serde::{Deserialize, Serialize};

use super::locks::Subject;
use super::{Catalog, archive};
use crate::error::{Error, Result};
use crate::shared_settings::{Setting, SettingKind, SharedSettings};
use crate::template::{ArchiveNote, StoredTemplate, template_artifact};

#[derive(Serialize, Deserialize)]
struct SharedTemplate {
    version: u64,
    note: ArchiveNote,
}

/// The file `template-origins.json`.
#[derive(Serialize, Deserialize)]
struct Origins {
    format: u32,
    /// For each template, the id of the fleet's build that it comes from. Its own id differs once the
    /// node has made its snapshot again.
    template_ids: BTreeMap<String, String>,
}

/// Uploads the newest version in the store, and makes it the fleet's. With `must_be_new` it does
/// not replace one that the fleet has. On one host it does nothing.
pub async fn publish(catalog: &Arc<Catalog>, key: &TemplateKey, must_be_new: bool) -> Result<()> {
    let (Some(settings), Some(index)) = (&catalog.shared, &catalog.artifacts.fleet) else {
        return Ok(());
    };
    let (version, note) = match archive::upload(catalog, key).await? {
        Some(stored) => (stored.version.number(), stored.note),
        None => ArchiveNote::read(&catalog.host.store, &key.to_string())?.context("it is gone")?,
    };
    let manifest = index.manifest(&template_artifact(&note.template_id));
    let manifest = Some(manifest.context("its artifact is gone")?);
    let row = settings.row(
        SettingKind::Template,
        &key.to_string(),
        Some(&SharedTemplate { version, note }),
    )?;
    settings.store_row(SettingRow { manifest, ..row }, must_be_new).await.map(drop)
}

/// Deletes a template, and its pools' sizes, from the fleet.
pub(super) async fn withdraw(
    catalog: &Catalog,
    settings: &SharedSettings,
    key: &TemplateKey,
) -> Result<()> {
    for name in catalog.pools.names_of(key) {
        settings.delete(SettingKind::Pool, &name.to_string()).await?;
    }
    settings.delete(SettingKind::Template, &key.to_string()).await
}

/// Makes this node's template the one that the fleet has.
pub(crate) async fn apply(catalog: &Arc<Catalog>, setting: &Setting) -> Result<()> {
    let (key, wanted): (TemplateKey, _) =
        (setting.name.parse()?, setting.value::<SharedTemplate>()?);
    let lock = catalog.locks.of(Subject::Snapshot(key.clone().into())).try_lock_owned();
    let lock = lock.map_err(|_| Error::Busy(format!("{key} is being built or downloaded")))?;
    let (this, manifest) = (catalog.clone(), setting.manifest.clone());
    let apply = move || {
        let (_lock, path) = (lock, this.host.store.state().template_origins());
        let mut origins = read_origins(&path)?;
        let before = origins.template_ids.remove(&key.to_string());
        match wanted {
            Some(wanted) => {
                let id = wanted.note.template_id.clone();
                install(
                    &this,
                    &key,
                    wanted,
                    &manifest.context("it has no artifact")?,
                    before.as_ref(),
                )?;
                origins.template_ids.insert(key.to_string(), id);
            }
            None if this.keys().contains(&key) && !key.is_default() => this.remove(&key)?,
            None => {}
        }
        if origins.template_ids.get(&key.to_string()) == before.as_ref() {
            return Ok(());
        }
        write_private(&path, &serde_json::to_string(&origins)?)
    };
    catalog.host.workers.call(apply).await
}

/// This blocks.
fn install(
    catalog: &Catalog,
    key: &TemplateKey,
    SharedTemplate { version, note }: SharedTemplate,
    manifest: &str,
    origin: Option<&String>,
) -> anyhow::Result<()> {
    let (store, repository, name) =
        (&catalog.host.store, &catalog.artifacts.repository, key.to_string());
    let (stored, archived) = (store.template(&name), ArchiveNote::read(store, &name)?);
    let has_this_build = StoredTemplate::with_id(store, &note.template_id).is_some();
    if stored.is_some() && !has_this_build && origin == Some(&note.template_id) {
        return Ok(());
    }
    let (artifact, digest) = split_name(manifest)?;
    if !repository.has(artifact) {
        repository.import(artifact, digest)?;
    }
    if has_this_build || archived.is_some_and(|(_, own)| own.template_id == note.template_id) {
        return Ok(());
    }
    let number = version.max(store.next_version(&name));
    note.write(store, &name, number)?;
    let has_pool = catalog.listings.read().0.get(key).is_some_and(|it| it.pool.is_ok());
    archive::list(catalog, key, number, note);
    catalog.sizes.evict_all_of(key, None);
    // A pool removes its own version when it is retired.
    stored.filter(|_| !has_pool).map_or(Ok(()), |old| store.remove_version(&old))
}

fn read_origins(path: &std::path::Path) -> anyhow::Result<Origins> {
    if !path.exists() {
        return Ok(Origins { format: 1, template_ids: BTreeMap::new() });
    }
    let origins =
        serde_json::from_slice(&std::fs::read(path)?).ok().filter(|it: &Origins| it.format == 1);
    origins.with_context(|| format!("{} is damaged, or needs a newer kindling", path.display()))
}

/// Sets this node's part of a pool.
pub(crate) fn set_share(catalog: &Catalog, name: &PoolName, share: Bounds) {
    catalog.pools.resize(name, share, || ());
    if share.max > 0 {
        let pools = catalog.pools.all();
        let template = pools.iter().find(|it| it.name == name.template.clone().into());
        template.filter(|_| name.size.is_some()).inspect(|it| catalog.sizes.make_pooled(it));
        // That brings the template back, if it is archived.
        catalog.artifacts.note_work();
    }
}

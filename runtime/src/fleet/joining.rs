//! Decides whether a host may enter a fleet, before anything of it is changed.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, ensure};
use kindling_metastore::Metastore;
use kindling_model::{PoolName, TenantName};
use kindling_snapfs::Store;
use rusqlite::Connection;

use crate::backup::stored_data;
use crate::shared_settings::{SettingKind, SharedSettings};
use crate::volume_store::VolumeStore;

/// Returns whether the host has data to bring. Names that the fleet has too are an error, since
/// merging two tenants would give each the other's sandboxes.
pub async fn check(
    store: &Store,
    metastore: &Metastore,
    settings: &SharedSettings,
    joins: bool,
) -> Result<bool> {
    let (Some(what), state) = (stored_data(store)?, store.state()) else { return Ok(false) };
    ensure!(
        joins,
        "{} has {what} of its own; pass --join to bring all that it has into the fleet",
        state.path().display()
    );
    let templates = store.template_names()?.into_iter().flat_map(|it| it.parse::<PoolName>());
    let templates = templates.filter(|it| it.size.is_none() && !it.template.is_default());
    let own = [
        (SettingKind::Tenant, column(&state.tenants(), "tenants", "name")?),
        (SettingKind::Secret, column(&state.secrets(), "secrets", "scope || ' ' || name")?),
        (SettingKind::Template, templates.map(|it| it.to_string()).collect()),
    ];
    let mut clashes = Vec::new();
    for setting in settings.since(0).await?.1.into_iter().filter(|it| it.json.is_some()) {
        if own.iter().any(|(kind, names)| *kind == setting.kind && names.contains(&setting.name)) {
            clashes.push(format!("the {} {}", setting.kind.name(), setting.name));
        }
    }
    for volume in
        VolumeStore::records_in(&state.volumes())?.into_iter().filter(|it| it.tenant.is_admin())
    {
        let name = [volume.name];
        if !metastore.volume_owners(TenantName::admin().as_str(), &name).await?.is_empty() {
            clashes.push(format!("the volume {}", name[0]));
        }
    }
    ensure!(
        clashes.is_empty(),
        "this host cannot join, as the fleet also has {}",
        clashes.join(", ")
    );
    Ok(true)
}

fn column(path: &Path, table: &str, expression: &str) -> Result<HashSet<String>> {
    if !path.exists() {
        return Ok(HashSet::new());
    }
    let db = Connection::open(path)?;
    let mut select = db.prepare(&format!("SELECT {expression} FROM {table}"))?;
    Ok(select.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
}

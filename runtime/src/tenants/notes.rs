//! Small JSON values that belong to a tenant, each under a name. In a fleet every node has them all.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use kindling_metastore::block_on;
use kindling_model::TenantName;
use kindling_snapfs::Database;
use parking_lot::RwLock;
use rusqlite::{Connection, Row};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::Result;
use crate::shared_settings::{Setting, SettingKind, SharedSettings};

/// By the tenant, a space and the note's name.
pub(super) type Table = BTreeMap<String, Value>;

pub struct Notes {
    db: Arc<Database>,
    table: Arc<RwLock<Table>>,
    /// In a fleet, a change goes there first.
    shared: Option<Arc<SharedSettings>>,
}

impl Notes {
    pub(super) fn read(db: &Connection) -> anyhow::Result<Table> {
        let read = |row: &Row| Ok((row.get(0)?, serde_json::from_str(row.get_ref(1)?.as_str()?)?));
        db.prepare("SELECT name, json FROM notes")?.query_and_then([], read)?.collect()
    }

    pub(super) fn new(
        db: Arc<Database>,
        stored: Table,
        shared: Option<Arc<SharedSettings>>,
    ) -> Self {
        Self { db, table: Arc::new(stored.into()), shared }
    }

    pub fn get<T: DeserializeOwned>(&self, tenant: &TenantName, name: &str) -> Option<T> {
        T::deserialize(self.table.read().get(&format!("{tenant} {name}"))?).ok()
    }

    /// Replaces a note with what `edit` makes of it. `None` stands for no note.
    pub async fn update<T: Serialize + DeserializeOwned>(
        &self,
        tenant: &TenantName,
        name: &str,
        edit: impl FnOnce(Option<T>) -> Option<T> + Send + 'static,
    ) -> Result<()> {
        let (name, table, shared) =
            (format!("{tenant} {name}"), self.table.clone(), self.shared.clone());
        let update = move |db: &Connection| {
            // This node's copy may be a step behind.
            let old = match &shared {
                Some(shared) => block_on(shared.get(SettingKind::Note, &name))?,
                None => table.read().get(&name).cloned(),
            };
            let new = edit(old.as_ref().and_then(|it| T::deserialize(it).ok()))
                .map(serde_json::to_value)
                .transpose()?;
            if new == old {
                return Ok(());
            }
            shared.map_or(Ok(()), |it| block_on(it.put(SettingKind::Note, &name, new.as_ref())))?;
            save(db, &table, name, new)
        };
        Ok(self.db.run(update).await?)
    }

    pub async fn delete(&self, tenant: &TenantName, name: &str) -> Result<()> {
        self.update::<Value>(tenant, name, |_| None).await
    }

    /// The tenant and the name of each.
    pub(crate) fn names(&self) -> Vec<(TenantName, String)> {
        self.table.read().keys().filter_map(|it| split(it).ok()).collect()
    }

    /// Makes a change that a node of the fleet has shared. Returns the note's tenant.
    pub(crate) async fn apply(&self, setting: Setting) -> Result<TenantName> {
        let (table, (tenant, _), value) =
            (self.table.clone(), split(&setting.name)?, setting.value()?);
        if table.read().get(&setting.name) != value.as_ref() {
            self.db.run(move |db| save(db, &table, setting.name, value)).await?;
        }
        Ok(tenant)
    }

    /// Gives a fleet the notes that it lacks.
    pub(super) async fn share_all(&self, shared: &SharedSettings) -> Result<()> {
        let all = self.table.read().clone();
        for (name, value) in all {
            shared.add(SettingKind::Note, &name, &value).await?;
        }
        Ok(())
    }
}

fn split(name: &str) -> anyhow::Result<(TenantName, String)> {
    let (tenant, name) = name.split_once(' ').context("a note has no tenant")?;
    Ok((tenant.parse()?, name.into()))
}

fn save(
    db: &Connection,
    table: &RwLock<Table>,
    name: String,
    value: Option<Value>,
) -> anyhow::Result<()> {
    match value {
        Some(value) => {
            db.execute("REPLACE INTO notes VALUES (?, ?)", [&name, &value.to_string()])?;
            table.write().insert(name, value);
        }
        None => {
            db.execute("DELETE FROM notes WHERE name = ?", [&name])?;
            table.write().remove(&name);
        }
    }
    Ok(())
}

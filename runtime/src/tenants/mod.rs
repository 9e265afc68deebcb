//! Tenants, their API keys and their quotas. They are stored in SQLite, and looked up in memory.
//!
//! A change is synced to disk before it takes effect. The database is not the journal, so no create
//! waits for that sync.

mod key_lease;
mod ledger;
mod quota;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use kindling_keys::{hash_api_key, new_api_key, random_hex};
use kindling_metastore::block_on;
use kindling_model::{self as model, IssueKey, Key, Quota, TenantName};
use kindling_snapfs::{Database, open_database};
use parking_lot::RwLock;
use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};

pub use self::key_lease::KeyLease;
pub use self::ledger::Ledger;
pub use self::quota::{
    Caller, QuotaReservation, TemplateCharge, add as add_usage, disk_usage, sandbox_usage, vm_usage,
};
use crate::clock::now;
use crate::error::{Error, Result, require};
use crate::shared_settings::{Setting, SettingKind, SharedSettings};

const SCHEMA: &str = "
    CREATE TABLE tenants (
        name TEXT PRIMARY KEY,
        sandboxes INTEGER,
        memory_mib INTEGER,
        disk_mib INTEGER
    ) STRICT;
    CREATE TABLE keys (
        id TEXT PRIMARY KEY,
        sha256 BLOB NOT NULL,
        tenant TEXT NOT NULL,
        name TEXT,
        created_at_us INTEGER NOT NULL
    ) STRICT";

const MAX_LABEL_BYTES: usize = 256;

pub struct Tenants {
    db: Database,
    /// It has no quota, and no keys but the admin key.
    admin: Caller,
    table: Arc<RwLock<Table>>,
    /// In a fleet, a change goes there first.
    shared: Option<Arc<SharedSettings>>,
}

#[derive(Default)]
struct Table {
    default_quota: Quota,
    ledger: Option<Arc<Ledger>>,
    accounts: BTreeMap<TenantName, Caller>,
    /// By the hash of the key.
    keys: HashMap<[u8; 32], KeyRecord>,
}

#[derive(Clone, Serialize, Deserialize)]
struct KeyRecord {
    sha256: [u8; 32],
    id: String,
    tenant: TenantName,
    label: Option<String>,
    created_at: Timestamp,
}

impl KeyRecord {
    fn describe(&self) -> Key {
        let Self { id, tenant, label, created_at, .. } = self.clone();
        Key { id, tenant: tenant.to_string(), name: label, created_at, key: None }
    }
}

impl Tenants {
    pub(crate) fn open(
        path: &Path,
        default_quota: Quota,
        fleet: Option<(Arc<SharedSettings>, Arc<Ledger>)>,
    ) -> anyhow::Result<Self> {
        let (shared, ledger) = fleet.unzip();
        let db = open_database(path, &[SCHEMA])?;
        db.execute_batch("PRAGMA synchronous = FULL")?;
        let mut table = Table { default_quota, ledger: ledger.clone(), ..Table::default() };
        table.read(&db)?;
        let admin = Caller::with_ledger(TenantName::admin(), ledger);
        Ok(Self {
            db: Database::start("tenants", db)?,
            admin,
            table: Arc::new(table.into()),
            shared,
        })
    }

    pub fn admin(&self) -> Caller {
        self.admin.clone()
    }

    pub fn holder_of(&self, key: &[u8]) -> Option<Caller> {
        let table = self.table.read();
        table.accounts.get(&table.keys.get(&hash_api_key(key))?.tenant).cloned()
    }

    /// Oldest first.
    pub fn keys(&self) -> Vec<Key> {
        let mut keys: Vec<_> = self.table.read().keys.values().map(KeyRecord::describe).collect();
        keys.sort_by_key(|key| key.created_at);
        keys
    }

    pub async fn issue(&self, IssueKey { tenant, name: label }: IssueKey) -> Result<Key> {
        let tenant = parse_ordinary_tenant(&tenant)?;
        require(label.as_ref().is_none_or(|label| label.len() <= MAX_LABEL_BYTES), || {
            format!("name is over {MAX_LABEL_BYTES} bytes")
        })?;
        let (secret, id) = (new_api_key(), format!("key-{}", random_hex::<8>()));
        let sha256 = hash_api_key(secret.as_bytes());
        let record = KeyRecord { sha256, id, tenant, label, created_at: now() };
        let (table, shared, key) = (self.table.clone(), self.shared.clone(), record.describe());
        let save = move |db: &Connection| {
            if let Some(shared) = shared {
                block_on(shared.add(
                    SettingKind::Tenant,
                    record.tenant.as_str(),
                    &Quota::default(),
                ))?;
                block_on(shared.put(SettingKind::Key, &record.id, Some(&record)))?;
            }
            save_key(db, &table, record)
        };
        self.db.run(save).await?;
        Ok(Key { key: Some(secret), ..key })
    }

    pub async fn revoke(&self, id: String) -> Result<()> {
        let (table, shared) = (self.table.clone(), self.shared.clone());
        let revoke = move |db: &Connection| {
            let is_known = table.read().keys.values().any(|key| key.id == id);
            anyhow::ensure!(is_known, Error::NotFound("there is no key with that id".into()));
            shared.map_or(Ok(()), |shared| block_on(shared.delete(SettingKind::Key, &id)))?;
            delete_key(db, &table, &id)
        };
        Ok(self.db.run(revoke).await?)
    }

    pub fn list(&self, caller: &Caller) -> Vec<model::Tenant> {
        let table = self.table.read();
        let all = [&self.admin].into_iter().chain(table.accounts.values());
        all.filter(|other| caller.sees(other.tenant())).map(Caller::describe).collect()
    }

    /// Creates the tenant if it is new. Sandboxes that exceed the new quota are not touched.
    pub async fn set_quota(&self, name: &str, quota: Quota) -> Result<model::Tenant> {
        let (name, table) = (parse_ordinary_tenant(name)?, self.table.clone());
        let shared = self.shared.clone();
        let save = move |db: &Connection| {
            if let Some(shared) = shared {
                block_on(shared.put(SettingKind::Tenant, name.as_str(), Some(&quota)))?;
            }
            save_quota(db, &table, name, quota)
        };
        Ok(self.db.run(save).await?)
    }

    pub(crate) fn find(&self, name: &TenantName) -> Option<Caller> {
        let admin = name.is_admin().then(|| self.admin());
        admin.or_else(|| self.table.read().accounts.get(name).cloned())
    }

    pub(crate) fn with_own_keys(&self) -> Vec<Caller> {
        self.table.read().accounts.values().filter(|it| it.has_own_key()).cloned().collect()
    }

    /// Creates the tenant if it is new.
    pub(crate) async fn find_or_add(&self, name: &str) -> Result<Caller> {
        let (name, table) = (parse_ordinary_tenant(name)?, self.table.clone());
        let shared = self.shared.clone().filter(|_| self.find(&name).is_none());
        let save = move |db: &Connection| {
            if let Some(shared) = shared {
                block_on(shared.add(SettingKind::Tenant, name.as_str(), &Quota::default()))?;
            }
            add_tenant(db, &table, &name)
        };
        Ok(self.db.run(save).await?)
    }

    /// Makes a change that a node of the fleet has shared.
    pub(crate) async fn apply(&self, setting: Setting) -> Result<()> {
        let table = self.table.clone();
        let apply = move |db: &Connection| match setting.kind {
            SettingKind::Tenant => {
                let quota = setting.value()?.unwrap_or_default();
                save_quota(db, &table, setting.name.parse()?, quota).map(drop)
            }
            _ => match setting.value::<KeyRecord>()? {
                Some(key) if table.read().keys.contains_key(&key.sha256) => Ok(()),
                Some(key) => save_key(db, &table, key),
                None => delete_key(db, &table, &setting.name),
            },
        };
        Ok(self.db.run(apply).await?)
    }

    /// Gives a fleet the tenants and keys that it lacks.
    pub(crate) async fn share_all(&self, shared: &SharedSettings) -> Result<()> {
        for (name, quota) in self.db.run(read_quotas).await? {
            shared.add(SettingKind::Tenant, name.as_str(), &quota).await?;
        }
        let keys: Vec<_> = self.table.read().keys.values().cloned().collect();
        for key in keys {
            shared.add(SettingKind::Key, &key.id, &key).await?;
        }
        Ok(())
    }

    /// The account for something stored. If its tenant no longer exists, this is a new account that
    /// has no key.
    pub(crate) fn owner(&self, name: &TenantName) -> Caller {
        self.find(name).unwrap_or_else(|| Caller::new(name.clone()))
    }
}

fn add_tenant(db: &Connection, table: &RwLock<Table>, name: &TenantName) -> anyhow::Result<Caller> {
    db.execute("INSERT OR IGNORE INTO tenants (name) VALUES (?)", [name.as_str()])?;
    Ok(table.write().find_or_add(name))
}

fn save_quota(
    db: &Connection,
    table: &RwLock<Table>,
    name: TenantName,
    quota: Quota,
) -> anyhow::Result<model::Tenant> {
    let values = params![name.as_str(), quota.sandboxes, quota.memory_mib, quota.disk_mib];
    db.execute("REPLACE INTO tenants VALUES (?, ?, ?, ?)", values)?;
    Ok(table.write().set_quota(name, quota).describe())
}

fn save_key(db: &Connection, table: &RwLock<Table>, key: KeyRecord) -> anyhow::Result<()> {
    let KeyRecord { sha256, id, tenant, label, created_at } = &key;
    add_tenant(db, table, tenant)?;
    let values = params![id, sha256, tenant.as_str(), label, created_at.as_microsecond()];
    db.execute("INSERT INTO keys VALUES (?, ?, ?, ?, ?)", values)?;
    table.write().keys.insert(key.sha256, key);
    Ok(())
}

fn delete_key(db: &Connection, table: &RwLock<Table>, id: &str) -> anyhow::Result<()> {
    db.execute("DELETE FROM keys WHERE id = ?", [id])?;
    table.write().keys.retain(|_, key| key.id != id);
    Ok(())
}

/// Without the configuration's defaults.
fn read_quotas(db: &Connection) -> anyhow::Result<Vec<(TenantName, Quota)>> {
    let read = |row: &rusqlite::Row| {
        let (name, sandboxes, memory_mib, disk_mib): (String, _, _, _) = row.try_into()?;
        Ok((name.parse()?, Quota { sandboxes, memory_mib, disk_mib }))
    };
    db.prepare("SELECT name, sandboxes, memory_mib, disk_mib FROM tenants")?
        .query_and_then([], read)?
        .collect()
}

impl Table {
    fn read(&mut self, db: &Connection) -> anyhow::Result<()> {
        read_quotas(db)?.into_iter().for_each(|(name, quota)| _ = self.set_quota(name, quota));
        let mut keys = db.prepare("SELECT id, sha256, tenant, name, created_at_us FROM keys")?;
        for row in keys.query_map([], |row| row.try_into())? {
            let (id, hash, tenant, label, created_at_us): (_, _, String, _, _) = row?;
            let created_at = Timestamp::from_microsecond(created_at_us)?;
            self.keys.insert(
                hash,
                KeyRecord { sha256: hash, id, tenant: tenant.parse()?, label, created_at },
            );
        }
        Ok(())
    }

    fn find_or_add(&mut self, name: &TenantName) -> Caller {
        let found = self.accounts.get(name).cloned();
        found.unwrap_or_else(|| self.set_quota(name.clone(), Quota::default()).clone())
    }

    fn set_quota(&mut self, name: TenantName, own: Quota) -> &Caller {
        let default = self.default_quota;
        let account = self
            .accounts
            .entry(name)
            .or_insert_with_key(|it| Caller::with_ledger(it.clone(), self.ledger.clone()));
        account.set_quota(Quota {
            sandboxes: own.sandboxes.or(default.sandboxes),
            memory_mib: own.memory_mib.or(default.memory_mib),
            disk_mib: own.disk_mib.or(default.disk_mib),
        });
        account
    }
}

pub(crate) fn parse_ordinary_tenant(text: &str) -> Result<TenantName> {
    let name: TenantName = text.parse()?;
    require(!name.is_admin(), || format!("the tenant {name} is the admin key's own")).map(|()| name)
}

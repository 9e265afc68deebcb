//! Tenants, their API keys, their quotas and their notes. They are stored in SQLite, and looked up in
//! memory.
//!
//! A change is synced to disk before it takes effect. The database is not the journal, so no create
//! waits for that sync.

mod key_lease;
mod keys;
mod ledger;
mod notes;
mod quota;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use kindling_metastore::block_on;
use kindling_model::{self as model, KeyDetails, KeySpec, Quota, TenantName};
use kindling_snapfs::{Database, open_database};
use parking_lot::RwLock;
use rusqlite::{Connection, params};

pub use self::key_lease::KeyLease;
pub use self::keys::KeyRefusal;
use self::keys::{KeyRecord, Keys};
pub use self::ledger::Ledger;
use self::notes::Notes;
pub use self::quota::{
    Caller, QuotaReservation, TemplateCharge, add as add_usage, disk_usage, sandbox_usage, vm_usage,
};
use crate::error::{Error, Result, require};
use crate::shared_settings::{SettingKind, SharedSettings};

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

const EXPIRY_AND_NOTES: &str = "
    ALTER TABLE keys ADD expires_at_us INTEGER;
    ALTER TABLE keys ADD used_at_s INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE notes (name TEXT PRIMARY KEY, json TEXT NOT NULL) STRICT";

pub struct Tenants {
    pub keys: Keys,
    pub notes: Notes,
    db: Arc<Database>,
    /// It has no quota, and no keys but the admin key.
    admin: Caller,
    table: Arc<RwLock<Table>>,
    /// In a fleet, a change goes there first.
    shared: Option<Arc<SharedSettings>>,
}

struct Table {
    default_quota: Quota,
    ledger: Option<Arc<Ledger>>,
    accounts: BTreeMap<TenantName, Caller>,
}

impl Tenants {
    pub(crate) fn open(
        path: &Path,
        default_quota: Quota,
        fleet: Option<(Arc<SharedSettings>, Arc<Ledger>)>,
    ) -> anyhow::Result<Self> {
        let (shared, ledger) = fleet.unzip();
        let db = open_database(path, &[SCHEMA, EXPIRY_AND_NOTES])?;
        db.execute_batch("PRAGMA synchronous = FULL")?;
        let mut table = Table { default_quota, ledger: ledger.clone(), accounts: BTreeMap::new() };
        read_quotas(&db)?.into_iter().for_each(|(name, quota)| _ = table.set_quota(name, quota));
        let (keys, notes) = (Keys::read(&db)?, Notes::read(&db)?);
        let db = Arc::new(Database::start("tenants", db)?);
        Ok(Self {
            keys: Keys::new(db.clone(), keys, shared.clone()),
            notes: Notes::new(db.clone(), notes, shared.clone()),
            admin: Caller::with_ledger(TenantName::admin(), ledger),
            table: Arc::new(table.into()),
            db,
            shared,
        })
    }

    pub fn admin(&self) -> Caller {
        self.admin.clone()
    }

    pub fn holder_of(&self, key: &[u8]) -> std::result::Result<Caller, KeyRefusal> {
        self.find(&self.keys.tenant_of(key)?).ok_or(KeyRefusal::Unknown)
    }

    /// Creates the tenant if it is new.
    pub async fn issue(&self, request: KeySpec) -> Result<KeyDetails> {
        let (record, secret) = KeyRecord::new(parse_ordinary_tenant(&request.tenant)?, request)?;
        self.find_or_add(record.tenant.as_str()).await?;
        let key = KeyDetails { key: Some(secret), ..record.describe(0) };
        self.keys.add(record).await.map(|()| key)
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

    /// A tenant other than the admin, if the caller may see it.
    pub fn find_named(&self, caller: &Caller, name: &str) -> Result<Caller> {
        let found = self.find(&parse_ordinary_tenant(name)?).filter(|it| caller.sees(it.tenant()));
        found.ok_or_else(|| Error::NotFound(format!("there is no tenant {name:?}")))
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
            db.execute("INSERT OR IGNORE INTO tenants (name) VALUES (?)", [name.as_str()])?;
            let found = table.read().accounts.get(&name).cloned();
            Ok(found.unwrap_or_else(|| table.write().set_quota(name, Quota::default()).clone()))
        };
        Ok(self.db.run(save).await?)
    }

    /// Sets a quota that a node of the fleet has shared.
    pub(crate) async fn apply_quota(&self, name: TenantName, quota: Quota) -> Result<()> {
        let table = self.table.clone();
        Ok(self.db.run(move |db| save_quota(db, &table, name, quota).map(drop)).await?)
    }

    /// Removes the account from this host.
    pub(crate) async fn forget(&self, name: TenantName) -> Result<()> {
        let table = self.table.clone();
        let forget = move |db: &Connection| {
            db.execute("DELETE FROM tenants WHERE name = ?", [name.as_str()])?;
            table.write().accounts.remove(&name).inspect(|it| it.deleted().cancel());
            Ok(())
        };
        Ok(self.db.run(forget).await?)
    }

    /// Gives a fleet the tenants, keys and notes that it lacks.
    pub(crate) async fn share_all(&self, shared: &SharedSettings) -> Result<()> {
        for (name, quota) in self.db.run(read_quotas).await? {
            shared.add(SettingKind::Tenant, name.as_str(), &quota).await?;
        }
        self.keys.share_all(shared).await?;
        self.notes.share_all(shared).await
    }

    /// The account for something stored. If its tenant no longer exists, this is a new account that
    /// has no key.
    pub(crate) fn owner(&self, name: &TenantName) -> Caller {
        self.find(name).unwrap_or_else(|| Caller::new(name.clone()))
    }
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

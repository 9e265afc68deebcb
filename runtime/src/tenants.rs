//! Tenants, their keys and their quotas: in SQLite, and in memory, where each request looks.
//!
//! A change is synced to disk before it takes effect, in a file of its own, so no create waits.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use kindling_keys::random;
use kindling_model::{self as model, IssueKey, Key, Quota, Usage};
use kindling_snapfs::{Database, open_database};
use parking_lot::{Mutex, RwLock};
use rusqlite::{Connection, params};
use sha2::{Digest, Sha256};

use crate::request::require;
use crate::{Error, Result};

/// The tenant of the admin key. It has no quota, and no other keys.
pub const ADMIN: &str = "admin";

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

const MAX_NAME_LEN: usize = 64;
const MAX_LABEL_BYTES: usize = 256;

type Hash = [u8; 32];

/// Who a request comes from.
#[derive(Clone)]
pub struct Caller(Arc<Account>);

#[derive(Default)]
struct Account {
    name: String,
    /// With the configuration's bounds filled in.
    quota: Mutex<Quota>,
    usage: Mutex<Usage>,
}

/// A sandbox's share of its tenant's quota. Dropping it gives that back.
pub struct Share(Caller, Usage);

pub struct Tenants {
    db: Database,
    admin: Caller,
    table: Arc<RwLock<Table>>,
}

#[derive(Default)]
struct Table {
    default_quota: Quota,
    accounts: BTreeMap<String, Caller>,
    /// A key is 160 random bits, so a plain hash cannot be searched.
    keys: HashMap<Hash, Key>,
}

impl Caller {
    pub fn tenant(&self) -> &str {
        &self.0.name
    }

    pub fn is_admin(&self) -> bool {
        self.tenant() == ADMIN
    }

    /// The one tenant whose things it sees. The admin sees all.
    pub(crate) fn horizon(&self) -> Option<&str> {
        (!self.is_admin()).then(|| self.tenant())
    }

    pub(crate) fn sees(&self, tenant: &str) -> bool {
        self.horizon().is_none_or(|own| own == tenant)
    }

    pub(crate) fn describe(&self) -> model::Tenant {
        let (quota, usage) = (*self.0.quota.lock(), *self.0.usage.lock());
        model::Tenant { name: self.0.name.clone(), quota, usage }
    }

    /// For what is there already, whether or not it fits.
    pub(crate) fn hold(&self, share: Usage) -> Share {
        add(&mut self.0.usage.lock(), share);
        Share(self.clone(), share)
    }

    pub(crate) fn admit(&self, memory_mib: u32, disk_mib: u32) -> Result<Share> {
        self.take(Usage { sandboxes: 1, memory_mib: memory_mib.into(), disk_mib: disk_mib.into() })
    }

    pub(crate) fn take(&self, share: Usage) -> Result<Share> {
        let (quota, mut usage) = (*self.0.quota.lock(), self.0.usage.lock());
        for (name, most, used, more) in [
            ("sandboxes", quota.sandboxes, usage.sandboxes, share.sandboxes),
            ("memory_mib", quota.memory_mib, usage.memory_mib, share.memory_mib),
            ("disk_mib", quota.disk_mib, usage.disk_mib, share.disk_mib),
        ] {
            if let Some(most) = most.filter(|most| more > 0 && used + more > u64::from(*most)) {
                return Err(Error::Limit(format!(
                    "the tenant {} uses {used} of its quota of {most} {name}, and this needs {more}",
                    self.tenant()
                )));
            }
        }
        add(&mut usage, share);
        Ok(Share(self.clone(), share))
    }
}

fn add(usage: &mut Usage, share: Usage) {
    usage.sandboxes += share.sandboxes;
    usage.memory_mib += share.memory_mib;
    usage.disk_mib += share.disk_mib;
}

impl Share {
    pub fn split_off_memory(&mut self) -> Self {
        let memory_mib = std::mem::take(&mut self.1.memory_mib);
        Self(self.0.clone(), Usage { memory_mib, ..Usage::default() })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let Self(Caller(account), share) = self;
        let mut usage = account.usage.lock();
        usage.sandboxes -= share.sandboxes;
        usage.memory_mib -= share.memory_mib;
        usage.disk_mib -= share.disk_mib;
    }
}

impl Tenants {
    pub(crate) fn open(path: &Path, default_quota: Quota) -> anyhow::Result<Self> {
        let db = open_database(path, &[SCHEMA])?;
        db.execute_batch("PRAGMA synchronous = FULL")?;
        let mut table = Table { default_quota, ..Table::default() };
        table.read(&db)?;
        let admin = Caller(Arc::new(Account { name: ADMIN.into(), ..Account::default() }));
        Ok(Self { db: Database::start("tenants", db)?, admin, table: Arc::new(table.into()) })
    }

    pub fn admin(&self) -> Caller {
        self.admin.clone()
    }

    pub fn holder_of(&self, key: &[u8]) -> Option<Caller> {
        let table = self.table.read();
        let key = table.keys.get(&Hash::from(Sha256::digest(key)))?;
        table.accounts.get(&key.tenant).cloned()
    }

    /// Oldest first.
    pub fn keys(&self) -> Vec<Key> {
        let mut keys: Vec<_> = self.table.read().keys.values().cloned().collect();
        keys.sort_by_key(|key| key.created_at);
        keys
    }

    pub async fn issue(&self, IssueKey { tenant, name }: IssueKey) -> Result<Key> {
        check_name(&tenant)?;
        require(name.as_ref().is_none_or(|name| name.len() <= MAX_LABEL_BYTES), || {
            format!("name is over {MAX_LABEL_BYTES} bytes")
        })?;
        let (secret, id) = (new_key(), format!("key-{}", hex::encode(random::<8>())));
        let key = Key { id, tenant, name, created_at: crate::now(), key: None };
        let (hash, table, kept) =
            (Hash::from(Sha256::digest(&secret)), self.table.clone(), key.clone());
        let save = move |db: &Connection| {
            db.execute("INSERT OR IGNORE INTO tenants (name) VALUES (?)", [&kept.tenant])?;
            let values =
                params![kept.id, hash, kept.tenant, kept.name, kept.created_at.as_microsecond()];
            db.execute("INSERT INTO keys VALUES (?, ?, ?, ?, ?)", values)?;
            let mut table = table.write();
            if !table.accounts.contains_key(&kept.tenant) {
                table.set_quota(&kept.tenant, Quota::default());
            }
            table.keys.insert(hash, kept);
            Ok(())
        };
        self.db.run(save).await?;
        Ok(Key { key: Some(secret), ..key })
    }

    pub async fn revoke(&self, id: String) -> Result<()> {
        let table = self.table.clone();
        let revoke = move |db: &Connection| {
            let is_known = db.execute("DELETE FROM keys WHERE id = ?", [&id])? > 0;
            anyhow::ensure!(is_known, Error::NotFound("there is no key with that id".into()));
            table.write().keys.retain(|_, key| key.id != id);
            Ok(())
        };
        Ok(self.db.run(revoke).await?)
    }

    pub fn list(&self, caller: &Caller) -> Vec<model::Tenant> {
        let table = self.table.read();
        let all = [&self.admin].into_iter().chain(table.accounts.values());
        all.filter(|other| caller.sees(other.tenant())).map(Caller::describe).collect()
    }

    /// Makes the tenant if need be. Sandboxes that it has beyond the new quota stay.
    pub async fn set_quota(&self, name: String, quota: Quota) -> Result<model::Tenant> {
        check_name(&name)?;
        let table = self.table.clone();
        let save = move |db: &Connection| {
            let values = params![name, quota.sandboxes, quota.memory_mib, quota.disk_mib];
            db.execute("REPLACE INTO tenants VALUES (?, ?, ?, ?)", values)?;
            Ok(table.write().set_quota(&name, quota).describe())
        };
        Ok(self.db.run(save).await?)
    }

    pub(crate) fn named(&self, name: &str) -> Option<Caller> {
        self.table.read().accounts.get(name).cloned()
    }

    /// The tenant of something stored. If its account is gone, only the admin sees that.
    pub(crate) fn owner(&self, name: &str) -> Caller {
        let stand_in = || Caller(Arc::new(Account { name: name.into(), ..Account::default() }));
        if name == ADMIN { self.admin() } else { self.named(name).unwrap_or_else(stand_in) }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        name == ADMIN || self.table.read().accounts.contains_key(name)
    }
}

impl Table {
    fn read(&mut self, db: &Connection) -> anyhow::Result<()> {
        let mut tenants =
            db.prepare("SELECT name, sandboxes, memory_mib, disk_mib FROM tenants")?;
        for row in tenants.query_map([], |row| row.try_into())? {
            let (name, sandboxes, memory_mib, disk_mib): (String, _, _, _) = row?;
            self.set_quota(&name, Quota { sandboxes, memory_mib, disk_mib });
        }
        let mut keys = db.prepare("SELECT id, sha256, tenant, name, created_at_us FROM keys")?;
        for row in keys.query_map([], |row| row.try_into())? {
            let (id, hash, tenant, name, created_at_us) = row?;
            let created_at = Timestamp::from_microsecond(created_at_us)?;
            self.keys.insert(hash, Key { id, tenant, name, created_at, key: None });
        }
        Ok(())
    }

    fn set_quota(&mut self, name: &str, own: Quota) -> &Caller {
        let new = || Caller(Arc::new(Account { name: name.into(), ..Account::default() }));
        let (default, caller) =
            (self.default_quota, self.accounts.entry(name.into()).or_insert_with(new));
        *caller.0.quota.lock() = Quota {
            sandboxes: own.sandboxes.or(default.sandboxes),
            memory_mib: own.memory_mib.or(default.memory_mib),
            disk_mib: own.disk_mib.or(default.disk_mib),
        };
        caller
    }
}

/// E2B's SDKs refuse a key of any other form.
pub fn new_key() -> String {
    format!("e2b_{}", hex::encode(random::<20>()))
}

fn check_name(name: &str) -> Result<()> {
    let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
    require((1..=MAX_NAME_LEN).contains(&name.len()) && name.bytes().all(is_plain), || {
        format!("a tenant's name is 1 to {MAX_NAME_LEN} small letters, digits, \"-\" or \"_\"")
    })?;
    require(name != ADMIN, || format!("the tenant {ADMIN} is the admin key's own"))
}

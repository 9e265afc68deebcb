//! Tenants' API keys, of which only the hashes are kept.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use jiff::Timestamp;
use kindling_keys::{hash_api_key, new_api_key, random_hex};
use kindling_metastore::{Metastore, block_on};
use kindling_model::{KeyDetails, KeySpec, TenantName};
use kindling_snapfs::Database;
use parking_lot::RwLock;
use rusqlite::{Connection, Row, params};
use serde::{Deserialize, Serialize};

use crate::clock::now;
use crate::error::{Error, Result, require};
use crate::shared_settings::{Setting, SettingKind, SharedSettings};

const MAX_LABEL_BYTES: usize = 256;
const MAX_TTL_S: u64 = 100 * 366 * 24 * 3600;

pub struct Keys {
    db: Arc<Database>,
    by_hash: Table,
    /// In a fleet, a change goes there first.
    shared: Option<Arc<SharedSettings>>,
}

type Table = Arc<RwLock<HashMap<[u8; 32], Key>>>;

struct Key {
    record: KeyRecord,
    /// Unix times, which are 0 before the first use.
    used_at: AtomicI64,
    stored_used_at: AtomicI64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct KeyRecord {
    sha256: [u8; 32],
    id: String,
    pub tenant: TenantName,
    label: Option<String>,
    created_at: Timestamp,
    #[serde(default)]
    expires_at: Option<Timestamp>,
}

/// Why a key gives no access.
pub enum KeyRefusal {
    Unknown,
    Expired(Timestamp),
}

impl KeyRecord {
    /// Also returns the key itself.
    pub fn new(
        tenant: TenantName,
        KeySpec { name: label, ttl_s, .. }: KeySpec,
    ) -> Result<(Self, String)> {
        require(label.as_ref().is_none_or(|label| label.len() <= MAX_LABEL_BYTES), || {
            format!("name is over {MAX_LABEL_BYTES} bytes")
        })?;
        require(ttl_s.is_none_or(|ttl| (1..=MAX_TTL_S).contains(&ttl)), || {
            format!("ttl_s must be 1 to {MAX_TTL_S}; leave it out for no expiry")
        })?;
        let (secret, id, created_at) = (new_api_key(), format!("key-{}", random_hex::<8>()), now());
        let expires_at = ttl_s.map(|seconds| created_at + Duration::from_secs(seconds));
        Ok((
            Self {
                sha256: hash_api_key(secret.as_bytes()),
                id,
                tenant,
                label,
                created_at,
                expires_at,
            },
            secret,
        ))
    }

    pub fn describe(&self, used_at: i64) -> KeyDetails {
        let Self { id, tenant, label, created_at, expires_at, .. } = self.clone();
        let last_used_at = Timestamp::from_second(used_at).ok().filter(|_| used_at > 0);
        KeyDetails {
            id,
            tenant: tenant.to_string(),
            name: label,
            created_at,
            key: None,
            expires_at,
            last_used_at,
        }
    }
}

impl Keys {
    pub(super) fn read(db: &Connection) -> anyhow::Result<Vec<(KeyRecord, i64)>> {
        let read = |row: &Row| {
            let (id, sha256, tenant, label, created_at_us, expires_at_us, used_at): (
                _,
                _,
                String,
                _,
                _,
                Option<_>,
                _,
            ) = row.try_into()?;
            let (created_at, expires_at) = (
                Timestamp::from_microsecond(created_at_us)?,
                expires_at_us.map(Timestamp::from_microsecond).transpose()?,
            );
            Ok((
                KeyRecord { sha256, id, tenant: tenant.parse()?, label, created_at, expires_at },
                used_at,
            ))
        };
        db.prepare("SELECT * FROM keys")?.query_and_then([], read)?.collect()
    }

    pub(super) fn new(
        db: Arc<Database>,
        stored: Vec<(KeyRecord, i64)>,
        shared: Option<Arc<SharedSettings>>,
    ) -> Self {
        let by_hash = Table::default();
        stored.into_iter().for_each(|(record, used_at)| insert(&by_hash, record, used_at));
        Self { db, by_hash, shared }
    }

    /// Counts as a use of the key.
    pub(super) fn tenant_of(&self, key: &[u8]) -> std::result::Result<TenantName, KeyRefusal> {
        let (table, now) = (self.by_hash.read(), Timestamp::now());
        let Key { record, used_at, .. } =
            table.get(&hash_api_key(key)).ok_or(KeyRefusal::Unknown)?;
        if let Some(time) = record.expires_at.filter(|time| *time <= now) {
            return Err(KeyRefusal::Expired(time));
        }
        used_at.fetch_max(now.as_second(), Relaxed);
        Ok(record.tenant.clone())
    }

    /// Oldest first, each with its last use on this host.
    pub fn list(&self) -> Vec<KeyDetails> {
        let mut keys: Vec<_> = self
            .by_hash
            .read()
            .values()
            .map(|it| it.record.describe(it.used_at.load(Relaxed)))
            .collect();
        keys.sort_by_key(|key| key.created_at);
        keys
    }

    pub(super) async fn add(&self, record: KeyRecord) -> Result<()> {
        let (table, shared) = (self.by_hash.clone(), self.shared.clone());
        let add = move |db: &Connection| {
            shared.map_or(Ok(()), |it| {
                block_on(it.put(SettingKind::Key, &record.id, Some(&record)))
            })?;
            save(db, &table, record)
        };
        Ok(self.db.run(add).await?)
    }

    pub async fn revoke(&self, id: String) -> Result<()> {
        let (table, shared) = (self.by_hash.clone(), self.shared.clone());
        let revoke = move |db: &Connection| {
            let is_known = table.read().values().any(|key| key.record.id == id);
            anyhow::ensure!(is_known, Error::NotFound("there is no key with that id".into()));
            shared.map_or(Ok(()), |shared| block_on(shared.delete(SettingKind::Key, &id)))?;
            delete(db, &table, &id)
        };
        Ok(self.db.run(revoke).await?)
    }

    /// Makes a change that a node of the fleet has shared.
    pub(crate) async fn apply(&self, setting: Setting) -> Result<()> {
        let table = self.by_hash.clone();
        let apply = move |db: &Connection| match setting.value::<KeyRecord>()? {
            Some(key) if table.read().contains_key(&key.sha256) => Ok(()),
            Some(key) => save(db, &table, key),
            None => delete(db, &table, &setting.name),
        };
        Ok(self.db.run(apply).await?)
    }

    /// Gives a fleet the keys that it lacks.
    pub(super) async fn share_all(&self, shared: &SharedSettings) -> Result<()> {
        let keys: Vec<_> = self.by_hash.read().values().map(|it| it.record.clone()).collect();
        for key in keys {
            shared.add(SettingKind::Key, &key.id, &key).await?;
        }
        Ok(())
    }

    /// Stores the uses since the last call, also in the fleet's database.
    pub(crate) async fn store_uses(&self, fleet: Option<&Metastore>) -> Result<()> {
        let unstored = |key: &Key| {
            Some((key.record.id.clone(), key.used_at.load(Relaxed)))
                .filter(|(_, time)| *time > key.stored_used_at.load(Relaxed))
        };
        let (uses, table): (HashMap<_, _>, _) =
            (self.by_hash.read().values().filter_map(unstored).collect(), self.by_hash.clone());
        if uses.is_empty() {
            return Ok(());
        }
        if let Some(fleet) = fleet {
            fleet.note_key_uses(uses.clone().into_iter().collect()).await?;
        }
        let store = move |db: &Connection| {
            let db = db.unchecked_transaction()?;
            for (id, time) in &uses {
                db.execute("UPDATE keys SET used_at_s = ? WHERE id = ?", params![time, id])?;
            }
            db.commit()?;
            for key in table.read().values() {
                key.stored_used_at
                    .fetch_max(uses.get(&key.record.id).copied().unwrap_or(0), Relaxed);
            }
            Ok(())
        };
        Ok(self.db.run(store).await?)
    }
}

fn insert(table: &Table, record: KeyRecord, used_at: i64) {
    table.write().insert(
        record.sha256,
        Key { record, used_at: used_at.into(), stored_used_at: used_at.into() },
    );
}

fn save(db: &Connection, table: &Table, key: KeyRecord) -> anyhow::Result<()> {
    let KeyRecord { sha256, id, tenant, label, created_at, expires_at } = &key;
    let values = params![
        id,
        sha256,
        tenant.as_str(),
        label,
        created_at.as_microsecond(),
        expires_at.map(Timestamp::as_microsecond)
    ];
    db.execute("REPLACE INTO keys VALUES (?, ?, ?, ?, ?, ?, 0)", values)?;
    insert(table, key, 0);
    Ok(())
}

fn delete(db: &Connection, table: &Table, id: &str) -> anyhow::Result<()> {
    db.execute("DELETE FROM keys WHERE id = ?", [id])?;
    table.write().retain(|_, key| key.record.id != id);
    Ok(())
}

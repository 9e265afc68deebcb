//! Stores all secrets: encrypted in SQLite, and decrypted in memory, where each request looks them
//! up.
//!
//! A change is on disk before it is in memory, and in memory before it is acknowledged.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow};
use kindling_keys::{DataKey, SealingKey};
use kindling_model as model;
use kindling_snapfs::{Database, open_database};
use parking_lot::RwLock;
use rusqlite::{Connection, Row, params};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::{Scope, Secret};
use crate::Owner;

const SCHEMA: &str = "
    CREATE TABLE secrets (
        scope TEXT NOT NULL,
        name TEXT NOT NULL,
        tenant TEXT,
        about_json TEXT NOT NULL,
        sealed BLOB NOT NULL,
        PRIMARY KEY (scope, name)
    ) STRICT";

/// Such a row is sealed with its tenant's data key, and not with the host's key.
const CUSTOMER_KEYS: &str = "ALTER TABLE secrets ADD has_customer_key INTEGER NOT NULL DEFAULT 0";

const REPLACE: &str = "REPLACE INTO secrets VALUES (?, ?, ?, ?, ?, ?)";

/// It takes a scope, and a name or NULL.
const MATCHING: &str = "FROM secrets WHERE scope = ? AND coalesce(name = ?, true)";

type Table = BTreeMap<Scope, BTreeMap<String, Arc<Secret>>>;

/// The secrets that are in memory.
struct Loaded {
    by_scope: RwLock<Table>,
    changed: Notify,
}

pub enum RotationError {
    NoSuchSecret,
    InvalidValue(String),
}

pub struct Vault {
    db: Database,
    key: Arc<Keys>,
    table: Arc<Loaded>,
}

/// A secret in the form in which a fleet's nodes share it.
#[derive(Serialize, Deserialize)]
pub struct SharedSecret {
    tenant: Option<String>,
    about_json: String,
    /// In the clear, unless it is sealed with its tenant's own key.
    value: Vec<u8>,
    has_customer_key: bool,
}

/// Stores a secret for the other nodes, or deletes it, before this node does. It may block.
pub type Share = Box<dyn Fn(&str, Option<SharedSecret>) -> Result<()> + Send + Sync>;

struct Keys {
    share: OnceLock<Share>,
    host: SealingKey,
    /// The tenants that have a key of their own. It is `None` while their secrets are locked.
    tenants: RwLock<BTreeMap<String, Option<Arc<DataKey>>>>,
}

impl Vault {
    pub(crate) fn open(path: &Path, key_path: &Path) -> Result<Self> {
        let db = open_database(path, &[SCHEMA, CUSTOMER_KEYS])?;
        db.execute_batch("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")?;
        let is_empty = db.query_row("SELECT count(*) = 0 FROM secrets", [], |row| row.get(0))?;
        if is_empty {
            SealingKey::create_if_missing(key_path)?;
        }
        let open = || SealingKey::read(key_path).and_then(|key| Ok((read(&db, &key, None)?, key)));
        let (table, key) = open().with_context(|| {
            let (path, key) = (path.display(), key_path.display());
            format!(
                "cannot open the secrets with {key}; restore that file, or remove it and {path}"
            )
        })?;
        let db = Database::start("secrets", db)?;
        let key = Arc::new(Keys { share: OnceLock::new(), host: key, tenants: RwLock::default() });
        Ok(Self {
            db,
            key,
            table: Arc::new(Loaded { by_scope: table.into(), changed: Notify::new() }),
        })
    }

    /// The key in `secrets.key`.
    pub fn host_key(&self) -> &SealingKey {
        &self.key.host
    }

    /// Loads the secrets that are sealed with a tenant's key, and seals the tenant's others with it.
    /// Returns whether there were such others.
    pub async fn unlock(&self, tenant: String, key: Arc<DataKey>) -> Result<bool> {
        let (keys, table) = (self.key.clone(), self.table.clone());
        let unlock = move |db: &Connection| {
            for (scope, secrets) in read(db, key.sealing(), Some(&tenant))? {
                let mut table = table.by_scope.write();
                let loaded = table.entry(scope).or_default();
                secrets
                    .into_iter()
                    .for_each(|(name, secret)| _ = loaded.entry(name).or_insert(secret));
            }
            keys.tenants.write().insert(tenant.clone(), Some(key));
            let others = read(db, &keys.host, None)?.into_values().flat_map(BTreeMap::into_values);
            let others: Vec<_> = others.filter(|it| it.tenant.as_ref() == Some(&tenant)).collect();
            others
                .iter()
                .try_for_each(|secret| write(db, &keys, secret))
                .map(|()| !others.is_empty())
        };
        self.db.run(unlock).await.context("cannot unlock the tenant's secrets")
    }

    /// Forgets a tenant's key and the values of its secrets, until [`Self::unlock`].
    pub async fn lock(&self, tenant: String) -> Result<()> {
        let (keys, table) = (self.key.clone(), self.table.clone());
        let lock = move |_: &Connection| {
            table.by_scope.write().retain(|_, secrets| {
                let own = secrets.extract_if(.., |_, it| it.tenant.as_ref() == Some(&tenant));
                own.for_each(|(_, secret)| secret.revoked.cancel());
                !secrets.is_empty()
            });
            keys.tenants.write().insert(tenant, None);
            Ok(())
        };
        self.db.run(lock).await
    }

    /// Adds a secret, or replaces the one of its scope and name.
    pub async fn put(&self, secret: Secret) -> Result<()> {
        let (key, table) = (self.key.clone(), self.table.clone());
        let save = move |db: &Connection| save(db, &key, &table, secret);
        self.db.run(save).await.context("cannot save the secret")
    }

    /// Replaces a secret's value, and keeps all of its other fields.
    pub async fn rotate(
        &self,
        scope: Scope,
        name: String,
        value: model::SecretValue,
    ) -> Result<Result<(), RotationError>> {
        let (key, table) = (self.key.clone(), self.table.clone());
        // The lookup runs on the database's thread, so no other change can come before the save.
        let rotate = move |db: &Connection| {
            let old = table.by_scope.read().get(&scope).and_then(|all| all.get(&name).cloned());
            match old.map(|old| old.with_value(&value)) {
                Some(Ok(new)) => save(db, &key, &table, new).map(Ok),
                Some(Err(message)) => Ok(Err(RotationError::InvalidValue(message))),
                None => Ok(Err(RotationError::NoSuchSecret)),
            }
        };
        self.db.run(rotate).await.context("cannot save the secret")
    }

    /// Copies the secrets of the scope `from` to `to`. The copies share the originals' rate limits.
    pub async fn copy(&self, from: &Scope, to: &Scope) -> Result<()> {
        let originals = self.table.by_scope.read().get(from).cloned().unwrap_or_default();
        for original in originals.into_values() {
            let about = model::Secret { scope: to.to_string(), ..original.about.clone() };
            let copy = Secret::assemble(about, original.tenant.clone(), original.value.clone());
            let mut copy = copy.map_err(|error| anyhow!(error))?;
            copy.uses = original.uses.clone();
            self.put(copy).await?;
        }
        Ok(())
    }

    /// Deletes the scope's secret of that name, or with no name all of them. Returns whether there
    /// were any.
    pub async fn delete(&self, scope: Scope, name: Option<String>) -> Result<bool> {
        let (keys, table) = (self.key.clone(), self.table.clone());
        let delete = move |db: &Connection| {
            if let Some(share) = keys.share.get() {
                let mut select = db.prepare(&format!("SELECT scope || ' ' || name {MATCHING}"))?;
                for shared_name in select
                    .query_map(params![scope.to_string(), name], |row| row.get::<_, String>(0))?
                {
                    share(&shared_name?, None)?;
                }
            }
            delete(db, &table, &scope, name.as_deref())
        };
        self.db.run(delete).await.context("cannot delete the secret")
    }

    /// From now on each change goes to `share` first.
    pub fn share_with(&self, share: Share) {
        let _ = self.key.share.set(share);
    }

    /// All that are stored, by the names under which they are shared.
    pub async fn shared_forms(&self) -> Result<Vec<(String, SharedSecret)>> {
        let keys = self.key.clone();
        let read = move |db: &Connection| {
            let share = |row: &Row| {
                let (about_json, sealed): (String, Vec<u8>) =
                    (row.get("about_json")?, row.get("sealed")?);
                let has_customer_key = row.get("has_customer_key")?;
                let value = match has_customer_key {
                    true => sealed,
                    false => keys.host.unseal(&sealed, about_json.as_bytes())?,
                };
                Ok((
                    row.get(0)?,
                    SharedSecret {
                        tenant: row.get("tenant")?,
                        about_json,
                        value,
                        has_customer_key,
                    },
                ))
            };
            db.prepare("SELECT scope || ' ' || name, * FROM secrets")?
                .query_and_then([], share)?
                .collect()
        };
        self.db.run(read).await
    }

    /// Makes a change that a node of the fleet has shared.
    pub async fn apply(&self, shared_name: &str, secret: Option<SharedSecret>) -> Result<()> {
        let (scope, name) = shared_name.split_once(' ').context("it is no secret's name")?;
        let (scope, name): (Scope, _) =
            (scope.parse().map_err(|e| anyhow!("{e}"))?, name.to_owned());
        let (keys, table) = (self.key.clone(), self.table.clone());
        let apply = move |db: &Connection| {
            let Some(SharedSecret { tenant, about_json, value, has_customer_key }) = secret else {
                return delete(db, &table, &scope, Some(&name)).map(drop);
            };
            let (about, own_key) = (about_json.as_bytes(), keys.of(tenant.as_ref()));
            let sealed =
                if has_customer_key { value.clone() } else { keys.host.seal(&value, about)? };
            db.execute(
                REPLACE,
                params![scope.to_string(), name, tenant, about_json, sealed, has_customer_key],
            )?;
            let value = match (has_customer_key, own_key) {
                (true, Some(Some(key))) => key.sealing().unseal(&sealed, about)?,
                (false, None | Some(Some(_))) => value,
                // It is read when its tenant's secrets are unlocked.
                _ => return Ok(()),
            };
            let secret = Secret::assemble(
                serde_json::from_str(&about_json)?,
                tenant,
                String::from_utf8(value)?,
            );
            insert(&table, secret.map_err(|error| anyhow!(error))?);
            Ok(())
        };
        self.db.run(apply).await.context("cannot save the secret")
    }

    /// Lists one tenant's secrets, or all secrets if `tenant` is `None`.
    pub fn list(&self, tenant: Option<&str>) -> Vec<Arc<Secret>> {
        let table = self.table.by_scope.read();
        let all = table.values().flat_map(BTreeMap::values);
        all.filter(|secret| tenant.is_none() || secret.tenant.as_deref() == tenant)
            .cloned()
            .collect()
    }

    /// Whether the scope has a secret of that name or, if `name` is `None`, any secret.
    pub fn has(&self, scope: &Scope, name: Option<&str>) -> bool {
        self.table
            .by_scope
            .read()
            .get(scope)
            .is_some_and(|all| name.is_none_or(|name| all.contains_key(name)))
    }

    pub fn count(&self, scope: &Scope) -> usize {
        self.table.by_scope.read().get(scope).map_or(0, BTreeMap::len)
    }

    pub fn scopes(&self) -> Vec<Scope> {
        self.table.by_scope.read().keys().cloned().collect()
    }

    pub fn get(&self, scope: &Scope, name: &str) -> Option<Arc<Secret>> {
        self.table.by_scope.read().get(scope)?.get(name).cloned()
    }

    /// In the order of their names.
    pub fn in_scope(&self, scope: &Scope) -> Vec<Arc<Secret>> {
        self.table
            .by_scope
            .read()
            .get(scope)
            .into_iter()
            .flat_map(BTreeMap::values)
            .cloned()
            .collect()
    }

    /// Deletes all that a tenant has, even what is locked, and forgets its key.
    pub async fn delete_tenant(&self, tenant: String) -> Result<()> {
        let own = tenant.clone();
        let scopes = move |db: &Connection| -> Result<Vec<String>> {
            let mut select = db.prepare("SELECT DISTINCT scope FROM secrets WHERE tenant = ?")?;
            Ok(select.query_map([own], |row| row.get(0))?.collect::<Result<_, _>>()?)
        };
        for scope in self.db.run(scopes).await? {
            self.delete(scope.parse().map_err(|error| anyhow!("{error}"))?, None).await?;
        }
        self.key.tenants.write().remove(&tenant);
        Ok(())
    }

    /// A sandbox has been given other secrets.
    pub(crate) fn note_change(&self) {
        self.table.changed.notify_waiters();
    }

    /// Completes when any secret is stored or deleted after this call.
    pub(crate) fn next_change(&self) -> impl Future<Output = ()> {
        self.table.changed.notified()
    }

    /// The secrets that a sandbox may use: its own, and for each other name that it asked for, the
    /// one with the narrowest scope. Sorted by scope, then by longest path prefix.
    pub(crate) fn of(&self, owner: &Owner, names: &[String]) -> Vec<Arc<Secret>> {
        let table = self.table.by_scope.read();
        let own = table.get(&Scope::Sandbox(owner.sandbox.clone()));
        let wider =
            [Scope::Tenant(owner.tenant.clone()), Scope::Installation].map(|it| table.get(&it));
        let names = names.iter().filter(|name| own.is_none_or(|own| !own.contains_key(*name)));
        let named = names.filter_map(|name| {
            wider.iter().flatten().filter_map(|all| all.get(name)).find(|it| !it.is_stored_value())
        });
        let mut found: Vec<_> =
            own.into_iter().flat_map(BTreeMap::values).chain(named).cloned().collect();
        let depth = |secret: &Secret| secret.about.path_prefix.as_ref().map(String::len);
        found.sort_by(|a, b| a.scope.cmp(&b.scope).then(depth(b).cmp(&depth(a))));
        found
    }
}

impl Keys {
    /// `None` if the tenant has no key of its own, and `Some(None)` while that is not available.
    fn of(&self, tenant: Option<&String>) -> Option<Option<Arc<DataKey>>> {
        self.tenants.read().get(tenant?).cloned()
    }
}

fn write(db: &Connection, keys: &Keys, secret: &Secret) -> Result<()> {
    let own_key = keys.of(secret.tenant.as_ref());
    let own_key =
        own_key.map(|key| key.context("its tenant's key is not available")).transpose()?;
    let key = own_key.as_deref().map_or(&keys.host, DataKey::sealing);
    // The description is authenticated with the value, so nobody can edit where the value may go.
    let about = serde_json::to_string(&secret.about)?;
    let sealed = key.seal(secret.value.as_bytes(), about.as_bytes())?;
    let (model::Secret { scope, name, .. }, has_customer_key) = (&secret.about, own_key.is_some());
    if let Some(share) = keys.share.get() {
        let value = if has_customer_key { sealed.clone() } else { secret.value.as_bytes().into() };
        let (tenant, about_json) = (secret.tenant.clone(), about.clone());
        share(
            &format!("{scope} {name}"),
            Some(SharedSecret { tenant, about_json, value, has_customer_key }),
        )?;
    }
    let values = params![scope, name, secret.tenant, about, sealed, has_customer_key];
    Ok(db.execute(REPLACE, values).map(drop)?)
}

fn save(db: &Connection, keys: &Keys, table: &Loaded, secret: Secret) -> Result<()> {
    write(db, keys, &secret).map(|()| insert(table, secret))
}

fn insert(table: &Loaded, mut secret: Secret) {
    let name = &secret.about.name;
    let mut by_scope = table.by_scope.write();
    let scope = by_scope.entry(secret.scope.clone()).or_default();
    if let Some(old) = scope.get(name) {
        (secret.revoked, secret.uses) = (old.revoked.clone(), old.uses.clone());
    }
    scope.insert(name.clone(), secret.into());
    table.changed.notify_waiters();
}

fn delete(db: &Connection, table: &Loaded, scope: &Scope, name: Option<&str>) -> Result<bool> {
    let count = db.execute(&format!("DELETE {MATCHING}"), params![scope.to_string(), name])?;
    let mut by_scope = table.by_scope.write();
    let secrets = by_scope.entry(scope.clone()).or_default();
    let deleted = secrets.extract_if(.., |own, _| name.is_none_or(|name| name == own));
    deleted.for_each(|(_, secret)| secret.revoked.cancel());
    if secrets.is_empty() {
        by_scope.remove(scope);
    }
    // One of a wider scope may take its place.
    table.changed.notify_waiters();
    Ok(count > 0)
}

/// Reads the secrets that are sealed with this tenant's key, or with the host's.
fn read(db: &Connection, key: &SealingKey, tenant: Option<&str>) -> Result<Table> {
    let unseal = |row: &Row| -> Result<Secret> {
        let (about, sealed): (String, Vec<u8>) = (row.get("about_json")?, row.get("sealed")?);
        let value = key.unseal(&sealed, about.as_bytes())?;
        let about = serde_json::from_str(&about)?;
        Secret::assemble(about, row.get("tenant")?, String::from_utf8(value)?)
            .map_err(|e| anyhow!(e))
    };
    let mut table = Table::new();
    let select = "SELECT * FROM secrets WHERE iif(has_customer_key, tenant, NULL) IS ?";
    for secret in db.prepare(select)?.query_and_then([tenant], unseal)? {
        let secret = secret?;
        table
            .entry(secret.scope.clone())
            .or_default()
            .insert(secret.about.name.clone(), secret.into());
    }
    Ok(table)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::super::secret::tests::secret;
    use super::*;

    fn open(dir: &Path) -> Result<Vault> {
        Vault::open(&dir.join("secrets.db"), &dir.join("secrets.key"))
    }

    fn values(vault: &Vault, tenant: &str, sandbox: &str, names: &[&str]) -> Vec<String> {
        let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
        let owner = Owner { tenant: tenant.into(), sandbox: sandbox.into() };
        vault.of(&owner, &names).iter().map(|secret| secret.value.clone()).collect()
    }

    #[tokio::test]
    async fn the_narrowest_wins_also_after_a_restart() {
        let dir = tempfile::tempdir().unwrap();
        let vault = open(dir.path()).unwrap();
        for scope in ["installation", "tenant:t", "sandbox:sb"] {
            vault
                .put(secret(scope, json!({"value": format!("for {scope}")})).unwrap())
                .await
                .unwrap();
        }
        for file in fs::read_dir(dir.path()).unwrap() {
            let bytes = fs::read(file.unwrap().path()).unwrap();
            assert!(!String::from_utf8_lossy(&bytes).contains("for "));
        }
        let vault = open(dir.path()).unwrap();
        assert_eq!(values(&vault, "t", "sb", &["s"]), ["for sandbox:sb"]);
        assert_eq!(values(&vault, "t", "other", &["s"]), ["for tenant:t"]);
        assert_eq!(values(&vault, "other", "other", &["s"]), ["for installation"]);
        assert_eq!(values(&vault, "t", "other", &[]), [""; 0]);
        assert!(vault.delete(Scope::Sandbox("sb".into()), None).await.unwrap());
        assert_eq!(values(&open(dir.path()).unwrap(), "t", "sb", &["s"]), ["for tenant:t"]);
    }

    #[tokio::test]
    async fn a_lost_key_or_an_altered_secret_is_an_error_and_not_a_fresh_start() {
        let dir = tempfile::tempdir().unwrap();
        open(dir.path()).unwrap().put(secret("installation", json!({})).unwrap()).await.unwrap();
        let db = Connection::open(dir.path().join("secrets.db")).unwrap();
        db.execute("UPDATE secrets SET about_json = replace(about_json, 'a.test', 'b.test')", [])
            .unwrap();
        assert!(format!("{:#}", open(dir.path()).err().unwrap()).contains("damaged"));
        fs::remove_file(dir.path().join("secrets.key")).unwrap();
        assert!(open(dir.path()).err().unwrap().to_string().contains("restore that file"));
    }
}

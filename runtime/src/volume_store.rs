//! The volumes that exist. They are stored in SQLite, and looked up in memory.
//!
//! A volume's contents are a snapshot that has only a disk. A save replaces that snapshot with
//! another, so a volume is never seen half written. A change is synced before it takes effect.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kindling_model::{self as model, List, SnapshotId, TenantName, VolumeId};
use kindling_snapfs::{Database, allocated_bytes, open_database};
use parking_lot::{Mutex, RwLock};
use rusqlite::{Connection, Row, params};
use tokio::time::timeout;

use crate::age_index::{AgeIndex, Page, cursor};
use crate::clock::now;
use crate::error::{Error, Result, require};
use crate::ids::new_volume_id;
use crate::lifecycle::Snapshot;
use crate::snapshot::{SnapshotHandle, SnapshotStore};
use crate::tenants::{Caller, QuotaReservation, Tenants, disk_usage};
use crate::volume_claims::{Writer, WriterClaim, WriterSlot};

const SCHEMA: &str = "
    CREATE TABLE volumes (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        name TEXT NOT NULL,
        created_at_us INTEGER NOT NULL,
        size_mib INTEGER NOT NULL,
        used_mib INTEGER NOT NULL,
        snapshot TEXT NOT NULL,
        saved_from TEXT,
        UNIQUE (tenant, name)
    ) STRICT";

/// How long a writer waits for one that is about to end.
const MAX_WAIT: Duration = Duration::from_secs(120);

pub struct VolumeStore {
    db: Database,
    table: Arc<Table>,
    snapshots: Arc<SnapshotStore>,
}

/// Only the database's thread changes it.
#[derive(Default)]
struct Table {
    by_name: RwLock<BTreeMap<(TenantName, String), Arc<Volume>>>,
    by_id: RwLock<BTreeMap<VolumeId, Arc<Volume>>>,
    by_age: AgeIndex<Volume>,
}

pub struct Volume {
    pub id: VolumeId,
    pub owner: Caller,
    pub name: String,
    created_at: Timestamp,
    pub writer: WriterSlot,
    contents: Mutex<Contents>,
    /// `None` once it is deleted.
    quota: Mutex<Option<QuotaReservation>>,
}

#[derive(Clone)]
pub struct Contents {
    /// Its disk may be shorter, if the volume has grown since.
    pub snapshot: Arc<SnapshotHandle>,
    pub size_mib: u32,
    used_mib: u32,
    /// The sandbox's snapshot that these contents were copied from.
    pub saved_from: Option<SnapshotId>,
}

impl VolumeStore {
    /// This blocks.
    pub fn open(
        path: &Path,
        snapshots: Arc<SnapshotStore>,
        tenants: &Tenants,
    ) -> anyhow::Result<Self> {
        let (db, table) = (open_database(path, &[SCHEMA])?, Arc::<Table>::default());
        db.execute_batch("PRAGMA synchronous = FULL")?;
        let read = |row: &Row| -> anyhow::Result<_> {
            let (id, tenant, name, created_at_us, size_mib, used_mib, snapshot, saved_from): (
                String,
                String,
                _,
                _,
                u32,
                _,
                String,
                Option<String>,
            ) = row.try_into()?;
            let owner = tenants.owner(&tenant.parse()?);
            let (snapshot, saved_from) = (
                snapshots.handle(snapshot.parse()?, &owner),
                saved_from.map(|it| it.parse()).transpose()?,
            );
            snapshot.set_kept(true);
            Ok(Volume {
                id: id.parse()?,
                created_at: Timestamp::from_microsecond(created_at_us)?,
                writer: WriterSlot::default(),
                contents: Contents { snapshot, size_mib, used_mib, saved_from }.into(),
                quota: Some(owner.charge(disk_usage(size_mib.into()))).into(),
                owner,
                name,
            })
        };
        for volume in db.prepare("SELECT * FROM volumes")?.query_and_then([], read)? {
            table.insert(&volume?.into());
        }
        Ok(Self { db: Database::start("volumes", db)?, table, snapshots })
    }

    /// The snapshots that a copy of the database refers to. This blocks.
    pub fn snapshots_in(path: &Path) -> anyhow::Result<Vec<SnapshotId>> {
        let read = |row: &Row| Ok(row.get::<_, String>(0)?.parse()?);
        open_database(path, &[SCHEMA])?
            .prepare("SELECT snapshot FROM volumes")?
            .query_and_then([], read)?
            .collect()
    }

    pub fn all(&self) -> Vec<Arc<Volume>> {
        self.table.by_age.all()
    }

    pub fn list(&self, caller: &Caller, page: &Page) -> List<model::Volume> {
        self.table
            .by_age
            .page(page, |it| caller.sees(it.owner.tenant()).then(|| it.describe(caller)))
    }

    pub fn get(&self, id: VolumeId) -> Option<Arc<Volume>> {
        self.table.by_id.read().get(&id).cloned()
    }

    /// One of the caller's own.
    pub fn find_own(&self, caller: &Caller, name: &str) -> Result<Arc<Volume>> {
        self.lookup(caller.tenant().clone(), name).ok_or_else(|| not_found(name))
    }

    /// The admin can also name another tenant's, as `NAME@TENANT`.
    pub fn find(&self, caller: &Caller, name: &str) -> Result<Arc<Volume>> {
        let Some((own_name, tenant)) = name.split_once('@') else {
            return self.find_own(caller, name);
        };
        let tenant = tenant.parse().ok().filter(|tenant| caller.sees(tenant));
        tenant.and_then(|tenant| self.lookup(tenant, own_name)).ok_or_else(|| not_found(name))
    }

    fn lookup(&self, tenant: TenantName, name: &str) -> Option<Arc<Volume>> {
        self.table.by_name.read().get(&(tenant, name.into())).cloned()
    }

    /// Fails if the name is taken, or if the tenant has `most` volumes.
    pub fn check_new(&self, owner: &Caller, name: &str, most: usize) -> Result<()> {
        self.table.check_new(owner, name, most)
    }

    /// `snapshot` must be new, and synced.
    pub async fn add(
        &self,
        name: String,
        (snapshot, size_mib): (Arc<SnapshotHandle>, u32),
        quota: QuotaReservation,
        most: usize,
    ) -> Result<Arc<Volume>> {
        let (table, artifacts) = (self.table.clone(), self.snapshots.artifacts.clone());
        let add = move |db: &Connection| {
            let (owner, used_mib) = (snapshot.owner.clone(), used_mib(&snapshot));
            table.check_new(&owner, &name, most)?;
            let (id, created_at) = (new_volume_id(), now());
            let values = params![
                id.to_string(),
                owner.tenant().as_str(),
                name,
                created_at.as_microsecond(),
                size_mib,
                used_mib,
                snapshot.artifact()
            ];
            db.execute("INSERT INTO volumes VALUES (?, ?, ?, ?, ?, ?, ?, NULL)", values)?;
            snapshot.set_kept(true);
            let contents = Contents { snapshot, size_mib, used_mib, saved_from: None }.into();
            let (writer, quota) = (WriterSlot::default(), Some(quota).into());
            let volume = Arc::new(Volume { id, owner, name, created_at, writer, contents, quota });
            table.insert(&volume);
            artifacts.note_work();
            Ok(volume)
        };
        Ok(self.db.run(add).await?)
    }

    /// Only the volume's writer may call this. `snapshot` must be new, and synced.
    pub async fn replace_contents(
        &self,
        volume: Arc<Volume>,
        snapshot: Arc<SnapshotHandle>,
        saved_from: Option<SnapshotId>,
    ) -> Result<()> {
        let artifacts = self.snapshots.artifacts.clone();
        let replace = move |db: &Connection| {
            let used_mib = used_mib(&snapshot);
            let values = params![
                used_mib,
                snapshot.artifact(),
                saved_from.map(|id| id.to_string()),
                volume.id.to_string()
            ];
            let sql = "UPDATE volumes SET used_mib = ?, snapshot = ?, saved_from = ? WHERE id = ?";
            anyhow::ensure!(db.execute(sql, values)? > 0, not_found(&volume.name));
            snapshot.set_kept(true);
            let mut contents = volume.contents.lock();
            contents.snapshot.set_kept(false);
            *contents = Contents { snapshot, used_mib, saved_from, size_mib: contents.size_mib };
            artifacts.note_work();
            Ok(())
        };
        Ok(self.db.run(replace).await?)
    }

    pub async fn grow(&self, volume: Arc<Volume>, size_mib: u32) -> Result<()> {
        let grow = move |db: &Connection| {
            let old = volume.contents().size_mib;
            require(size_mib >= old, || {
                format!("size_mib is less than the volume's {old}; a volume cannot shrink")
            })?;
            let more = volume.owner.reserve(disk_usage((size_mib - old).into()))?;
            let changed = db.execute(
                "UPDATE volumes SET size_mib = ? WHERE id = ?",
                params![size_mib, volume.id.to_string()],
            )?;
            anyhow::ensure!(changed > 0, not_found(&volume.name));
            volume.contents.lock().size_mib = size_mib;
            if let Some(quota) = &mut *volume.quota.lock() {
                quota.merge(more);
            }
            Ok(())
        };
        Ok(self.db.run(grow).await?)
    }

    /// Sandboxes that have a copy of it are not affected.
    pub async fn remove(&self, volume: Arc<Volume>) -> Result<()> {
        let (claim, table) = (volume.claim(Writer::Brief).await?, self.table.clone());
        let remove = move |db: &Connection| {
            db.execute("DELETE FROM volumes WHERE id = ?", [volume.id.to_string()])?;
            table.by_name.write().remove(&(volume.owner.tenant().clone(), volume.name.clone()));
            table.by_id.write().remove(&volume.id);
            table.by_age.remove(&cursor(volume.created_at, volume.id));
            volume.contents().snapshot.set_kept(false);
            volume.quota.lock().take();
            drop(claim);
            Ok(())
        };
        Ok(self.db.run(remove).await?)
    }
}

impl Table {
    fn insert(&self, volume: &Arc<Volume>) {
        self.by_id.write().insert(volume.id, volume.clone());
        self.by_name
            .write()
            .insert((volume.owner.tenant().clone(), volume.name.clone()), volume.clone());
        self.by_age.insert(&cursor(volume.created_at, volume.id), volume.clone());
    }

    fn check_new(&self, owner: &Caller, name: &str, most: usize) -> Result<()> {
        let (all, tenant) = (self.by_name.read(), owner.tenant());
        if all.contains_key(&(tenant.clone(), name.into())) {
            return Err(Error::Conflict(format!("the volume {name} exists already")));
        }
        if all
            .range((tenant.clone(), String::new())..)
            .take_while(|((its, _), _)| its == tenant)
            .count()
            >= most
        {
            return Err(Error::Limit(format!(
                "the tenant {tenant} has {most} volumes, which is limits.volumes"
            )));
        }
        Ok(())
    }
}

impl Volume {
    pub fn contents(&self) -> Contents {
        self.contents.lock().clone()
    }

    pub fn attached_to(&self) -> Option<model::SandboxId> {
        if let Writer::Sandbox(id) = *self.writer.borrow() { Some(id) } else { None }
    }

    pub fn check_no_writer(&self) -> Result<()> {
        self.attached_to().map_or(Ok(()), |id| {
            Err(Error::Conflict(format!(
                "the sandbox {id} writes to the volume {}, which has one writer at a time",
                self.name
            )))
        })
    }

    /// Waits for a writer that is about to end, and fails if there is any other.
    pub async fn claim(&self, writer: Writer) -> Result<WriterClaim> {
        loop {
            self.await_brief_writer().await?;
            match WriterClaim::try_new(&self.writer, writer) {
                Some(_) if self.quota.lock().is_none() => return Err(not_found(&self.name)),
                Some(claim) => return Ok(claim),
                None => self.check_no_writer()?,
            }
        }
    }

    pub async fn await_brief_writer(&self) -> Result<()> {
        let mut changes = self.writer.subscribe();
        let ended = timeout(MAX_WAIT, changes.wait_for(|it| *it != Writer::Brief)).await.map(drop);
        ended.map_err(|_| {
            Error::Busy(format!("a request is still writing to the volume {}", self.name))
        })
    }

    pub fn describe(&self, caller: &Caller) -> model::Volume {
        let (Contents { size_mib, used_mib, .. }, tenant) = (self.contents(), self.owner.tenant());
        model::Volume {
            id: self.id.to_string(),
            name: if tenant == caller.tenant() {
                self.name.clone()
            } else {
                format!("{}@{tenant}", self.name)
            },
            tenant: tenant.to_string(),
            attached_to: self.attached_to().map(|id| id.to_string()),
            created_at: self.created_at,
            size_mib,
            used_mib,
        }
    }
}

fn used_mib(snapshot: &SnapshotHandle) -> u32 {
    allocated_bytes(&snapshot.files.disk).div_ceil(1 << 20) as u32
}

fn not_found(name: &str) -> Error {
    Error::NotFound(format!("there is no volume {name:?}"))
}

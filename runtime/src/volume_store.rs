//! The volumes that exist. They are stored in SQLite, and looked up in memory.
//!
//! A volume's contents are a snapshot that has only a disk. A save replaces that snapshot with
//! another, so a volume is never seen half written. A change is synced before it takes effect.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use kindling_model::{self as model, List, SnapshotId, TenantName, VolumeId};
use kindling_snapfs::{Database, allocated_bytes, open_database};
use parking_lot::{Mutex, RwLock};
use rusqlite::{Connection, Row, params};
use serde::{Deserialize, Serialize};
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

const DELETE: &str = "DELETE FROM volumes WHERE id = ?";

/// How long a writer waits for one that is about to end.
const MAX_WAIT: Duration = Duration::from_secs(120);

pub struct VolumeStore {
    db: Database,
    table: Arc<Table>,
    snapshots: Arc<SnapshotStore>,
    fleet: Option<Arc<dyn SharedVolumes>>,
}

/// For `limits.volumes`.
#[derive(Clone, Copy)]
pub struct VolumeCount {
    pub most: usize,
    /// What the tenant has on the other nodes of a fleet.
    pub elsewhere: usize,
}

/// How a node tells its fleet of its volumes.
#[async_trait]
pub trait SharedVolumes: Send + Sync {
    /// For a new volume. Returns false if its name is taken. This blocks.
    fn reserve_name(&self, record: &VolumeRecord) -> Result<bool>;

    /// `None` if the volume is gone.
    fn note(&self, id: VolumeId, record: Option<VolumeRecord>);

    /// Returns once the fleet has all that has been noted.
    async fn share(&self) -> Result<()>;
}

/// A row of the table. A fleet stores it as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeRecord {
    pub id: VolumeId,
    pub tenant: TenantName,
    pub name: String,
    pub created_at: Timestamp,
    pub size_mib: u32,
    pub used_mib: u32,
    pub snapshot: SnapshotId,
    pub saved_from: Option<SnapshotId>,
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
        fleet: Option<Arc<dyn SharedVolumes>>,
    ) -> anyhow::Result<Self> {
        let (db, table) = (open_database(path, &[SCHEMA])?, Arc::<Table>::default());
        db.execute_batch("PRAGMA synchronous = FULL")?;
        for record in read(&db)? {
            let owner = tenants.owner(&record.tenant);
            let (snapshot, quota) = (
                snapshots.handle(record.snapshot, &owner),
                owner.charge(disk_usage(record.size_mib.into())),
            );
            table.insert(record, snapshot, quota);
        }
        Ok(Self { db: Database::start("volumes", db)?, table, snapshots, fleet })
    }

    /// Reads a database that no daemon writes to. This blocks.
    pub fn records_in(path: &Path) -> anyhow::Result<Vec<VolumeRecord>> {
        read(&open_database(path, &[SCHEMA])?)
    }

    /// Deletes from a database that no daemon writes to. This blocks.
    pub fn delete_in(path: &Path, ids: &[VolumeId]) -> anyhow::Result<()> {
        let db = open_database(path, &[SCHEMA])?;
        ids.iter().try_for_each(|id| Ok(db.execute(DELETE, [id.to_string()]).map(drop)?))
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

    /// Fails if the name is taken, or if the tenant may have no more volumes.
    pub fn check_new(&self, owner: &Caller, name: &str, count: VolumeCount) -> Result<()> {
        self.table.check_new(owner, name, count)
    }

    /// `snapshot` must be new, and synced.
    pub async fn add(
        &self,
        name: String,
        (snapshot, size_mib): (Arc<SnapshotHandle>, u32),
        quota: QuotaReservation,
        count: VolumeCount,
    ) -> Result<Arc<Volume>> {
        let (table, fleet) = (self.table.clone(), self.fleet.clone());
        let add = move |db: &Connection| {
            table.check_new(&snapshot.owner, &name, count)?;
            let record = VolumeRecord {
                id: new_volume_id(),
                tenant: snapshot.owner.tenant().clone(),
                created_at: now(),
                used_mib: used_mib(&snapshot),
                snapshot: snapshot.id(),
                saved_from: None,
                name,
                size_mib,
            };
            let is_free = fleet.as_ref().map_or(Ok(true), |it| it.reserve_name(&record))?;
            anyhow::ensure!(is_free, exists(&record.name));
            let inserted = insert(db, &record);
            fleet.inspect(|it| it.note(record.id, inserted.is_ok().then(|| record.clone())));
            inserted.map(|()| table.insert(record, snapshot, quota))
        };
        self.change(add).await
    }

    /// Takes over a volume from another node.
    pub async fn adopt(&self, record: VolumeRecord, snapshot: Arc<SnapshotHandle>) -> Result<()> {
        let (table, fleet) = (self.table.clone(), self.fleet.clone());
        let adopt = move |db: &Connection| {
            if !table.by_id.read().contains_key(&record.id) {
                insert(db, &record)?;
                let quota = snapshot.owner.charge(disk_usage(record.size_mib.into()));
                table.insert(record.clone(), snapshot, quota);
            }
            fleet.inspect(|it| it.note(record.id, Some(record)));
            Ok(())
        };
        Ok(self.db.run(adopt).await?)
    }

    /// Only the volume's writer may call this. `snapshot` must be new, and synced.
    pub async fn replace_contents(
        &self,
        volume: Arc<Volume>,
        snapshot: Arc<SnapshotHandle>,
        saved_from: Option<SnapshotId>,
    ) -> Result<()> {
        let fleet = self.fleet.clone();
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
            drop(contents);
            fleet.inspect(|it| it.note(volume.id, Some(volume.record())));
            Ok(())
        };
        self.change(replace).await
    }

    pub async fn grow(&self, volume: Arc<Volume>, size_mib: u32) -> Result<()> {
        let fleet = self.fleet.clone();
        let more = size_mib.saturating_sub(volume.contents().size_mib);
        let reserved =
            volume.owner.within_quota(|| volume.owner.reserve(disk_usage(more.into()))).await?;
        let grow = move |db: &Connection| {
            let old = volume.contents().size_mib;
            require(size_mib >= old, || {
                format!("size_mib is less than the volume's {old}; a volume cannot shrink")
            })?;
            // Another request may have grown it meanwhile, so that it needs less.
            let more = volume.owner.charge(disk_usage((size_mib - old).into()));
            drop(reserved);
            let changed = db.execute(
                "UPDATE volumes SET size_mib = ? WHERE id = ?",
                params![size_mib, volume.id.to_string()],
            )?;
            anyhow::ensure!(changed > 0, not_found(&volume.name));
            volume.contents.lock().size_mib = size_mib;
            if let Some(quota) = &mut *volume.quota.lock() {
                quota.merge(more);
            }
            fleet.inspect(|it| it.note(volume.id, Some(volume.record())));
            Ok(())
        };
        self.change(grow).await
    }

    /// Sandboxes that have a copy of it are not affected.
    pub async fn remove(&self, volume: Arc<Volume>) -> Result<()> {
        let claim = volume.claim(Writer::Brief).await?;
        self.forget(volume, Some(claim)).await?;
        self.share().await
    }

    /// Removes a volume whose writer the caller holds, or has ended.
    pub async fn forget(&self, volume: Arc<Volume>, claim: Option<WriterClaim>) -> Result<()> {
        let (table, fleet) = (self.table.clone(), self.fleet.clone());
        let remove = move |db: &Connection| {
            db.execute(DELETE, [volume.id.to_string()])?;
            table.by_name.write().remove(&(volume.owner.tenant().clone(), volume.name.clone()));
            table.by_id.write().remove(&volume.id);
            table.by_age.remove(&cursor(volume.created_at, volume.id));
            volume.contents().snapshot.set_kept(false);
            volume.quota.lock().take();
            fleet.inspect(|it| it.note(volume.id, None));
            drop(claim);
            Ok(())
        };
        Ok(self.db.run(remove).await?)
    }

    async fn change<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Connection) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let outcome = self.db.run(job).await?;
        self.snapshots.artifacts.note_work();
        self.share().await.map(|()| outcome)
    }

    async fn share(&self) -> Result<()> {
        let Some(fleet) = &self.fleet else { return Ok(()) };
        fleet.share().await
    }
}

fn read(db: &Connection) -> anyhow::Result<Vec<VolumeRecord>> {
    let read = |row: &Row| {
        let text = |column| row.get::<_, String>(column);
        Ok(VolumeRecord {
            id: text("id")?.parse()?,
            tenant: text("tenant")?.parse()?,
            name: text("name")?,
            created_at: Timestamp::from_microsecond(row.get("created_at_us")?)?,
            size_mib: row.get("size_mib")?,
            used_mib: row.get("used_mib")?,
            snapshot: text("snapshot")?.parse()?,
            saved_from: row
                .get::<_, Option<String>>("saved_from")?
                .map(|it| it.parse())
                .transpose()?,
        })
    };
    db.prepare("SELECT * FROM volumes")?.query_and_then([], read)?.collect()
}

fn insert(db: &Connection, record: &VolumeRecord) -> anyhow::Result<()> {
    let values = params![
        record.id.to_string(),
        record.tenant.as_str(),
        record.name,
        record.created_at.as_microsecond(),
        record.size_mib,
        record.used_mib,
        record.snapshot.to_string(),
        record.saved_from.map(|id| id.to_string()),
    ];
    Ok(db.execute("INSERT INTO volumes VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values).map(drop)?)
}

impl VolumeRecord {
    pub fn describe(&self, caller: &Caller, writer: Option<String>) -> model::Volume {
        let Self { id, tenant, name, created_at, size_mib, used_mib, .. } = self.clone();
        model::Volume {
            id: id.to_string(),
            name: if tenant == *caller.tenant() { name } else { format!("{name}@{tenant}") },
            tenant: tenant.to_string(),
            attached_to: writer,
            created_at,
            size_mib,
            used_mib,
        }
    }
}

impl Table {
    fn insert(
        &self,
        record: VolumeRecord,
        snapshot: Arc<SnapshotHandle>,
        quota: QuotaReservation,
    ) -> Arc<Volume> {
        let VolumeRecord { id, tenant, name, created_at, size_mib, used_mib, saved_from, .. } =
            record;
        snapshot.set_kept(true);
        let volume = Arc::new(Volume {
            owner: snapshot.owner.clone(),
            name: name.clone(),
            writer: WriterSlot::default(),
            contents: Contents { snapshot, size_mib, used_mib, saved_from }.into(),
            quota: Some(quota).into(),
            id,
            created_at,
        });
        self.by_id.write().insert(id, volume.clone());
        self.by_name.write().insert((tenant, name), volume.clone());
        self.by_age.insert(&cursor(created_at, id), volume.clone());
        volume
    }

    fn check_new(&self, owner: &Caller, name: &str, count: VolumeCount) -> Result<()> {
        let (all, tenant, VolumeCount { most, elsewhere }) =
            (self.by_name.read(), owner.tenant(), count);
        if all.contains_key(&(tenant.clone(), name.into())) {
            return Err(exists(name));
        }
        if all
            .range((tenant.clone(), String::new())..)
            .take_while(|((its, _), _)| its == tenant)
            .count()
            + elsewhere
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
        self.record().describe(caller, self.attached_to().map(|id| id.to_string()))
    }

    fn record(&self) -> VolumeRecord {
        let Contents { snapshot, size_mib, used_mib, saved_from } = self.contents();
        let (tenant, name) = (self.owner.tenant().clone(), self.name.clone());
        let (id, created_at, snapshot) = (self.id, self.created_at, snapshot.id());
        VolumeRecord { id, tenant, name, created_at, size_mib, used_mib, snapshot, saved_from }
    }
}

fn exists(name: &str) -> Error {
    Error::Conflict(format!("the volume {name} exists already"))
}

fn used_mib(snapshot: &SnapshotHandle) -> u32 {
    allocated_bytes(&snapshot.files.disk).div_ceil(1 << 20) as u32
}

fn not_found(name: &str) -> Error {
    Error::NotFound(format!("there is no volume {name:?}"))
}

//! A snapshot: a sandbox's memory and disk, a failed sandbox's disk alone, or a volume's contents.
//! None ever changes.
//!
//! It is a directory in the store, an artifact, or both. It counts only once a database refers to
//! it, and a daemon deletes all others when it starts. So a crash at any point leaves it complete or
//! absent.

mod download;
mod eviction;
mod manifest;
mod upload;

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Instant;

use async_trait::async_trait;
use kindling_model::SnapshotId;
use kindling_snapfs::pages::WorkingSet;
use kindling_snapfs::{Store, allocated_bytes, clone_file, entries, remove_tree};
use parking_lot::{Condvar, Mutex};
use tokio::runtime::Handle;

pub use self::download::{Need, Partial, fetch, resume_download};
pub use self::eviction::{evict, make_room, trim_cache};
pub use self::manifest::{Manifest, Requirements, VmSpec};
pub use self::upload::{upload, upload_to};
use crate::artifacts::Artifacts;
use crate::error::Result;
use crate::host::Host;
use crate::ids::new_snapshot_id;
use crate::journal::SqliteJournal;
use crate::lifecycle::Snapshot;
use crate::store::StoreSpace;
use crate::tenants::Caller;
use crate::workers::Workers;

/// What it takes to write, move and delete snapshots.
pub struct SnapshotStore {
    pub store: Arc<Store>,
    pub space: Arc<StoreSpace>,
    pub workers: Arc<Workers>,
    pub journal: Arc<SqliteJournal>,
    pub artifacts: Arc<Artifacts>,
    /// Runs the tasks that outlive a request.
    pub shard: Handle,
    pub evictions: AtomicU64,
    handles: Mutex<Handles>,
    /// The snapshots whose handles are gone, and whose files are not yet.
    deletions: (Mutex<BTreeSet<SnapshotId>>, Condvar),
}

/// A snapshot has one handle at a time.
#[derive(Default)]
struct Handles {
    by_id: HashMap<SnapshotId, Weak<SnapshotHandle>>,
    /// While this is set, no snapshot is deleted.
    retained: Option<Vec<Arc<SnapshotHandle>>>,
}

/// Dropping it deletes the snapshot, unless that is kept.
pub struct SnapshotHandle {
    id: SnapshotId,
    pub owner: Caller,
    /// They exist only while a [`LocalFiles`] does, or until the snapshot is first synced.
    pub files: Arc<kindling_snapfs::Snapshot>,
    /// What its files derive from, until it is uploaded.
    pub bases: Mutex<Vec<Base>>,
    is_kept: AtomicBool,
    /// If set, the journal must be synced before the files are deleted, as it may refer to them.
    was_kept: AtomicBool,
    is_local: AtomicBool,
    users: AtomicUsize,
    used_at: Mutex<Instant>,
    partial: Mutex<Option<Arc<Partial>>>,
    /// Held while the directory is made from the artifact, or is removed.
    cache_turn: Arc<tokio::sync::Mutex<()>>,
    upload_turn: Arc<tokio::sync::Mutex<()>>,
    snapshots: Arc<SnapshotStore>,
}

/// Keeps a snapshot's directory from being evicted.
pub struct LocalFiles(Arc<SnapshotHandle>);

/// Says that a file began as a copy of another snapshot's file.
#[derive(Clone)]
pub struct Base {
    pub file: String,
    pub from: LocalFiles,
    pub from_file: String,
}

impl SnapshotStore {
    pub fn new(
        host: &Host,
        journal: Arc<SqliteJournal>,
        artifacts: Arc<Artifacts>,
        shard: Handle,
    ) -> Self {
        let (store, space, workers) =
            (host.store.clone(), host.space.clone(), host.workers.clone());
        let (evictions, handles, deletions) = Default::default();
        Self { store, space, workers, journal, artifacts, shard, evictions, handles, deletions }
    }

    /// A handle with a new id. It has no directory until [`SnapshotHandle::make_directory`].
    pub fn draft(self: &Arc<Self>, owner: &Caller) -> Arc<SnapshotHandle> {
        self.find_or_add(new_snapshot_id(), owner, |_| true)
    }

    /// For a snapshot that is in the store or the repository.
    pub fn handle(self: &Arc<Self>, id: SnapshotId, owner: &Caller) -> Arc<SnapshotHandle> {
        self.find_or_add(id, owner, |directory| directory.exists())
    }

    /// Like [`Self::handle`], for a snapshot whose last handle may have just been dropped. This blocks.
    pub fn handle_after_deletions(
        self: &Arc<Self>,
        id: SnapshotId,
        owner: &Caller,
    ) -> Arc<SnapshotHandle> {
        self.find(id).unwrap_or_else(|| {
            self.deletions
                .1
                .wait_while(&mut self.deletions.0.lock(), |pending| pending.contains(&id));
            self.handle(id, owner)
        })
    }

    fn find_or_add(
        self: &Arc<Self>,
        id: SnapshotId,
        owner: &Caller,
        is_local: impl FnOnce(&PathBuf) -> bool,
    ) -> Arc<SnapshotHandle> {
        let (directory, mut handles) =
            (self.store.snapshot_dir(&id.to_string()), self.handles.lock());
        if let Some(handle) = handles.by_id.get(&id).and_then(Weak::upgrade) {
            return handle;
        }
        let (bases, is_kept, was_kept, users, partial, cache_turn, upload_turn) =
            Default::default();
        let handle = Arc::new(SnapshotHandle {
            owner: owner.clone(),
            files: kindling_snapfs::Snapshot::in_folder(&directory).into(),
            is_local: is_local(&directory).into(),
            used_at: Instant::now().into(),
            snapshots: self.clone(),
            id,
            bases,
            is_kept,
            was_kept,
            users,
            partial,
            cache_turn,
            upload_turn,
        });
        handles.by_id.insert(id, Arc::downgrade(&handle));
        handles.retained.iter_mut().for_each(|all| all.push(handle.clone()));
        handle
    }

    pub fn find(&self, id: SnapshotId) -> Option<Arc<SnapshotHandle>> {
        self.handles.lock().by_id.get(&id)?.upgrade()
    }

    pub fn all(&self) -> Vec<Arc<SnapshotHandle>> {
        self.handles.lock().by_id.values().filter_map(Weak::upgrade).collect()
    }

    /// Runs `work`, and deletes no snapshot meanwhile. Only one may run at a time.
    pub fn retaining_all<T>(&self, work: impl FnOnce() -> T) -> T {
        {
            let mut handles = self.handles.lock();
            handles.retained = Some(handles.by_id.values().filter_map(Weak::upgrade).collect());
        }
        let outcome = work();
        let _retained = self.handles.lock().retained.take();
        outcome
    }

    /// Returns once the snapshots that have been dropped so far are gone. This blocks.
    pub fn await_deletions(&self) {
        let mut pending = self.deletions.0.lock();
        let earlier = pending.clone();
        self.deletions.1.wait_while(&mut pending, |now| !now.is_disjoint(&earlier));
    }

    /// All that are in the store or the repository. This blocks.
    pub fn ids(&self) -> anyhow::Result<BTreeSet<SnapshotId>> {
        let names = self.store.snapshot_ids()?.into_iter().chain(self.artifacts.repository.names());
        Ok(names.flat_map(|name| name.parse()).collect())
    }

    /// Removes the downloads that the last daemon left unfinished, except those that are `in_use`.
    /// They were not synced, so they may lack anything. This blocks.
    pub fn discard_unfinished_downloads(&self, in_use: &[String]) -> anyhow::Result<()> {
        for id in self.store.snapshot_ids()?.into_iter().filter(|id| !in_use.contains(id)) {
            let directory = self.store.snapshot_dir(&id);
            let download = kindling_snapfs::Snapshot::in_folder(&directory).download;
            if self.artifacts.repository.has(&id) && download::may_be_incomplete(&download) {
                self.remove_directory(&directory)?;
            }
        }
        Ok(())
    }

    /// A crash leaves the directory whole or absent. This blocks.
    fn remove_directory(&self, directory: &std::path::Path) -> anyhow::Result<()> {
        let scratch = self.store.scratch("evicted")?;
        Ok(std::fs::rename(directory, scratch.path().join("snapshot"))?)
    }
}

impl SnapshotHandle {
    pub fn directory(&self) -> PathBuf {
        self.snapshots.store.snapshot_dir(&self.artifact())
    }

    /// The name of its artifact, whether or not it has one.
    pub fn artifact(&self) -> String {
        self.id.to_string()
    }

    pub fn is_kept(&self) -> bool {
        self.is_kept.load(SeqCst)
    }

    pub fn is_local(&self) -> bool {
        self.is_local.load(SeqCst)
    }

    pub fn is_uploaded(&self) -> bool {
        self.snapshots.artifacts.repository.has(&self.artifact())
    }

    /// Whether it should be an artifact, and is not, or not in the form that its owner needs.
    pub fn needs_upload(&self) -> bool {
        let artifacts = &self.snapshots.artifacts;
        let is_sealed = artifacts
            .takes_data_of(&self.owner)
            .then(|| artifacts.repository.is_sealed(&self.artifact()));
        is_sealed
            .is_some_and(|it| it.is_none_or(|is_sealed| !is_sealed && self.owner.has_own_key()))
    }

    /// The download of its memory, while that is unfinished.
    pub fn partial(&self) -> Option<Arc<Partial>> {
        self.partial.lock().clone().filter(|it| !it.finished.is_cancelled())
    }

    /// This blocks.
    pub fn make_directory(&self) -> anyhow::Result<()> {
        self.snapshots.store.make_snapshot_dir(&self.artifact())
    }

    /// What it takes in the store, without the kernel's modules, which all guests share. This blocks.
    pub fn bytes(&self) -> u64 {
        allocated_bytes(&self.directory()).saturating_sub(allocated_bytes(&self.files.modules))
    }

    /// This blocks.
    pub fn sync_files(&self) -> anyhow::Result<()> {
        self.snapshots.store.sync_snapshot(&self.artifact())
    }

    /// The names of its files. This blocks.
    fn file_names(&self) -> Vec<String> {
        let files = entries(&self.directory()).filter(|path| path.is_file());
        files.filter_map(|path| Some(path.file_name()?.to_str()?.into())).collect()
    }
}

impl LocalFiles {
    /// The directory must exist, and not be uploaded or be held already. Otherwise use [`fetch`].
    pub fn hold(handle: &Arc<SnapshotHandle>) -> Self {
        handle.users.fetch_add(1, SeqCst);
        Self(handle.clone())
    }

    /// The bases of files that are copies of this snapshot's. This blocks.
    pub fn as_bases(&self) -> Vec<Base> {
        let base = |file: String| Base { from_file: file.clone(), file, from: self.clone() };
        self.file_names().into_iter().map(base).collect()
    }
}

impl std::ops::Deref for LocalFiles {
    type Target = Arc<SnapshotHandle>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Clone for LocalFiles {
    fn clone(&self) -> Self {
        Self::hold(&self.0)
    }
}

impl Drop for LocalFiles {
    fn drop(&mut self) {
        *self.used_at.lock() = Instant::now();
        if self.users.fetch_sub(1, SeqCst) == 1
            && self.snapshots.artifacts.takes_data_of(&self.owner)
        {
            self.snapshots.artifacts.note_work();
        }
    }
}

impl Base {
    /// The same file's nearest ancestor that is uploaded, so that nothing else need be kept.
    pub fn resolve(&self) -> Option<Self> {
        // An upload clears the bases only after it has ended, so these are read first.
        let earlier = self.from.bases.lock().iter().find(|it| it.file == self.from_file).cloned();
        let found = if self.from.is_uploaded() { self.clone() } else { earlier? };
        Some(Self { file: self.file.clone(), ..found })
    }
}

#[async_trait]
impl Snapshot for SnapshotHandle {
    fn id(&self) -> SnapshotId {
        self.id
    }

    fn set_kept(&self, is_kept: bool) {
        self.is_kept.store(is_kept, SeqCst);
        self.was_kept.fetch_or(is_kept, SeqCst);
    }

    async fn sync(self: Arc<Self>) -> Result<()> {
        let (workers, this) = (&self.snapshots.workers, LocalFiles::hold(&self));
        let _held = workers.call(move || this.sync_files().map(|()| this)).await?;
        upload(&self).await?;
        // The memory file is a new reflink, with nothing cached. A wake that comes before the host
        // needs the memory for something else then reads no disk.
        let files = self.files.clone();
        workers.later(move || WorkingSet::read_ahead(&files));
        Ok(())
    }

    async fn copy(self: Arc<Self>) -> Result<Arc<Self>> {
        let (original, copy) = (fetch(&self, Need::All).await?, self.snapshots.draft(&self.owner));
        let job = move || {
            original.snapshots.space.check_room(0)?;
            copy.make_directory()?;
            for name in original.file_names() {
                let from = original.directory().join(&name);
                clone_file(&from, &copy.directory().join(name))?
                    .set_permissions(from.metadata()?.permissions())?;
            }
            *copy.bases.lock() = original.as_bases().iter().filter_map(Base::resolve).collect();
            Ok(copy)
        };
        self.snapshots.workers.call(job).await
    }
}

impl Drop for SnapshotHandle {
    fn drop(&mut self) {
        self.snapshots.handles.lock().by_id.remove(&self.id);
        self.partial.get_mut().iter().for_each(|partial| partial.cancel());
        if *self.is_kept.get_mut() {
            return;
        }
        let (snapshots, directory, artifact) =
            (self.snapshots.clone(), self.directory(), self.artifact());
        let (id, was_kept) = (self.id, *self.was_kept.get_mut());
        snapshots.deletions.0.lock().insert(id);
        // If this fails, the next daemon deletes the snapshot.
        self.snapshots.workers.later(move || {
            if was_kept {
                let _ = snapshots.journal.sync_blocking();
            }
            let _ = remove_tree(&directory);
            if snapshots.artifacts.repository.has(&artifact) {
                let _ = snapshots.artifacts.repository.remove(&artifact);
                snapshots.artifacts.note_work();
            }
            snapshots.deletions.0.lock().remove(&id);
            snapshots.deletions.1.notify_all();
        });
    }
}

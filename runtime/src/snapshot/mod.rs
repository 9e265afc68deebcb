//! A sandbox's own snapshot, as a suspend, a checkpoint or a fork takes it.
//!
//! It is a directory in the store. It counts only once the journal refers to it, and a daemon deletes
//! all others when it starts. So a crash at any point leaves it complete or absent.

mod manifest;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use async_trait::async_trait;
use kindling_model::SnapshotId;
use kindling_snapfs::pages::WorkingSet;
use kindling_snapfs::{Store, allocated_bytes, clone_file, entries, remove_tree};

pub use self::manifest::{Manifest, Requirements, VmSpec};
use crate::error::Result;
use crate::ids::new_snapshot_id;
use crate::journal::SqliteJournal;
use crate::lifecycle::Snapshot;
use crate::store::StoreSpace;
use crate::workers::Workers;

/// What it takes to write and delete snapshots.
pub struct SnapshotStore {
    pub store: Arc<Store>,
    pub space: Arc<StoreSpace>,
    pub workers: Arc<Workers>,
    pub journal: Arc<SqliteJournal>,
}

/// Dropping it deletes the files, unless the snapshot is kept.
pub struct SnapshotHandle {
    id: SnapshotId,
    pub files: Arc<kindling_snapfs::Snapshot>,
    is_kept: AtomicBool,
    /// If set, the journal must be synced before the files are deleted, as it may refer to them.
    was_kept: AtomicBool,
    snapshots: Arc<SnapshotStore>,
}

impl SnapshotStore {
    /// A handle with a new id. It has no directory until [`SnapshotHandle::make_directory`].
    pub fn draft(self: &Arc<Self>) -> Arc<SnapshotHandle> {
        self.handle(new_snapshot_id())
    }

    pub fn handle(self: &Arc<Self>, id: SnapshotId) -> Arc<SnapshotHandle> {
        let directory = self.store.snapshot_dir(&id.to_string());
        let files = kindling_snapfs::Snapshot::in_folder(&directory).into();
        let (is_kept, was_kept) = Default::default();
        Arc::new(SnapshotHandle { id, files, is_kept, was_kept, snapshots: self.clone() })
    }

    /// All that are in the store. This blocks.
    pub fn ids(&self) -> anyhow::Result<Vec<SnapshotId>> {
        Ok(self.store.snapshot_ids()?.iter().flat_map(|name| name.parse()).collect())
    }
}

impl SnapshotHandle {
    pub fn directory(&self) -> std::path::PathBuf {
        self.snapshots.store.snapshot_dir(&self.id.to_string())
    }

    /// This blocks.
    pub fn make_directory(&self) -> anyhow::Result<()> {
        self.snapshots.store.make_snapshot_dir(&self.id.to_string())
    }

    /// Without the kernel's modules, which all guests share. This blocks.
    pub fn bytes(&self) -> u64 {
        allocated_bytes(&self.directory()).saturating_sub(allocated_bytes(&self.files.modules))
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
        let workers = self.snapshots.workers.clone();
        let files = self.files.clone();
        workers.call(move || self.snapshots.store.sync_snapshot(&self.id.to_string())).await?;
        // The memory file is a new reflink, with nothing cached. A wake that comes before the host
        // needs the memory for something else then reads no disk.
        workers.later(move || WorkingSet::read_ahead(&files));
        Ok(())
    }

    async fn copy(self: Arc<Self>) -> Result<Arc<Self>> {
        let (workers, copy) = (self.snapshots.workers.clone(), self.snapshots.draft());
        let job = move || {
            self.snapshots.space.check_room(0)?;
            copy.make_directory()?;
            for file in entries(&self.directory()) {
                let to = copy.directory().join(file.file_name().unwrap_or_default());
                clone_file(&file, &to)?.set_permissions(file.metadata()?.permissions())?;
            }
            Ok(copy)
        };
        workers.call(job).await
    }
}

impl Drop for SnapshotHandle {
    fn drop(&mut self) {
        if *self.is_kept.get_mut() {
            return;
        }
        let (journal, directory) = (self.snapshots.journal.clone(), self.directory());
        let was_kept = *self.was_kept.get_mut();
        // If this fails, the next daemon deletes the directory.
        self.snapshots.workers.later(move || {
            if was_kept {
                let _ = journal.sync_blocking();
            }
            let _ = remove_tree(&directory);
        });
    }
}

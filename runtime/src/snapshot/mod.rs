//! A sandbox's own snapshot, as a suspend, a checkpoint or a fork takes it.
//!
//! It is a folder in the store. It counts only once the journal names it, and a start removes the
//! rest, so a crash at any point leaves it whole or gone.

mod manifest;
mod revive;
mod take;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use kindling_keys::random;
use kindling_snapfs::{Snapshot, allocated_bytes, clone_file, entries, remove_tree};
pub use manifest::Blueprint;
pub use revive::Loadable;

use crate::{Result, Workshop};

/// Its files go with the last holder, unless the journal names it.
pub struct Saved {
    pub id: String,
    pub files: Arc<Snapshot>,
    is_journalled: AtomicBool,
    /// Then its files must outlast any journal on disk that may still name it.
    was_journalled: AtomicBool,
    workshop: Arc<Workshop>,
}

impl Saved {
    /// It has no folder yet.
    fn new(workshop: &Arc<Workshop>) -> Arc<Self> {
        Self::named(workshop, format!("cp-{}", hex::encode(random::<8>())))
    }

    pub fn from_journal(workshop: &Arc<Workshop>, id: String) -> Arc<Self> {
        let saved = Self::named(workshop, id);
        saved.set_journalled(true);
        saved
    }

    fn named(workshop: &Arc<Workshop>, id: String) -> Arc<Self> {
        let files = Snapshot::in_folder(&workshop.store.snapshot_dir(&id)).into();
        let (is_journalled, was_journalled) = Default::default();
        Arc::new(Self { id, files, is_journalled, was_journalled, workshop: workshop.clone() })
    }

    /// Set it before a change that names it is queued, and clear it after one that forgets it is.
    pub fn set_journalled(&self, is_journalled: bool) {
        self.is_journalled.store(is_journalled, SeqCst);
        self.was_journalled.fetch_or(is_journalled, SeqCst);
    }

    /// Returns once it would survive a crash of the host.
    pub async fn sync(self: &Arc<Self>) -> Result<()> {
        let this = self.clone();
        self.workshop.workers.call(move || this.workshop.store.sync_snapshot(&this.id)).await
    }

    pub async fn copy(self: &Arc<Self>) -> Result<Arc<Self>> {
        let (this, copy) = (self.clone(), Self::new(&self.workshop));
        let job = move || {
            let store = &this.workshop.store;
            this.workshop.check_room(0)?;
            store.make_snapshot_dir(&copy.id)?;
            for file in entries(&store.snapshot_dir(&this.id)) {
                let to = store.snapshot_dir(&copy.id).join(file.file_name().unwrap_or_default());
                clone_file(&file, &to)?.set_permissions(file.metadata()?.permissions())?;
            }
            Ok(copy)
        };
        self.workshop.workers.call(job).await
    }

    /// Without the kernel's modules, which all guests share. This blocks.
    pub fn bytes(&self) -> u64 {
        let all = allocated_bytes(&self.workshop.store.snapshot_dir(&self.id));
        all.saturating_sub(allocated_bytes(&self.files.modules))
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        if *self.is_journalled.get_mut() {
            return;
        }
        let (workshop, was_journalled) = (self.workshop.clone(), *self.was_journalled.get_mut());
        let folder = workshop.store.snapshot_dir(&self.id);
        // What cannot be removed now goes at the next start.
        self.workshop.workers.later(move || {
            if was_journalled {
                let _ = workshop.journal.sync_now();
            }
            let _ = remove_tree(&folder);
        });
    }
}

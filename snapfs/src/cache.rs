//! The build cache: uploads, layers, and the disk after each step. Any entry may be evicted at any
//! time.
//!
//! Each tenant has its own cache, so that knowing a digest gives no access to another's image.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rustix::fs::XattrFlags;

use crate::{Store, clone_file, entries};

const SHARED: &str = "user.kindling.shared";

/// Each file counts as at least this much, which bounds their number.
const MIN_BYTES: u64 = 4 << 20;

pub struct Cache(PathBuf);

impl Cache {
    pub fn open(&self, name: &str) -> Option<File> {
        let file = File::open(self.0.join(name)).ok()?;
        let _ = file.set_modified(SystemTime::now());
        Some(file)
    }

    /// Copies the entry to `to`. Returns whether that succeeded.
    pub fn copy_out(&self, name: &str, to: &Path) -> bool {
        let copy = || clone_file(&self.0.join(name), to).inspect_err(|_| drop(fs::remove_file(to)));
        self.open(name).is_some() && copy().is_ok()
    }

    /// Moves `file`, which is at `draft` in the store, into the cache. It shares `shared_bytes`
    /// with the disk that it was cloned from, and those are not charged to the tenant again.
    pub fn insert(&self, file: &File, draft: &Path, name: &str, shared_bytes: u64) -> Result<()> {
        let _ =
            rustix::fs::fsetxattr(file, SHARED, &shared_bytes.to_le_bytes(), XattrFlags::empty());
        file.sync_all()
            .and_then(|()| fs::create_dir_all(&self.0))
            .and_then(|()| fs::rename(draft, self.0.join(name)))
            .context("cannot write to the cache")
    }

    /// Removes the entries that have not been used for this long.
    pub fn remove_unused_for(&self, time: Duration) {
        let age = |path: &Path| path.metadata().ok()?.modified().ok()?.elapsed().ok();
        let old = entries(&self.0).filter(|path| age(path).unwrap_or_default() >= time);
        old.for_each(|path| drop(fs::remove_file(path)));
    }

    pub fn trim(&self, max_bytes: u64) {
        trim(entries(&self.0), max_bytes, |path| {
            let mut bytes = [0; 8];
            rustix::fs::getxattr(path, SHARED, &mut bytes).map_or(0, |_| u64::from_le_bytes(bytes))
        });
    }
}

/// Evicts the least recently used files until `max_bytes` remain, but never the newest.
fn trim(files: impl Iterator<Item = PathBuf>, max_bytes: u64, shared_bytes: impl Fn(&Path) -> u64) {
    let mut files: Vec<_> = files.filter_map(|path| Some((path.metadata().ok()?, path))).collect();
    files.sort_by_key(|(found, _)| std::cmp::Reverse(found.modified().ok()));
    let mut bytes = 0;
    for (at, (found, path)) in files.into_iter().enumerate() {
        bytes += (found.blocks() * 512).saturating_sub(shared_bytes(&path)).max(MIN_BYTES);
        if bytes > max_bytes && at > 0 {
            let _ = fs::remove_file(path);
        }
    }
}

impl Store {
    pub fn cache(&self, tenant: &str) -> Cache {
        Cache(self.cache_dir().join(tenant))
    }

    /// Trims all tenants' caches together. Each disk counts in full here, since the disk that it
    /// shared blocks with may be gone.
    pub fn trim_caches(&self, max_bytes: u64) {
        trim(self.cached(), max_bytes, |_| 0);
    }

    pub fn clear_caches(&self) {
        self.cached().for_each(|path| drop(fs::remove_file(path)));
    }

    fn cached(&self) -> impl Iterator<Item = PathBuf> {
        entries(&self.cache_dir()).flat_map(|tenant| entries(&tenant))
    }

    /// The number in the path is the version of the cache's format.
    pub fn cache_dir(&self) -> PathBuf {
        self.state().store().join("cache/1")
    }
}

//! The builds' cache: uploads, layers, and the disk behind each step. Any of it may go at any time.
//!
//! Each tenant has its own, so that knowing a digest gives nobody another's image.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};

use crate::{Store, clone_file};

pub struct Cache(PathBuf);

impl Cache {
    pub fn open(&self, name: &str) -> Option<File> {
        let file = File::open(self.0.join(name)).ok()?;
        let _ = file.set_modified(SystemTime::now());
        Some(file)
    }

    /// Returns whether it made `to`.
    pub fn copy_out(&self, name: &str, to: &Path) -> bool {
        let copy = || clone_file(&self.0.join(name), to).inspect_err(|_| drop(fs::remove_file(to)));
        self.open(name).is_some() && copy().is_ok()
    }

    /// Moves `file`, which is at `draft` in the store, into the cache.
    pub fn keep(&self, file: &File, draft: &Path, name: &str) -> Result<()> {
        file.sync_all()
            .and_then(|()| fs::create_dir_all(&self.0))
            .and_then(|()| fs::rename(draft, self.0.join(name)))
            .context("cannot write to the cache")
    }
}

impl Store {
    pub fn cache(&self, tenant: &str) -> Cache {
        Cache(self.cache_dir().join(tenant))
    }

    /// Removes what was used longest ago, down to `max_bytes`, but never the newest. Disks share
    /// blocks, and each counts in full.
    pub fn trim_cache(&self, max_bytes: u64) {
        let list = |folder: PathBuf| {
            fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path())
        };
        let files = list(self.cache_dir()).flat_map(list);
        let mut files: Vec<_> =
            files.filter_map(|path| Some((path.metadata().ok()?, path))).collect();
        files.sort_by_key(|(found, _)| std::cmp::Reverse(found.modified().ok()));
        let mut bytes = 0;
        for (at, (found, path)) in files.into_iter().enumerate() {
            bytes += (found.blocks() * 512).max(4096);
            if bytes > max_bytes && at > 0 {
                let _ = fs::remove_file(path);
            }
        }
    }

    /// The number is the version of what it holds.
    fn cache_dir(&self) -> PathBuf {
        self.state().store().join("cache/1")
    }
}

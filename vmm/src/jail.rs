//! A jail's folder: all of the file system that one VMM sees.

use std::fs::{self, File};
use std::os::unix::fs::{chown, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kindling_snapfs::{clone_file, remove_tree};

use crate::Kind;

/// It is laid out as the jailer wants it, `JAILS/VMM/ID/root`. Dropping it removes it.
pub struct Jail {
    pub id: String,
    pub uid: u32,
    folder: PathBuf,
}

impl Jail {
    pub fn create(jails: &Path, kind: Kind, id: String, uid: u32) -> Result<Self> {
        let jail = Self { folder: jails.join(kind.name()).join(&id), id, uid };
        fs::create_dir_all(jail.root())
            .and_then(|()| chown(jail.root(), Some(uid), Some(uid)))
            .context("cannot make a jail")?;
        Ok(jail)
    }

    pub fn root(&self) -> PathBuf {
        self.folder.join("root")
    }

    pub fn open_root(&self) -> Result<File> {
        File::open(self.root()).context("cannot open the jail")
    }

    /// Gives the VMM a copy of its own.
    pub fn copy_in(&self, from: &Path, name: &str) -> Result<()> {
        Ok(fchown(clone_file(from, &self.root().join(name))?, Some(self.uid), Some(self.uid))?)
    }

    /// Lets the VMM read a file that others read too.
    pub fn link_in(&self, from: &Path, name: &str) -> Result<()> {
        fs::hard_link(from, self.root().join(name))
            .with_context(|| format!("cannot link {}", from.display()))
    }
}

impl Drop for Jail {
    fn drop(&mut self) {
        if let Err(error) = remove_tree(&self.folder) {
            tracing::warn!("{error:#}");
        }
    }
}

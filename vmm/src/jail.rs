//! A jail's directory: the root that one VMM sees, and beside it the daemon's files about the VM.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, chown, fchown};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use kindling_snapfs::{clone_file, remove_tree};

use crate::Kind;
use crate::rescue::rescue;

/// Names of the files beside a jail's root, which the VMM cannot reach. With them a VM needs
/// neither its template nor its original snapshot. Later daemons read them, so never change a name.
pub mod kept {
    /// The memory at the VM's last snapshot.
    pub const BASE: &str = "base";
    pub const MANIFEST: &str = "manifest.json";
    pub const MODULES: &str = "modules.ext4";
    pub const PARENT: &str = "parent";
    /// The page server holds this FIFO's writing end.
    pub const PAGING: &str = "paging.fifo";
    pub const WORKING_SET: &str = "working-set";
}

/// A jail, in the layout that the jailer expects: `JAILS/VMM/ID/root`. Dropping it removes it.
pub struct Jail {
    pub id: String,
    pub uid: u32,
    /// If set, dropping the jail does not remove it.
    pub is_released: bool,
    /// If set, dropping the jail saves its disks in this directory of snapshots.
    pub rescue_to: OnceLock<PathBuf>,
    folder: PathBuf,
}

impl Jail {
    pub fn create(jails: &Path, kind: Kind, id: String, uid: u32) -> Result<Self> {
        let jail = Self::at(jails, kind, id, uid);
        fs::create_dir_all(jail.root())
            .and_then(|()| chown(jail.root(), Some(uid), Some(uid)))
            .context("cannot make a jail")?;
        Ok(jail)
    }

    pub fn adopt(jails: &Path, kind: Kind, id: String) -> Result<Self> {
        let mut jail = Self::at(jails, kind, id, 0);
        jail.uid = jail.open_root()?.metadata()?.uid();
        Ok(jail)
    }

    fn at(jails: &Path, kind: Kind, id: String, uid: u32) -> Self {
        let folder = jails.join(kind.name()).join(&id);
        Self { folder, id, uid, is_released: false, rescue_to: OnceLock::new() }
    }

    pub fn root(&self) -> PathBuf {
        self.folder.join("root")
    }

    pub fn kept(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn open_root(&self) -> Result<File> {
        File::open(self.root()).context("cannot open the jail")
    }

    /// Copies a file into the jail, owned by the VMM's user.
    pub fn copy_in(&self, from: &Path, name: &str) -> Result<File> {
        let file = clone_file(from, &self.root().join(name))?;
        Ok(fchown(&file, Some(self.uid), Some(self.uid)).map(|()| file)?)
    }

    /// Creates an empty file in the jail, owned by the VMM's user.
    pub fn create_in(&self, name: &str) -> Result<()> {
        Ok(fchown(File::create_new(self.root().join(name))?, Some(self.uid), Some(self.uid))?)
    }

    /// Hard-links a shared, read-only file into the jail.
    pub fn link_in(&self, from: &Path, name: &str) -> Result<()> {
        link(from, &self.root().join(name))
    }

    pub fn keep_link(&self, from: &Path, name: &str) -> Result<()> {
        link(from, &self.kept(name))
    }
}

fn link(from: &Path, to: &Path) -> Result<()> {
    fs::hard_link(from, to).with_context(|| format!("cannot link {}", from.display()))
}

impl Drop for Jail {
    fn drop(&mut self) {
        let (manifest, snapshots) = (self.kept(kept::MANIFEST), self.rescue_to.get());
        // A jail whose disks cannot be saved is left to the next daemon.
        let save = || snapshots.map_or(Ok(()), |to| rescue(&self.folder, &manifest, to));
        if !self.is_released
            && let Err(error) = save().and_then(|()| remove_tree(&self.folder))
        {
            tracing::warn!("{error:#}");
        }
    }
}

//! The files that VMs are restored from. Sandboxes' snapshots are in `snapshots/ID`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kindling_wire::disks::VOLUME_DRIVES;

use crate::files::{entries, names_in};
use crate::{Store, TemplateFile};

/// A snapshot's files. All but the disk are read-only and in the same subvolume as the jails,
/// because a hard link cannot cross subvolumes, and clones share the page cache only through one
/// inode.
#[derive(Clone)]
pub struct Snapshot {
    pub disk: PathBuf,
    pub manifest: PathBuf,
    /// The file does not exist if the guest was booted for its sandbox.
    pub working_set: PathBuf,
    /// The file does not exist if `vm_state` holds the memory.
    pub memory: PathBuf,
    /// The file does not exist if the guest has no disk of kernel modules.
    pub modules: PathBuf,
    pub vm_state: PathBuf,
    /// The guest's drives for volumes. The file of one that is not in use does not exist.
    pub volumes: Vec<PathBuf>,
    /// Exists only if the snapshot came from an artifact: see [`crate::pages::download`].
    pub download: PathBuf,
}

impl Snapshot {
    pub fn in_folder(folder: &Path) -> Self {
        let path = |file: TemplateFile| folder.join(file.name());
        Self {
            disk: path(TemplateFile::Disk),
            manifest: path(TemplateFile::Manifest),
            working_set: path(TemplateFile::WorkingSet),
            memory: path(TemplateFile::Memory),
            modules: path(TemplateFile::Modules),
            vm_state: path(TemplateFile::VmState),
            volumes: (0..VOLUME_DRIVES).map(|drive| folder.join(volume_file(drive))).collect(),
            download: folder.join("download"),
        }
    }
}

/// The name of a drive's file, in a snapshot and in a jail.
pub fn volume_file(drive: u8) -> String {
    format!("volume-{drive}.ext4")
}

impl Store {
    pub fn snapshot_dir(&self, id: &str) -> PathBuf {
        self.snapshots_dir().join(id)
    }

    pub fn snapshot_ids(&self) -> Result<Vec<String>> {
        names_in(&self.snapshots_dir())
    }

    /// Returns once the snapshot would survive a crash of the host.
    pub fn sync_snapshot(&self, id: &str) -> Result<()> {
        let folder = self.snapshot_dir(id);
        let mut paths = entries(&folder).chain([folder.clone(), self.snapshots_dir()]);
        paths.try_for_each(|path| File::open(path)?.sync_all()).context("cannot sync the snapshot")
    }

    pub fn make_snapshot_dir(&self, id: &str) -> Result<()> {
        fs::create_dir(self.snapshot_dir(id)).context("cannot write to the store")
    }
}

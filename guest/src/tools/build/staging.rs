//! A private directory in memory, under which a tool mounts the guest's extra disks.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kindling_archive::Root;
use kindling_wire::build::Drive;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount_change, unmount};

use crate::{boot, disks, sys, system};

/// Under `/dev`, so that nothing is added to the disk that is being built.
const FOLDER: &str = "/dev/.kindling-build";

/// The staging directory. Dropping it unmounts it, and leaves only the bind mounts made from it.
pub struct Staging {
    drives: Vec<File>,
}

impl Staging {
    pub fn new() -> Result<Self> {
        system::mount_at(FOLDER, "tmpfs", MountFlags::empty(), c"mode=700")?;
        mount_change(FOLDER, MountPropagationFlags::PRIVATE)?;
        Ok(Self { drives: Vec::new() })
    }

    pub fn memory(&self) -> &'static Path {
        Path::new(FOLDER)
    }

    /// Mounts the drive if needed, and returns its root.
    pub fn drive(&mut self, drive: Drive) -> Result<PathBuf> {
        let name = format!("vd{}", char::from(b'b' + drive));
        let root = self.memory().join(&name);
        if !root.exists() {
            disks::mount_and_grow(&boot::find_device(&name)?, &root)
                .context("cannot use a cached disk, which --no-cache replaces")?;
            // `lost+found` is not one of a stage's files. Removing it is safe, as the drive is a
            // private copy.
            let _ = fs::remove_dir(root.join("lost+found"));
            self.drives.push(File::open(&root)?);
        }
        Ok(root)
    }

    /// Unmounts the directory, and returns the root of each drive, which stays open.
    pub fn unmount_keeping_drives(mut self) -> Vec<File> {
        std::mem::take(&mut self.drives)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = unmount(FOLDER, UnmountFlags::DETACH);
        let _ = fs::remove_dir(FOLDER);
    }
}

/// Resolves `path`, following every symlink as if `root` were `/`.
pub fn resolve(root: &Path, path: &Path) -> std::io::Result<PathBuf> {
    let found = Root::open(root)?.resolve(path)?;
    fs::read_link(sys::fd_path(&found))
}

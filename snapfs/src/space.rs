//! Measures the store's disk usage, reclaims space, and grows the store.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{StateDir, Store, run_tool, volume};

impl Store {
    /// Frees the space of deleted files. btrfs frees it only at a commit, and an image returns it
    /// to the host only when trimmed.
    pub fn reclaim(&self) -> Result<()> {
        let root = self.state().store();
        rustix::fs::syncfs(File::open(&root)?).context("cannot sync the store")?;
        if self.state().store_image().exists() {
            // Some file systems cannot punch holes in an image.
            let _ = run_tool(Command::new("fstrim").arg(root));
        }
        Ok(())
    }
}

impl StateDir {
    /// The size of the file system that holds the store.
    pub fn size_bytes(&self) -> Result<u64> {
        let stats = rustix::fs::statvfs(self.store()).context("cannot read the store's size")?;
        Ok(stats.f_blocks * stats.f_frsize)
    }

    /// Free bytes on the file system that holds the store's image, if the store is an image.
    pub fn free_bytes_under_image(&self) -> Result<Option<u64>> {
        self.store_image().exists().then(|| volume::free_bytes(self.path())).transpose()
    }

    /// Grows the store's image. A daemon and its VMs may be using it meanwhile.
    pub fn grow(&self, size_bytes: u64) -> Result<()> {
        let (path, store) = (self.store_image(), self.store());
        ensure!(
            path.exists(),
            "{} is not an image, but part of the host's own file system; grow that",
            store.display()
        );
        let image = File::options().write(true).open(&path).context("cannot open the image")?;
        let (found, gib) = (image.metadata()?, |bytes| bytes as f64 / f64::from(1 << 30));
        ensure!(size_bytes >= found.len(), "the store has {:.1} GiB already", gib(found.len()));
        // btrfs copes with being full, but not with a failed write to its device.
        let most = found.blocks() * 512 + volume::free_bytes(self.path())?;
        ensure!(size_bytes <= most, "the disk under the image has room for {:.1} GiB", gib(most));
        if self.is_unmounted() {
            let _lock = self.lock()?;
            volume::mount_image(&self.store_image(), &self.store())?;
        }
        image.set_len(size_bytes).and_then(|()| image.sync_all()).context("cannot grow it")?;
        let mut find = Command::new("findmnt");
        let device = run_tool(find.args(["-nfo", "SOURCE", "--mountpoint"]).arg(&store))?;
        let device = String::from_utf8_lossy(&device);
        run_tool(Command::new("losetup").args(["--set-capacity", device.trim()]))?;
        run_tool(Command::new("btrfs").args(["filesystem", "resize", "max"]).arg(store)).map(drop)
    }
}

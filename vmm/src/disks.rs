//! The files of a running VM's writable disks. All but [`Vm::announce_volume`] block.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kindling_snapfs::extents::punch_hole;
use kindling_snapfs::{Snapshot, clone_file, clone_into, open_regular_file, volume_file};
use kindling_wire::disks::{BLOCK_BYTES, Disk, VOLUME_DRIVES};

use crate::jail::kept;
use crate::{Kind, Vm, firecracker, names, qemu};

impl Vm {
    /// Copies a disk as it is now.
    pub fn export_disk(&self, disk: Disk, to: &Path) -> Result<()> {
        clone_file(&self.disk_path(disk), to).map(drop)
    }

    /// Copies the root disk, and each volume.
    pub fn export_disks(&self, to: &Snapshot) -> Result<()> {
        self.export_disk(Disk::Root, &to.disk)?;
        let volumes = (0..).map(Disk::Volume).zip(&to.volumes);
        volumes
            .filter(|(disk, _)| self.disk_usage(*disk).is_some())
            .try_for_each(|(disk, to)| self.export_disk(disk, to))
    }

    /// Puts a copy of `image`, lengthened to `bytes`, on an empty drive.
    pub fn insert_volume(&self, drive: u8, image: &Path, bytes: u64) -> Result<()> {
        // QEMU cannot open another file, so the copy goes into the one that it has.
        let insert = || {
            let file = self.open_disk(Disk::Volume(drive))?;
            ensure!(file.metadata()?.len() == 0, "the drive is in use");
            clone_into(&open_regular_file(image)?, &file)?;
            Ok(file.set_len(bytes)?)
        };
        insert().context("cannot attach the volume")
    }

    /// Has the VMM tell the guest of the size that [`Self::insert_volume`] has given a drive.
    pub async fn announce_volume(&self, drive: u8, bytes: u64) -> Result<()> {
        let (root, name) = (&self.root, volume_file(drive));
        let announce = async {
            match self.kind {
                Kind::Firecracker => firecracker::reopen_drive(root, &name, self.disk_limits).await,
                Kind::Qemu => qemu::resize_drive(root, &name, bytes).await,
            }
        };
        self.with_long_timeout(announce).await.context("cannot attach the volume")
    }

    /// The bytes that a disk takes in the store, and when it last changed. `None` for an empty
    /// drive.
    pub fn disk_usage(&self, disk: Disk) -> Option<(u64, i64)> {
        let found = self.disk_path(disk).symlink_metadata().ok().filter(|it| it.len() > 0)?;
        Some((found.blocks() * 512, found.mtime()))
    }

    /// Frees runs of blocks that the guest does not use. A guest that lies harms only its own disk.
    pub fn free_blocks(&self, disk: Disk, runs: &[(u32, u32)]) -> Result<()> {
        let file = self.open_disk(disk)?;
        let (len, bytes) = (file.metadata()?.len(), |blocks: u32| u64::from(blocks) * BLOCK_BYTES);
        let ranges =
            runs.iter().map(|(first, count)| bytes(*first)..len.min(bytes(*first) + bytes(*count)));
        Ok(ranges
            .filter(|range| !range.is_empty())
            .try_for_each(|range| punch_hole(&file, range))?)
    }

    /// Returns once the disks would survive a crash of the host, even if the guest syncs nothing.
    pub fn sync_disks(&self) -> Result<()> {
        let volumes = (0..VOLUME_DRIVES).map(Disk::Volume);
        let mut used = volumes.chain([Disk::Root]).filter(|disk| self.disk_usage(*disk).is_some());
        used.try_for_each(|disk| open_regular_file(&self.disk_path(disk))?.sync_all())?;
        Ok(self.root.sync_all()?)
    }

    /// Records, for the next daemon, a snapshot that must stay for as long as this VM runs.
    pub fn set_parent(&self, snapshot: &str) -> Result<()> {
        Ok(fs::write(self.jail.kept(kept::PARENT), snapshot)?)
    }

    pub fn parent(&self) -> Option<String> {
        fs::read_to_string(self.jail.kept(kept::PARENT)).ok()
    }

    fn disk_path(&self, disk: Disk) -> PathBuf {
        match disk {
            Disk::Root => self.jail.root().join(names::DISK),
            Disk::Volume(drive) => self.jail.root().join(volume_file(drive)),
        }
    }

    /// The path is checked before it is opened for writing, as the VMM could have replaced it.
    fn open_disk(&self, disk: Disk) -> Result<File> {
        let file = open_regular_file(&self.disk_path(disk))?;
        ensure!(file.metadata()?.uid() == self.jail.uid, "the disk has been replaced");
        Ok(File::options().write(true).open(format!("/proc/self/fd/{}", file.as_raw_fd()))?)
    }
}

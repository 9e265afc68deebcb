//! Mounts, grows and freezes the guest's writable ext4 disks.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use kindling_wire::REPAIR_FOLDER;
use kindling_wire::disks::BLOCK_BYTES;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::sys;

const EXT4_IOC_RESIZE_FS: libc::c_ulong = 0x4008_6610;
const FIFREEZE: libc::c_ulong = 0xc004_5877;
const FITHAW: libc::c_ulong = 0xc004_5878;

/// Like [`mount_and_grow`], which fails once ext4 has recorded an error. After a failure, this
/// repairs the disk and retries, if the host has supplied `e2fsck`.
pub fn mount_or_repair(device: &Path, at: &Path) -> Result<()> {
    let tools = Path::new(REPAIR_FOLDER);
    let mounted = match mount_and_grow(device, at) {
        Err(error) if tools.exists() => {
            let _ = unmount(at, UnmountFlags::empty());
            let mut e2fsck = Command::new(tools.join("loader"));
            e2fsck
                .arg("--library-path")
                .arg(tools)
                .arg(tools.join("e2fsck"))
                .arg("-fy")
                .arg(device);
            // The output is captured, since it could fill the console.
            let status = e2fsck.output().context("cannot run e2fsck")?.status;
            mount_and_grow(device, at)
                .with_context(|| format!("{error:#}; e2fsck did not repair it ({status})"))
        }
        mounted => mounted,
    };
    // Files in the initramfs use the guest's memory.
    let _ = fs::remove_dir_all(tools);
    mounted
}

/// Mounts a disk and grows its file system to fill the device. The host enlarges a disk only by
/// extending its file, and never reads the contents.
pub fn mount_and_grow(device: &Path, at: &Path) -> Result<()> {
    mount_at(device, at, MountFlags::empty())?;
    grow(&File::open(at)?, length(device)?)
}

pub fn mount_at(device: &Path, at: &Path, flags: MountFlags) -> Result<()> {
    fs::create_dir_all(at)?;
    // The inode tables are holes, which read as zeros already.
    mount(device, at, "ext4", MountFlags::NOATIME | flags, c"noinit_itable")
        .context("cannot mount it")
}

pub fn length(device: &Path) -> Result<u64> {
    Ok(File::open(device)?.seek(SeekFrom::End(0))?)
}

/// From the low half of the superblock's count of blocks, so it is too small from 16 TiB on.
pub fn file_system_length(device: &Path) -> Result<u64> {
    const BLOCK_COUNT_AT: u64 = 1024 + 4;
    let mut blocks = [0; 4];
    File::open(device)?.read_exact_at(&mut blocks, BLOCK_COUNT_AT)?;
    Ok(u64::from(u32::from_le_bytes(blocks)) * BLOCK_BYTES)
}

pub fn grow(root: &File, bytes: u64) -> Result<()> {
    let mut blocks = bytes / rustix::fs::fstatvfs(root)?.f_bsize;
    // SAFETY: the call takes the new count of blocks.
    unsafe { sys::ioctl(root.as_fd(), EXT4_IOC_RESIZE_FS, &mut blocks) }.context("cannot grow it")
}

/// A file system that is clean on its disk, and whose writers wait until this is dropped.
pub struct Frozen(File);

impl Frozen {
    /// Fails if it is frozen already.
    pub fn new(root: &File) -> io::Result<Self> {
        let root = root.try_clone()?;
        // SAFETY: the call ignores its argument.
        unsafe { sys::ioctl(root.as_fd(), FIFREEZE, &mut 0) }.map(|()| Self(root))
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        // SAFETY: the call ignores its argument.
        let _ = unsafe { sys::ioctl(self.0.as_fd(), FITHAW, &mut 0) };
    }
}

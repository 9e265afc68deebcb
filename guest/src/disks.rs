//! Mounts the guest's writable ext4 disks.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use kindling_wire::REPAIR_FOLDER;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::sys;

const EXT4_IOC_RESIZE_FS: libc::c_ulong = 0x4008_6610;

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
    fs::create_dir_all(at)?;
    // The inode tables are holes, which read as zeros already.
    mount(device, at, "ext4", MountFlags::NOATIME, c"noinit_itable").context("cannot mount it")?;
    let (folder, len) = (File::open(at)?, File::open(device)?.seek(SeekFrom::End(0))?);
    let mut blocks = len / rustix::fs::fstatvfs(&folder)?.f_bsize;
    // SAFETY: the call takes the new count of blocks.
    unsafe { sys::ioctl(folder.as_fd(), EXT4_IOC_RESIZE_FS, &mut blocks) }.context("cannot grow it")
}

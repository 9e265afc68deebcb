//! Mounts the guest's writable ext4 disks.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount};

use crate::sys;

const EXT4_IOC_RESIZE_FS: libc::c_ulong = 0x4008_6610;

/// The host enlarges a disk by lengthening its file, whose contents it never reads.
pub fn mount_and_grow(device: &Path, at: &Path) -> Result<()> {
    fs::create_dir_all(at)?;
    // The inode tables are holes, which read as zeros already.
    mount(device, at, "ext4", MountFlags::NOATIME, c"noinit_itable").context("cannot mount it")?;
    let (folder, len) = (File::open(at)?, File::open(device)?.seek(SeekFrom::End(0))?);
    let mut blocks = len / rustix::fs::fstatvfs(&folder)?.f_bsize;
    // SAFETY: the call takes the new count of blocks.
    unsafe { sys::ioctl(folder.as_fd(), EXT4_IOC_RESIZE_FS, &mut blocks) }.context("cannot grow it")
}

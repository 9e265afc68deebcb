//! How much data btrfs has accepted and not yet written. Its free space does not count that data.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

/// The kernel's `btrfs_ioctl_fs_info_args`. Bytes 16 to 32 are the file system's UUID.
type FsInfo = [u8; 1024];

const BTRFS_IOC_FS_INFO: Opcode = opcode::read::<FsInfo>(0x94, 31);

/// The amount of pending data. Always zero on a file system other than btrfs.
pub struct PendingWrites(Option<PathBuf>);

impl PendingWrites {
    pub fn of(path: &Path) -> Self {
        let counter = |uuid| format!("/sys/fs/btrfs/{uuid}/allocation/data/bytes_may_use").into();
        Self(btrfs_uuid(path).map(counter))
    }

    pub fn bytes(&self) -> u64 {
        let text = self.0.as_ref().and_then(|path| fs::read_to_string(path).ok());
        text.and_then(|text| text.trim().parse().ok()).unwrap_or(0)
    }
}

fn btrfs_uuid(path: &Path) -> Option<String> {
    let (directory, mut info) = (File::open(path).ok()?, [0; size_of::<FsInfo>()]);
    // SAFETY: the kernel reads and writes exactly one `FsInfo`, for which any bytes are valid.
    unsafe { ioctl(&directory, Updater::<BTRFS_IOC_FS_INFO, FsInfo>::new(&mut info)) }.ok()?;
    Some([16..20, 20..22, 22..24, 24..26, 26..32].map(|part| hex::encode(&info[part])).join("-"))
}

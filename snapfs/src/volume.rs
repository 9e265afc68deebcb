//! The file system under the store: the host's own btrfs, or a btrfs image on a loop device.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::run_tool;

const BTRFS_MAGIC: u32 = 0x9123_683e;
const MAX_DEFAULT_IMAGE_BYTES: u64 = 1 << 40;

pub fn is_btrfs(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|stats| stats.f_type as u32 == BTRFS_MAGIC)
}

pub fn free_bytes(path: &Path) -> Result<u64> {
    let stats = rustix::fs::statvfs(path)
        .with_context(|| format!("cannot read the free space of {}", path.display()))?;
    Ok(stats.f_bavail * stats.f_frsize)
}

/// Creates a sparse image and mounts it. On failure no image is left.
///
/// By default the image is smaller than the host's free space, since btrfs copes with being full,
/// but not with a failed write to its device.
pub fn create_image(image: &Path, mount_point: &Path, size_bytes: Option<u64>) -> Result<()> {
    let default =
        (free_bytes(image.parent().unwrap_or(image))? / 5 * 4).min(MAX_DEFAULT_IMAGE_BYTES);
    let draft = image.with_extension("new");
    let create = || {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft);
        file?.set_len(size_bytes.unwrap_or(default) & !0xf_ffff)?;
        run_tool(Command::new("mkfs.btrfs").args(["--quiet", "--metadata=single"]).arg(&draft))?;
        fs::rename(&draft, image)?;
        mount_image(image, mount_point)
    };
    create().inspect_err(|_| drop((fs::remove_file(&draft), fs::remove_file(image))))
}

pub fn mount_image(image: &Path, mount_point: &Path) -> Result<()> {
    let mut mount = Command::new("mount");
    mount.args(["-t", "btrfs", "-o", "loop,noatime,discard=async"]);
    run_tool(mount.arg(image).arg(mount_point)).map(drop).context("cannot mount the store's image")
}

pub fn is_mounted(mount_point: &Path) -> bool {
    let device = |path: &Path| rustix::fs::stat(path).map(|stat| stat.st_dev).ok();
    device(mount_point).is_some_and(|own| Some(own) != mount_point.parent().and_then(device))
}

//! From the initramfs to a usable system. It runs once, before a template's snapshot is taken.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kindling_wire::DISK_FOLDER;
use kindling_wire::net::GATEWAY_ADDRESS;
use rustix::mount::{MountFlags, mount_move};
use rustix::process::{chdir, chroot};

use crate::trust::Authority;
use crate::{devices, disks, modules, name_files, network, profile, system};

/// Prepares the system, and returns the gateway's CA. A guest that only copies files onto its disk
/// gets no CA. Such a guest stays in the initramfs, so that it adds no files of its own to the
/// disk.
pub fn prepare() -> Result<Option<Authority>> {
    load_drivers()?;
    disks::mount_or_repair(&find_device("vda")?, Path::new(DISK_FOLDER))
        .context("cannot use the root disk")?;
    let authority = Authority::read();
    match authority {
        Some(_) => switch_root()?,
        None => fs::create_dir("/etc")?,
    }
    system::prepare()?;
    if let Some(authority) = &authority {
        // An image may have anything at these paths, so a failure here only prints a warning.
        let outcomes = [
            ("some clients will not trust the gateway", authority.install()),
            ("login shells will lose variables", profile::install()),
            ("kernel modules will not load", modules::mount()),
            ("some devices are not set up", devices::prepare()),
        ];
        for (consequence, outcome) in outcomes {
            if let Err(error) = outcome {
                eprintln!("{consequence}: {error:#}");
            }
        }
    }
    name_files::prepare();
    network::bring_up().context("cannot set up the network")?;
    name_files::replace_file("/etc/resolv.conf", &format!("nameserver {GATEWAY_ADDRESS}\n"))?;
    Ok(authority)
}

pub fn load_drivers() -> Result<()> {
    system::mount_at("/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")?;
    modules::load_drivers()
}

/// Waits for a device that the kernel probes in the background.
pub fn find_device(prefix: &str) -> Result<PathBuf> {
    for _ in 0..3000 {
        let mut entries = fs::read_dir("/dev")?.flatten();
        if let Some(entry) = entries.find(|e| e.file_name().to_string_lossy().starts_with(prefix)) {
            return Ok(entry.path());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    bail!("the kernel found no /dev/{prefix}; does it have the virtio drivers?")
}

fn switch_root() -> Result<()> {
    chdir(DISK_FOLDER)?;
    ["dev", "etc"].into_iter().try_for_each(fs::create_dir_all)?;
    mount_move("/dev", "dev")?;
    mount_move(".", "/")?;
    chroot(".")?;
    Ok(chdir("/")?)
}

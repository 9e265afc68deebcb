//! The volumes that the host has put on the guest's last drives.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kindling_wire::disks::{Mount, VOLUME_DRIVES};
use rustix::mount::{MountFlags, mount_remount};

use crate::disks::{self, Frozen};

/// The kernel learns of a drive's new size from an interrupt, and sends no event that PID 1 can
/// wait for.
const SIZE_POLL: Duration = Duration::from_micros(200);
const MAX_SIZE_POLLS: usize = 50_000;

#[derive(Default)]
pub struct Volumes {
    /// The roots of the writable ones, by drive. They stay open, so no command can unmount them.
    writable: BTreeMap<u8, File>,
    frozen: Vec<Frozen>,
}

impl Volumes {
    pub fn mount(&mut self, mount: &Mount) -> Result<()> {
        self.try_mount(mount).with_context(|| format!("cannot mount a volume at {:?}", mount.path))
    }

    fn try_mount(&mut self, mount: &Mount) -> Result<()> {
        let (device, at) = (device(mount.drive), Path::new(&mount.path));
        await_length(&device, mount.bytes)?;
        let access = if mount.is_read_only { MountFlags::RDONLY } else { MountFlags::empty() };
        disks::mount_at(&device, at, access)?;
        if !mount.is_read_only {
            let root = File::open(at)?;
            // A resize to the same size is slow too. A file system with errors cannot grow, and its
            // files are still wanted.
            if disks::file_system_length(&device)? < mount.bytes
                && let Err(error) = disks::grow(&root, mount.bytes)
            {
                eprintln!("the volume at {at:?} keeps its size: {error:#}");
            }
            self.writable.insert(mount.drive, root);
        }
        if mount.protects_root {
            mount_remount("/", MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
        Ok(())
    }

    pub fn root_of(&self, drive: u8) -> Option<&File> {
        self.writable.get(&drive)
    }

    pub fn freeze(&mut self) {
        self.frozen.extend(self.writable.values().flat_map(Frozen::new));
    }

    pub fn thaw(&mut self) {
        self.frozen.clear();
    }
}

/// The volumes' drives follow the root disk, and the disk of modules if the guest has one.
fn device(drive: u8) -> PathBuf {
    let path = |index| PathBuf::from(format!("/dev/vd{}", char::from(b'a' + index)));
    let has_modules = path(1 + VOLUME_DRIVES).exists();
    path(1 + u8::from(has_modules) + drive)
}

fn await_length(device: &Path, bytes: u64) -> Result<()> {
    for _ in 0..MAX_SIZE_POLLS {
        if disks::length(device)? == bytes {
            return Ok(());
        }
        std::thread::sleep(SIZE_POLL);
    }
    bail!("its drive did not get its size")
}

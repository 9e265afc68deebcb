//! From the initramfs to a usable system. It runs once, before a template's snapshot is taken.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kindling_wire::DISK_FOLDER;
use kindling_wire::net::GATEWAY_ADDRESS;
use rustix::mount::{MountFlags, mount, mount_move};
use rustix::process::{Resource, Rlimit, chdir, chroot, setrlimit};

use crate::{claim, network, sys, trust};

const SPECIAL: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

pub fn prepare() -> Result<()> {
    mount_at("/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")?;
    load_modules()?;
    mount_disk()?;
    // A guest that is to unpack an image is given no CA. It leaves the disk to the image alone.
    match trust::Authority::read() {
        Some(authority) => {
            switch_root()?;
            if let Err(error) = authority.install() {
                eprintln!("some clients will not trust the gateway: {error:#}");
            }
        }
        None => fs::create_dir("/etc")?,
    }
    mount_at("/proc", "proc", SPECIAL, c"")?;
    mount_at("/sys", "sysfs", SPECIAL, c"")?;
    mount_at("/sys/fs/cgroup", "cgroup2", SPECIAL, c"")?;
    mount_at("/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount_at("/dev/shm", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=1777")?;
    mount_at("/run/lock", "tmpfs", SPECIAL, c"mode=1777")?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(1 << 20) })?;
    // Otherwise no mapping may exceed the guest's memory, and Chromium reserves more than that.
    fs::write("/proc/sys/vm/overcommit_memory", "1")?;
    // Each of the host's watches takes one.
    let _ = fs::write("/proc/sys/fs/inotify/max_user_instances", "1024");
    network::bring_up().context("cannot set up the network")?;
    claim::replace_file("/etc/resolv.conf", &format!("nameserver {GATEWAY_ADDRESS}\n"))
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

/// The host names the modules so that their order is the order to load them in.
fn load_modules() -> Result<()> {
    let mut modules: Vec<_> = fs::read_dir("/modules")?.flatten().map(|e| e.path()).collect();
    modules.sort();
    for module in modules {
        rustix::system::finit_module(File::open(&module)?, c"", 0)
            .with_context(|| format!("cannot load {}", module.display()))?;
        fs::remove_file(module)?;
    }
    Ok(())
}

fn mount_disk() -> Result<()> {
    const EXT4_IOC_RESIZE_FS: libc::c_ulong = 0x4008_6610;
    let disk = find_device("vda")?;
    fs::create_dir(DISK_FOLDER)?;
    // The inode tables are holes, which read as zeros already.
    mount(&disk, DISK_FOLDER, "ext4", MountFlags::NOATIME, c"noinit_itable")
        .context("cannot mount the root disk")?;
    // The host gives a template more disk by lengthening its file, whose contents it never reads.
    let (folder, len) = (File::open(DISK_FOLDER)?, File::open(disk)?.seek(SeekFrom::End(0))?);
    let mut blocks = len / rustix::fs::fstatvfs(&folder)?.f_bsize;
    // SAFETY: the call takes the new count of blocks.
    unsafe { sys::ioctl(folder.as_fd(), EXT4_IOC_RESIZE_FS, &mut blocks) }
        .context("cannot grow the root disk")
}

fn switch_root() -> Result<()> {
    chdir(DISK_FOLDER)?;
    ["dev", "etc"].into_iter().try_for_each(fs::create_dir_all)?;
    mount_move("/dev", "dev")?;
    mount_move(".", "/")?;
    chroot(".")?;
    Ok(chdir("/")?)
}

fn mount_at(path: &str, kind: &str, flags: MountFlags, options: &std::ffi::CStr) -> Result<()> {
    fs::create_dir_all(Path::new(path))?;
    mount(kind, path, kind, flags, options).with_context(|| format!("cannot mount {path}"))
}

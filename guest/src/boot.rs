//! From the initramfs to a usable system. It runs once, before a template's snapshot is taken.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kindling_wire::net::GATEWAY_ADDRESS;
use rustix::mount::{MountFlags, mount, mount_move};
use rustix::process::{Resource, Rlimit, chdir, chroot, setrlimit};

use crate::{claim, network, trust};

const SPECIAL: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

pub fn prepare() -> Result<()> {
    mount_at("/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")?;
    load_modules()?;
    let authority = trust::Authority::read()?;
    switch_root()?;
    authority.install()?;
    mount_at("/proc", "proc", SPECIAL, c"")?;
    mount_at("/sys", "sysfs", SPECIAL, c"")?;
    mount_at("/sys/fs/cgroup", "cgroup2", SPECIAL, c"")?;
    mount_at("/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount_at("/dev/shm", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=1777")?;
    mount_at("/run", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?;
    mount_at("/run/lock", "tmpfs", SPECIAL, c"mode=1777")?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(1 << 20) })?;
    // Otherwise no mapping may exceed the guest's memory, and Chromium reserves more than that.
    fs::write("/proc/sys/vm/overcommit_memory", "1")?;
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

fn switch_root() -> Result<()> {
    let disk = find_device("vda")?;
    fs::create_dir("/disk")?;
    // The inode tables are holes, which read as zeros already.
    mount(&disk, "/disk", "ext4", MountFlags::NOATIME, c"noinit_itable")
        .context("cannot mount the root disk")?;
    fs::create_dir_all("/disk/dev")?;
    fs::create_dir_all("/disk/etc")?;
    mount_move("/dev", "/disk/dev")?;
    chdir("/disk")?;
    mount_move(".", "/")?;
    chroot(".")?;
    Ok(chdir("/")?)
}

fn mount_at(path: &str, kind: &str, flags: MountFlags, options: &std::ffi::CStr) -> Result<()> {
    fs::create_dir_all(Path::new(path))?;
    mount(kind, path, kind, flags, options).with_context(|| format!("cannot mount {path}"))
}

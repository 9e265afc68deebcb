//! The mounts, links and kernel settings that systemd gives a Debian machine.

use std::ffi::CStr;
use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{Resource, Rlimit, setrlimit};

const NO_DEVICES: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const SPECIAL: MountFlags = NO_DEVICES.union(MountFlags::NOEXEC);

type Mount = (&'static str, &'static str, MountFlags, &'static CStr);

/// `/run` and `/tmp` stay on the disk, so that what an image put there is kept.
const MOUNTS: [Mount; 6] = [
    ("/proc", "proc", SPECIAL, c""),
    ("/sys", "sysfs", SPECIAL, c""),
    ("/sys/fs/cgroup", "cgroup2", SPECIAL, c"nsdelegate"),
    ("/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666"),
    ("/dev/shm", "tmpfs", NO_DEVICES, c"mode=1777"),
    ("/run/lock", "tmpfs", SPECIAL, c"mode=1777"),
];

/// A custom kernel may lack any of these.
const OPTIONAL_MOUNTS: [Mount; 7] = [
    ("/dev/hugepages", "hugetlbfs", NO_DEVICES, c""),
    ("/dev/mqueue", "mqueue", SPECIAL, c""),
    ("/sys/fs/bpf", "bpf", SPECIAL, c"mode=700"),
    ("/sys/fs/fuse/connections", "fusectl", SPECIAL, c""),
    ("/sys/kernel/debug", "debugfs", SPECIAL, c""),
    ("/sys/kernel/security", "securityfs", SPECIAL, c""),
    ("/sys/kernel/tracing", "tracefs", SPECIAL, c""),
];

/// Each symlink is created only if its path is free and its directory exists.
const LINKS: [(&str, &str); 8] = [
    ("/dev/core", "/proc/kcore"),
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/etc/mtab", "../proc/self/mounts"),
    ("/var/lock", "/run/lock"),
    ("/var/run", "/run"),
];

/// The sysctls in which a booted Debian 13 differs from its kernel's defaults.
const DEBIAN_SETTINGS: [(&str, &str); 12] = [
    ("fs/file-max", "9223372036854775807"),
    ("fs/nr_open", "1073741816"),
    ("fs/protected_fifos", "1"),
    ("fs/protected_regular", "2"),
    ("kernel/core_uses_pid", "1"),
    ("kernel/pid_max", "4194304"),
    ("net/ipv4/conf/default/accept_source_route", "0"),
    ("net/ipv4/conf/default/promote_secondaries", "1"),
    ("net/ipv4/conf/default/rp_filter", "2"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    ("net/unix/max_dgram_qlen", "512"),
    ("vm/max_map_count", "1048576"),
];

/// The sysctls that developer tools need higher than Debian sets them.
const DEVELOPER_SETTINGS: [(&str, &str); 3] = [
    // Each watch that the host requests uses one instance.
    ("fs/inotify/max_user_instances", "1024"),
    // Editors and bundlers watch every directory of a project, and the default scales with memory.
    ("fs/inotify/max_user_watches", "1048576"),
    // Otherwise no mapping may exceed the guest's memory, and Chromium reserves more than that.
    ("vm/overcommit_memory", "1"),
];

pub fn prepare() -> Result<()> {
    for (path, kind, flags, options) in MOUNTS {
        mount_at(path, kind, flags, options)?;
    }
    for (path, kind, flags, options) in OPTIONAL_MOUNTS {
        let _ = mount_at(path, kind, flags, options);
    }
    // Container runtimes need this for volumes with mount propagation.
    mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)
        .context("cannot share the mounts")?;
    for (path, target) in LINKS {
        let _ = symlink(target, path);
    }
    for (name, value) in DEBIAN_SETTINGS.into_iter().chain(DEVELOPER_SETTINGS) {
        let _ = fs::write(format!("/proc/sys/{name}"), value);
    }
    Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(1 << 20) })?)
}

pub fn mount_at(path: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    fs::create_dir_all(path)?;
    mount(kind, path, kind, flags, options).with_context(|| format!("cannot mount {path}"))
}

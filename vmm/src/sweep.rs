//! Clears away the VMs of a daemon that did not stop cleanly.

use std::collections::HashSet;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use kindling_snapfs::remove_tree;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::Kind;
use crate::cgroup::Cgroup;
use crate::process::is_readable;

const EXIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Ends every VMM that lives in `jails`, and removes their cgroups and folders.
pub fn sweep(jails: &Path) -> Result<()> {
    let roots: HashSet<_> = [Kind::Firecracker, Kind::Qemu]
        .iter()
        .flat_map(|kind| entries(&jails.join(kind.name())))
        .filter_map(|jail| inode(&jail.join("root")))
        .collect();
    let vmms: Vec<_> = entries(Path::new("/proc")).filter_map(|p| as_vmm(&p, &roots)).collect();
    for vmm in &vmms {
        let _ = pidfd_send_signal(vmm, Signal::KILL);
    }
    for vmm in &vmms {
        ensure!(is_readable(vmm.as_fd(), EXIT_TIMEOUT), "a VMM of the last daemon does not end");
    }
    Cgroup::remove_recorded(jails);
    remove_tree(jails)?;
    Ok(fs::create_dir(jails)?)
}

/// A VMM works in its jail from its first instruction, and is the first process of its namespace.
/// No pid is recorded, so none can be stale, and an operator's shell in a jail is spared.
fn as_vmm(process: &Path, roots: &HashSet<(u64, u64)>) -> Option<OwnedFd> {
    let pid = Pid::from_raw(process.file_name()?.to_str()?.parse().ok()?)?;
    let pidfd = pidfd_open(pid, PidfdFlags::empty()).ok()?;
    roots.get(&inode(&process.join("cwd"))?)?;
    let status = fs::read_to_string(process.join("status")).ok()?;
    let pids = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?;
    pids.ends_with("\t1").then_some(pidfd)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn inode(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

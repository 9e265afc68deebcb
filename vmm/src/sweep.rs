//! Finds the VMs that earlier daemons left, and removes the unwanted ones.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use kindling_snapfs::{entries, remove_tree};
use procfs::process::Process;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::Kind;
use crate::cgroup::Cgroup;
use crate::jail::kept;
use crate::process::is_readable;
use crate::rescue::rescue;

const EXIT_TIMEOUT: Duration = Duration::from_secs(60);

/// A VMM that has outlived its daemon.
pub struct Survivor {
    pub jail_id: String,
    pub(crate) kind: Kind,
    pub(crate) pid: u32,
    pub(crate) pidfd: OwnedFd,
}

/// Kills every VMM in `jails`, and removes their cgroups and directories.
pub fn sweep(jails: &Path) -> Result<()> {
    sweep_except(jails, &HashSet::new(), jails).map(drop)
}

/// Like [`sweep`], but keeps and returns the VMMs whose jails are `wanted`. If such a VMM is
/// gone, its disks are saved in `snapshots`.
pub fn sweep_except(
    jails: &Path,
    wanted: &HashSet<&str>,
    snapshots: &Path,
) -> Result<Vec<Survivor>> {
    let roots: HashMap<_, _> = folders(jails)
        .filter_map(|(kind, jail)| Some((inode(&jail.join("root"))?, (kind, id_of(&jail)))))
        .collect();
    let vmms =
        procfs::process::all_processes()?.flatten().filter_map(|process| as_vmm(&process, &roots));
    let (survivors, unwanted): (Vec<_>, Vec<_>) =
        vmms.partition(|vmm| wanted.contains(&*vmm.jail_id));
    for vmm in &unwanted {
        let _ = pidfd_send_signal(&vmm.pidfd, Signal::KILL);
    }
    for vmm in &unwanted {
        let has_ended = is_readable(vmm.pidfd.as_fd(), EXIT_TIMEOUT);
        ensure!(has_ended, "a VMM of the last daemon does not end");
    }
    Cgroup::remove_recorded(jails);
    let ids: HashSet<_> = survivors.iter().map(|vmm| &vmm.jail_id).collect();
    for (_, jail) in folders(jails).filter(|(_, jail)| !ids.contains(&id_of(jail))) {
        let is_wanted = wanted.contains(&*id_of(&jail));
        match is_wanted.then(|| rescue(&jail, &jail.join(kept::MANIFEST), snapshots)) {
            Some(Err(error)) => tracing::error!("{error:#}"),
            _ => remove_tree(&jail)?,
        }
    }
    if folders(jails).next().is_none() {
        remove_tree(jails)?;
        fs::create_dir(jails)?;
    }
    Ok(survivors)
}

/// Every jail's directory.
pub fn folders(jails: &Path) -> impl Iterator<Item = (Kind, PathBuf)> {
    let of = |kind: Kind| entries(&jails.join(kind.name())).map(move |jail| (kind, jail));
    [Kind::Firecracker, Kind::Qemu].into_iter().flat_map(of)
}

/// Recognizes a VMM: its working directory is a jail's root from the start, and it is PID 1 of its
/// namespace. So no pid is recorded that could go stale, and an operator's shell in a jail is not
/// killed.
fn as_vmm(process: &Process, roots: &HashMap<(u64, u64), (Kind, String)>) -> Option<Survivor> {
    let pidfd = pidfd_open(Pid::from_raw(process.pid)?, PidfdFlags::empty()).ok()?;
    let directory = inode(Path::new(&format!("/proc/{}/cwd", process.pid)))?;
    let (kind, jail_id) = roots.get(&directory)?.clone();
    let is_first = process.status().ok()?.nspid?.last() == Some(&1);
    is_first.then_some(Survivor { jail_id, kind, pid: process.pid as u32, pidfd })
}

fn id_of(jail: &Path) -> String {
    jail.file_name().unwrap_or_default().to_string_lossy().into()
}

fn inode(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

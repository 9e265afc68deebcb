//! A cgroup for each VM, under one parent for each state directory, on cgroup v2 or v1.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use procfs::process::Process;

use crate::systemd;

const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const PERIOD_US: u32 = 100_000;

/// Enough for QEMU's pool of 64 I/O threads beside one thread for each vCPU.
const MAX_THREADS: u32 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Runs only on CPU time that no sandbox needs.
    Background,
    Normal,
}

/// The version of cgroups that has all the controllers that a VM needs.
pub fn cgroup_version() -> Result<u8> {
    let mount = Path::new(MOUNT);
    let unified = fs::read_to_string(mount.join("cgroup.controllers")).unwrap_or_default();
    if CONTROLLERS.iter().all(|name| unified.split_whitespace().any(|have| have == *name)) {
        return Ok(2);
    }
    if CONTROLLERS.iter().all(|name| mount.join(name).join("tasks").exists()) {
        return Ok(1);
    }
    bail!("the cpu, memory and pids controllers are not all mounted under {MOUNT}")
}

/// One cgroup: a directory for each of [`CONTROLLERS`]. On v2 the three are the same.
pub struct Cgroup {
    folders: [PathBuf; 3],
    unified: bool,
    /// Kept open, since opening the file can wait for a kernel lock that a slow worker holds.
    priority: Option<PriorityFile>,
    /// Groups that could not be removed yet, as they held another VM's timer thread.
    busy: Arc<Mutex<Vec<PathBuf>>>,
}

struct PriorityFile {
    file: File,
    background: &'static str,
    normal: &'static str,
}

impl PriorityFile {
    /// Linux has `cpu.idle` from 5.15. Older kernels get the lowest CPU weight instead.
    fn open(cpu: &Path) -> Option<Self> {
        let candidates =
            [("cpu.idle", "1", "0"), ("cpu.weight", "1", "100"), ("cpu.shares", "2", "1024")];
        candidates.into_iter().find_map(|(name, background, normal)| {
            let file = File::options().write(true).open(cpu.join(name)).ok()?;
            Some(Self { file, background, normal })
        })
    }
}

impl Cgroup {
    /// Creates the parent cgroup of all VMs. Symlinks in `records` point to it, so that the next
    /// daemon can find it, and reuse it if it still holds VMs.
    pub fn parent(name: &str, records: &Path) -> Result<Self> {
        let unified = cgroup_version()? == 2;
        let place = |controller| -> Result<PathBuf> {
            let link = record(records, controller);
            if let Some(recorded) = fs::read_link(&link).ok().filter(|folder| folder.exists()) {
                return Ok(recorded);
            }
            let new = if unified { v2_parent(name)? } else { own_v1_group(controller).join(name) };
            let _ = fs::remove_file(&link);
            Ok(symlink(&new, &link).map(|()| new)?)
        };
        let [cpu, memory, pids] = CONTROLLERS.map(place);
        let (folders, busy) = ([cpu?, memory?, pids?], Arc::default());
        let parent = Self { folders, unified, priority: None, busy };
        parent.make_folders()?;
        if unified {
            delegate(&parent.folders[0])?;
        }
        Ok(parent)
    }

    /// Removes the cgroups that the links in `records` point to, except those with a process.
    pub fn remove_recorded(records: &Path) {
        for parent in CONTROLLERS.iter().filter_map(|c| fs::read_link(record(records, c)).ok()) {
            for child in fs::read_dir(&parent).into_iter().flatten().flatten() {
                let _ = fs::remove_dir(child.path());
            }
            let _ = fs::remove_dir(&parent);
            if let Some(unit) = parent.parent().filter(|_| !parent.exists()) {
                systemd::release(unit);
            }
        }
    }

    pub fn child(&self, name: &str, vcpus: u8, memory_mib: u32) -> Result<Self> {
        let mut child = self.existing_child(name);
        child.make_folders()?;
        let [cpu, memory, pids] = &child.folders;
        // Half a CPU more than the guest has, for the VMM's own threads.
        let quota = u32::from(vcpus) * PERIOD_US + PERIOD_US / 2;
        let bytes = u64::from(memory_mib) << 20;
        if self.unified {
            set(cpu, "cpu.max", format!("{quota} {PERIOD_US}"))?;
            set(memory, "memory.max", bytes)?;
        } else {
            // cgroup v1 refuses a quota above an ancestor's. The ancestor's stricter limit then
            // applies.
            let _ = set(cpu, "cpu.cfs_quota_us", quota);
            set(memory, "memory.limit_in_bytes", bytes)?;
        }
        set(pids, "pids.max", MAX_THREADS)?;
        child.priority = PriorityFile::open(cpu);
        Ok(child)
    }

    pub fn existing_child(&self, name: &str) -> Self {
        let folders = self.folders.each_ref().map(|folder| folder.join(name));
        let (unified, busy) = (self.unified, self.busy.clone());
        Self { priority: PriorityFile::open(&folders[0]), folders, unified, busy }
    }

    pub fn add(&self, pid: u32) -> Result<()> {
        self.distinct_folders().iter().try_for_each(|folder| set(folder, "cgroup.procs", pid))
    }

    pub fn processes(&self) -> Vec<u32> {
        let listed = fs::read_to_string(self.folders[0].join("cgroup.procs")).unwrap_or_default();
        listed.lines().flat_map(str::parse).collect()
    }

    pub fn set_priority(&self, priority: Priority) -> Result<()> {
        let control = self.priority.as_ref().context("the cgroup has no weight")?;
        let value = if priority == Priority::Normal { control.normal } else { control.background };
        (&control.file).write_all(value.as_bytes()).context("cannot set a cgroup's weight")
    }

    pub fn ran_out_of_memory(&self) -> bool {
        let file = if self.unified { "memory.events" } else { "memory.oom_control" };
        let events = fs::read_to_string(self.folders[1].join(file)).unwrap_or_default();
        events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }

    fn make_folders(&self) -> Result<()> {
        self.distinct_folders().iter().try_for_each(|folder| match fs::create_dir(folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            result => result.with_context(|| format!("cannot make {}", folder.display())),
        })
    }

    fn distinct_folders(&self) -> &[PathBuf] {
        if self.unified { &self.folders[..1] } else { &self.folders }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let mut folders = std::mem::take(&mut *self.busy.lock());
        folders.extend_from_slice(self.distinct_folders());
        folders.retain(|it| fs::remove_dir(it).is_err_and(|e| e.kind() == ErrorKind::ResourceBusy));
        self.busy.lock().append(&mut folders);
    }
}

/// Picks the parent cgroup's path on v2. It cannot be under the daemon's own cgroup, since a cgroup
/// that holds processes cannot have children with limits.
fn v2_parent(name: &str) -> Result<PathBuf> {
    let mount = Path::new(MOUNT);
    if systemd::is_running() {
        let group = systemd::delegated_group(name, mount).context("cannot get one from systemd")?;
        return delegate(&group).map(|()| group.join("vms"));
    }
    delegate(mount).context("in a container, its root cgroup must hold no process")?;
    Ok(mount.join(name))
}

fn record(records: &Path, controller: &str) -> PathBuf {
    records.join(format!("cgroup-{controller}"))
}

fn own_v1_group(controller: &str) -> PathBuf {
    let mount = Path::new(MOUNT).join(controller);
    let groups = Process::myself().and_then(|own| own.cgroups()).map(|it| it.0).unwrap_or_default();
    let own = groups.iter().find(|group| group.controllers.iter().any(|name| name == controller));
    let own = own.map(|group| mount.join(group.pathname.trim_start_matches('/')));
    // In a container the mount often starts at the container's own group.
    own.filter(|folder| folder.exists()).unwrap_or(mount)
}

/// Enables the controllers for a v2 cgroup's children. Writes only those that are missing.
fn delegate(folder: &Path) -> Result<()> {
    const FILE: &str = "cgroup.subtree_control";
    let enabled = fs::read_to_string(folder.join(FILE))?;
    let mut missing = CONTROLLERS.iter().filter(|c| !enabled.split_whitespace().any(|e| e == **c));
    missing.try_for_each(|controller| set(folder, FILE, format!("+{controller}")))
}

fn set(folder: &Path, file: &str, value: impl ToString) -> Result<()> {
    let path = folder.join(file);
    fs::write(&path, value.to_string()).with_context(|| format!("cannot write {}", path.display()))
}

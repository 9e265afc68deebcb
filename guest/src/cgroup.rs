//! A cgroup for each command, under one memory limit that leaves room for the agent.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use anyhow::{Context, Result};

const PARENT: &str = "/sys/fs/cgroup/commands";

/// Memory that commands cannot take from the agent and the kernel.
const RESERVE_KIB: u64 = 24 * 1024;

pub struct Cgroup {
    path: PathBuf,
    folder: File,
    killed: bool,
}

impl Cgroup {
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }

    /// Ends every process that the command started.
    pub fn kill(&mut self) {
        self.killed = true;
        let _ = fs::write(self.path.join("cgroup.kill"), "1");
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.count("memory.events", "oom_kill ") > 0
    }

    fn count(&self, file: &str, key: &str) -> u64 {
        let text = fs::read_to_string(self.path.join(file)).unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()).unwrap_or(0)
    }
}

/// Making a cgroup costs about as much as starting a process, so clean ones are used again.
pub struct Cgroups {
    free: Vec<Cgroup>,
    /// Cgroups whose command has ended. They may still hold background processes.
    retired: Vec<Cgroup>,
    made: u64,
}

impl Cgroups {
    pub fn new() -> Result<Self> {
        let meminfo = fs::read_to_string("/proc/meminfo")?;
        let available_kib: u64 = meminfo
            .lines()
            .find_map(|line| line.strip_prefix("MemAvailable:")?.split_whitespace().next())
            .context("/proc/meminfo has no MemAvailable")?
            .parse()?;
        let limit_kib = available_kib.saturating_sub(RESERVE_KIB).max(available_kib / 2);
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory")?;
        fs::create_dir(PARENT)?;
        fs::write(format!("{PARENT}/memory.max"), format!("{limit_kib}K"))?;
        fs::write(format!("{PARENT}/cgroup.subtree_control"), "+memory")?;
        let mut cgroups = Self { free: Vec::new(), retired: Vec::new(), made: 0 };
        let first = cgroups.take()?;
        cgroups.free.push(first);
        Ok(cgroups)
    }

    pub fn take(&mut self) -> io::Result<Cgroup> {
        if self.free.is_empty() {
            self.recycle_retired();
        }
        if let Some(cgroup) = self.free.pop() {
            return Ok(cgroup);
        }
        self.made += 1;
        let path = PathBuf::from(format!("{PARENT}/{}", self.made));
        fs::create_dir(&path)?;
        Ok(Cgroup { folder: File::open(&path)?, path, killed: false })
    }

    pub fn retire(&mut self, cgroup: Cgroup) {
        self.retired.push(cgroup);
    }

    /// Reuses or removes the retired cgroups that are empty. Call it when no request is waiting.
    pub fn recycle_retired(&mut self) {
        let empty = |cgroup: &mut Cgroup| cgroup.count("cgroup.events", "populated ") == 0;
        for cgroup in self.retired.extract_if(.., empty) {
            // Some kernels kill whatever is later cloned into a cgroup that was once killed.
            if cgroup.killed || cgroup.ran_out_of_memory() {
                let _ = fs::remove_dir(&cgroup.path);
            } else {
                self.free.push(cgroup);
            }
        }
    }
}

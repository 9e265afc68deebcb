//! The lab's processes, and their statistics from `/proc`. A process that has ended reads as zero.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result};
use procfs::process::{Process, all_processes};
use procfs::{Current, Meminfo, ProcResult};
use rustix::process::{Pid, Signal, kill_process};

/// A child process. Dropping it sends SIGTERM and waits for the exit.
pub struct ChildProcess(pub Child);

impl ChildProcess {
    /// Starts a child that ends with the lab even if the lab is killed. Ctrl-C reaches only the
    /// lab.
    pub fn spawn(program: &Path, prepare: impl FnOnce(&mut Command)) -> Result<Self> {
        let mut command = Command::new("setpriv");
        prepare(command.args(["--pdeathsig", "TERM"]).arg(program).process_group(0));
        Ok(Self(command.spawn().context("cannot run setpriv")?))
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}

fn read<T>(pid: u32, file: fn(&Process) -> ProcResult<T>) -> Option<T> {
    file(&Process::new(pid as i32).ok()?).ok()
}

fn mib(bytes: Option<u64>) -> f64 {
    bytes.unwrap_or(0) as f64 / f64::from(1 << 20)
}

pub fn children(parent: u32) -> Vec<u32> {
    let all = all_processes().into_iter().flatten().flatten().flat_map(|process| process.stat());
    all.filter(|stat| stat.ppid as u32 == parent).map(|stat| stat.pid as u32).collect()
}

pub fn page_server(daemon: u32) -> Option<u32> {
    let is_it = |pid: &u32| read(*pid, Process::stat).is_some_and(|it| it.comm == "kindling-pages");
    children(daemon).into_iter().find(is_it)
}

pub fn resident_mib(pid: u32) -> f64 {
    mib(read(pid, Process::status).and_then(|status| Some(status.vmrss? << 10)))
}

/// The process's peak resident memory.
pub fn peak_mib(pid: u32) -> f64 {
    mib(read(pid, Process::status).and_then(|status| Some(status.vmhwm? << 10)))
}

/// Pages that no other process maps, clean or dirty.
pub fn private_mib(pid: u32) -> f64 {
    mapped_mib(pid, |field| field.starts_with("Private_"))
}

/// The process's private pages, and its share of those that others map too.
pub fn proportional_mib(pid: u32) -> f64 {
    mapped_mib(pid, |field| field == "Pss")
}

fn mapped_mib(pid: u32, is_counted: fn(&str) -> bool) -> f64 {
    mib(read(pid, Process::smaps_rollup).map(|rollup| {
        let fields = rollup.memory_map_rollup.iter().flat_map(|all| &all.extension.map);
        fields.filter(|(name, _)| is_counted(name)).map(|(_, bytes)| bytes).sum()
    }))
}

/// Resident memory that no file backs.
pub fn anonymous_kib(pid: u32) -> u64 {
    read(pid, Process::status).and_then(|status| status.rssanon).unwrap_or(0)
}

pub fn threads(pid: u32) -> Vec<i32> {
    read(pid, Process::tasks).into_iter().flatten().flatten().map(|task| task.tid).collect()
}

pub fn parent(pid: u32) -> Option<u32> {
    read(pid, Process::stat).map(|stat| stat.ppid as u32)
}

pub fn name(pid: u32) -> Option<String> {
    read(pid, Process::stat).map(|stat| stat.comm)
}

pub fn available_mib() -> f64 {
    mib(Meminfo::current().ok().and_then(|memory| memory.mem_available))
}

/// User and kernel CPU time over all threads, including those that have ended.
pub fn cpu_time(pid: u32) -> Duration {
    let ticks = read(pid, Process::stat).map_or(0, |stat| stat.utime + stat.stime);
    Duration::from_millis(ticks * 1000 / procfs::ticks_per_second())
}

/// [`cpu_time`], with that of the process's children, whether they run or have ended.
pub fn cpu_time_with_children(pid: u32) -> Duration {
    let running: Duration = children(pid).into_iter().chain([pid]).map(cpu_time).sum();
    let ticks = read(pid, Process::stat).map_or(0, |stat| (stat.cutime + stat.cstime) as u64);
    running + Duration::from_millis(ticks * 1000 / procfs::ticks_per_second())
}

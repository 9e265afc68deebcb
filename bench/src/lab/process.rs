//! The lab's processes, and readings of them from `/proc`. One that is gone reads as zero.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

/// Dropping it stops the process cleanly, and waits for that.
pub struct Helper(pub Child);

impl Helper {
    /// It ends with the lab even if the lab is killed, and Ctrl-C reaches only the lab.
    pub fn spawn(program: &Path, prepare: impl FnOnce(&mut Command)) -> Result<Self> {
        let mut command = Command::new("setpriv");
        prepare(command.args(["--pdeathsig", "TERM"]).arg(program).process_group(0));
        Ok(Self(command.spawn().context("cannot run setpriv")?))
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}

fn read(pid: u32, file: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default()
}

/// The sum of the numbers on the lines that start with `label`.
fn total(text: &str, label: &str) -> f64 {
    let lines = text.lines().filter(|line| line.starts_with(label));
    lines.filter_map(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok()).sum()
}

pub fn children(parent: u32) -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| total(&read(*pid, "status"), "PPid:") == f64::from(parent)).collect()
}

pub fn page_server(daemon: u32) -> Option<u32> {
    children(daemon).into_iter().find(|pid| read(*pid, "comm").trim() == "kindling-pages")
}

pub fn resident_mib(pid: u32) -> f64 {
    total(&read(pid, "status"), "VmRSS:") / 1024.0
}

/// The most that it has ever had resident.
pub fn peak_mib(pid: u32) -> f64 {
    total(&read(pid, "status"), "VmHWM:") / 1024.0
}

/// Pages that no other process maps, clean or dirty.
pub fn private_mib(pid: u32) -> f64 {
    total(&read(pid, "smaps_rollup"), "Private_") / 1024.0
}

pub fn available_mib() -> f64 {
    total(&fs::read_to_string("/proc/meminfo").unwrap_or_default(), "MemAvailable:") / 1024.0
}

/// In user space and in the kernel, over all threads, past ones included.
pub fn processor_time(pid: u32) -> Duration {
    const TICK: Duration = Duration::from_millis(10);
    let stat = read(pid, "stat");
    let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
    TICK * fields.skip(11).take(2).filter_map(|ticks| ticks.parse::<u32>().ok()).sum::<u32>()
}

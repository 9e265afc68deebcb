//! Readings from `/proc`. A process that is gone reads as zero.

use std::fs;
use std::time::Duration;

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

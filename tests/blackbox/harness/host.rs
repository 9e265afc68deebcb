//! What a test's daemon holds on the host, as seen from outside it.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::FallocateFlags;
use rustix::net::{Shutdown, SocketAddrUnix};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open};

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn numbers_in(folder: &str) -> Vec<u32> {
    entries(folder).iter().filter_map(|path| path.file_name()?.to_str()?.parse().ok()).collect()
}

fn pidfd(pid: u32) -> OwnedFd {
    pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty()).unwrap()
}

pub fn signal(pid: u32, signal: Signal) {
    rustix::process::pidfd_send_signal(pidfd(pid), signal).unwrap();
}

pub fn signal_if_alive(pid: u32, signal: Signal) {
    if let Ok(process) = pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty()) {
        let _ = rustix::process::pidfd_send_signal(process, signal);
    }
}

pub fn ends_within(pid: u32, time: Duration) -> bool {
    has_ended(&pidfd(pid), time)
}

fn has_ended(process: &OwnedFd, within: Duration) -> bool {
    let time = within.try_into().unwrap();
    poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&time)) == Ok(1)
}

/// A field of `/proc/PID/status`, or nothing if the process is gone.
pub fn status(pid: u32, field: &str) -> String {
    let text = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.unwrap_or_default().trim().into()
}

/// Checks every thread, since the main thread can be a zombie well before the others have ended.
pub fn is_alive(pid: u32) -> bool {
    let process = pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty());
    process.is_ok_and(|process| !has_ended(&process, Duration::ZERO))
}

pub fn resident_mib(pid: u32) -> u64 {
    status(pid, "VmRSS").trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

pub fn children(parent: u32) -> Vec<u32> {
    numbers_in("/proc")
        .into_iter()
        .filter(|pid| status(*pid, "PPid") == parent.to_string())
        .collect()
}

pub fn page_server(daemon: u32) -> Option<u32> {
    children(daemon).into_iter().find(|pid| status(*pid, "Name") == "kindling-pages")
}

/// Counts the page servers of every daemon that has used the state folder.
pub fn page_servers(state: &Path) -> usize {
    let mark = format!("KINDLING_STATE_DIR={}\0", state.display());
    let is_ours = |pid: &u32| {
        status(*pid, "Name") == "kindling-pages"
            && fs::read_to_string(format!("/proc/{pid}/environ")).is_ok_and(|it| it.contains(&mark))
    };
    numbers_in("/proc").into_iter().filter(is_ours).count()
}

/// The state folder, or those of the nodes if it is a fleet's.
pub fn states(state: &Path) -> Vec<PathBuf> {
    let nodes: Vec<_> = entries(state).into_iter().filter(|it| it.join("store").exists()).collect();
    if nodes.is_empty() { vec![state.into()] } else { nodes }
}

/// What a folder of the store holds, on all nodes of a fleet.
pub fn stored(state: &Path, folder: &str) -> Vec<PathBuf> {
    states(state).iter().flat_map(|state| entries(state.join("store").join(folder))).collect()
}

pub fn jails(state: &Path) -> Vec<PathBuf> {
    ["jails/qemu", "jails/firecracker"].iter().flat_map(|folder| stored(state, folder)).collect()
}

pub fn snapshots(state: &Path) -> Vec<PathBuf> {
    stored(state, "snapshots")
}

pub async fn kill_vmms(state: &Path) {
    let vmms = vmms(state);
    vmms.iter().for_each(|vmm| signal_if_alive(*vmm, Signal::KILL));
    super::eventually(false, async || vmms.iter().any(|vmm| is_alive(*vmm))).await;
}

/// The processes whose root is one of the state folder's jails.
pub fn vmms(state: &Path) -> Vec<u32> {
    let inode = |path: PathBuf| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let roots: Vec<_> = jails(state).iter().filter_map(|jail| inode(jail.join("root"))).collect();
    let is_jailed = |pid: &u32| {
        inode(format!("/proc/{pid}/root").into()).is_some_and(|root| roots.contains(&root))
    };
    numbers_in("/proc").into_iter().filter(is_jailed).collect()
}

/// The parent of the VMs' groups, for the cpu, memory and pids controllers.
pub fn cgroup_parents(state: &Path) -> Vec<PathBuf> {
    let link = |name| fs::read_link(state.join(format!("store/jails/cgroup-{name}"))).ok();
    ["cpu", "memory", "pids"].into_iter().filter_map(link).collect()
}

pub fn cgroups(state: &Path) -> usize {
    let groups = |parent| entries(parent).iter().filter(|path| path.is_dir()).count();
    let of_host = |state: &PathBuf| cgroup_parents(state).into_iter().map(groups).max().unwrap();
    states(state).iter().map(of_host).sum()
}

/// Open descriptors, other than clients' connections and the one that each worker thread keeps.
pub fn descriptors(pid: u32) -> usize {
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let socket = |line: &str| Some(format!("socket:[{}]", line.split_whitespace().nth(9)?).into());
    let tcp: Vec<PathBuf> = table.lines().filter_map(socket).collect();
    let targets =
        entries(format!("/proc/{pid}/fd")).into_iter().filter_map(|fd| fd.read_link().ok());
    targets
        .filter(|target| !tcp.contains(target) && target != Path::new("anon_inode:inotify"))
        .count()
}

pub fn free_mib(path: &Path) -> u64 {
    rustix::fs::syncfs(File::open(path).unwrap()).unwrap();
    let stats = rustix::fs::statvfs(path).unwrap();
    (stats.f_bavail * stats.f_frsize) >> 20
}

/// Lengthens a file until its file system has less than `mib` free.
pub fn fill(path: &Path, mib: u64) {
    let file = File::options().append(true).create(true).open(path).unwrap();
    // Space that earlier tests freed may still be being reclaimed.
    while let Some(spare) = free_mib(path).checked_sub(mib) {
        let end = file.metadata().unwrap().len();
        rustix::fs::fallocate(&file, FallocateFlags::empty(), end, (spare + 1) << 20).unwrap();
    }
}

/// Shuts a VMM's connections between the daemon and the agent. Returns whether there were any.
pub fn cut_channel(vmm: u32) -> bool {
    let (process, mut cut) = (pidfd(vmm), false);
    for fd in numbers_in(&format!("/proc/{vmm}/fd")) {
        if let Ok(socket) = pidfd_getfd(&process, fd as i32, PidfdGetfdFlags::empty())
            && let Ok(Ok(address)) = rustix::net::getsockname(&socket).map(SocketAddrUnix::try_from)
            && address.path_bytes() == Some(b"agent.sock")
            && rustix::net::sockopt::socket_acceptconn(&socket) == Ok(false)
        {
            cut |= rustix::net::shutdown(&socket, Shutdown::Both).is_ok();
        }
    }
    cut
}

/// Whether every thread of a process has a tracer.
pub fn is_traced(pid: u32) -> bool {
    numbers_in(&format!("/proc/{pid}/task"))
        .into_iter()
        .all(|task| status(task, "TracerPid") != "0")
}

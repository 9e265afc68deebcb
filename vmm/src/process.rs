//! A VMM's process: started in its own namespaces and cgroup, and watched through a pidfd.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kindling_netfast::TAP_NAME;
use procfs::ProcResult;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_send_signal};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::cgroup::{Cgroup, Priority};
use crate::error::VmmError;

/// The console is a fixed-size memory file, so a guest can neither fill a disk with it nor block on
/// it.
const CONSOLE_BYTES: u64 = 64 * 1024;

/// How long a VMM may stay at background priority, which gets almost no CPU on a busy host.
pub const MAX_BACKGROUND_TIME: Duration = Duration::from_secs(1);

pub struct Process {
    pid: u32,
    /// `None` for an adopted process, which is not this daemon's child.
    child: Option<Child>,
    pidfd: OwnedFd,
    console: Option<File>,
    cgroup: Cgroup,
    /// If set, dropping this does not kill the process.
    pub is_released: bool,
}

impl Process {
    pub fn spawn(mut command: Command, network: BorrowedFd, cgroup: Cgroup) -> Result<Self> {
        let console = make_console().context("cannot make a console")?;
        command.process_group(0).stdin(Stdio::null());
        command.stdout(console.try_clone()?).stderr(console.try_clone()?);
        let mut child = spawn_isolated(&mut command, network)
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        let pidfd = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty())
            .inspect_err(|_| drop((child.kill(), child.wait())))
            .context("cannot open a pidfd")?;
        let (pid, child, console) = (child.id(), Some(child), Some(console));
        let process = Self { pid, child, pidfd, console, cgroup, is_released: false };
        // Joining a cgroup takes milliseconds, in which the VMM would run at full priority.
        process.signal(Signal::STOP);
        let joined = process.cgroup.add(pid);
        process.signal(Signal::CONT);
        joined.map_err(|error| process.explain(error))?;
        Ok(process)
    }

    pub fn adopt(pid: u32, pidfd: OwnedFd, cgroup: Cgroup) -> Self {
        // The VMM may have replaced its stderr with anything, so the open must not block.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let console = rustix::fs::open(format!("/proc/{pid}/fd/2"), flags, Mode::empty());
        let console = console.ok().map(File::from);
        Self { pid, child: None, pidfd, console, cgroup, is_released: false }
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Resident memory that no file backs.
    pub fn anonymous_bytes(&self) -> u64 {
        self.read(procfs::process::Process::status).and_then(|it| it.rssanon).unwrap_or(0) << 10
    }

    pub fn resident_bytes(&self) -> u64 {
        self.read(procfs::process::Process::stat).map_or(0, |stat| stat.rss * procfs::page_size())
    }

    /// CPU time of the guest and the VMM together.
    pub fn cpu_time(&self) -> Duration {
        let ticks = self.read(procfs::process::Process::stat).map_or(0, |it| it.utime + it.stime);
        Duration::from_millis(ticks * 1000 / procfs::ticks_per_second())
    }

    /// Bytes that the VMM has written to files, counted when they enter the page cache.
    pub fn written_bytes(&self) -> u64 {
        self.read(procfs::process::Process::io).map_or(0, |io| io.write_bytes)
    }

    /// Packets that the VMM has read from its TAP device. The device counts them as sent.
    pub fn packets_received(&self) -> Option<u64> {
        Some(self.read(procfs::process::Process::dev_status)?.get(TAP_NAME)?.sent_packets)
    }

    fn read<T>(&self, file: fn(&procfs::process::Process) -> ProcResult<T>) -> Option<T> {
        file(&procfs::process::Process::new(self.pid as i32).ok()?).ok()
    }

    /// Readable once the process has ended.
    pub fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    pub fn signal(&self, signal: Signal) {
        // This fails only for a process that has ended.
        let _ = pidfd_send_signal(&self.pidfd, signal);
    }

    pub fn confine_timer_thread(&self) -> Result<()> {
        crate::pit::confine(self.pid, &self.cgroup)
    }

    pub fn set_priority(&self, priority: Priority) {
        if let Err(error) = self.cgroup.set_priority(priority) {
            tracing::warn!("{error:#}");
        }
    }

    /// Replaces `error` with the reason why the process ended, if it has ended.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        self.exit_reason().map_or(error, |reason| VmmError::new(reason).into())
    }

    /// Why the process ended, if it has.
    pub fn exit_reason(&self) -> Option<String> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = match rustix::process::waitid(WaitId::PidFd(self.pidfd()), options) {
            Err(_) if is_readable(self.pidfd(), Duration::ZERO) => None,
            result => Some(result.ok()??),
        };
        let how = match status.map(|it| (it.exit_status(), it.terminating_signal())) {
            _ if self.cgroup.ran_out_of_memory() => "the VMM ran out of memory".into(),
            None => "the VMM ended".into(),
            Some((Some(0), _)) => "the guest shut down or crashed".into(),
            Some((Some(code), _)) => format!("the VMM exited with status {code}"),
            Some((None, signal)) => format!("the VMM was killed by signal {}", signal.unwrap_or(0)),
        };
        Some(format!("{how}{}", self.console_summary()))
    }

    /// What follows the console's first `offset` bytes. Usually that is nothing, which is quick to tell.
    pub fn console_after(&self, offset: u64) -> Vec<u8> {
        let mut start = [0; 64];
        let _ = self.console.as_ref().map(|console| console.read_at(&mut start, offset));
        if start == [0; 64] {
            return Vec::new();
        }
        let bytes = self.read_console();
        let end = bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        bytes.get(offset as usize..end).unwrap_or_default().into()
    }

    pub fn read_console(&self) -> Vec<u8> {
        let mut bytes = vec![0; CONSOLE_BYTES as usize];
        let _ = self.console.as_ref().map(|console| console.read_at(&mut bytes, 0));
        bytes
    }

    /// The end of the console, ready to be appended to a message.
    pub fn console_summary(&self) -> String {
        let bytes = self.read_console();
        // Output that did not fit was lost, so a full console does not end with the latest lines.
        if bytes.last() != Some(&0) {
            return "; its console is full".into();
        }
        match summarize(&String::from_utf8_lossy(&bytes)) {
            summary if summary.is_empty() => summary,
            summary => format!("; its console says: {summary}"),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_released {
            return;
        }
        self.set_priority(Priority::Background);
        self.signal(Signal::KILL);
        if !is_readable(self.pidfd(), MAX_BACKGROUND_TIME) {
            self.set_priority(Priority::Normal);
        }
        match &mut self.child {
            Some(child) => drop(child.wait()),
            None => while !is_readable(self.pidfd(), MAX_BACKGROUND_TIME) {},
        }
    }
}

pub fn is_readable(fd: BorrowedFd, within: Duration) -> bool {
    let (mut fds, within) = ([PollFd::new(&fd, PollFlags::IN)], within.try_into().ok());
    retry_on_intr(|| poll(&mut fds, within.as_ref())) == Ok(1)
}

fn make_console() -> std::io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let console = File::from(rustix::fs::memfd_create("console", flags)?);
    console.set_len(CONSOLE_BYTES)?;
    rustix::fs::fcntl_add_seals(&console, SealFlags::GROW | SealFlags::SHRINK)?;
    Ok(console)
}

/// A child inherits the namespaces of the thread that starts it. A temporary thread, unlike a hook
/// after `fork`, lets std use `posix_spawn`, which does not stall the daemon's other threads.
fn spawn_isolated(command: &mut Command, network: BorrowedFd) -> Result<Child> {
    let spawn = || -> Result<Child> {
        rustix::thread::move_into_link_name_space(network, Some(LinkNameSpaceType::Network))?;
        let fresh = UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
        // SAFETY: only unsharing the descriptor table can invalidate what other threads hold.
        unsafe { rustix::thread::unshare_unsafe(fresh) }?;
        let _ = rustix::process::setpriority_process(None, 0);
        Ok(command.spawn()?)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, spawn)?;
        thread.join().map_err(|_| anyhow!("the thread panicked"))?
    })
}

/// The last lines up to any kernel panic, as one short line. The guest wrote them, so control
/// characters are left out.
fn summarize(console: &str) -> String {
    let printable = |line: &str| line.chars().filter(|c| !c.is_control()).take(200).collect();
    let mut lines: Vec<String> = console.lines().map(printable).collect();
    lines.retain(|line| !line.trim().is_empty());
    if let Some(panic) = lines.iter().position(|line| line.contains("Kernel panic")) {
        lines.truncate(panic + 1);
    }
    lines[lines.len().saturating_sub(5)..].join(" | ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_ends_at_the_panic_and_holds_no_control_characters() {
        let console = "\x1b[2Jno disk\r\n\r\nKernel panic - init died\r\nCall Trace:\r\n\0\0\0";
        assert_eq!(summarize(console), "[2Jno disk | Kernel panic - init died");
    }
}

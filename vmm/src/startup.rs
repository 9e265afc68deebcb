//! Waits, on a worker's thread, for a VMM that is starting.

use std::cell::Cell;
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::process::{MAX_BACKGROUND_TIME, Process};
use crate::{Priority, socket};

pub const START_TIMEOUT: Duration = Duration::from_secs(60);

/// How often a wait is interrupted to check whether the VMM has become urgent.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The retry interval for a socket between its `bind` and its `listen`, which raises no event.
const CONNECT_RETRY_INTERVAL: Duration = Duration::from_micros(500);

thread_local! {
    /// Kept for the thread's life, because closing an inotify instance takes about as long as
    /// starting a VMM. A thread that gets none, at the kernel's limit, polls every `POLL_INTERVAL`.
    static INOTIFY: Option<OwnedFd> =
        inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
}

pub struct Startup<'a> {
    vmm: &'a Process,
    is_urgent: &'a dyn Fn() -> bool,
    since: Instant,
    promoted: Cell<bool>,
}

impl<'a> Startup<'a> {
    pub fn new(vmm: &'a Process, is_urgent: &'a dyn Fn() -> bool) -> Self {
        Self { vmm, is_urgent, since: Instant::now(), promoted: Cell::new(false) }
    }

    /// Connects to a socket in the jail, once the VMM has made it.
    pub fn connect(&self, root: &File, name: &str) -> Result<UnixStream> {
        INOTIFY.with(|events| {
            // The watch ends when the jail is removed.
            let folder = format!("/proc/self/fd/{}", root.as_raw_fd());
            let watches =
                |fd: &&OwnedFd| inotify::add_watch(fd, &folder, WatchFlags::CREATE).is_ok();
            let events = events.as_ref().filter(watches).map(AsFd::as_fd);
            loop {
                while events.is_some_and(|fd| rustix::io::read(fd, &mut [0; 1024]).is_ok()) {}
                match socket::try_connect(root, name) {
                    Ok(stream) => return Ok(stream),
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        self.wait(events, POLL_INTERVAL)?
                    }
                    Err(_) => self.wait(None, CONNECT_RETRY_INTERVAL)?,
                }
            }
        })
    }

    /// Waits until `fd` is readable, for at most `POLL_INTERVAL`.
    pub fn wait_readable(&self, fd: BorrowedFd) -> Result<()> {
        self.wait(Some(fd), POLL_INTERVAL)
    }

    /// Fails if the VMM has ended or is taking too long.
    fn wait(&self, fd: Option<BorrowedFd>, most: Duration) -> Result<()> {
        let waited = self.since.elapsed();
        if (waited > MAX_BACKGROUND_TIME || (self.is_urgent)()) && !self.promoted.replace(true) {
            self.vmm.set_priority(Priority::Normal);
        }
        let pidfd = self.vmm.pidfd();
        let mut fds =
            [pidfd, fd.unwrap_or(pidfd)].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let most = most.try_into()?;
        rustix::io::retry_on_intr(|| poll(&mut fds, Some(&most)))?;
        ensure!(fds[0].revents().is_empty(), "the VMM ended");
        ensure!(waited < START_TIMEOUT, "the VMM did not start{}", self.vmm.console_summary());
        Ok(())
    }
}

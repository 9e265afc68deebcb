//! Waits, on a worker's thread, for a VMM that is starting.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::process::{PATIENCE, Process, is_readable};
use crate::{Priority, socket};

pub const START_TIMEOUT: Duration = Duration::from_secs(60);

/// How often the VMM is tried. An inotify watch cannot see `listen`, and closing one can take as
/// long as the VMM takes to start.
const RETRY: Duration = Duration::from_millis(1);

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

    pub fn connect(&self, root: &File, name: &str) -> Result<UnixStream> {
        loop {
            match socket::try_connect(root, name) {
                Ok(stream) => return Ok(stream),
                Err(_) => self.pause()?,
            }
        }
    }

    /// Gives the VMM a moment, and fails if it has ended or is taking too long.
    pub fn pause(&self) -> Result<()> {
        let waited = self.since.elapsed();
        if (waited > PATIENCE || (self.is_urgent)()) && !self.promoted.replace(true) {
            self.vmm.set_priority(Priority::Normal);
        }
        ensure!(!is_readable(self.vmm.pidfd(), RETRY), "the VMM ended");
        ensure!(waited < START_TIMEOUT, "the VMM did not start{}", self.vmm.last_words());
        Ok(())
    }
}

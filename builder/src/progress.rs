//! Long copies in a build, which log their progress and stop on cancellation or timeout.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kindling_runtime::Host;

use crate::build::Build;
use crate::cache;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

/// Logs the progress of a long copy, and fails the copy if the build is cancelled or timed out.
pub struct Progress {
    build: Arc<Build>,
    bytes: u64,
    logged_at: Instant,
}

impl Progress {
    pub fn new(build: Arc<Build>) -> Self {
        Self { build, bytes: 0, logged_at: Instant::now() }
    }

    pub fn add(&mut self, len: usize) -> io::Result<()> {
        self.bytes += len as u64;
        if self.logged_at.elapsed() > PROGRESS_INTERVAL {
            self.logged_at = Instant::now();
            self.build.log_line(format!("  {:.0} MiB so far", mib(self.bytes)));
        }
        match self.build.deadline.get() {
            _ if self.build.cancelled.is_cancelled() => Err(io::Error::other("it was cancelled")),
            Some(deadline) if *deadline < Instant::now() => {
                Err(io::Error::other("it is past timeout_s"))
            }
            _ => Ok(()),
        }
    }
}

impl Write for Progress {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.add(bytes.len()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes a file in the store whose length an untrusted source decides.
pub struct Metered<'a> {
    pub file: &'a File,
    pub host: &'a Host,
    pub progress: Progress,
}

impl Write for Metered<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.progress.add(bytes.len())?;
        cache::check_length(self.host, self.progress.bytes).map_err(io::Error::other)?;
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

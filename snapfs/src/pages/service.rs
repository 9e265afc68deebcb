//! Shows whether a VM's memory is being served, by a FIFO whose writing end the page server holds.
//!
//! The FIFO has a path, so a later daemon can watch a page server that it did not start.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail};
use rustix::fs::{CWD, Mode, OFlags};

const SERVER_DIED: &str = "the page server died, and the guest's memory with it";

/// The FIFO's reading end, which becomes readable when serving stops.
pub struct Service {
    fifo: File,
    reason: OnceLock<String>,
}

impl Service {
    /// Creates the FIFO, and also returns the page server's end.
    pub(super) fn create(path: &Path) -> Result<(Self, File)> {
        rustix::fs::mkfifoat(CWD, path, Mode::RUSR | Mode::WUSR).context("cannot make a FIFO")?;
        let fifo = open(path, OFlags::RDONLY)?;
        Ok((Self { fifo, reason: OnceLock::new() }, open(path, OFlags::WRONLY)?))
    }

    pub fn find(path: &Path) -> Result<Self> {
        let mut fifo = open(path, OFlags::RDONLY)?;
        // `poll` reports no hang-up if the writer closed before this open, so check with a read.
        match fifo.read(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Ok(Self { fifo, reason: OnceLock::new() })
            }
            _ => bail!(SERVER_DIED),
        }
    }

    /// Why serving has stopped.
    pub fn reason(&self) -> &str {
        self.reason.get_or_init(|| {
            let mut text = [0; 512];
            match (&self.fifo).read(&mut text) {
                Ok(len @ 1..) => {
                    format!("the page server failed: {}", String::from_utf8_lossy(&text[..len]))
                }
                _ => SERVER_DIED.into(),
            }
        })
    }
}

impl AsFd for Service {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fifo.as_fd()
    }
}

fn open(path: &Path, access: OFlags) -> Result<File> {
    let fd = rustix::fs::open(path, access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
    Ok(fd.context("cannot open the page server's FIFO")?.into())
}

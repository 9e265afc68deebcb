//! A memory file that the daemon is still downloading.
//!
//! Its snapshot has a directory with two files. `missing` lists the ranges that had not arrived when
//! the snapshot was first used, and is emptied once all have. At `fetch.sock` the daemon takes a
//! range, as two numbers, and answers once that has arrived: with an empty line, or with the reason
//! why it never will. It hangs up if a later try may work. So a guest waits through an outage of the
//! bucket, and through a restart of the daemon.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};

use crate::extents::overlapping;

pub const MISSING: &str = "missing";
pub const SOCKET: &str = "fetch.sock";

const RETRY: Duration = Duration::from_millis(200);

/// A path to a file in an open directory, which is short enough for a socket.
pub fn path_in(folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()
}

/// Whether the snapshot that has this download directory still lacks a part of its memory.
pub fn is_unfinished(folder: &Path) -> bool {
    folder.join(MISSING).metadata().is_ok_and(|file| file.len() > 0)
}

pub fn encode_ranges(ranges: &[Range<u64>]) -> Vec<u8> {
    ranges.iter().flat_map(|it| [it.start, it.end]).flat_map(u64::to_le_bytes).collect()
}

pub fn decode_ranges(bytes: &[u8]) -> Vec<Range<u64>> {
    let pairs = bytes.as_chunks().0.as_chunks().0.iter();
    pairs.map(|[start, end]| u64::from_le_bytes(*start)..u64::from_le_bytes(*end)).collect()
}

/// The page server's side.
pub(super) struct Fetcher {
    pub missing: Vec<Range<u64>>,
    folder: File,
    list: File,
    daemon: Option<BufReader<UnixStream>>,
}

impl Fetcher {
    pub fn open(folder: File) -> Result<Self> {
        let (mut list, mut bytes) = (File::open(path_in(&folder, MISSING))?, Vec::new());
        list.read_to_end(&mut bytes).context("cannot read what the download lacks")?;
        // The list may have been emptied while it was read.
        let missing = if list.metadata()?.len() > 0 { decode_ranges(&bytes) } else { Vec::new() };
        Ok(Self { missing, folder, list, daemon: None })
    }

    /// Returns once this range of the memory file has its data.
    pub fn fetch(&mut self, range: &Range<u64>, vmm: &OwnedFd) -> Result<()> {
        while !overlapping(&self.missing, range, Range::clone).is_empty() {
            if self.list.metadata()?.len() == 0 {
                (self.missing, self.daemon) = (Vec::new(), None);
            } else if let Ok(answer) = self.ask(range) {
                ensure!(answer.is_empty(), "{answer}");
                break;
            } else {
                self.daemon = None;
                let ended = poll(&mut [PollFd::new(vmm, PollFlags::IN)], Some(&RETRY.try_into()?));
                ensure!(ended != Ok(1), "the VMM ended");
            }
        }
        Ok(())
    }

    fn ask(&mut self, range: &Range<u64>) -> io::Result<String> {
        let daemon = match &mut self.daemon {
            Some(daemon) => daemon,
            none => {
                none.insert(BufReader::new(UnixStream::connect(path_in(&self.folder, SOCKET))?))
            }
        };
        daemon.get_mut().write_all(&encode_ranges(std::slice::from_ref(range)))?;
        let mut line = String::new();
        daemon.read_line(&mut line)?;
        line.strip_suffix('\n').map(Into::into).ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

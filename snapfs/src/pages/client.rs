//! The daemon's handle on the page server.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

use super::{
    DOWNLOADING, PREFETCH, PREFETCH_ONCE, PageCounts, RECORD, REQUEST_FDS, Service, counters,
    download,
};
use crate::Snapshot;

const SEND_TIMEOUT: Duration = Duration::from_secs(10);

/// What the page server does for a VM, besides serving its faults.
#[derive(Clone)]
pub enum Paging {
    /// Prefetch a template's working set, and keep it in memory for the next VM.
    Prefetch,
    /// Prefetch without keeping a copy. For a sandbox's own snapshot, which few VMs load.
    PrefetchOnce,
    /// Log the faults to this file, for [`super::WorkingSet::from_log`].
    Record(PathBuf),
}

/// Starts the page server when it is first needed, and again if it has died.
pub struct PageServer {
    running: Mutex<Option<Running>>,
    counters: File,
}

struct Running {
    control: OwnedFd,
    child: Child,
}

impl PageServer {
    /// The argument with which this program must call [`super::serve`] on its standard input
    /// and output.
    pub const SUBCOMMAND: &str = "page-server";

    pub fn new() -> Result<Self> {
        Ok(Self { running: Mutex::new(None), counters: counters::create()? })
    }

    /// Totals over every page server that this handle has started. Does not block.
    pub fn counts(&self) -> PageCounts {
        counters::read(&self.counters)
    }

    /// Asks the page server to serve the VMM that connects to `listener`. Creates a FIFO at `fifo`.
    pub fn attach(
        &self,
        snapshot: &Snapshot,
        paging: &Paging,
        listener: UnixListener,
        vmm_pidfd: BorrowedFd,
        fifo: &Path,
    ) -> Result<Service> {
        let (mode, pages) = match paging {
            Paging::Prefetch => (PREFETCH, File::open(&snapshot.working_set)),
            Paging::PrefetchOnce if download::is_unfinished(&snapshot.download) => {
                (DOWNLOADING, File::open(&snapshot.download))
            }
            Paging::PrefetchOnce => (PREFETCH_ONCE, File::open(&snapshot.working_set)),
            Paging::Record(log) => (RECORD, File::create(log)),
        };
        let pages = pages.context("cannot open the working set")?;
        let memory = File::open(&snapshot.memory).context("cannot open the memory file")?;
        let (ours, theirs) = Service::create(fifo)?;
        let fds = [theirs.as_fd(), listener.as_fd(), memory.as_fd(), pages.as_fd(), vmm_pidfd];

        let mut running = self.running.lock();
        if let Some(server) = running.as_mut() {
            if server.child.try_wait()?.is_none() {
                server.send(mode, &fds)?;
                return Ok(ours);
            }
            *running = None;
        }
        running
            .insert(Running::start(&self.counters).context("cannot start the page server")?)
            .send(mode, &fds)?;
        Ok(ours)
    }

    /// Disconnects from the page server, which then exits after its last VM.
    pub fn release(&self) {
        self.running.lock().take();
    }

    /// Kills the page server. Call it only when no VM is left.
    pub fn stop(&self) {
        if let Some(mut server) = self.running.lock().take() {
            let _ = server.child.kill();
            let _ = server.child.wait();
        }
    }
}

impl Running {
    fn start(counters: &File) -> Result<Self> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (control, theirs) = rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        set_socket_timeout(&control, Timeout::Send, Some(SEND_TIMEOUT))?;
        // This path names the running program even after an upgrade has replaced its file.
        let child = Command::new("/proc/self/exe")
            .arg0("kindling")
            .arg(PageServer::SUBCOMMAND)
            .current_dir("/")
            .process_group(0)
            .stdin(theirs)
            .stdout(counters.try_clone()?)
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self { control, child })
    }

    fn send(&self, mode: u8, fds: &[BorrowedFd; REQUEST_FDS]) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(REQUEST_FDS))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(fds));
        let (mode, flags) = ([mode], SendFlags::NOSIGNAL);
        rustix::net::sendmsg(&self.control, &[IoSlice::new(&mode)], &mut attached, flags)
            .context("cannot reach the page server")?;
        Ok(())
    }
}

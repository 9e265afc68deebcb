//! One VM, whichever VMM runs it.

use std::fs::File;
use std::future::pending;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kindling_netfast::{Ports, Slot};
use kindling_snapfs::{TemplateFile, TemplateVersion, clone_file};
use rustix::net::RecvFlags;
use rustix::process::Signal;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::jail::Jail;
use crate::process::{Process, is_readable};
use crate::startup::START_TIMEOUT;
use crate::{Kind, Priority, Shape, firecracker, names, qemu, socket};

/// A dying VMM closes its sockets a little before its pidfd says why.
const LAST_BREATH: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Boot,
    RestoreMapped,
    RestorePaged,
}

/// The fields are dropped in order: the process ends before its jail goes and its slot is reused.
pub struct Vm {
    pub(crate) kind: Kind,
    pub(crate) shape: Shape,
    pub(crate) mode: Mode,
    pub(crate) process: Process,
    /// The session with the page server.
    pub(crate) paging: Option<std::os::unix::net::UnixStream>,
    pub(crate) root: Arc<File>,
    pub(crate) jail: Jail,
    pub(crate) slot: Slot,
}

impl Vm {
    /// Boots or restores the guest. On QEMU this gives the first stream to the agent.
    pub async fn start(&self) -> Result<Option<UnixStream>> {
        let start = async {
            match self.kind {
                Kind::Firecracker => {
                    firecracker::start(&self.root, self.shape, self.mode).await.map(|()| None)
                }
                Kind::Qemu => qemu::start(&self.root, self.mode).await.map(Some),
            }
        };
        self.guard(start).await.context("cannot start the VM")
    }

    /// Pauses a booted guest for good, and writes its state for [`Vm::export`].
    pub async fn snapshot(&self) -> Result<()> {
        let snapshot = async {
            match self.kind {
                Kind::Firecracker => firecracker::snapshot(&self.root).await,
                Kind::Qemu => qemu::snapshot(&self.root).await,
            }
        };
        self.guard(snapshot).await.context("cannot take a snapshot")
    }

    /// Copies the snapshot into a template. This blocks.
    pub fn export(&self, template: &TemplateVersion) -> Result<()> {
        use TemplateFile::{Disk, Memory, VmState};
        for (name, file) in
            [(names::DISK, Disk), (names::MEMORY, Memory), (names::VM_STATE, VmState)]
        {
            clone_file(&self.jail.root().join(name), &template.file(file))?;
        }
        Ok(())
    }

    /// Copies the disk as it is now. This blocks.
    pub fn export_disk(&self, to: &Path) -> Result<()> {
        clone_file(&self.jail.root().join(names::DISK), to).map(drop)
    }

    /// The sockets at which the guest's traffic arrives. They are handed over once.
    pub fn take_ports(&self) -> Option<Ports> {
        self.slot.take_ports()
    }

    pub fn dialer(&self) -> Dialer {
        Dialer { kind: self.kind, root: self.root.clone() }
    }

    pub fn set_priority(&self, priority: Priority) {
        self.process.set_priority(priority);
    }

    /// Stops the guest at once, leaving the slow part of ending it to the drop.
    pub fn freeze(&self) {
        self.process.signal(Signal::STOP);
    }

    pub fn is_lost(&self) -> bool {
        let paging = self.paging.as_ref().map(AsFd::as_fd);
        paging.into_iter().chain([self.process.pidfd()]).any(|fd| is_readable(fd, Duration::ZERO))
    }

    /// Waits until the VMM ends or its memory is no longer served, and says why.
    pub async fn lost(&self) -> String {
        let unserved = async {
            let Some(session) = &self.paging else { return pending().await };
            readable(session.as_fd()).await;
            let mut reason = [0; 512];
            match rustix::net::recv(session, &mut reason, RecvFlags::DONTWAIT | RecvFlags::PEEK) {
                Ok((len @ 1.., _)) => {
                    format!("the page server failed: {}", String::from_utf8_lossy(&reason[..len]))
                }
                _ => "the page server died, and the guest's memory with it".into(),
            }
        };
        let reason = tokio::select! {
            () = readable(self.process.pidfd()) => "the VMM ended".into(),
            reason = unserved => reason,
        };
        self.process.obituary().unwrap_or(reason)
    }

    /// The end of the guest's console, ready to be appended to a message.
    pub fn last_words(&self) -> String {
        self.process.last_words()
    }

    /// Gives up on `step` if the VM is lost or takes too long.
    async fn guard<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let mut lost = std::pin::pin!(self.lost());
        let error = tokio::select! {
            biased;
            result = timeout(START_TIMEOUT, step) => match result {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(error)) => error,
                Err(_) => anyhow!("the VMM gave no answer in {} s", START_TIMEOUT.as_secs()),
            },
            reason = &mut lost => return Err(anyhow!(reason)),
        };
        Err(match timeout(LAST_BREATH, lost).await {
            Ok(reason) => error.context(reason),
            Err(_) => error,
        })
    }
}

/// Also returns if `fd` cannot be watched: a VM that nobody watches is as good as lost.
async fn readable(fd: BorrowedFd<'_>) {
    // One descriptor cannot be registered twice, and a VM may have several watchers.
    let Ok(fd) = fd.try_clone_to_owned() else { return };
    // SAFETY: the registration owns the descriptor, which so stays open.
    if let Ok(fd) = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) } {
        let _ = fd.readable().await;
    }
}

/// Opens streams to a guest's agent.
#[derive(Clone)]
pub struct Dialer {
    kind: Kind,
    root: Arc<File>,
}

impl Dialer {
    /// Fails if the agent does not listen yet. It has no deadline of its own.
    pub async fn dial(&self) -> std::io::Result<UnixStream> {
        let mut stream = socket::connect(&self.root, names::AGENT)?;
        if self.kind == Kind::Firecracker {
            firecracker::open_vsock(&mut stream).await?;
        }
        Ok(stream)
    }
}

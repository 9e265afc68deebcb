//! The byte stream to the host: vsock on Firecracker, a virtio serial port on QEMU.

use std::os::fd::{BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use kindling_wire::{GuestLink, VSOCK_PORT};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::SocketFlags;

use crate::{boot, sys};

pub const LISTENER_TOKEN: u64 = 0;
pub const STREAM_TOKEN: u64 = 1;

pub struct Channel {
    /// Only vsock has a listener. A serial port stays open across host connections.
    listener: Option<OwnedFd>,
    stream: Option<OwnedFd>,
}

impl Channel {
    pub fn open(epoll: BorrowedFd) -> Result<Self> {
        if is_vsock() {
            let listener = sys::vsock_listener(VSOCK_PORT).context("cannot listen on vsock")?;
            epoll::add(epoll, &listener, EventData::new_u64(LISTENER_TOKEN), EventFlags::IN)?;
            return Ok(Self { listener: Some(listener), stream: None });
        }
        let port = open_serial_port(OFlags::NONBLOCK)?;
        watch(epoll, &port)?;
        Ok(Self { listener: None, stream: Some(port) })
    }

    /// A new connection replaces the old one, which the host has given up on.
    pub fn accept(&mut self, epoll: BorrowedFd, link: &mut GuestLink) {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        if let Some(listener) = &self.listener
            && let Ok(stream) = rustix::net::accept_with(listener, flags)
            && watch(epoll, &stream).is_ok()
        {
            self.stream = Some(stream);
            link.disconnected();
        }
    }

    /// Reads once into `link`. Returns whether there may be more.
    pub fn read(&mut self, link: &mut GuestLink, buffer: &mut [u8]) -> bool {
        let Some(stream) = &self.stream else { return false };
        match rustix::io::read(stream, &mut *buffer) {
            Err(Errno::AGAIN) => {}
            Ok(0) | Err(_) => self.lost(link),
            Ok(len) => {
                link.feed(&buffer[..len]);
                return true;
            }
        }
        false
    }

    pub fn flush(&mut self, link: &mut GuestLink) {
        while let Some(stream) = &self.stream {
            let bytes = link.outgoing();
            if bytes.is_empty() {
                return;
            }
            match rustix::io::write(stream, bytes) {
                Ok(0) | Err(Errno::AGAIN) => return,
                Ok(len) => link.wrote(len),
                Err(_) => return self.lost(link),
            }
        }
    }

    fn lost(&mut self, link: &mut GuestLink) {
        if self.listener.is_some() {
            self.stream = None;
            link.disconnected();
        }
    }
}

/// The kernel passes command-line parameters that it does not know as environment variables.
fn is_vsock() -> bool {
    std::env::var_os("KINDLING_CHANNEL").is_some_and(|kind| kind == "vsock")
}

fn open_serial_port(flags: OFlags) -> Result<OwnedFd> {
    let flags = flags | OFlags::RDWR | OFlags::CLOEXEC;
    rustix::fs::open(boot::find_device("vport")?, flags, Mode::empty())
        .context("cannot open the serial port")
}

/// Waits for the host's first connection, and returns it as a blocking stream.
pub fn open_blocking() -> Result<OwnedFd> {
    if !is_vsock() {
        let port = open_serial_port(OFlags::empty())?;
        // Until the host's end is announced, a read finds the end of the file.
        let mut fds = [PollFd::new(&port, PollFlags::IN)];
        while poll(&mut fds, None).map(|_| !fds[0].revents().contains(PollFlags::IN))? {}
        return Ok(port);
    }
    let listener = sys::vsock_listener(VSOCK_PORT)?;
    rustix::io::ioctl_fionbio(&listener, false)?;
    Ok(rustix::net::accept(listener)?)
}

/// Edge-triggered, because a serial port reports a hang-up for as long as no host is there.
fn watch(epoll: BorrowedFd, stream: &OwnedFd) -> rustix::io::Result<()> {
    let events = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
    epoll::add(epoll, stream, EventData::new_u64(STREAM_TOKEN), events)
}

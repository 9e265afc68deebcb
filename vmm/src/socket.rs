//! The Unix sockets in a jail.
//!
//! They are reached through descriptors, because a jail's path may be too long for a socket
//! address, and because a VMM could put a link to one of the host's sockets in their place.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

pub fn listen(root: &File, name: &str, uid: u32) -> io::Result<UnixListener> {
    let path = format!("/proc/self/fd/{}/{name}", root.as_raw_fd());
    let listener = UnixListener::bind(&path)?;
    std::os::unix::fs::chown(path, Some(uid), Some(uid))?;
    Ok(listener)
}

/// Connects without blocking, and returns a non-blocking stream.
pub fn try_connect(root: &File, name: &str) -> io::Result<UnixStream> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = rustix::fs::openat(root, name, flags, Mode::empty())?;
    let address = SocketAddrUnix::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &address)?;
    Ok(socket.into())
}

pub fn connect(root: &File, name: &str) -> io::Result<tokio::net::UnixStream> {
    tokio::net::UnixStream::from_std(try_connect(root, name)?)
}

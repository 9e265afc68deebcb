//! The sockets that receive all of a guest's traffic. Each guest gets new ones.

use std::fs::File;
use std::io;
use std::net::{SocketAddrV4, TcpListener, UdpSocket};
use std::os::unix::fs::FileExt;

use kindling_wire::net::GATEWAY_ADDRESS;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

pub const TCP_PORT: u16 = 15001;
pub const DNS_PORT: u16 = 53;

const BACKLOG: i32 = 256;

/// Both are non-blocking.
pub struct Ports {
    /// Gets every TCP connection, whatever its destination.
    pub tcp: TcpListener,
    pub dns: UdpSocket,
}

impl Ports {
    /// Opens the sockets in this thread's namespace.
    pub(crate) fn open() -> io::Result<Self> {
        let bound = |kind, port| -> io::Result<_> {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = rustix::net::socket_with(AddressFamily::INET, kind, flags, None)?;
            // Connections of a daemon that was killed may linger in the slot.
            rustix::net::sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
            rustix::net::bind(&socket, &SocketAddrV4::new(GATEWAY_ADDRESS, port))?;
            Ok(socket)
        };
        let tcp = bound(SocketType::STREAM, TCP_PORT)?;
        rustix::net::sockopt::set_tcp_nodelay(&tcp, true)?;
        rustix::net::listen(&tcp, BACKLOG)?;
        Ok(Self { tcp: tcp.into(), dns: bound(SocketType::DGRAM, DNS_PORT)?.into() })
    }
}

/// Reads the kernel's count of a namespace's sockets, including closed ones with unsent data.
pub(crate) struct SocketCounter(File);

impl SocketCounter {
    pub fn open() -> io::Result<Self> {
        File::open("/proc/thread-self/net/sockstat").map(Self)
    }

    pub fn is_zero(&self) -> bool {
        let mut text = [0; 512];
        let len = self.0.read_at(&mut text, 0).unwrap_or(0);
        let text = String::from_utf8_lossy(&text[..len]);
        text.contains("\nTCP: inuse 0 ") && text.contains("\nUDP: inuse 0 ")
    }
}

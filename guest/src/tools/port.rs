//! The tool that carries one TCP connection to a server in the guest.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result};
use kindling_wire::net::GUEST_ADDRESS;

use super::{READY, relay, reply};

/// A server with a full backlog accepts a connection only when the kernel retransmits the SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// Relays until the server closes its side.
pub fn run(port: u16, input: File, mut output: File) -> Result<()> {
    let server =
        connect(port).with_context(|| format!("port {port} is not open in the sandbox"))?;
    server.set_nodelay(true)?;
    reply(&mut output, &READY)?;
    let writer = server.try_clone()?;
    std::thread::spawn(move || {
        relay(input, &writer).and_then(|()| writer.shutdown(Shutdown::Write))
    });
    relay(server, output).context("the server broke the connection")
}

fn connect(port: u16) -> io::Result<TcpStream> {
    let connect =
        |ip: IpAddr| TcpStream::connect_timeout(&SocketAddr::new(ip, port), CONNECT_TIMEOUT);
    connect(Ipv4Addr::LOCALHOST.into()).or_else(|error| {
        let others = [Ipv6Addr::LOCALHOST.into(), GUEST_ADDRESS.into()];
        let is_refused = error.kind() == io::ErrorKind::ConnectionRefused;
        others.into_iter().filter(|_| is_refused).find_map(|ip| connect(ip).ok()).ok_or(error)
    })
}

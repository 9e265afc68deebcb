//! Opens streams to a guest's agent.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use kindling_wire::VSOCK_PORT;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::{Kind, names, socket};

/// The agent does not listen here, so the guest's kernel refuses at once.
const CLOSED_PORT: u32 = VSOCK_PORT - 1;

/// Each new connect interrupts the guest again, in case it has missed the last interrupt.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// For a guest that has just answered at [`CLOSED_PORT`].
const FIRST_CONNECT_TIMEOUT: Duration = Duration::from_millis(250);

pub struct Dialer {
    pub(crate) kind: Kind,
    pub(crate) root: Arc<File>,
    /// If set, the guest may not have noticed yet that the snapshot ended its connection.
    pub(crate) is_just_restored: bool,
}

impl Dialer {
    /// How many times the next [`Self::dial`] waits for the guest.
    pub fn round_trips(&self) -> u64 {
        if self.kind == Kind::Qemu { 0 } else { 1 + u64::from(self.is_just_restored) }
    }

    /// Connects to the agent, with no timeout. Fails if the agent is not listening yet.
    pub async fn dial(&mut self) -> io::Result<UnixStream> {
        if self.kind == Kind::Qemu {
            return socket::connect(&self.root, names::AGENT);
        }
        // Firecracker before 1.15 restarts its host port numbers after a restore. The first connect
        // can then look like the connection that the guest still has, and get no answer. A connect
        // to another port is always answered, and its interrupt also notifies the guest of the
        // snapshot.
        if self.is_just_restored {
            while timeout(FIRST_ANSWER_TIMEOUT, self.open_vsock(CLOSED_PORT)).await.is_err() {}
            self.is_just_restored = false;
            // The guest may still not have handled that, and the next port may be its old one.
            if let Ok(opened) = timeout(FIRST_CONNECT_TIMEOUT, self.open_vsock(VSOCK_PORT)).await {
                return opened;
            }
        }
        self.open_vsock(VSOCK_PORT).await
    }

    /// The agent sends nothing before the host's hello, so reading the reply consumes no other
    /// data.
    async fn open_vsock(&self, port: u32) -> io::Result<UnixStream> {
        let mut stream = socket::connect(&self.root, names::AGENT)?;
        stream.write_all(format!("CONNECT {port}\n").as_bytes()).await?;
        let (mut reply, mut len) = ([0; 32], 0);
        while !reply[..len].contains(&b'\n') {
            match stream.read(&mut reply[len..]).await? {
                0 => return Err(io::ErrorKind::ConnectionRefused.into()),
                read => len += read,
            }
        }
        if reply.starts_with(b"OK ") { Ok(stream) } else { Err(io::ErrorKind::InvalidData.into()) }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::os::unix::net::UnixListener;

    use super::*;

    #[tokio::test]
    async fn a_restored_guest_is_first_called_at_a_closed_port() {
        let jail = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(jail.path().join(names::AGENT)).unwrap();
        let answer = |stream: io::Result<std::os::unix::net::UnixStream>| {
            let (mut stream, mut line) = (BufReader::new(stream.unwrap()), String::new());
            stream.read_line(&mut line).unwrap();
            if line == "CONNECT 1024\n" {
                stream.get_mut().write_all(b"OK 1073741824\n").unwrap();
            }
            line
        };
        let vmm = std::thread::spawn(move || listener.incoming().take(3).map(answer).collect());

        let root = File::open(jail.path()).unwrap().into();
        let mut dialer = Dialer { kind: Kind::Firecracker, root, is_just_restored: true };
        dialer.dial().await.unwrap();
        dialer.dial().await.unwrap();
        // Unblocks the listener if the dialer made too few connections.
        drop(dialer.open_vsock(0).await);
        let calls: String = vmm.join().unwrap();
        assert_eq!(calls, "CONNECT 1023\nCONNECT 1024\nCONNECT 1024\n");
    }
}

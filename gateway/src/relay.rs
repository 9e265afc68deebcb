//! Relays bytes both ways without inspecting them, until both sides finish. A failure resets both.

use std::io;

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, Interest, split};
use tokio::net::TcpStream;

use crate::byte_counts::Direction;
use crate::flow::Flow;
use crate::socket::{Peeked, Socket, Stream};

const SPLICE_BYTES: usize = 256 * 1024;

/// Splice only while the guest has at most this many connections, since pipes cost file descriptors
/// and memory.
const MAX_SPLICED: usize = 32;

pub async fn copy(flow: &Flow, guest: impl Stream, server: impl Stream) {
    let ((from_guest, to_guest), (from_server, to_server)) = (split(guest), split(server));
    if tokio::try_join!(copy_one_way(from_guest, to_server), copy_one_way(from_server, to_guest))
        .is_err()
    {
        flow.reset.cancel();
    }
}

async fn copy_one_way(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    match tokio::io::copy(&mut from, &mut to).await {
        // Many programs close without a TLS close_notify, and their data must still be delivered.
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
        _ => to.shutdown().await.or(Ok(())),
    }
}

/// Uses `splice`, so that the bytes stay in the kernel. That pays off above a few hundred MiB/s.
pub async fn between_sockets(flow: &Flow, guest: Peeked<Socket>, mut server: Socket) {
    let (shared, free) = (&flow.guest.shared, flow.guest.connections.available_permits());
    let has_few = shared.settings.connections.get() as usize - free <= MAX_SPLICED;
    let Some(Ok(_pipes)) = has_few.then(|| shared.descriptors.try_acquire_many(4)) else {
        return copy(flow, guest, server).await;
    };
    let (unsent, guest) = guest.into_parts();
    let relay = async {
        server.write_all(&unsent).await?;
        tokio::try_join!(
            splice_one_way(flow, Direction::FromGuest, &guest.tcp, &server.tcp),
            splice_one_way(flow, Direction::ToGuest, &server.tcp, &guest.tcp)
        )
    };
    if relay.await.is_err() {
        flow.reset.cancel();
    }
}

async fn splice_one_way(
    flow: &Flow,
    direction: Direction,
    from: &TcpStream,
    to: &TcpStream,
) -> io::Result<()> {
    let (out, into) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    let _ = fcntl_setpipe_size(&into, SPLICE_BYTES);
    let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
    while !flow.reset.is_cancelled() {
        // The pipe is empty here, so `WouldBlock` can only come from the socket.
        let fill = || Ok(splice(from, None, &into, None, SPLICE_BYTES, flags)?);
        let mut len = from.async_io(Interest::READABLE, fill).await?;
        if len == 0 {
            // The peer may have closed already. The opposite direction will detect that.
            let _ = rustix::net::shutdown(to, rustix::net::Shutdown::Write);
            break;
        }
        flow.counts.add(direction, len);
        if let Some(time) = flow.guest.charge(len) {
            tokio::time::sleep_until(time).await;
        }
        while len > 0 {
            len -= to
                .async_io(Interest::WRITABLE, || Ok(splice(&out, None, to, None, len, flags)?))
                .await?;
        }
    }
    Ok(())
}

//! A flow's sockets, which count against its guest's limits, and a way to read ahead on a stream.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::byte_counts::{ByteCounts, Direction};
use crate::guest::Guest;
use crate::refusal::Refusal;

const PEEK_BYTES: usize = 4096;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

pub struct Socket {
    pub tcp: TcpStream,
    reset: CancellationToken,
    /// Set only on the guest-side socket. Both directions count against the guest's bandwidth
    /// limit.
    metered: Option<(Arc<Guest>, Arc<ByteCounts>)>,
    pause: Option<Pin<Box<Sleep>>>,
    _permits: Permits,
}

pub type Permits = [OwnedSemaphorePermit; 2];

impl Socket {
    /// Reserves one socket under the guest's limit `own`, and under the gateway's descriptor limit.
    pub fn permits(guest: &Guest, own: &Arc<Semaphore>) -> Result<Permits, Refusal> {
        let own = own.clone().try_acquire_owned().map_err(|_| {
            let most = guest.shared.settings.connections;
            Refusal::limit(format!("the sandbox is at gateway.connections, which is {most}"))
        })?;
        let shared = guest.shared.descriptors.clone().try_acquire_owned().map_err(|_| {
            Refusal::limit("the gateway has used its half of the daemon's limit on open files")
        })?;
        Ok([own, shared])
    }

    pub fn of_guest(
        tcp: TcpStream,
        (guest, counts): (&Arc<Guest>, &Arc<ByteCounts>),
        reset: &CancellationToken,
        permits: Permits,
    ) -> Self {
        let mut socket = Self::upstream(tcp, reset, permits);
        socket.metered = Some((guest.clone(), counts.clone()));
        socket
    }

    pub fn upstream(tcp: TcpStream, reset: &CancellationToken, _permits: Permits) -> Self {
        Self { tcp, reset: reset.clone(), metered: None, pause: None, _permits }
    }

    /// Runs one read or write under the bandwidth limit. `transfer` returns the bytes that it
    /// moved.
    fn transfer(
        &mut self,
        cx: &mut Context,
        direction: Direction,
        transfer: impl FnOnce(Pin<&mut TcpStream>, &mut Context) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if self.reset.is_cancelled() {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        if let Some(pause) = &mut self.pause {
            ready!(pause.as_mut().poll(cx));
            self.pause = None;
        }
        let len = ready!(transfer(Pin::new(&mut self.tcp), cx))?;
        let until = self.metered.as_ref().and_then(|(guest, counts)| {
            counts.add(direction, len);
            guest.charge(len)
        });
        self.pause = until.map(|time| Box::pin(sleep_until(time)));
        Poll::Ready(Ok(len))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Close with a reset, or the kernel would keep delivering buffered data.
        if self.reset.is_cancelled() {
            let _ = self.tcp.set_zero_linger();
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        let read = self.get_mut().transfer(cx, Direction::FromGuest, |tcp, cx| {
            tcp.poll_read(cx, buf).map_ok(|()| buf.filled().len() - before)
        });
        read.map_ok(drop)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().transfer(cx, Direction::ToGuest, |tcp, cx| tcp.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        bufs: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().transfer(cx, Direction::ToGuest, |tcp, cx| tcp.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}

/// A stream whose first bytes can be inspected without being consumed.
pub struct Peeked<S> {
    stream: S,
    seen: Vec<u8>,
}

impl<S: Stream> Peeked<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, seen: Vec::new() }
    }

    pub fn seen(&self) -> &[u8] {
        &self.seen
    }

    /// Buffers more bytes, and returns false at the end of the stream. Cancel-safe.
    pub async fn peek_more(&mut self) -> io::Result<bool> {
        self.seen.reserve(PEEK_BYTES);
        Ok(self.stream.read_buf(&mut self.seen).await? > 0)
    }

    pub fn skip(&mut self, len: usize) {
        self.seen = self.seen.split_off(len);
    }

    pub fn into_parts(self) -> (Vec<u8>, S) {
        (self.seen, self.stream)
    }
}

impl<S: Stream> AsyncRead for Peeked<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.seen.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, buf);
        }
        let len = self.seen.len().min(buf.remaining());
        buf.put_slice(&self.seen[..len]);
        self.skip(len);
        Poll::Ready(Ok(()))
    }
}

impl<S: Stream> AsyncWrite for Peeked<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bufs: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

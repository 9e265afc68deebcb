//! A request body that is read to its end even if it is dropped.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::EXPECT;
use hyper::{Request, Version};
use tokio::runtime::Handle;

use crate::byte_counts::{ByteCounts, Direction};

/// How long a client may keep sending a body that has been dropped.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(120);

/// hyper closes an HTTP/1 connection whose request body is dropped, without saying so in the reply.
/// A client that is still sending then misses the refusal, and one that has finished sees its next
/// request fail. So this wrapper reads and discards the rest of the body on drop.
pub struct DrainOnDrop {
    body: Option<Incoming>,
    blocks_connection: bool,
    /// With `Expect: 100-continue`, the client sends no body until the first read asks for it. If
    /// refused, it may send its next request instead of the body.
    expects_continue: bool,
    /// Counts the bytes that are read, and not those that are discarded.
    pub(crate) counts: Option<Arc<ByteCounts>>,
}

impl DrainOnDrop {
    pub fn wrap(request: Request<Incoming>) -> Request<Self> {
        let blocks_connection = request.version() < Version::HTTP_2;
        let expects_continue = request.headers().contains_key(EXPECT);
        request.map(|body| Self {
            body: Some(body),
            blocks_connection,
            expects_continue,
            counts: None,
        })
    }
}

impl Body for DrainOnDrop {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.expects_continue = false;
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(cx));
        self.blocks_connection &= matches!(frame, Some(Ok(_)));
        if let (Some(counts), Some(Ok(frame))) = (&self.counts, &frame) {
            counts.add(Direction::FromGuest, frame.data_ref().map_or(0, Bytes::len));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

impl Drop for DrainOnDrop {
    fn drop(&mut self) {
        if self.blocks_connection
            && !self.expects_continue
            && let Some(mut body) = self.body.take().filter(|body| !body.is_end_stream())
            && let Ok(runtime) = Handle::try_current()
        {
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            runtime.spawn(tokio::time::timeout(DRAIN_TIMEOUT, discard));
        }
    }
}

//! A request's body that is read to its end even when nobody wants it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::EXPECT;
use hyper::{Request, Version};
use tokio::runtime::Handle;

/// How long a request that has its answer may go on sending.
const PATIENCE: Duration = Duration::from_secs(120);

/// hyper closes an HTTP/1 connection whose body is dropped, and its reply does not say so. That
/// hides a refusal from a client that is still sending, and fails the next request of one that is
/// not. So what is left of this body is read and discarded.
pub struct Drained {
    body: Option<Incoming>,
    holds_up_connection: bool,
    /// The client sends nothing until the first read asks for it, and if refused may send its next
    /// request in place of this body.
    waits_to_be_asked: bool,
}

impl Drained {
    pub fn wrap(request: Request<Incoming>) -> Request<Self> {
        let holds_up_connection = request.version() < Version::HTTP_2;
        let waits_to_be_asked = request.headers().contains_key(EXPECT);
        request.map(|body| Self { body: Some(body), holds_up_connection, waits_to_be_asked })
    }
}

impl Body for Drained {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.waits_to_be_asked = false;
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(cx));
        self.holds_up_connection &= matches!(frame, Some(Ok(_)));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

impl Drop for Drained {
    fn drop(&mut self) {
        if self.holds_up_connection
            && !self.waits_to_be_asked
            && let Some(mut body) = self.body.take().filter(|body| !body.is_end_stream())
            && let Ok(runtime) = Handle::try_current()
        {
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            runtime.spawn(tokio::time::timeout(PATIENCE, discard));
        }
    }
}

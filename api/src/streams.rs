//! Raw bodies of any length, in and out.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use kindling_runtime::{Error, Result, ToolRun};
use tokio::time::timeout;

/// How long an upload may send nothing; and how long one that was refused may go on sending.
const PATIENCE: Duration = Duration::from_secs(120);

/// A request's body, which ends in an error unless it is whole.
pub fn pieces(body: Body) -> impl Stream<Item = Result<Bytes>> + Send {
    futures_util::stream::unfold(Unread(Some(body.into_data_stream())), async |mut body| {
        let piece = match timeout(PATIENCE, body.next()).await {
            Ok(piece) => piece?.map_err(|error| format!("the body broke off: {error}")),
            Err(_) => Err(format!("the body stopped for {} s", PATIENCE.as_secs())),
        };
        Some((piece.map_err(Error::Invalid), body))
    })
}

/// Many clients read the reply only when they have sent everything. Closing on them would hide the
/// refusal, so what is left is read and discarded.
struct Unread(Option<BodyDataStream>);

impl Stream for Unread {
    type Item = std::result::Result<Bytes, axum::Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Self::Item>> {
        let next = self.0.as_mut().map_or(Poll::Ready(None), |body| body.poll_next_unpin(cx));
        self.0.take_if(|_| matches!(next, Poll::Ready(None | Some(Err(_)))));
        next
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        if let Some((mut body, shard)) =
            self.0.take().zip(tokio::runtime::Handle::try_current().ok())
        {
            shard.spawn(timeout(
                PATIENCE,
                async move { while let Some(Ok(_)) = body.next().await {} },
            ));
        }
    }
}

/// A failure breaks the reply off, so that no client takes a part for the whole.
pub fn output(tool: ToolRun, len: Option<u64>) -> Body {
    Body::from_stream(futures_util::stream::try_unfold((tool, len), async |(mut tool, left)| {
        let Some(mut bytes) = tool.bytes().await? else { return Ok::<_, Error>(None) };
        // The guest may send more than it said.
        bytes.truncate(left.map_or(usize::MAX, |left| left as usize));
        let left = left.map(|left| left - bytes.len() as u64);
        Ok(Some((bytes, (tool, left))).filter(|(bytes, _)| !bytes.is_empty()))
    }))
}

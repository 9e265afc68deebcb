//! Streams raw request and response bodies of any length.

use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use kindling_runtime::vm::ToolRun;
use kindling_runtime::{Error, Result};
use tokio::time::timeout;

/// How long an upload may send nothing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// A request's body as a stream, which ends in an error if the body is incomplete.
pub fn pieces(body: Body) -> impl Stream<Item = Result<Bytes>> + Send {
    futures_util::stream::unfold(body.into_data_stream(), async |mut body| {
        let piece = match timeout(IDLE_TIMEOUT, body.next()).await {
            Ok(piece) => piece?.map_err(|error| format!("the body broke off: {error}")),
            Err(_) => Err(format!("the body stopped for {} s", IDLE_TIMEOUT.as_secs())),
        };
        Some((piece.map_err(Error::Invalid), body))
    })
}

/// An error aborts the reply, so that a client cannot mistake a partial body for a complete one.
pub fn output(tool: ToolRun, len: Option<u64>) -> Body {
    Body::from_stream(futures_util::stream::try_unfold((tool, len), async |(mut tool, left)| {
        let Some(mut bytes) = tool.bytes().await? else { return Ok::<_, Error>(None) };
        // The guest may send more than the length that it announced.
        bytes.truncate(left.map_or(usize::MAX, |left| left as usize));
        let left = left.map(|left| left - bytes.len() as u64);
        Ok(Some((bytes, (tool, left))).filter(|(bytes, _)| !bytes.is_empty()))
    }))
}

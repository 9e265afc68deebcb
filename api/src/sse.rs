//! Server-sent events. Their source is read only as fast as the client reads.

use std::convert::Infallible;
use std::io::Write;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use kindling_model::{Chunk, Lost, Start};
use kindling_runtime::guest::Watch;
use kindling_runtime::{Error, Notice, Reader, Record, Subscription, describe_exit};
use kindling_wire::Stream;
use serde::Serialize;
use serde_json::json;

use crate::error::ApiError;

/// A comment is sent this often, so that proxies leave a quiet stream open.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
const COMMENT: &[u8] = b":\n\n";

/// `finish` runs before the exit is sent, and its error takes the exit's place.
pub fn log(
    start: Option<&Start>,
    reader: Reader,
    finish: impl Future<Output = Result<(), Error>> + Send + 'static,
) -> Response {
    let first = start.map(|start| event(Some(1), "start", start));
    reply(first, (reader, finish), |(mut reader, finish)| async move {
        let Ok((id, record)) = tokio::time::timeout(KEEP_ALIVE, reader.next()).await else {
            return (COMMENT.into(), Some((reader, finish)));
        };
        let text = match record {
            Record::Output(stream, bytes) => {
                let name = if stream == Stream::Stdout { "stdout" } else { "stderr" };
                event(Some(id), name, Chunk::new(bytes.into()))
            }
            Record::Lost(events) => event(Some(id), "lost", Lost { events }),
            Record::End(Ok(exit)) => {
                let last = finish
                    .await
                    .map_or_else(failure, |()| event(Some(id), "exit", describe_exit(exit)));
                return (last, None);
            }
            Record::End(Err(error)) => return (failure(error), None),
        };
        (text, Some((reader, finish)))
    })
}

pub fn changes(watch: Watch) -> Response {
    reply(None, watch, |mut watch| async move {
        match tokio::time::timeout(KEEP_ALIVE, watch.next()).await {
            Err(_) => (COMMENT.into(), Some(watch)),
            Ok(Ok(Some(change))) => (event(None, "change", change), Some(watch)),
            Ok(Ok(None)) => (COMMENT.into(), None),
            Ok(Err(error)) => (failure(error), None),
        }
    })
}

pub fn life(subscription: Subscription) -> Response {
    reply(None, subscription, |mut subscription| async move {
        let text = match tokio::time::timeout(KEEP_ALIVE, subscription.next()).await {
            Err(_) => COMMENT.into(),
            Ok(Some((id, Notice::Event(change)))) => {
                event(Some(id), json!(change.kind).as_str().unwrap_or_default(), change)
            }
            Ok(Some((id, Notice::Lost))) => event(Some(id), "lost", json!({})),
            Ok(None) => return (COMMENT.into(), None),
        };
        (text, Some(subscription))
    })
}

/// `step` returns the next text, along with the source unless the stream has ended.
fn reply<S: Send + 'static, F>(first: Option<Vec<u8>>, source: S, step: fn(S) -> F) -> Response
where
    F: Future<Output = (Vec<u8>, Option<S>)> + Send + 'static,
{
    let body =
        futures_util::stream::unfold((first, Some(source)), move |(first, source)| async move {
            let (text, source) = match first {
                Some(first) => (first, source),
                None => step(source?).await,
            };
            Some((Ok::<_, Infallible>(text), (None, source)))
        });
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-store")];
    (headers, Body::from_stream(body)).into_response()
}

/// The error event has no id, since an interrupted command will use the next id for its next
/// output.
fn failure(error: Error) -> Vec<u8> {
    event(None, "error", ApiError::from(error).body())
}

fn event(id: Option<u64>, name: &str, data: impl Serialize) -> Vec<u8> {
    let mut text = id.map(|id| format!("id: {id}\n")).unwrap_or_default().into_bytes();
    let _ = write!(text, "event: {name}\ndata: ");
    serde_json::to_writer(&mut text, &data).expect("an event is plain data");
    text.extend(b"\n\n");
    text
}

//! The Connect protocol's streams, in JSON: each frame is a flag, a length and a message.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use kindling_model::ErrorCode;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::io::StreamReader;

use crate::body::BodyReservation;
use crate::e2b::errors::{in_connect, unsupported};
use crate::e2b::names::header;
use crate::error::{ApiError, Result};
use crate::{App, extract};

pub const STREAM: &str = "application/connect+json";

const HEAD_BYTES: usize = 5;
const MESSAGE: u8 = 0;
const LAST: u8 = 2;

const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// The timeout that the client set for the call.
#[derive(Clone, Copy)]
pub struct CallTimeout(pub Option<Duration>);

impl<S: Send + Sync> FromRequestParts<S> for CallTimeout {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let Some(text) = header(&parts.headers, "connect-timeout-ms") else {
            return Ok(Self(None));
        };
        let ms = text.parse().ok().filter(|ms| *ms < 10u64.pow(10));
        let ms = ms.ok_or_else(|| ApiError::invalid("Connect-Timeout-Ms is not 1 to 10 digits"))?;
        Ok(Self((ms > 0).then(|| Duration::from_millis(ms))))
    }
}

/// The one message of a request whose reply is a stream.
pub struct SingleMessage<T>(
    pub T,
    #[expect(dead_code, reason = "it is only held")] pub BodyReservation,
);

impl<T: DeserializeOwned> FromRequest<std::sync::Arc<App>> for SingleMessage<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &std::sync::Arc<App>) -> Result<Self> {
        if request.headers().get(CONTENT_TYPE).is_none_or(|kind| kind != STREAM) {
            return Err(unsupported(format!("streams other than {STREAM}")));
        }
        let (bytes, reservation) = app.body_budget.read(request).await?;
        let body = stream::iter([Ok(Bytes::from(bytes))]);
        let first = std::pin::pin!(messages(body, app.body_budget.max_body_bytes)).next().await;
        let first = first.ok_or_else(|| ApiError::invalid("the request has no message"))?;
        Ok(Self(first?, reservation))
    }
}

pub fn messages<T: DeserializeOwned>(
    pieces: impl Stream<Item = kindling_runtime::Result<Bytes>>,
    most_bytes: usize,
) -> impl Stream<Item = Result<T>> {
    let mut framing = LengthDelimitedCodec::builder();
    framing.length_field_offset(1).num_skip(0).length_adjustment(HEAD_BYTES as isize);
    let reader = StreamReader::new(pieces.map_err(io::Error::other));
    framing.max_frame_length(most_bytes).new_read(reader).map(move |frame| match frame {
        Ok(frame) if frame[0] == MESSAGE => extract::parse(&frame[HEAD_BYTES..]),
        Ok(_) => Err(unsupported("compressed messages")),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(ApiError::invalid(
            format!("a message is over {most_bytes} bytes, which is limits.body_bytes"),
        )),
        Err(error) => Err(ApiError::invalid(format!("a message is cut off: {error}"))),
    })
}

/// `idle` is a keep-alive message. It is sent often enough for a client that applies the call's
/// timeout to each read.
pub fn reply(
    CallTimeout(call_timeout): CallTimeout,
    idle: Value,
    messages: impl Stream<Item = Result<Value>> + Send + 'static,
) -> Response {
    let deadline = call_timeout.map(|time| Instant::now() + time);
    let gap = call_timeout.map_or(KEEP_ALIVE, |time| KEEP_ALIVE.min(time / 3));
    let idle = frame(MESSAGE, &idle);
    let frames = stream::unfold(Some(messages.boxed()), move |messages| {
        let (idle, soon) = (idle.clone(), Instant::now() + gap);
        async move {
            let (mut messages, is_late) =
                (messages?, || deadline.is_some_and(|it| it <= Instant::now()));
            Some(
                match timeout_at(deadline.map_or(soon, |it| it.min(soon)), messages.next()).await {
                    Ok(Some(Err(error))) => (Ok::<_, Infallible>(last(error)), None),
                    Ok(None) => (Ok(frame(LAST, &json!({}))), None),
                    _ if is_late() => (Ok(last(deadline_exceeded())), None),
                    Ok(Some(Ok(message))) => (Ok(frame(MESSAGE, &message)), Some(messages)),
                    Err(_) => (Ok(idle), Some(messages)),
                },
            )
        }
    });
    ([(CONTENT_TYPE, STREAM)], Body::from_stream(frames)).into_response()
}

pub fn refuse_stream(error: ApiError) -> Response {
    ([(CONTENT_TYPE, STREAM)], last(error)).into_response()
}

pub fn deadline_exceeded() -> ApiError {
    ApiError::new(StatusCode::GATEWAY_TIMEOUT, ErrorCode::DeadlineExceeded, "the timeout is over")
}

pub fn lost(what: &str) -> ApiError {
    let message = format!("{what} came faster than it was read, and some is lost");
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, ErrorCode::DataLoss, message)
}

fn last(error: ApiError) -> Bytes {
    frame(LAST, &json!({"error": in_connect(error)}))
}

fn frame(flag: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    [&[flag][..], &(text.len() as u32).to_be_bytes(), text.as_bytes()].concat().into()
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read(bytes: &[u8], step: usize) -> Result<Vec<Value>> {
        let pieces = bytes.chunks(step).map(|piece| Ok(Bytes::copy_from_slice(piece)));
        messages(stream::iter(pieces), 1000).try_collect().now_or_never().unwrap()
    }

    #[test]
    fn a_message_that_is_too_long_is_told_the_limit() {
        let error = read(&frame(MESSAGE, &json!({"text": "x".repeat(1000)})), 7).unwrap_err();
        assert_eq!(error.message, "a message is over 1000 bytes, which is limits.body_bytes");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_survive_any_split_and_no_cut(texts in prop::collection::vec(".{0,20}", 1..5), step in 1..40usize) {
            let sent: Vec<_> = texts.iter().map(|text| json!({"text": text})).collect();
            let bytes: Vec<_> = sent.iter().flat_map(|message| frame(MESSAGE, message)).collect();
            prop_assert_eq!(read(&bytes, step).unwrap(), sent);
            prop_assert!(read(&bytes[..bytes.len() - 1], step).is_err());
        }

        #[test]
        fn no_bytes_panic(bytes in prop::collection::vec(prop_oneof![Just(0u8), any::<u8>()], 0..40)) {
            let _ = read(&bytes, 7);
        }
    }
}

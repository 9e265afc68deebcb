//! Replies to the guest: a server's reply with any secret masked, or the gateway's own refusal.

use std::io;

use bytes::{Bytes, BytesMut};
use futures_util::stream::unfold;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::Response;
use hyper::body::{Body as _, Frame, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::refusal::Refusal;
use crate::secrets::Redactor;
use crate::socket::Stream;

pub type Body = UnsyncBoxBody<Bytes, hyper::Error>;

/// Builds a refusal in plain text, which git and pip show to their users.
pub fn refuse(refusal: &Refusal, sandbox: &str) -> Response<Body> {
    let text = Full::from(refusal.explain(sandbox)).map_err(|never| match never {});
    let mut response = Response::new(text.boxed_unsync());
    *response.status_mut() = refusal.status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}

pub fn redact(mut response: Response<Incoming>, redactor: Option<Redactor>) -> Response<Body> {
    if let Some(redactor) = &redactor {
        response.extensions_mut().remove::<ReasonPhrase>();
        mask_headers(response.headers_mut(), redactor);
    }
    response.map(|body| match redactor {
        Some(redactor) if !body.is_end_stream() => mask_body(body, redactor),
        _ => body.boxed_unsync(),
    })
}

fn mask_headers(headers: &mut HeaderMap, redactor: &Redactor) {
    for value in headers.values_mut() {
        if let Some(masked) = redactor.mask(value.as_bytes()) {
            *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static("*"));
        }
    }
}

fn mask_body(body: Incoming, redactor: Redactor) -> Body {
    let data = |bytes| Some(Ok(Frame::data(bytes)));
    // Each step yields up to two items: the bytes that are safe to send, then the trailers if the
    // body has ended.
    let steps = unfold(Some((body, redactor)), move |state| async move {
        let (mut body, mut redactor) = state?;
        let last = match redactor.wait(body.frame()).await {
            None => return Some(([data(redactor.flush()), None], Some((body, redactor)))),
            Some(Some(Ok(frame))) => match frame.into_data() {
                Ok(piece) => {
                    return Some(([data(redactor.push(piece)), None], Some((body, redactor))));
                }
                Err(mut trailers) => {
                    trailers.trailers_mut().into_iter().for_each(|it| mask_headers(it, &redactor));
                    Some(Ok(trailers))
                }
            },
            // Discard the held-back bytes, which may be most of a secret.
            Some(Some(Err(error))) => return Some(([Some(Err(error)), None], None)),
            Some(None) => None,
        };
        Some(([data(redactor.flush()), last], None))
    });
    let is_not_empty = |frame: &hyper::Result<Frame<Bytes>>| {
        !frame.as_ref().is_ok_and(|frame| frame.data_ref().is_some_and(Bytes::is_empty))
    };
    let frames = futures_util::StreamExt::flat_map(steps, move |frames| {
        futures_util::stream::iter(frames.into_iter().flatten().filter(is_not_empty))
    });
    StreamBody::new(frames).boxed_unsync()
}

/// Relays a WebSocket. The protocol does not XOR-mask a server's frames, so an echoed secret can be
/// found in the raw bytes.
pub async fn tunnel(guest: impl Stream, server: impl Stream, redactor: Redactor) -> io::Result<()> {
    let (mut from_guest, to_guest) = tokio::io::split(guest);
    let (from_server, mut to_server) = tokio::io::split(server);
    let up = async {
        tokio::io::copy(&mut from_guest, &mut to_server).await?;
        to_server.shutdown().await
    };
    tokio::try_join!(up, copy_masked(from_server, to_guest, redactor)).map(drop)
}

async fn copy_masked(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut redactor: Redactor,
) -> io::Result<()> {
    loop {
        let mut piece = BytesMut::with_capacity(16 * 1024);
        let safe = match redactor.wait(from.read_buf(&mut piece)).await {
            Some(Ok(1..)) => redactor.push(piece.freeze()),
            None => redactor.flush(),
            // Many servers close without a TLS close_notify. The WebSocket framing reveals any
            // truncation.
            Some(Err(error)) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
            Some(_) => break,
        };
        to.write_all(&safe).await?;
        to.flush().await?;
    }
    to.write_all(&redactor.flush()).await?;
    to.shutdown().await
}

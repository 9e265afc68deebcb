//! A command as one JSON reply, with its output bounded for each stream and for the whole daemon.

use std::sync::Arc;

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use kindling_model::{CommandDetail, CommandResult};
use kindling_runtime::{Error, Joiner, Process, Reader, Record, describe_exit};
use kindling_wire::Stream;
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::App;
use crate::error::Result;

/// Output this short is outside the shared budget, so other commands' large output cannot truncate
/// it. Its reply is also quick enough to encode on a shard.
const SMALL_BYTES: usize = 64 * 1024;

/// A stream's text, and its base64 if the text is not exact.
type Text = (String, Option<String>);

/// Waits for the command to exit, and then for `finish`.
pub async fn result(
    app: &App,
    id: String,
    mut reader: Reader,
    finish: impl Future<Output = kindling_runtime::Result<()>>,
) -> Result<Response> {
    let (mut buffers, mut is_lost) = (<[Buffer; 2]>::default(), false);
    let exit = loop {
        match reader.next().await.1 {
            Record::Output(stream, bytes) => add(app, &mut buffers, stream, &bytes),
            Record::Lost(_) => is_lost = true,
            Record::End(exit) => break describe_exit(exit?),
        }
    };
    finish.await?;
    reply(buffers, move |[(stdout, stdout_base64), (stderr, stderr_base64)], truncated| {
        let truncated = truncated || is_lost;
        CommandResult { id, exit, stdout, stderr, stdout_base64, stderr_base64, truncated }
    })
    .await
}

/// Replies with the command's current state and output.
pub async fn detail(app: &App, process: &Process) -> Result<Response> {
    let (info, (chunks, is_lost)) = (process.describe(), process.log.contents());
    let mut buffers = Default::default();
    chunks.into_iter().for_each(|(stream, bytes)| add(app, &mut buffers, stream, &bytes));
    reply(buffers, move |[(stdout, stdout_base64), (stderr, stderr_base64)], truncated| {
        let truncated = truncated || is_lost;
        CommandDetail { info, stdout, stderr, stdout_base64, stderr_base64, truncated }
    })
    .await
}

fn add(app: &App, buffers: &mut [Buffer; 2], stream: Stream, bytes: &[u8]) {
    buffers[stream as usize].add(
        bytes,
        app.runtime.config().limits.output_bytes,
        &app.output_budget,
    );
}

async fn reply<T: Serialize>(
    mut buffers: [Buffer; 2],
    describe: impl FnOnce([Text; 2], bool) -> T + Send + 'static,
) -> Result<Response> {
    let is_small = buffers.iter().all(|buffer| buffer.bytes.len() <= SMALL_BYTES);
    let encode = move || {
        let truncated = buffers.iter().any(|buffer| buffer.truncated);
        let result = describe(buffers.each_mut().map(Buffer::text), truncated);
        let json = serde_json::to_vec(&result).expect("a result is plain data");
        Bytes::from_owner(ReservedReply { json, _buffers: buffers })
    };
    let body = match is_small {
        true => encode(),
        false => {
            tokio::task::spawn_blocking(encode).await.map_err(|e| Error::Host(e.to_string()))?
        }
    };
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    truncated: bool,
    share: Option<OwnedSemaphorePermit>,
}

impl Buffer {
    fn add(&mut self, bytes: &[u8], limit: usize, budget: &Arc<Semaphore>) {
        let room = if self.truncated { 0 } else { limit - self.bytes.len() };
        let kept = &bytes[..bytes.len().min(room)];
        self.truncated |= kept.len() < bytes.len();
        if self.bytes.len() + kept.len() > SMALL_BYTES {
            match (budget.clone().try_acquire_many_owned(encoded_len(kept)), &mut self.share) {
                (Ok(more), Some(share)) => share.merge(more),
                (Ok(first), share) => *share = Some(first),
                (Err(_), _) => return self.truncated = true,
            }
        }
        self.bytes.extend(kept);
    }

    fn text(&mut self) -> Text {
        let bytes = std::mem::take(&mut self.bytes);
        let bytes = if self.truncated { Joiner::default().push(bytes) } else { bytes };
        match String::from_utf8(bytes) {
            Ok(text) => (text, None),
            Err(error) => {
                let bytes = error.as_bytes();
                (String::from_utf8_lossy(bytes).into(), Some(BASE64_STANDARD.encode(bytes)))
            }
        }
    }
}

/// Estimates the size of `bytes` in a reply. A control character takes six bytes, and a byte that
/// is not UTF-8 takes three plus its share of the base64.
fn encoded_len(bytes: &[u8]) -> u32 {
    let cost = |byte: &u8| {
        if byte.is_ascii_control() {
            6
        } else if byte.is_ascii() {
            1
        } else {
            4
        }
    };
    bytes.iter().map(cost).sum()
}

/// A reply keeps its share of the budget until the client has taken it.
struct ReservedReply {
    json: Vec<u8>,
    _buffers: [Buffer; 2],
}

impl AsRef<[u8]> for ReservedReply {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

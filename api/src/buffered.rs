//! A command as one JSON reply, with its output bounded for each stream and for the whole daemon.

use std::sync::Arc;

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use kindling_client::model::CommandResult;
use kindling_runtime::{Error, Output};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::App;
use crate::error::Result;
use crate::routes::commands::{Job, describe_exit};
use crate::utf8::Joiner;

/// A stream this short is outside the shared budget, so others' floods cannot cut it. Its reply is
/// also quick enough to encode on a shard.
const SMALL_BYTES: usize = 64 * 1024;

pub async fn reply(app: &App, mut job: Job) -> Result<Response> {
    let limit = app.runtime.config().limits.output_bytes;
    let mut buffers: [Buffer; 2] = Default::default();
    let exit = loop {
        match job.command.next().await? {
            Output::Bytes(stream, bytes) => {
                buffers[stream as usize].add(&bytes, limit, &app.output_budget);
            }
            Output::Exit(exit) => break describe_exit(exit),
        }
    };
    let (id, is_small) = (job.command.id(), buffers.iter().all(|b| b.bytes.len() <= SMALL_BYTES));
    drop(job);
    let encode = move || {
        let truncated = buffers.iter().any(|buffer| buffer.truncated);
        let [(stdout, stdout_base64), (stderr, stderr_base64)] =
            buffers.each_mut().map(Buffer::text);
        let result =
            CommandResult { id, exit, stdout, stderr, stdout_base64, stderr_base64, truncated };
        let json = serde_json::to_vec(&result).expect("a result is plain data");
        Bytes::from_owner(Held { json, _buffers: buffers })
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

    /// Takes the output as text, and also as base64 if the text is not exact.
    fn text(&mut self) -> (String, Option<String>) {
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

/// About what `bytes` take in a reply, where a control character is six bytes, and a byte that is
/// not UTF-8 is three and its share of base64.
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
struct Held {
    json: Vec<u8>,
    _buffers: [Buffer; 2],
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

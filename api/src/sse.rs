//! A command as server-sent events. It is read only as fast as the client reads.

use std::convert::Infallible;
use std::io::Write;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use kindling_client::model::{Chunk, Start};
use kindling_runtime::Output;
use kindling_wire::Stream;
use serde::Serialize;

use crate::error::ApiError;
use crate::routes::commands::{Job, describe_exit};
use crate::utf8::Joiner;

/// A comment is sent this often, so that proxies leave a quiet stream open.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

pub fn reply(job: Job) -> Response {
    let start = Start { id: job.command.id(), pid: job.command.pid() };
    let mut events =
        Events { job: Some(job), joiners: Default::default(), last_id: 0, text: vec![] };
    events.add("start", start);
    let body = futures_util::stream::unfold(events, async |mut events| {
        Some((Ok::<_, Infallible>(events.next().await?), events))
    });
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-store")];
    (headers, Body::from_stream(body)).into_response()
}

struct Events {
    job: Option<Job>,
    joiners: [Joiner; 2],
    last_id: u64,
    text: Vec<u8>,
}

impl Events {
    async fn next(&mut self) -> Option<Vec<u8>> {
        while self.text.is_empty() {
            match tokio::time::timeout(KEEP_ALIVE, self.job.as_mut()?.command.next()).await {
                Err(_) => self.text.extend(b":\n\n"),
                Ok(Ok(Output::Bytes(stream, bytes))) => {
                    let bytes = self.joiners[stream as usize].push(bytes);
                    self.add_output(stream, bytes);
                }
                Ok(Ok(Output::Exit(exit))) => self.end("exit", describe_exit(exit)),
                Ok(Err(error)) => self.end("error", ApiError::from(error).body()),
            }
        }
        Some(std::mem::take(&mut self.text))
    }

    /// The job goes first, so a run's sandbox is gone by the time its client hears of the end.
    fn end(&mut self, name: &str, data: impl Serialize) {
        self.job = None;
        for stream in [Stream::Stdout, Stream::Stderr] {
            let rest = self.joiners[stream as usize].finish();
            self.add_output(stream, rest);
        }
        self.add(name, data);
    }

    fn add_output(&mut self, stream: Stream, bytes: Vec<u8>) {
        if !bytes.is_empty() {
            self.add(if stream == Stream::Stdout { "stdout" } else { "stderr" }, Chunk::new(bytes));
        }
    }

    fn add(&mut self, name: &str, data: impl Serialize) {
        self.last_id += 1;
        let _ = write!(self.text, "id: {}\nevent: {name}\ndata: ", self.last_id);
        serde_json::to_writer(&mut self.text, &data).expect("an event is plain data");
        self.text.extend(b"\n\n");
    }
}

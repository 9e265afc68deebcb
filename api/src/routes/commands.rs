//! Running a command, in a sandbox that exists or in one made for it.

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use kindling_client::model::{CommandResult, ErrorBody, Exit, RunCommand, RunOnce};
use kindling_runtime::{Caller, Command, Runtime};

use super::sandboxes::server_timing;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Name, WantsEvents};
use crate::{App, State, buffered, sse};

/// A command that has started, and what ends with it.
pub struct Job {
    pub command: Command,
    _sandbox: Option<Disposable>,
}

/// A sandbox that is deleted when this is dropped, as it is when its client leaves.
struct Disposable {
    runtime: Arc<Runtime>,
    caller: Caller,
    id: String,
}

impl Drop for Disposable {
    fn drop(&mut self) {
        let _ = self.runtime.delete(&self.caller, &self.id);
    }
}

/// Run a command in a sandbox
///
/// With `Accept: text/event-stream` the events are `start` (a `Start`), `stdout` and `stderr`
/// (each a `Chunk`), and last `exit` (an `Exit`) or `error` (an `ErrorBody`). The command goes on
/// if the client leaves.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands", params(("id" = String, Path)),
    request_body = RunCommand, responses(
    (status = 200, description = "The command ran",
        content((CommandResult = "application/json"), (String = "text/event-stream"))),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn exec(
    app: State,
    Who(caller): Who,
    Name(id): Name,
    wants: WantsEvents,
    Body(request): Body<RunCommand>,
) -> Result<Response> {
    let command = app.runtime.spawn(&caller, &id, request).await?;
    reply(&app, wants, Job { command, _sandbox: None }).await
}

/// Create a sandbox, run a command in it, and delete it
///
/// The reply is a command's. The sandbox is also deleted if the client leaves.
#[utoipa::path(post, path = "/v1/run", request_body = RunOnce, responses(
    (status = 200, description = "The command ran",
        content((CommandResult = "application/json"), (String = "text/event-stream"))),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn run(
    app: State,
    Who(caller): Who,
    wants: WantsEvents,
    Body(request): Body<RunOnce>,
) -> Result<Response> {
    let (create, command) = request.split();
    app.runtime.check_command(&command)?;
    let (sandbox, phases) = app.runtime.create(&caller, create).await?;
    let sandbox = Disposable { runtime: app.runtime.clone(), caller, id: sandbox.id };
    let command = app.runtime.spawn(&sandbox.caller, &sandbox.id, command).await?;
    let reply = reply(&app, wants, Job { command, _sandbox: Some(sandbox) }).await?;
    Ok((server_timing(&phases), reply).into_response())
}

async fn reply(app: &App, WantsEvents(events): WantsEvents, job: Job) -> Result<Response> {
    if events { Ok(sse::reply(job)) } else { buffered::reply(app, job).await }
}

pub fn describe_exit(exit: kindling_wire::Exit) -> Exit {
    let kindling_wire::Exit { code, signal, timed_out, out_of_memory } = exit;
    Exit { exit_code: code, signal, timed_out, out_of_memory }
}

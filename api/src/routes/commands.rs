//! Commands: running one, in a sandbox that exists or in one made for it, and controlling it.

use std::future::ready;
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use kindling_model::{
    Chunk, CommandDetail, CommandInfo, CommandResult, ErrorBody, Input, List, RunCommand, RunSpec,
    SandboxId, SendSignal, Start, TerminalSize,
};
use kindling_runtime::request::Lifetime;
use kindling_runtime::{Caller, Process, Reader, Runtime};

use super::sandboxes::server_timing;
use crate::auth::Who;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Id, IdAndName, LastEventId, WantsEvents};
use crate::{App, State, buffered, sse};

/// Deletes its sandbox on drop, which includes the client disconnecting.
struct Disposable {
    runtime: Arc<Runtime>,
    caller: Caller,
    id: SandboxId,
    writes_volumes: bool,
}

impl Disposable {
    /// A client that sees the command's exit may rely on what it wrote to volumes, and on the
    /// sandbox's being gone.
    async fn finish(self) -> kindling_runtime::Result<()> {
        let deleter = &self.runtime.lifecycle.deleter;
        if self.writes_volumes {
            deleter.delete(&self.caller, self.id)?.await?;
        }
        deleter.discard(self.id).await;
        Ok(())
    }
}

impl Drop for Disposable {
    fn drop(&mut self) {
        self.runtime.lifecycle.deleter.remove_or_retry(self.id);
    }
}

/// Run a command in a sandbox
///
/// With `Accept: text/event-stream` the events are `start` (a `Start`), `stdout` and `stderr`
/// (each a `Chunk`), `lost` (a `Lost`), and last `exit` (an `Exit`) or `error` (an `ErrorBody`). The command goes on
/// if the client leaves.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands", params(("id" = String, Path)),
    request_body = RunCommand, responses(
    (status = 200, description = "The command ran",
        content((CommandResult = "application/json"), (String = "text/event-stream"))),
    (status = 201, description = "It has started, in the background", body = Start),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn exec(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    wants: WantsEvents,
    Body(request, reservation): Body<RunCommand>,
) -> Result<Response> {
    let is_background = request.background == Some(true);
    let (process, reader) = app.runtime.guests.spawn(&caller, id, request).await?;
    drop(reservation);
    if is_background {
        return Ok((StatusCode::CREATED, Json(&process.start)).into_response());
    }
    reply(&app, wants, (process, reader), ready(Ok(()))).await
}

/// Create a sandbox, run a command in it, and delete it
///
/// The reply is a command's. The sandbox is also deleted if the client leaves.
#[utoipa::path(post, path = "/v1/run", request_body = RunSpec, responses(
    (status = 200, description = "The command ran",
        content((CommandResult = "application/json"), (String = "text/event-stream"))),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn run(
    app: State,
    Who(caller): Who,
    wants: WantsEvents,
    Body(request, reservation): Body<RunSpec>,
) -> Result<Response> {
    let (create, command) = request.split();
    app.runtime.guests.check_command(&command)?;
    let writes_volumes = create.volumes.iter().flatten().any(|it| !it.read_only);
    let (sandbox, phases) =
        app.runtime.lifecycle.creator.create(&caller, create, Lifetime::Disposable, None).await?;
    let sandbox = Disposable {
        runtime: app.runtime.clone(),
        caller,
        id: sandbox.id.parse()?,
        writes_volumes,
    };
    let command = app.runtime.guests.spawn(&sandbox.caller, sandbox.id, command).await?;
    drop(reservation);
    let reply = reply(&app, wants, command, sandbox.finish()).await?;
    Ok((server_timing(&phases), reply).into_response())
}

async fn reply(
    app: &App,
    WantsEvents(events): WantsEvents,
    (process, reader): (Arc<Process>, Reader),
    finish: impl Future<Output = kindling_runtime::Result<()>> + Send + 'static,
) -> Result<Response> {
    match events {
        true => Ok(sse::log(Some(&process.start), reader, finish)),
        false => buffered::result(app, process.start.id.clone(), reader, finish).await,
    }
}

/// List a sandbox's latest commands, oldest first
#[utoipa::path(get, path = "/v1/sandboxes/{id}/commands", params(("id" = String, Path)), responses(
    (status = 200, description = "The commands", body = List<CommandInfo>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn commands(app: State, Who(caller): Who, Id(id): Id) -> Result<Json<List<CommandInfo>>> {
    Ok(Json(app.runtime.guests.commands(&caller, id).await?.into()))
}

/// Show a command, with its latest output
#[utoipa::path(get, path = "/v1/sandboxes/{id}/commands/{command}",
    params(("id" = String, Path), ("command" = String, Path)), responses(
    (status = 200, description = "The command, as it is now", body = CommandDetail),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn command(
    app: State,
    Who(caller): Who,
    IdAndName(id, command): IdAndName,
) -> Result<Response> {
    let (process, _active) = app.runtime.guests.command(&caller, id, &command).await?;
    process.fetch_output().await;
    buffered::detail(&app, &process).await
}

/// Attach to a command's events, from their start or behind `Last-Event-ID`
#[utoipa::path(get, path = "/v1/sandboxes/{id}/commands/{command}/events", params(
    ("id" = String, Path), ("command" = String, Path), ("Last-Event-ID" = Option<u64>, Header),
), responses(
    (status = 200, description = "The events", content_type = "text/event-stream"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn events(
    app: State,
    Who(caller): Who,
    IdAndName(id, command): IdAndName,
    LastEventId(after): LastEventId,
) -> Result<Response> {
    let (process, active) = app.runtime.guests.command(&caller, id, &command).await?;
    process.fetch_output().await;
    let after = after.unwrap_or(0);
    let finish = async move {
        drop(active);
        Ok(())
    };
    Ok(sse::log(Some(&process.start).filter(|_| after == 0), process.log.reader(after), finish))
}

/// Write to a command's input
///
/// It waits while the command has 256 KiB that it has not read.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands/{command}/stdin",
    params(("id" = String, Path), ("command" = String, Path)), request_body = Input, responses(
    (status = 204, description = "It is on its way"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn stdin(
    app: State,
    Who(caller): Who,
    IdAndName(id, command): IdAndName,
    Body(input, _): Body<Input>,
) -> Result<StatusCode> {
    let bytes = match (input.text, input.base64) {
        (text, None) => text.unwrap_or_default().into_bytes(),
        (None, Some(text)) => Chunk::Base64(text)
            .into_bytes()
            .map_err(|error| ApiError::invalid(format!("base64: {error}")))?,
        _ => return Err(ApiError::invalid("give only one of text and base64")),
    };
    let (process, _active) = app.runtime.guests.command(&caller, id, &command).await?;
    process.control.write(&bytes, input.close).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Send a command a signal
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands/{command}/signal",
    params(("id" = String, Path), ("command" = String, Path)), request_body = SendSignal, responses(
    (status = 204, description = "It is sent"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn signal(
    app: State,
    Who(caller): Who,
    IdAndName(id, command): IdAndName,
    Body(request, _): Body<SendSignal>,
) -> Result<StatusCode> {
    let (process, _active) = app.runtime.guests.command(&caller, id, &command).await?;
    process.signal(&request).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resize a command's terminal
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands/{command}/resize",
    params(("id" = String, Path), ("command" = String, Path)), request_body = TerminalSize, responses(
    (status = 204, description = "It is resized"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn resize(
    app: State,
    Who(caller): Who,
    IdAndName(id, command): IdAndName,
    Body(size, _): Body<TerminalSize>,
) -> Result<StatusCode> {
    let (process, _active) = app.runtime.guests.command(&caller, id, &command).await?;
    process.resize(size).await?;
    Ok(StatusCode::NO_CONTENT)
}

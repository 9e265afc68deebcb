//! Pausing, suspending, waking and forking sandboxes, and the stream of lifecycle events.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use kindling_model::{ErrorBody, Fork, List, PlacedSandbox, Sandbox, SandboxId, Wake};
use serde::Deserialize;

use super::sandboxes::{locate, placed};
use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Id, Key, LastEventId, Nothing};
use crate::query::Query;
use crate::{State, sse};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EventsQuery {
    sandbox: Option<String>,
}

/// Stop a sandbox's processors, and keep its memory resident
#[utoipa::path(post, path = "/v1/sandboxes/{id}/pause", params(("id" = String, Path)), responses(
    (status = 200, description = "The sandbox. One that was suspended stays so", body = Sandbox),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn pause(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    _: Body<Nothing>,
) -> Result<Json<PlacedSandbox>> {
    Ok(placed(&app, &caller, app.runtime.lifecycle.states.pause(&caller, id).await?))
}

/// Save a sandbox's memory and disk in the store, and end its VM
#[utoipa::path(post, path = "/v1/sandboxes/{id}/suspend", params(("id" = String, Path)), responses(
    (status = 200, description = "The sandbox, which now survives a crash of the host", body = Sandbox),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn suspend(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    _: Body<Nothing>,
) -> Result<Json<PlacedSandbox>> {
    Ok(placed(&app, &caller, app.runtime.lifecycle.states.suspend(&caller, id).await?))
}

/// Wake a paused or suspended sandbox
///
/// A command, file or port request does this by itself. Only this route takes a failed sandbox
/// back to its last checkpoint.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/wake", params(("id" = String, Path)),
    request_body = Wake, responses(
    (status = 200, description = "The sandbox, running", body = Sandbox),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn wake(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(request, _): Body<Wake>,
) -> Result<Json<PlacedSandbox>> {
    Ok(placed(
        &app,
        &caller,
        app.runtime.lifecycle.states.wake(&caller, id, request.disk_only == Some(true)).await?,
    ))
}

/// Make live copies of a sandbox, memory included
#[utoipa::path(post, path = "/v1/sandboxes/{id}/fork", params(("id" = String, Path), Key),
    request_body = Fork, responses(
    (status = 201, description = "All of the children", body = List<Sandbox>),
    (status = "default", description = "An error, and there are none", body = ErrorBody),
))]
pub async fn fork(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    key: Key,
    Body(request, _): Body<Fork>,
) -> Result<(StatusCode, Json<List<PlacedSandbox>>)> {
    let key = key.for_request(&("fork", id.to_string(), &request));
    let children = app.runtime.lifecycle.forker.fork(&caller, id, request, None, key).await?;
    let mut all = Vec::new();
    for sandbox in children {
        all.push(locate(&app, &caller, sandbox).await);
    }
    Ok((StatusCode::CREATED, Json(all.into())))
}

/// Hear of changes in sandboxes' lives, from now on or behind `Last-Event-ID`
///
/// Each event is a `LifeEvent`, and is named by its kind. After `lost`, list the sandboxes again.
#[utoipa::path(get, path = "/v1/events", params(
    ("sandbox" = Option<String>, Query, description = "Only this one's"),
    ("Last-Event-ID" = Option<u64>, Header),
), responses(
    (status = 200, description = "The events", content_type = "text/event-stream"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn life_events(
    app: State,
    Who(caller): Who,
    LastEventId(after): LastEventId,
    Query(EventsQuery { sandbox }): Query<EventsQuery>,
) -> Result<Response> {
    let sandbox = sandbox.as_deref().map(SandboxId::to_native_form);
    Ok(sse::life(app.runtime.listings.events(caller, sandbox, after).await?))
}

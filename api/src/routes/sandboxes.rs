//! Creating, listing, showing, changing and deleting sandboxes.

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use kindling_model::{
    self as model, ErrorBody, List, Sandbox, SandboxSpec, SandboxUsage, UpdateSandbox,
};
use kindling_runtime::Phases;
use kindling_runtime::lifecycle::SandboxFilter;
use kindling_runtime::request::Lifetime;
use serde::Deserialize;

use crate::State;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Id, Key};
use crate::query::{Limit, Parameters};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ListQuery {
    state: Option<model::State>,
    limit: Limit,
    cursor: Option<String>,
}

/// Create a sandbox
#[utoipa::path(post, path = "/v1/sandboxes", operation_id = "create_sandbox",
    params(Key),
    request_body = SandboxSpec, responses(
    (status = 201, description = "The sandbox, ready for commands", body = Sandbox,
        headers(("Server-Timing" = String, description = "Each phase, in milliseconds"))),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn create(
    app: State,
    Who(caller): Who,
    key: Key,
    Body(request, _): Body<SandboxSpec>,
) -> Result<impl IntoResponse> {
    let (creator, key) = (&app.runtime.lifecycle.creator, key.for_request(&request));
    let (sandbox, phases) = creator.create(&caller, request, Lifetime::Persistent, key).await?;
    Ok((StatusCode::CREATED, server_timing(&phases), Json(sandbox)))
}

pub fn server_timing(phases: &Phases) -> [(&'static str, String); 1] {
    let metrics = phases.iter().map(|(name, time)| {
        let micros = time.as_micros();
        format!("{name};dur={}.{:03}", micros / 1000, micros % 1000)
    });
    [("server-timing", metrics.collect::<Vec<_>>().join(", "))]
}

/// List sandboxes, oldest first
///
/// Any number of `metadata.KEY=VALUE` parameters filter by metadata.
#[utoipa::path(get, path = "/v1/sandboxes", operation_id = "list_sandboxes", params(
    ("state" = Option<model::State>, Query),
    ("limit" = Option<usize>, Query, description = "1 to 1000, and 100 unless given"),
    ("cursor" = Option<String>, Query, description = "The last page's `next_cursor`"),
), responses(
    (status = 200, description = "One page", body = List<Sandbox>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn list(
    app: State,
    Who(caller): Who,
    mut parameters: Parameters,
) -> Result<Json<List<Sandbox>>> {
    let metadata = parameters.take_prefixed("metadata.");
    let ListQuery { state, limit, cursor } = parameters.parse()?;
    let (filter, page) = (SandboxFilter { state, metadata }, limit.page_after(cursor));
    Ok(Json(app.runtime.lifecycle.sandboxes.list(&caller, &filter, &page)))
}

/// Show a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{id}", operation_id = "get_sandbox",
    params(("id" = String, Path)), responses(
    (status = 200, description = "The sandbox", body = Sandbox),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn get(app: State, Who(caller): Who, Id(id): Id) -> Result<Json<Sandbox>> {
    Ok(Json(app.runtime.lifecycle.sandboxes.get(&caller, id)?))
}

/// Change a sandbox's timers or labels, without waking it
#[utoipa::path(patch, path = "/v1/sandboxes/{id}", operation_id = "update_sandbox",
    params(("id" = String, Path)), request_body = UpdateSandbox, responses(
    (status = 200, description = "The sandbox", body = Sandbox),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn update(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(request, _): Body<UpdateSandbox>,
) -> Result<Json<Sandbox>> {
    Ok(Json(app.runtime.lifecycle.sandboxes.update(&caller, id, request).await?))
}

/// Show what a sandbox costs the host, without waking it
#[utoipa::path(get, path = "/v1/sandboxes/{id}/usage", params(("id" = String, Path)), responses(
    (status = 200, description = "Its use of processor, memory and disk", body = SandboxUsage),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn usage(app: State, Who(caller): Who, Id(id): Id) -> Result<Json<SandboxUsage>> {
    Ok(Json(app.runtime.storage.sandbox_usage(&caller, id).await?))
}

/// Delete a sandbox, with its processes and files
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", operation_id = "delete_sandbox",
    params(("id" = String, Path)), responses(
    (status = 204, description = "It is gone"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn delete(app: State, Who(caller): Who, Id(id): Id) -> Result<StatusCode> {
    app.runtime.lifecycle.deleter.delete(&caller, id)?.await?;
    Ok(StatusCode::NO_CONTENT)
}

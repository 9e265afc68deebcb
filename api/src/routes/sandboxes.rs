//! Creating, listing, showing, changing and deleting sandboxes.

use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use kindling_model::{
    self as model, ErrorBody, List, PlacedSandbox, Sandbox, SandboxSpec, SandboxUsage,
    UpdateSandbox,
};
use kindling_runtime::lifecycle::{SandboxDetails, SandboxFilter};
use kindling_runtime::request::Lifetime;
use kindling_runtime::{Caller, Phases};
use serde::Deserialize;

use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Id, Key};
use crate::query::{Limit, Parameters};
use crate::{App, State};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ListQuery {
    state: Option<model::State>,
    tenant: Option<model::TenantName>,
    limit: Limit,
    cursor: Option<String>,
}

/// A sandbox of this host, as the routes show it.
pub fn placed(app: &App, caller: &Caller, sandbox: Sandbox) -> Json<PlacedSandbox> {
    let node = app.runtime.node.as_ref().filter(|_| caller.is_admin());
    Json(PlacedSandbox::new(sandbox, node.map(|it| it.id().into())))
}

/// Like [`placed`], for a new sandbox. A fork's child, or the saved reply to a retry, may be another
/// node's.
pub async fn locate(app: &App, caller: &Caller, sandbox: Sandbox) -> PlacedSandbox {
    let node = match app.runtime.node.as_ref().filter(|_| caller.is_admin()) {
        Some(node) => node.routing.node_of(&sandbox.id).await,
        None => None,
    };
    PlacedSandbox::new(sandbox, node)
}

/// The extension by which a node tells the control the id of a new sandbox.
#[derive(Clone)]
pub struct Created(pub String);

impl Created {
    pub fn note(app: &App, sandbox: &Sandbox) -> Option<Extension<Self>> {
        app.runtime.node.as_ref().map(|_| Extension(Self(sandbox.id.clone())))
    }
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
    let created = Created::note(&app, &sandbox);
    let sandbox = Json(locate(&app, &caller, sandbox).await);
    Ok((StatusCode::CREATED, server_timing(&phases), created, sandbox))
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
    ("tenant" = Option<String>, Query),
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
) -> Result<Json<List<PlacedSandbox>>> {
    let metadata = parameters.take_prefixed("metadata.");
    let ListQuery { state, tenant, limit, cursor } = parameters.parse()?;
    let (filter, page) = (SandboxFilter { state, tenant, metadata }, limit.page_after(cursor));
    let List { data, next_cursor } =
        app.runtime.listings.sandboxes(&caller, &filter, &page).await?;
    let place =
        |it: SandboxDetails| PlacedSandbox::new(it.sandbox, it.node.filter(|_| caller.is_admin()));
    Ok(Json(List { data: data.into_iter().map(place).collect(), next_cursor }))
}

/// Show a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{id}", operation_id = "get_sandbox",
    params(("id" = String, Path)), responses(
    (status = 200, description = "The sandbox", body = Sandbox),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn get(app: State, Who(caller): Who, Id(id): Id) -> Result<Json<PlacedSandbox>> {
    Ok(placed(&app, &caller, app.runtime.lifecycle.sandboxes.get(&caller, id)?))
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
) -> Result<Json<PlacedSandbox>> {
    Ok(placed(&app, &caller, app.runtime.lifecycle.sandboxes.update(&caller, id, request).await?))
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

//! Checkpoints: making, listing and deleting them, and rolling back to one.

use axum::Json;
use axum::http::StatusCode;
use kindling_model::{
    Checkpoint, CreateCheckpoint, ErrorBody, List, PlacedSandbox, Rollback, Sandbox, SnapshotId,
};
use kindling_runtime::lifecycle::CheckpointFilter;
use serde::Deserialize;

use super::sandboxes::placed;
use crate::State;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Id, Key, parse_id};
use crate::query::{Limit, PageQuery, Query};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ListQuery {
    sandbox: Option<String>,
    limit: Limit,
    cursor: Option<String>,
}

/// Save a sandbox's memory and disk, and let it go on
#[utoipa::path(post, path = "/v1/sandboxes/{id}/checkpoints", params(("id" = String, Path), Key),
    request_body = CreateCheckpoint, responses(
    (status = 201, description = "The checkpoint, which is on disk", body = Checkpoint),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn create_checkpoint(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    key: Key,
    Body(request, _): Body<CreateCheckpoint>,
) -> Result<(StatusCode, Json<Checkpoint>)> {
    let key = key.for_request(&("checkpoint", id.to_string(), &request));
    let checkpoint = app.runtime.lifecycle.checkpoints.create(&caller, id, request, key).await?;
    Ok((StatusCode::CREATED, Json(checkpoint)))
}

/// List a sandbox's checkpoints, oldest first
#[utoipa::path(get, path = "/v1/sandboxes/{id}/checkpoints", params(
    ("id" = String, Path),
    ("limit" = Option<usize>, Query, description = "1 to 1000, and 100 unless given"),
    ("cursor" = Option<String>, Query, description = "The last page's `next_cursor`"),
), responses(
    (status = 200, description = "One page", body = List<Checkpoint>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn checkpoints_of(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Query(PageQuery { limit, cursor }): Query<PageQuery>,
) -> Result<Json<List<Checkpoint>>> {
    app.runtime.lifecycle.sandboxes.get(&caller, id)?;
    let filter = CheckpointFilter { sandbox: Some(id), metadata: None };
    Ok(Json(app.runtime.listings.checkpoints(&caller, &filter, &limit.page_after(cursor)).await?))
}

/// List checkpoints, oldest first
#[utoipa::path(get, path = "/v1/checkpoints", params(
    ("sandbox" = Option<String>, Query, description = "Only this one's, which may be deleted"),
    ("limit" = Option<usize>, Query, description = "1 to 1000, and 100 unless given"),
    ("cursor" = Option<String>, Query, description = "The last page's `next_cursor`"),
), responses(
    (status = 200, description = "One page", body = List<Checkpoint>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn checkpoints(
    app: State,
    Who(caller): Who,
    Query(ListQuery { sandbox, limit, cursor }): Query<ListQuery>,
) -> Result<Json<List<Checkpoint>>> {
    let Ok(sandbox) = sandbox.as_deref().map(parse_id).transpose() else {
        return Ok(Json(Vec::new().into()));
    };
    let filter = CheckpointFilter { sandbox, metadata: None };
    Ok(Json(app.runtime.listings.checkpoints(&caller, &filter, &limit.page_after(cursor)).await?))
}

/// Delete a checkpoint
#[utoipa::path(delete, path = "/v1/checkpoints/{id}", params(("id" = String, Path)), responses(
    (status = 204, description = "It is gone, and sandboxes that started from it go on"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn delete_checkpoint(
    app: State,
    Who(caller): Who,
    Id(id): Id<SnapshotId>,
) -> Result<StatusCode> {
    app.runtime.lifecycle.checkpoints.delete(&caller, id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Take a sandbox's memory and disk back to one of its checkpoints
#[utoipa::path(post, path = "/v1/sandboxes/{id}/rollback", params(("id" = String, Path)),
    request_body = Rollback, responses(
    (status = 200, description = "The sandbox, running", body = Sandbox),
    (status = "default", description = "An error, and it is as it was", body = ErrorBody),
))]
pub async fn rollback(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(request, _): Body<Rollback>,
) -> Result<Json<PlacedSandbox>> {
    Ok(placed(&app, &caller, app.runtime.lifecycle.states.roll_back(&caller, id, request).await?))
}

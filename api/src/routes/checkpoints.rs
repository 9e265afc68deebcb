//! Checkpoints: making, listing and deleting them, and rolling back to one.

use axum::Json;
use axum::extract::RawQuery;
use axum::http::StatusCode;
use kindling_model::{Checkpoint, CreateCheckpoint, ErrorBody, List, Rollback, Sandbox};
use kindling_runtime::Caller;

use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Name};
use crate::idempotency::Key;
use crate::query::{self, DEFAULT_PAGE};
use crate::{App, State};

/// Save a sandbox's memory and disk, and let it go on
#[utoipa::path(post, path = "/v1/sandboxes/{id}/checkpoints", params(("id" = String, Path), Key),
    request_body = CreateCheckpoint, responses(
    (status = 201, description = "The checkpoint, which is on disk", body = Checkpoint),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn create_checkpoint(
    app: State,
    Who(caller): Who,
    Name(id): Name,
    key: Key,
    Body(request): Body<CreateCheckpoint>,
) -> Result<(StatusCode, Json<Checkpoint>)> {
    let claim = app.replies.claim(&caller, key, &("checkpoint", &id, &request))?;
    let checkpoint = async move { app.runtime.checkpoint(&caller, &id, request).await };
    Ok((StatusCode::CREATED, Json(claim.once(checkpoint).await?)))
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
    Name(id): Name,
    RawQuery(query): RawQuery,
) -> Result<Json<List<Checkpoint>>> {
    app.runtime.sandbox(&caller, &id)?;
    page(&app, &caller, Some(id), query)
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
    RawQuery(query): RawQuery,
) -> Result<Json<List<Checkpoint>>> {
    page(&app, &caller, None, query)
}

fn page(
    app: &App,
    caller: &Caller,
    mut sandbox: Option<String>,
    query: Option<String>,
) -> Result<Json<List<Checkpoint>>> {
    let (mut cursor, mut limit) = (None, DEFAULT_PAGE);
    query::read(query, |name, text| {
        match name {
            "cursor" => cursor = Some(text),
            "limit" => limit = query::page_size(&text)?,
            "sandbox" if sandbox.is_none() => sandbox = Some(text),
            _ => return Err("expected limit, cursor, or one sandbox".into()),
        }
        Ok(())
    })?;
    Ok(Json(app.runtime.checkpoints(caller, sandbox.as_deref(), cursor, limit)))
}

/// Delete a checkpoint
#[utoipa::path(delete, path = "/v1/checkpoints/{id}", params(("id" = String, Path)), responses(
    (status = 204, description = "It is gone, and sandboxes that started from it go on"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn delete_checkpoint(app: State, Who(caller): Who, Name(id): Name) -> Result<StatusCode> {
    app.runtime.delete_checkpoint(&caller, &id).await?;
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
    Name(id): Name,
    Body(request): Body<Rollback>,
) -> Result<Json<Sandbox>> {
    Ok(Json(app.runtime.roll_back(&caller, &id, request).await?))
}

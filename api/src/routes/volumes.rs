//! Volumes. Their files are in `files.rs`.

use axum::Json;
use axum::http::StatusCode;
use kindling_model::{CreateVolume, ErrorBody, List, UpdateVolume, Volume};

use crate::State;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Name};
use crate::query::{PageQuery, Query};

/// Create an empty volume, or clone one
#[utoipa::path(post, path = "/v1/volumes", request_body = CreateVolume, responses(
    (status = 201, description = "The volume", body = Volume),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn create_volume(
    app: State,
    Who(caller): Who,
    Body(request, _): Body<CreateVolume>,
) -> Result<(StatusCode, Json<Volume>)> {
    Ok((StatusCode::CREATED, Json(app.runtime.volumes.create(&caller, request).await?)))
}

/// List volumes, oldest first
#[utoipa::path(get, path = "/v1/volumes", params(
    ("limit" = Option<usize>, Query, description = "1 to 1000, and 100 unless given"),
    ("cursor" = Option<String>, Query, description = "The last page's `next_cursor`"),
), responses(
    (status = 200, description = "One page", body = List<Volume>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn volumes(
    app: State,
    Who(caller): Who,
    Query(query): Query<PageQuery>,
) -> Result<Json<List<Volume>>> {
    Ok(Json(app.runtime.listings.volumes(&caller, &query.limit.page_after(query.cursor)).await?))
}

/// Show a volume
#[utoipa::path(get, path = "/v1/volumes/{name}", params(("name" = String, Path)), responses(
    (status = 200, description = "The volume", body = Volume),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn volume(app: State, Who(caller): Who, Name(name): Name) -> Result<Json<Volume>> {
    Ok(Json(app.runtime.volumes.get(&caller, &name)?))
}

/// Grow a volume
#[utoipa::path(patch, path = "/v1/volumes/{name}", params(("name" = String, Path)),
    request_body = UpdateVolume, responses(
    (status = 200, description = "The volume", body = Volume),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn update_volume(
    app: State,
    Who(caller): Who,
    Name(name): Name,
    Body(request, _): Body<UpdateVolume>,
) -> Result<Json<Volume>> {
    Ok(Json(app.runtime.volumes.update(&caller, &name, request).await?))
}

/// Delete a volume
///
/// It is refused while a sandbox writes to it. Sandboxes that read it keep what they see.
#[utoipa::path(delete, path = "/v1/volumes/{name}", params(("name" = String, Path)), responses(
    (status = 204, description = "It is gone"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn delete_volume(app: State, Who(caller): Who, Name(name): Name) -> Result<StatusCode> {
    app.runtime.volumes.delete(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

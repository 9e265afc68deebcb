//! Templates, their builds, and the archives that those are made from.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use kindling_builder::Extras;
use kindling_model::{Build, BuildId, BuildSpec, ErrorBody, List, Template, Upload};

use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Id, LastEventId, Name};
use crate::{State, sse, streams};

/// List the shared templates, and the caller's own
#[utoipa::path(get, path = "/v1/templates", responses(
    (status = 200, description = "The templates", body = List<Template>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn templates(app: State, Who(caller): Who) -> Json<List<Template>> {
    Json(app.runtime.catalog.list(&caller).into())
}

/// Build a template, or build it again
///
/// The admin key's templates are shared, and a tenant's are its own.
#[utoipa::path(post, path = "/v1/templates", request_body = BuildSpec, responses(
    (status = 202, description = "The build, which is queued", body = Build),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn build_template(
    app: State,
    Who(caller): Who,
    Body(request, _): Body<BuildSpec>,
) -> Result<(StatusCode, Json<Build>)> {
    Ok((StatusCode::ACCEPTED, Json(app.builder.start(&caller, request, Extras::default()).await?)))
}

/// Delete a template, and leave its sandboxes running
#[utoipa::path(delete, path = "/v1/templates/{name}", params(("name" = String, Path)), responses(
    (status = 204, description = "It is gone"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn delete_template(app: State, Who(caller): Who, Name(name): Name) -> Result<StatusCode> {
    app.runtime.catalog.delete(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Upload an image's archive or a Dockerfile's context, for a build that follows
#[utoipa::path(post, path = "/v1/uploads", request_body(content_type = "application/x-tar"), responses(
    (status = 201, description = "The upload, which lasts as long as the cache keeps it", body = Upload),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn upload(
    app: State,
    Who(caller): Who,
    body: axum::body::Body,
) -> Result<(StatusCode, Json<Upload>)> {
    Ok((StatusCode::CREATED, Json(app.builder.upload(&caller, streams::pieces(body)).await?)))
}

/// List the latest builds, oldest first
#[utoipa::path(get, path = "/v1/builds", responses(
    (status = 200, description = "The builds", body = List<Build>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn builds(app: State, Who(caller): Who) -> Result<Json<List<Build>>> {
    Ok(Json(app.builder.list(&caller).await?.into()))
}

/// Show a build
#[utoipa::path(get, path = "/v1/builds/{id}", params(("id" = String, Path)), responses(
    (status = 200, description = "The build", body = Build),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn build(app: State, Who(caller): Who, Id(id): Id<BuildId>) -> Result<Json<Build>> {
    Ok(Json(app.builder.find(&caller, id).await?.describe(&caller)))
}

/// Cancel a build
#[utoipa::path(delete, path = "/v1/builds/{id}", params(("id" = String, Path)), responses(
    (status = 204, description = "It has ended, now or earlier"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn cancel_build(app: State, Who(caller): Who, Id(id): Id<BuildId>) -> Result<StatusCode> {
    app.builder.find(&caller, id).await?.cancel().await;
    Ok(StatusCode::NO_CONTENT)
}

/// Follow a build's log
///
/// The events are a command's, less `start`. The exit code is 0 if the build succeeded.
#[utoipa::path(get, path = "/v1/builds/{id}/events",
    params(("id" = String, Path), ("Last-Event-ID" = Option<u64>, Header)), responses(
    (status = 200, description = "The log", content_type = "text/event-stream"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn build_events(
    app: State,
    Who(caller): Who,
    Id(id): Id<BuildId>,
    LastEventId(after): LastEventId,
) -> Result<Response> {
    Ok(sse::log(
        None,
        app.builder.find(&caller, id).await?.log.reader(after.unwrap_or(0)),
        std::future::ready(Ok(())),
    ))
}

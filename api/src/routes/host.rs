//! The host: its health, status, pools and store, and draining it.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use kindling_model::{
    Backup, CreateBackup, Drained, ErrorBody, List, PoolDetails, PoolSpec, Pruned, Status,
    StoreDetails,
};

use crate::State;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Name, Nothing};

pub const METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Check that the daemon answers
#[utoipa::path(get, path = "/healthz", security(()), responses(
    (status = 200, description = "It does", content_type = "application/json"),
))]
pub async fn health() -> Json<serde_json::Value> {
    Json(serde_json::json!({"status": "ok"}))
}

/// Show the VMM and the host's capacity
#[utoipa::path(get, path = "/v1/status", responses(
    (status = 200, description = "The status", body = Status),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn status(app: State, Who(caller): Who) -> Result<Json<Status>> {
    Ok(Json(app.runtime.status_for(&caller).await?))
}

/// Get metrics for Prometheus
#[utoipa::path(get, path = "/metrics", responses(
    (status = 200, description = "The metrics", content_type = "application/openmetrics-text"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn metrics(app: State) -> impl IntoResponse {
    ([(CONTENT_TYPE, METRICS_TYPE)], app.runtime.metrics())
}

/// List the warm pools
#[utoipa::path(get, path = "/v1/pools", responses(
    (status = 200, description = "A pool for each template, and for each of its other sizes", body = List<PoolDetails>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn pools(app: State) -> Json<List<PoolDetails>> {
    Json(app.runtime.catalog.list_pools().into())
}

/// Set a pool's size
///
/// The pool fills or shrinks in the background. The size survives a restart, unless a flag or the
/// configuration sets another. A pool of a new size of sandbox is answered once that size is made.
#[utoipa::path(put, path = "/v1/pools/{template}", params(("template" = String, Path)),
    request_body = PoolSpec, responses(
    (status = 200, description = "The pool", body = PoolDetails),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn resize_pool(
    app: State,
    Name(name): Name,
    body: Body<PoolSpec>,
) -> Result<Json<PoolDetails>> {
    Ok(Json(app.runtime.catalog.resize_pool(&name, body.0).await?))
}

/// Show what fills the store
#[utoipa::path(get, path = "/v1/store", responses(
    (status = 200, description = "Its room and its parts", body = StoreDetails),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn store_usage(app: State) -> Result<Json<StoreDetails>> {
    Ok(Json(app.runtime.storage.store_usage().await?))
}

/// Free what the store can do without
///
/// That is the build cache, rolling checkpoints but each sandbox's last, unused VMMs, and local
/// copies of what is in the bucket.
#[utoipa::path(post, path = "/v1/store/prune", responses(
    (status = 200, description = "What that freed", body = Pruned),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn prune_store(app: State, _: Body<Nothing>) -> Result<Json<Pruned>> {
    Ok(Json(app.runtime.storage.prune().await?))
}

/// Suspend every sandbox, and refuse creates and wakes until the daemon restarts
#[utoipa::path(post, path = "/v1/drain", responses(
    (status = 200, description = "What was suspended, and what could not be", body = Drained),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn drain(app: State, _: Body<Nothing>) -> Json<Drained> {
    Json(app.runtime.lifecycle.drainer.drain().await)
}

/// Take creates and wakes again
#[utoipa::path(delete, path = "/v1/drain", responses(
    (status = 204, description = "The host is not drained"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn end_drain(app: State) -> StatusCode {
    app.runtime.lifecycle.drainer.undo();
    StatusCode::NO_CONTENT
}

/// Back up the host
///
/// It replaces the backup at the URL, and copies only what that lacks. It goes on if the client
/// leaves.
#[utoipa::path(post, path = "/v1/backups", request_body = CreateBackup, responses(
    (status = 200, description = "What the backup holds", body = Backup),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn back_up(app: State, Body(request, _): Body<CreateBackup>) -> Result<Json<Backup>> {
    Ok(Json(app.runtime.backups.create(request, &app.admin_key.current()).await?))
}

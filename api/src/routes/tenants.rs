//! Keys and quotas.

use axum::Json;
use axum::http::StatusCode;
use kindling_model::{ErrorBody, IssueKey, Key, List, Quota, Tenant};

use crate::State;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Name};

/// Issue a key for a tenant
#[utoipa::path(post, path = "/v1/keys", request_body = IssueKey, responses(
    (status = 201, description = "The key, which is never shown again", body = Key),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn issue_key(
    app: State,
    Body(request, _): Body<IssueKey>,
) -> Result<(StatusCode, Json<Key>)> {
    Ok((StatusCode::CREATED, Json(app.runtime.tenants.issue(request).await?)))
}

/// List the tenants' keys, oldest first
#[utoipa::path(get, path = "/v1/keys", responses(
    (status = 200, description = "All but the keys themselves", body = List<Key>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn keys(app: State) -> Json<List<Key>> {
    Json(app.runtime.tenants.keys().into())
}

/// Revoke a key
///
/// Its next request is refused. Its tenant's sandboxes stay.
#[utoipa::path(delete, path = "/v1/keys/{id}", params(("id" = String, Path)), responses(
    (status = 204, description = "It is revoked"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn revoke_key(app: State, Name(id): Name) -> Result<StatusCode> {
    app.runtime.tenants.revoke(id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List tenants, with their quotas and usage
#[utoipa::path(get, path = "/v1/tenants", responses(
    (status = 200, description = "The caller's own, or all for the admin key", body = List<Tenant>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn tenants(app: State, Who(caller): Who) -> Result<Json<List<Tenant>>> {
    Ok(Json(app.runtime.listings.tenants(&caller).await?.into()))
}

/// Replace a tenant's quota
///
/// A tenant that does not exist yet is made. Sandboxes beyond the new quota stay.
#[utoipa::path(put, path = "/v1/tenants/{name}/quota", params(("name" = String, Path)),
    request_body = Quota, responses(
    (status = 200, description = "The tenant", body = Tenant),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn set_quota(
    app: State,
    Name(name): Name,
    Body(quota, _): Body<Quota>,
) -> Result<Json<Tenant>> {
    let mut tenant = [app.runtime.tenants.set_quota(&name, quota).await?];
    app.runtime.listings.complete_usage(&mut tenant).await?;
    let [tenant] = tenant;
    Ok(Json(tenant))
}

//! Tenants: their keys, their quotas, their ceilings and their deletion.

use axum::Json;
use axum::http::StatusCode;
use kindling_model::{AdminKey, ErrorBody, KeyDetails, KeySpec, List, Network, Quota, Tenant};
use kindling_runtime::Error;

use crate::State;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Name, Nothing};

/// Issue a key for a tenant
#[utoipa::path(post, path = "/v1/keys", request_body = KeySpec, responses(
    (status = 201, description = "The key, which is never shown again", body = KeyDetails),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn issue_key(
    app: State,
    Body(request, _): Body<KeySpec>,
) -> Result<(StatusCode, Json<KeyDetails>)> {
    Ok((StatusCode::CREATED, Json(app.runtime.tenants.issue(request).await?)))
}

/// List the tenants' keys, oldest first
#[utoipa::path(get, path = "/v1/keys", responses(
    (status = 200, description = "All but the keys themselves", body = List<KeyDetails>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn keys(app: State) -> Result<Json<List<KeyDetails>>> {
    Ok(Json(app.runtime.listings.keys().await?.into()))
}

/// Revoke a key
///
/// Its next request is refused. Its tenant's sandboxes stay.
#[utoipa::path(delete, path = "/v1/keys/{id}", params(("id" = String, Path)), responses(
    (status = 204, description = "It is revoked"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn revoke_key(app: State, Name(id): Name) -> Result<StatusCode> {
    app.runtime.tenants.keys.revoke(id).await?;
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

/// Replace the admin key with a new one
///
/// The old key is refused from now on. A key that comes from the environment is changed there.
#[utoipa::path(post, path = "/v1/admin-key/rotate", responses(
    (status = 200, description = "The new key, which is also in the state directory", body = AdminKey),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn rotate_admin_key(app: State, _: Body<Nothing>) -> Result<Json<AdminKey>> {
    let own = app.clone();
    Ok(Json(AdminKey {
        key: app.runtime.host.workers.call(move || Ok(own.admin_key.rotate())).await??,
    }))
}

/// Delete a tenant with all that it has
///
/// Only its metered usage stays. The delete goes on if the client leaves. If it fails, the tenant stays
/// without keys, and the request can be repeated.
#[utoipa::path(delete, path = "/v1/tenants/{name}", params(("name" = String, Path)), responses(
    (status = 204, description = "It is gone"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn delete_tenant(app: State, Name(name): Name) -> Result<StatusCode> {
    let tenants = &app.runtime.tenants;
    let owner = tenants.find_named(&tenants.admin(), &name)?;
    let delete = async move {
        app.runtime.tenant_deleter.lock_out(&owner).await?;
        app.delete_builds_of(&owner).await?;
        app.runtime.tenant_deleter.delete(&owner).await
    };
    tokio::spawn(delete).await.map_err(Error::from)??;
    Ok(StatusCode::NO_CONTENT)
}

/// Set a ceiling on what a tenant's sandboxes and builds may reach
///
/// A connection needs both its sandbox's policy and the ceiling to allow it. Open ones that the ceiling
/// does not allow are closed.
#[utoipa::path(put, path = "/v1/tenants/{name}/network", params(("name" = String, Path)),
    request_body = Network, responses(
    (status = 200, description = "The ceiling, which is in force", body = Network),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn set_ceiling(
    app: State,
    Name(name): Name,
    Body(ceiling, _): Body<Network>,
) -> Result<Json<Network>> {
    app.runtime.ceilings.set(&name, Some(ceiling.clone())).await?;
    Ok(Json(ceiling))
}

/// Remove a tenant's ceiling
#[utoipa::path(delete, path = "/v1/tenants/{name}/network", params(("name" = String, Path)), responses(
    (status = 204, description = "It has none"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn remove_ceiling(app: State, Name(name): Name) -> Result<StatusCode> {
    app.runtime.ceilings.set(&name, None).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Show a tenant's ceiling
#[utoipa::path(get, path = "/v1/tenants/{name}/network", params(("name" = String, Path)), responses(
    (status = 200, description = "The ceiling", body = Network),
    (status = "default", description = "An error, which is 404 if it has none", body = ErrorBody),
))]
pub async fn ceiling(app: State, Who(caller): Who, Name(name): Name) -> Result<Json<Network>> {
    Ok(Json(app.runtime.ceilings.get(&caller, &name)?))
}

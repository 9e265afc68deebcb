//! A tenant's own key.

use axum::Json;
use kindling_model::{CustomerKey, ErrorBody, SetCustomerKey};

use crate::State;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Name, Nothing};

/// Give a tenant a key of its own, or change its key
///
/// The reply comes once the key has been tried, and what the tenant has stored is sealed.
#[utoipa::path(put, path = "/v1/tenants/{name}/key", params(("name" = String, Path)),
    request_body = SetCustomerKey, responses(
    (status = 200, description = "The key's state", body = CustomerKey),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn set_customer_key(
    app: State,
    Name(name): Name,
    Body(settings, _): Body<SetCustomerKey>,
) -> Result<Json<CustomerKey>> {
    Ok(Json(app.runtime.customer_keys.set(&name, settings).await?))
}

/// Show the state of a tenant's own key
#[utoipa::path(get, path = "/v1/tenants/{name}/key", params(("name" = String, Path)), responses(
    (status = 200, description = "The key's state, without credentials", body = CustomerKey),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn customer_key(
    app: State,
    Who(caller): Who,
    Name(name): Name,
) -> Result<Json<CustomerKey>> {
    Ok(Json(app.runtime.customer_keys.get(&caller, &name).await?))
}

/// Wrap a tenant's data key with the newest version of its own key
#[utoipa::path(post, path = "/v1/tenants/{name}/key/rotate", params(("name" = String, Path)), responses(
    (status = 200, description = "The key's state", body = CustomerKey),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn rotate_customer_key(
    app: State,
    Who(caller): Who,
    Name(name): Name,
    _: Body<Nothing>,
) -> Result<Json<CustomerKey>> {
    Ok(Json(app.runtime.customer_keys.rotate(&caller, &name).await?))
}

//! Network policy, secrets and the audit log.

use axum::Json;
use axum::http::StatusCode;
use jiff::Timestamp;
use kindling_model::{
    AuditDetails, Decision, ErrorBody, List, Network, PutSecret, SandboxId, Secret, SecretNames,
};
use kindling_runtime::AuditFilter;
use kindling_runtime::fleet::Stay;
use serde::Deserialize;

use crate::State;
use crate::auth::Who;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Id, Name};
use crate::query::{Flag, Limit, Query};

/// Other parameters are ignored.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PutQuery {
    rotate: Flag,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScopeQuery {
    scope: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuditQuery {
    sandbox: Option<String>,
    tenant: Option<String>,
    host: Option<String>,
    decision: Option<Decision>,
    secret: Option<String>,
    since: Option<Timestamp>,
    limit: Limit,
    cursor: Option<i64>,
}

/// Replace a sandbox's network policy
///
/// Connections that the new policy does not allow are closed.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/network", params(("id" = String, Path)),
    request_body = Network, responses(
    (status = 200, description = "The policy, which is in force", body = Network),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn set_network(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(network, _): Body<Network>,
) -> Result<Json<Network>> {
    app.runtime.lifecycle.sandboxes.set_network(&caller, id, network.clone()).await?;
    Ok(Json(network))
}

/// Replace the list of the tenant's and the installation's secrets that a sandbox has
///
/// Its next request gets them, and its next command their placeholders.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/secrets", params(("id" = String, Path)),
    request_body = SecretNames, responses(
    (status = 200, description = "The names, which are in force", body = SecretNames),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn set_secrets(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(SecretNames { secrets }, _): Body<SecretNames>,
) -> Result<Json<SecretNames>> {
    Ok(Json(SecretNames {
        secrets: app.runtime.lifecycle.sandboxes.set_secrets(&caller, id, secrets).await?,
    }))
}

/// Store a secret, or rotate it
///
/// The next request of every sandbox that has it gets the new value. Without `rotate`, every field of
/// an existing secret is replaced.
#[utoipa::path(put, path = "/v1/secrets/{name}", params(("name" = String, Path),
    ("rotate" = Option<bool>, Query, description = "Change only the value; send only `value` and `scope`")),
    request_body = PutSecret, responses(
    (status = 204, description = "It is stored"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn put_secret(
    app: State,
    Who(caller): Who,
    Name(name): Name,
    Query(PutQuery { rotate }): Query<PutQuery>,
    Body(mut secret, _): Body<PutSecret>,
) -> Result<StatusCode> {
    secret.scope = secret.scope.map(native_scope);
    let _stay = keep_sandbox_here(&app, secret.scope.as_deref()).await?;
    if rotate.0 {
        let PutSecret { value, scope, .. } = secret.clone();
        let only_these =
            PutSecret { value: value.clone(), scope: scope.clone(), ..PutSecret::default() };
        if secret != only_these {
            return Err(ApiError::invalid("with rotate, give only value and scope"));
        }
        app.runtime.secrets.rotate(&caller, &name, scope.as_deref(), value).await?;
    } else {
        app.runtime.secrets.put(&caller, &name, secret).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Revoke a secret
#[utoipa::path(delete, path = "/v1/secrets/{name}", params(
    ("name" = String, Path),
    ("scope" = Option<String>, Query, description = "As it was stored; `tenant` unless given"),
), responses(
    (status = 204, description = "It is gone"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn delete_secret(
    app: State,
    Who(caller): Who,
    Name(name): Name,
    Query(ScopeQuery { scope }): Query<ScopeQuery>,
) -> Result<StatusCode> {
    let scope = scope.map(native_scope);
    let _stay = keep_sandbox_here(&app, scope.as_deref()).await?;
    app.runtime.secrets.delete(&caller, &name, scope.as_deref()).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn native_scope(scope: String) -> String {
    scope
        .strip_prefix("sandbox:")
        .map(|id| format!("sandbox:{}", SandboxId::to_native_form(id)))
        .unwrap_or(scope)
}

/// In a fleet, a sandbox's own secrets are changed on its node.
async fn keep_sandbox_here(app: &State, scope: Option<&str>) -> Result<Option<Stay>> {
    match scope.and_then(|it| it.strip_prefix("sandbox:")?.parse::<SandboxId>().ok()) {
        Some(id) => Ok(app.runtime.keep_here(&id.to_string()).await?),
        None => Ok(None),
    }
}

/// List secrets, without their values
#[utoipa::path(get, path = "/v1/secrets", responses(
    (status = 200, description = "The caller's own, or all for the admin key", body = List<Secret>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn secrets(app: State, Who(caller): Who) -> Json<List<Secret>> {
    Json(app.runtime.secrets.list(&caller).into())
}

/// List the gateway's decisions, newest first
///
/// A page may be short, or empty, and still have a `next_cursor`.
#[utoipa::path(get, path = "/v1/audit", params(
    ("sandbox" = Option<String>, Query),
    ("tenant" = Option<String>, Query),
    ("host" = Option<String>, Query),
    ("decision" = Option<Decision>, Query),
    ("secret" = Option<String>, Query, description = "Only the uses of the secret with this name"),
    ("since" = Option<String>, Query, description = "A time in RFC 3339"),
    ("limit" = Option<usize>, Query, description = "1 to 1000, and 100 unless given"),
    ("cursor" = Option<String>, Query, description = "The last page's `next_cursor`"),
), responses(
    (status = 200, description = "One page", body = List<AuditDetails>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn audit(
    app: State,
    Who(caller): Who,
    Query(query): Query<AuditQuery>,
) -> Result<Json<List<AuditDetails>>> {
    let AuditQuery { sandbox, tenant, host, decision, secret, since, limit: Limit(limit), cursor } =
        query;
    let sandbox = sandbox.as_deref().map(SandboxId::to_native_form);
    let filter = AuditFilter { sandbox, tenant, host, decision, secret, since, limit, cursor };
    Ok(Json(app.runtime.listings.audit(&caller, filter).await?))
}

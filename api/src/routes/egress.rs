//! Network policy, secrets and the audit log.

use axum::Json;
use axum::extract::RawQuery;
use axum::http::StatusCode;
use kindling_model::{AuditRecord, Decision, ErrorBody, List, Network, PutSecret, Secret};
use kindling_runtime::AuditFilter;

use crate::State;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Name};
use crate::query::{self, DEFAULT_PAGE};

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
    Name(id): Name,
    Body(network): Body<Network>,
) -> Result<Json<Network>> {
    app.runtime.set_network(&caller, &id, network.clone()).await?;
    Ok(Json(network))
}

/// Store a secret, or rotate it
///
/// The next request of every sandbox that has it gets the new value.
#[utoipa::path(put, path = "/v1/secrets/{name}", params(("name" = String, Path)),
    request_body = PutSecret, responses(
    (status = 204, description = "It is stored"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn put_secret(
    app: State,
    Who(caller): Who,
    Name(name): Name,
    Body(secret): Body<PutSecret>,
) -> Result<StatusCode> {
    app.runtime.put_secret(&caller, &name, secret).await?;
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
    RawQuery(text): RawQuery,
) -> Result<StatusCode> {
    let mut scope = None;
    query::read(text, |name, text| {
        scope = Some(text);
        if name == "scope" { Ok(()) } else { Err("expected scope".into()) }
    })?;
    app.runtime.delete_secret(&caller, &name, scope.as_deref()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List secrets, without their values
#[utoipa::path(get, path = "/v1/secrets", responses(
    (status = 200, description = "The caller's own, or all for the admin key", body = List<Secret>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn secrets(app: State, Who(caller): Who) -> Json<List<Secret>> {
    Json(app.runtime.secrets(&caller).into())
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
    (status = 200, description = "One page", body = List<AuditRecord>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn audit(
    app: State,
    Who(caller): Who,
    RawQuery(text): RawQuery,
) -> Result<Json<List<AuditRecord>>> {
    let mut filter = AuditFilter { limit: DEFAULT_PAGE, ..AuditFilter::default() };
    query::read(text, |name, text| {
        match name {
            "sandbox" => filter.sandbox = Some(text),
            "tenant" => filter.tenant = Some(text),
            "host" => filter.host = Some(text),
            "secret" => filter.secret = Some(text),
            "decision" => filter.decision = Some(query::parse(&text)?),
            "since" => filter.since = Some(query::parse(&text)?),
            "limit" => filter.limit = query::page_size(&text)?,
            "cursor" => filter.cursor = Some(text.parse().map_err(|_| "it is no page's cursor")?),
            _ => {
                return Err(
                    "expected sandbox, tenant, host, decision, secret, since, limit or cursor"
                        .into(),
                );
            }
        }
        Ok(())
    })?;
    Ok(Json(app.runtime.audit(&caller, filter).await?))
}

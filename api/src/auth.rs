//! Authenticates a request by its bearer key.

use axum::extract::{FromRequestParts, Request};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use kindling_model::ErrorCode;
use kindling_runtime::{Caller, Error, KeyRefusal};

use crate::error::{ApiError, Result};
use crate::{App, State};

/// The caller that the request's API key belongs to.
pub struct Who(pub Caller);

impl<S: Send + Sync> FromRequestParts<S> for Who {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let unguarded = || Error::Host("the route checks no key".into());
        Ok(Self(parts.extensions.get().cloned().ok_or_else(unguarded)?))
    }
}

pub async fn require_key(app: State, mut request: Request, next: Next) -> Result<Response> {
    let caller = holder(&app, request.headers())?;
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

pub fn key_in(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, key) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| key.trim_ascii())
}

/// The keys that a request has, in the header of either API.
pub fn keys_in(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    key_in(headers).into_iter().chain(headers.get("x-api-key").map(|it| it.as_bytes()))
}

pub fn require_bearer(headers: &HeaderMap) -> Result<&[u8]> {
    key_in(headers).ok_or_else(|| {
        refuse("the request has no API key; send the header `Authorization: Bearer KEY`")
    })
}

pub fn holder(app: &App, headers: &HeaderMap) -> Result<Caller> {
    holder_of(app, require_bearer(headers)?)
}

pub fn holder_of(app: &App, key: &[u8]) -> Result<Caller> {
    let tenants = &app.runtime.tenants;
    if app.admin_key.matches(key) {
        return Ok(tenants.admin());
    }
    tenants.holder_of(key).map_err(|refusal| match refusal {
        KeyRefusal::Unknown => refuse("the API key is wrong, or revoked"),
        KeyRefusal::Expired(time) => refuse(&format!("the API key expired at {time:.0}")),
    })
}

fn refuse(message: &str) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, ErrorCode::Unauthorized, message)
}

pub async fn require_admin(Who(caller): Who, request: Request, next: Next) -> Result<Response> {
    match caller.is_admin() {
        true => Ok(next.run(request).await),
        false => Err(Error::admin_only(
            "pools, keys, changes to tenants, metrics, the store, backups, nodes and drains",
        )
        .into()),
    }
}

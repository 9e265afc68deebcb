//! The bearer key.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;

use crate::State;
use crate::error::{ApiError, Result};

pub async fn require_key(app: State, request: Request, next: Next) -> Result<Response> {
    let header = request.headers().get(AUTHORIZATION).map(|value| value.as_bytes());
    let key = header
        .and_then(|header| header.split_at_checked("Bearer ".len()))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer "));
    let message = match key {
        Some((_, key)) if key.trim_ascii().ct_eq(app.key.as_bytes()).into() => {
            return Ok(next.run(request).await);
        }
        Some(_) => "the API key is wrong",
        None => "the request has no API key; send the header `Authorization: Bearer KEY`",
    };
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", message))
}

//! Handlers return the native API's errors, and middleware converts each to the format of E2B's
//! control plane or data plane.

use std::fmt::Display;

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use kindling_model::ErrorCode;
use serde_json::{Value, json};

use super::envd;
use super::names::Plane;
use crate::error::{ApiError, Reroute, Result};
use crate::ports::preview_target;

/// No SDK retries this status.
pub fn unsupported(what: impl Display) -> ApiError {
    let message = format!("Kindling does not support {what}");
    ApiError::new(StatusCode::NOT_IMPLEMENTED, ErrorCode::Unimplemented, message)
}

/// Rejects fields that ask for unsupported features. An empty value is accepted.
pub fn refuse_if_given<const N: usize>(fields: [(&str, &Value); N]) -> Result<()> {
    let is_given = |value: &Value| match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    };
    fields.iter().find(|(_, value)| is_given(value)).map_or(Ok(()), |it| Err(unsupported(it.0)))
}

/// Rejects `false` for an option that is always on in Kindling.
pub fn refuse_if_off(field: &str, value: Option<bool>) -> Result<()> {
    if value == Some(false) { Err(unsupported(format!("{field}: false"))) } else { Ok(()) }
}

/// The SDKs choose their exception type by matching the text "was not found".
pub fn not_running(why: impl Display) -> ApiError {
    let message = format!("The sandbox was not found: {why}");
    ApiError {
        reroute: Reroute::IfMoved,
        ..ApiError::new(StatusCode::BAD_GATEWAY, ErrorCode::NotRunning, message)
    }
}

/// To an SDK, 409 means that the sandbox is paused already.
pub async fn as_control(mut response: Response) -> Response {
    match response.extensions_mut().remove() {
        Some(error) => ErrorForm::Control.reply(error),
        None => response,
    }
}

pub async fn as_envd(request: Request, next: Next) -> Response {
    let (form, mut response) = (ErrorForm::of_envd(&request), next.run(request).await);
    match response.extensions_mut().remove() {
        Some(error) => form.reply(error),
        None => response,
    }
}

/// The form in which a request's client expects an error.
#[derive(Clone, Copy)]
pub enum ErrorForm {
    Native,
    Control,
    Envd,
    Call,
    Stream,
}

impl ErrorForm {
    pub fn of(request: &Request) -> Self {
        match Plane::of(request.uri(), request.headers())
            .filter(|_| preview_target(request.headers()).is_none())
        {
            None => Self::Native,
            Some(Plane::Control) => Self::Control,
            Some(Plane::Envd | Plane::Ports) => Self::of_envd(request),
        }
    }

    fn of_envd(request: &Request) -> Self {
        let is_stream = request.headers().get(CONTENT_TYPE).is_some_and(|it| it == envd::STREAM);
        match envd::is_call(request.uri().path()) {
            true if is_stream => Self::Stream,
            true => Self::Call,
            false => Self::Envd,
        }
    }

    pub fn reply(self, mut error: ApiError) -> Response {
        let reroute = error.reroute.clone();
        match (self, error.code) {
            (Self::Control, ErrorCode::SandboxLost) => error.status = StatusCode::NOT_FOUND,
            (Self::Control, ErrorCode::Interrupted) => {
                error.status = StatusCode::SERVICE_UNAVAILABLE
            }
            // Clients queue a request whose error has these words.
            (Self::Control, _) if error.is_at_capacity => error.message.insert_str(
                0,
                "This is over the maximum number of concurrent sandboxes or builds: ",
            ),
            (Self::Native | Self::Control, _) => {}
            _ => error = for_envd(error),
        }
        let mut response = match self {
            Self::Native => error.into_response(),
            Self::Control | Self::Envd => plain(error),
            Self::Call => (error.status, Json(in_connect(error))).into_response(),
            Self::Stream => envd::refuse_stream(error),
        };
        response.extensions_mut().insert(reroute);
        response
    }
}

fn plain(ApiError { status, message, .. }: ApiError) -> Response {
    let retry = (status == StatusCode::SERVICE_UNAVAILABLE).then_some([(RETRY_AFTER, "1")]);
    (status, retry, Json(json!({"code": status.as_u16(), "message": message}))).into_response()
}

fn for_envd(error: ApiError) -> ApiError {
    match error.code {
        // These are the words of E2B's own error.
        ErrorCode::SandboxLost => not_running(format!(
            "the sandbox was killed or reached its end of life ({})",
            error.message
        )),
        ErrorCode::Interrupted => ApiError { status: StatusCode::BAD_GATEWAY, ..error },
        ErrorCode::Conflict | ErrorCode::NotStarted => {
            ApiError { status: StatusCode::BAD_REQUEST, ..error }
        }
        _ => error,
    }
}

/// Formats an error for the Connect protocol.
pub fn in_connect(error: ApiError) -> Value {
    let ApiError { status, code, message, .. } = for_envd(error);
    let code = match status.as_u16() {
        _ if matches!(
            code,
            ErrorCode::AlreadyExists | ErrorCode::DeadlineExceeded | ErrorCode::DataLoss
        ) =>
        {
            code.as_str()
        }
        400 | 413 => "invalid_argument",
        401 => "unauthenticated",
        403 => "permission_denied",
        404 => "not_found",
        408 => "deadline_exceeded",
        409 => "failed_precondition",
        429 | 507 => "resource_exhausted",
        501 => "unimplemented",
        502 | 503 => "unavailable",
        _ => "internal",
    };
    json!({"code": code, "message": message})
}

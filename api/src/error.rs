//! The one place where an error gets its status and its code.

use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use kindling_model::{ErrorBody, ErrorCode, InvalidName, Problem, UnknownId};
use kindling_runtime::Error;

/// Messages quote the request, which can be long.
const MAX_MESSAGE_LEN: usize = 2000;

pub type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub code: ErrorCode,
    pub message: String,
    pub reroute: Reroute,
    /// A quota or a host is full, and may have room once other work has ended.
    pub is_at_capacity: bool,
}

/// Whether a fleet's control should send the request elsewhere. The reply for any error has it as an
/// extension.
#[derive(Clone, Debug)]
pub enum Reroute {
    No,
    /// Something was not found, and nothing has been done.
    IfMoved,
    /// With `for_now`, this node may have room once other work has ended.
    AnyOther {
        for_now: bool,
    },
    To(String),
}

impl ApiError {
    pub fn new(status: StatusCode, code: ErrorCode, message: impl AsRef<str>) -> Self {
        let message = message.as_ref().chars().take(MAX_MESSAGE_LEN).collect();
        Self { status, code, message, reroute: Reroute::No, is_at_capacity: false }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Error::Invalid(message.into()).into()
    }

    pub fn body(self) -> ErrorBody {
        let retryable = matches!(self.status.as_u16(), 408 | 429 | 503);
        ErrorBody {
            error: Problem { code: self.code.as_str().into(), message: self.message, retryable },
        }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Forbidden(_) | Error::KeyRevoked(_) => StatusCode::FORBIDDEN,
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::SandboxLost(_)
            | Error::Conflict(_)
            | Error::IdempotencyConflict
            | Error::Interrupted(_)
            | Error::Unusable(_) => StatusCode::CONFLICT,
            Error::NotStarted(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Error::Limit(_) | Error::QuotaFull(_) | Error::HostFull(_) | Error::HostTooSmall(_) => {
                StatusCode::TOO_MANY_REQUESTS
            }
            Error::Busy(_) | Error::Elsewhere(_) | Error::KeyUnreachable(_) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Error::StoreFull(_) | Error::DiskFull(_) => StatusCode::INSUFFICIENT_STORAGE,
            Error::Guest(_) => StatusCode::BAD_GATEWAY,
            Error::Host(message) => {
                tracing::error!("{message}");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        let reroute = match &error {
            Error::HostFull(_) => Reroute::AnyOther { for_now: true },
            Error::HostTooSmall(_) | Error::StoreFull(_) => Reroute::AnyOther { for_now: false },
            Error::Elsewhere(node) => Reroute::To(node.clone()),
            Error::NotFound(_) => Reroute::IfMoved,
            _ => Reroute::No,
        };
        let is_at_capacity = matches!(error, Error::QuotaFull(_) | Error::HostFull(_));
        Self { reroute, is_at_capacity, ..Self::new(status, error.code(), error.to_string()) }
    }
}

impl From<UnknownId> for ApiError {
    fn from(error: UnknownId) -> Self {
        Error::from(error).into()
    }
}

impl From<InvalidName> for ApiError {
    fn from(error: InvalidName) -> Self {
        Error::from(error).into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let header = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => Some([(RETRY_AFTER, HeaderValue::from(1))]),
            StatusCode::UNAUTHORIZED => {
                Some([(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))])
            }
            _ => None,
        };
        // The extension lets middleware convert the error to another format.
        let extensions = (Extension(self.clone()), Extension(self.reroute.clone()));
        (self.status, header, extensions, Json(self.body())).into_response()
    }
}

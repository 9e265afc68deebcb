//! Why a request was not served. Each message names the cause and any remedy.

use kindling_artifacts::Fault;
use kindling_model::{ErrorCode, InvalidName, UnknownId};
use kindling_vmm::Shortage;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    NotFound(String),
    /// The current state does not allow the request.
    #[error("{0}")]
    Conflict(String),
    #[error("this Idempotency-Key was used for a different request")]
    IdempotencyConflict,
    #[error("the sandbox is gone: {0}")]
    SandboxLost(String),
    /// This request or stream has ended, and the sandbox still exists.
    #[error("{0}")]
    Interrupted(String),
    /// A snapshot is damaged, or cannot be loaded on this host.
    #[error("{0}")]
    Unusable(String),
    /// A program or a template did not start.
    #[error("{0}")]
    NotStarted(String),
    /// A limit or quota is reached, and waiting will not help until something is deleted.
    #[error("{0}")]
    Limit(String),
    /// Like `Limit`, for a tenant's quota, which may have room once other work has ended.
    #[error("{0}")]
    QuotaFull(String),
    /// Like `Limit`, for the room of this host alone.
    #[error("{0}")]
    HostFull(String),
    /// Like `HostFull`, for a VM that would not fit even on the empty host.
    #[error("{0}")]
    HostTooSmall(String),
    /// In a fleet: the request has had no effect, and belongs to the node with this id.
    #[error("the request belongs to the node {0}")]
    Elsewhere(String),
    /// A retry may succeed.
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    StoreFull(String),
    /// The sandbox's own disk is full.
    #[error("{0}")]
    DiskFull(String),
    #[error("{0}")]
    KeyRevoked(String),
    #[error("{0}")]
    KeyUnreachable(String),
    /// A fault of something in the sandbox.
    #[error("{0}")]
    Guest(String),
    /// A fault of the host, not of the request.
    #[error("{0}")]
    Host(String),
}

impl Error {
    pub fn admin_only(what: &str) -> Self {
        Self::Forbidden(format!("{what} are for the admin key only"))
    }

    pub(crate) fn stopping() -> Self {
        Self::Interrupted("the daemon is stopping; sandboxes and their commands go on".into())
    }

    /// A VM that is lost before its agent has answered is the host's fault.
    pub(crate) fn at_start(self) -> Self {
        match self {
            Self::SandboxLost(why) => Self::Host(format!("the VM did not start: {why}")),
            error => error,
        }
    }

    pub fn code(&self) -> ErrorCode {
        match self {
            Self::Invalid(_) => ErrorCode::InvalidRequest,
            Self::Forbidden(_) => ErrorCode::Forbidden,
            Self::NotFound(_) => ErrorCode::NotFound,
            Self::Conflict(_) => ErrorCode::Conflict,
            Self::IdempotencyConflict => ErrorCode::IdempotencyConflict,
            Self::SandboxLost(_) => ErrorCode::SandboxLost,
            Self::Interrupted(_) => ErrorCode::Interrupted,
            Self::Unusable(_) => ErrorCode::SnapshotUnusable,
            Self::NotStarted(_) => ErrorCode::NotStarted,
            Self::Limit(_) | Self::QuotaFull(_) | Self::HostFull(_) | Self::HostTooSmall(_) => {
                ErrorCode::LimitReached
            }
            Self::Busy(_) | Self::Elsewhere(_) => ErrorCode::Busy,
            Self::StoreFull(_) => ErrorCode::StoreFull,
            Self::DiskFull(_) => ErrorCode::DiskFull,
            Self::KeyRevoked(_) => ErrorCode::KeyRevoked,
            Self::KeyUnreachable(_) => ErrorCode::KeyUnreachable,
            Self::Guest(_) => ErrorCode::GuestError,
            Self::Host(_) => ErrorCode::HostError,
        }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// Refuses a request as invalid unless `holds`.
pub fn require(holds: bool, message: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid(message())) }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast_ref() {
            Some(Fault::Unavailable(why)) => return Self::Busy(why.clone()),
            Some(fault @ Fault::Collected) => return Self::Busy(fault.to_string()),
            Some(Fault::Damaged(why)) => return Self::Unusable(why.clone()),
            None => {}
        }
        if let Some(error) = error.downcast_ref::<kindling_metastore::Error>() {
            return error.clone().into();
        }
        match error.downcast() {
            Ok(error) => error,
            Err(error) if Shortage::of(&error) == Some(Shortage::Disk) => {
                Self::StoreFull(format!("the store is full: {error:#}"))
            }
            Err(error) => Self::Host(format!("{error:#}")),
        }
    }
}

impl From<kindling_metastore::Error> for Error {
    fn from(error: kindling_metastore::Error) -> Self {
        Self::Busy(error.to_string())
    }
}

impl From<kindling_peer::Error> for Error {
    fn from(error: kindling_peer::Error) -> Self {
        let kindling_peer::Error::Refused(problem) = &error else {
            return Self::Busy(error.to_string());
        };
        let kinds = [
            Self::Invalid,
            Self::Forbidden,
            Self::NotFound,
            Self::Conflict,
            Self::Unusable,
            Self::Limit,
            Self::StoreFull,
            Self::KeyRevoked,
            Self::KeyUnreachable,
            Self::Host,
        ];
        let mut errors = kinds.into_iter().map(|kind| kind(problem.message.clone()));
        errors
            .find(|it| it.code().as_str() == problem.code)
            .unwrap_or_else(|| Self::Busy(error.to_string()))
    }
}

impl From<UnknownId> for Error {
    fn from(error: UnknownId) -> Self {
        Self::NotFound(error.to_string())
    }
}

impl From<InvalidName> for Error {
    fn from(error: InvalidName) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Host(error.to_string())
    }
}

//! The `code` of an error in the API, and in metrics.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCode {
    InvalidRequest,
    Unauthorized,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    Timeout,
    TooLarge,
    Conflict,
    IdempotencyConflict,
    SandboxLost,
    Interrupted,
    SnapshotUnusable,
    NotStarted,
    LimitReached,
    Busy,
    StoreFull,
    DiskFull,
    GuestError,
    HostError,
    KeyRevoked,
    KeyUnreachable,
    // Only E2B's API gives these.
    AlreadyExists,
    DataLoss,
    DeadlineExceeded,
    NotRunning,
    Unimplemented,
}

impl ErrorCode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InvalidRequest => "invalid_request",
            Self::Unauthorized => "unauthorized",
            Self::Forbidden => "forbidden",
            Self::NotFound => "not_found",
            Self::MethodNotAllowed => "method_not_allowed",
            Self::Timeout => "timeout",
            Self::TooLarge => "too_large",
            Self::Conflict => "conflict",
            Self::IdempotencyConflict => "idempotency_conflict",
            Self::SandboxLost => "sandbox_lost",
            Self::Interrupted => "interrupted",
            Self::SnapshotUnusable => "snapshot_unusable",
            Self::NotStarted => "not_started",
            Self::LimitReached => "limit_reached",
            Self::Busy => "busy",
            Self::StoreFull => "store_full",
            Self::DiskFull => "disk_full",
            Self::GuestError => "guest_error",
            Self::HostError => "host_error",
            Self::KeyRevoked => "key_revoked",
            Self::KeyUnreachable => "key_unreachable",
            Self::AlreadyExists => "already_exists",
            Self::DataLoss => "data_loss",
            Self::DeadlineExceeded => "deadline_exceeded",
            Self::NotRunning => "not_running",
            Self::Unimplemented => "unimplemented",
        }
    }
}

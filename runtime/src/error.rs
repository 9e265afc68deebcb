//! Why a request was not served. Each message names the cause and any remedy.

use rustix::io::Errno;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    NotFound(String),
    /// What is there does not allow it.
    #[error("{0}")]
    Conflict(String),
    #[error("the sandbox is gone: {0}")]
    SandboxLost(String),
    /// The sandbox goes on, and this request or stream does not.
    #[error("{0}")]
    Interrupted(String),
    /// A snapshot is damaged, or not for this host.
    #[error("{0}")]
    Unusable(String),
    #[error("{0}")]
    NotStarted(String),
    /// Only a delete makes room.
    #[error("{0}")]
    Limit(String),
    /// Waiting makes room.
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    StoreFull(String),
    /// The sandbox's own disk.
    #[error("{0}")]
    DiskFull(String),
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

    /// A VM that is lost before it has answered is the host's fault.
    pub(crate) fn at_start(self) -> Self {
        match self {
            Self::SandboxLost(why) => Self::Host(format!("the VM did not start: {why}")),
            error => error,
        }
    }

    /// Its name in the API and in metrics.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Invalid(_) => "invalid_request",
            Self::Forbidden(_) => "forbidden",
            Self::NotFound(_) => "not_found",
            Self::SandboxLost(_) => "sandbox_lost",
            Self::Interrupted(_) => "interrupted",
            Self::Unusable(_) => "snapshot_unusable",
            Self::NotStarted(_) => "not_started",
            Self::Limit(_) => "limit_reached",
            Self::Busy(_) => "busy",
            Self::StoreFull(_) => "store_full",
            Self::Conflict(_) => "conflict",
            Self::DiskFull(_) => "disk_full",
            Self::Guest(_) => "guest_error",
            Self::Host(_) => "host_error",
        }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let errno = error.downcast_ref::<std::io::Error>().and_then(Errno::from_io_error);
        match error.downcast() {
            Ok(error) => error,
            Err(error) if errno == Some(Errno::NOSPC) => Self::StoreFull(format!("{error:#}")),
            Err(error) => Self::Host(format!("{error:#}")),
        }
    }
}

//! Whether a VM has ended, as far as this daemon is concerned, and why.

use std::sync::OnceLock;

use tokio_util::sync::CancellationToken;

use crate::error::Error;

/// Only the first reason is kept.
#[derive(Default)]
pub struct Liveness {
    reason: OnceLock<Error>,
    ended: CancellationToken,
}

impl Liveness {
    pub fn end(&self, reason: Error) {
        self.reason.get_or_init(|| reason);
        self.ended.cancel();
    }

    pub fn has_ended(&self) -> bool {
        self.reason.get().is_some()
    }

    /// A VM that was suspended, replaced or left to the next daemon has not failed.
    pub fn failure(&self) -> Option<&str> {
        match self.reason.get() {
            Some(Error::SandboxLost(reason) | Error::StoreFull(reason)) => Some(reason),
            _ => None,
        }
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }

    pub fn error(&self) -> Error {
        self.reason.get().cloned().unwrap_or_else(|| Error::SandboxLost("its task ended".into()))
    }
}

//! Whether the daemon has lost a VM, and why.

use std::sync::OnceLock;

use tokio_util::sync::CancellationToken;

use crate::Error;

/// The first reason given stands.
#[derive(Default)]
pub struct Life {
    reason: OnceLock<Error>,
    ended: CancellationToken,
}

impl Life {
    pub fn end(&self, reason: Error) {
        self.reason.get_or_init(|| reason);
        self.ended.cancel();
    }

    pub fn has_ended(&self) -> bool {
        self.reason.get().is_some()
    }

    /// A VM that was suspended, replaced or left to the next daemon has not failed.
    pub fn failure(&self) -> Option<&str> {
        if let Some(Error::SandboxLost(reason)) = self.reason.get() { Some(reason) } else { None }
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }

    pub fn error(&self) -> Error {
        self.reason.get().cloned().unwrap_or_else(|| Error::SandboxLost("its task ended".into()))
    }
}

//! The signals that ask for a clean stop.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// Once this exists the signals no longer end the process, so it has time to clear its VMs away.
pub struct Stop([Signal; 2]);

impl Stop {
    pub fn listen() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub async fn asked(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }

    /// Runs `work` unless a stop is asked for first.
    pub async fn or<T>(
        &mut self,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        tokio::select! {
            result = work => result,
            () = self.asked() => anyhow::bail!("interrupted"),
        }
    }
}

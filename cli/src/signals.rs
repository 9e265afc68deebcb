//! The signals that ask for a clean stop.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// While this exists the signals do not kill the process, so it has time to clean up its VMs.
pub struct Stop([Signal; 3]);

impl Stop {
    pub fn listen() -> io::Result<Self> {
        // Under `nohup` a hang-up stays ignored.
        let last = if ignores_hangup() { SignalKind::terminate() } else { SignalKind::hangup() };
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(last)?,
        ]))
    }

    pub async fn requested(&mut self) {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    }

    /// Runs `work` unless a stop is asked for first.
    pub async fn run_until_stopped<T>(
        &mut self,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        tokio::select! {
            result = work => result,
            () = self.requested() => anyhow::bail!("interrupted"),
        }
    }
}

fn ignores_hangup() -> bool {
    const HANGUP: u64 = 1;
    let status = procfs::process::Process::myself().and_then(|own| own.status());
    status.is_ok_and(|status| status.sigign & HANGUP != 0)
}

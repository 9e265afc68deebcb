//! Receives one command's output and exit status.

use std::sync::Arc;

use kindling_wire::{Mode, Spawn, WINDOW_BYTES, chunk_cost};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::session::{Request, Route, RouteEnd};
use super::{Control, Liveness, Output, Update};
use crate::error::Result;

/// The command writes only as fast as this is read. Dropping it leaves the command running.
pub struct Command {
    pub control: Arc<Control>,
    pid: u32,
    output: UnboundedReceiver<Update>,
    /// Bytes read since the guest's output window was last extended.
    unacked_bytes: u32,
    exited: bool,
    liveness: Arc<Liveness>,
    /// Held while the command runs.
    permit: Option<OwnedSemaphorePermit>,
}

impl Command {
    /// Queues the command at once. The future completes when the program has started.
    pub(super) fn start(
        (spawn, mode): (Spawn, Mode),
        requests: UnboundedSender<Request>,
        liveness: Arc<Liveness>,
        permit: OwnedSemaphorePermit,
    ) -> impl Future<Output = Result<Self>> {
        let (started, pid) = oneshot::channel();
        let (route, end) = Route::new(Some(started));
        let this = Self::new((fastrand::u64(..), 0, mode), end, requests, liveness, Some(permit));
        this.control.send(Request::Spawn { command: this.control.number, spawn, mode, route });
        async move {
            let mut this = this;
            this.pid = pid.await.map_err(|_| this.liveness.error())??;
            Ok(this)
        }
    }

    pub(super) fn new(
        (number, pid, mode): (u64, u32, Mode),
        RouteEnd { output, room }: RouteEnd,
        requests: UnboundedSender<Request>,
        liveness: Arc<Liveness>,
        permit: Option<OwnedSemaphorePermit>,
    ) -> Self {
        let control = Arc::new(Control::new(number, requests, room, mode, liveness.clone()));
        Self { control, pid, output, unacked_bytes: 0, exited: false, liveness, permit }
    }

    pub fn id(&self) -> String {
        format!("cmd-{:016x}", self.control.number)
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Result<Output> {
        loop {
            if let Update::Output(output) = self.next_update().await? {
                return Ok(output);
            }
        }
    }

    pub(crate) async fn next_update(&mut self) -> Result<Update> {
        let output = self.output.recv().await.ok_or_else(|| self.liveness.error())?;
        match &output {
            Update::Output(Output::Bytes(_, bytes)) => {
                self.unacked_bytes += chunk_cost(bytes.len())
            }
            Update::Output(Output::Exit(_)) => self.exited = true,
            Update::Ended(_) => drop(self.permit.take()),
            Update::Replaying { .. } => {}
        }
        if self.unacked_bytes >= WINDOW_BYTES / 4 {
            let bytes = std::mem::take(&mut self.unacked_bytes);
            self.control.send(Request::Credit { command: self.control.number, bytes });
        }
        Ok(output)
    }
}

impl Drop for Command {
    fn drop(&mut self) {
        if !self.exited {
            self.control.detach();
        }
    }
}

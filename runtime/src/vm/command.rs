//! The reader's end of one command.

use std::sync::Arc;

use kindling_wire::{Exit, Mode, Spawn, Stream, WINDOW_BYTES, chunk_cost};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::session::{Request, Route};
use super::{Control, Life};
use crate::Result;

pub enum Output {
    Bytes(Stream, Vec<u8>),
    /// The last that a command gives.
    Exit(Exit),
}

/// The command writes only as fast as this is read. Dropping it leaves the command running.
pub struct Command {
    pub control: Arc<Control>,
    pid: u32,
    output: UnboundedReceiver<Output>,
    /// What has been read since the guest was last given room.
    owed: u32,
    exited: bool,
    life: Arc<Life>,
    _permit: OwnedSemaphorePermit,
}

impl Command {
    /// It is queued at once. The future ends when the program has started.
    pub(super) fn start(
        (spawn, mode): (Spawn, Mode),
        requests: UnboundedSender<Request>,
        life: Arc<Life>,
        _permit: OwnedSemaphorePermit,
    ) -> impl Future<Output = Result<Self>> {
        let ((started, pid), (sender, output)) = (oneshot::channel(), mpsc::unbounded_channel());
        let control = Arc::new(Control::new(requests, mode));
        let route = Route::new(started, sender, control.room.clone());
        control.send(Request::Spawn { command: control.number, spawn, mode, route });
        let this = Self { control, pid: 0, output, owed: 0, exited: false, life, _permit };
        async move {
            let mut this = this;
            this.pid = pid.await.map_err(|_| this.life.error())??;
            Ok(this)
        }
    }

    pub fn id(&self) -> String {
        format!("cmd-{:016x}", self.control.number)
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Result<Output> {
        let output = self.output.recv().await.ok_or_else(|| self.life.error())?;
        match &output {
            Output::Bytes(_, bytes) => self.owed += chunk_cost(bytes.len()),
            Output::Exit(_) => self.exited = true,
        }
        if self.owed >= WINDOW_BYTES / 4 {
            let bytes = std::mem::take(&mut self.owed);
            self.control.send(Request::Credit { command: self.control.number, bytes });
        }
        Ok(output)
    }
}

impl Drop for Command {
    fn drop(&mut self) {
        if !self.exited {
            self.control.send(Request::Detach { command: self.control.number });
        }
    }
}

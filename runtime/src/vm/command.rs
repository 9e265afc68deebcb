//! The reader's end of one command.

use std::sync::Arc;

use kindling_wire::{Exit, OUTPUT_WINDOW_BYTES, Spawn, Stream, ToGuest, chunk_cost};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::Life;
use super::session::{Request, Route};
use crate::Result;

pub enum Output {
    Bytes(Stream, Vec<u8>),
    /// The last that a command gives.
    Exit(Exit),
}

/// The command writes only as fast as this is read. Dropping it leaves the command running.
pub struct Command {
    number: u64,
    pid: u32,
    output: UnboundedReceiver<Output>,
    /// What has been read since the guest was last given room.
    owed: u32,
    exited: bool,
    requests: UnboundedSender<Request>,
    life: Arc<Life>,
    _permit: OwnedSemaphorePermit,
}

impl Command {
    pub(super) async fn start(
        spawn: Spawn,
        requests: UnboundedSender<Request>,
        life: Arc<Life>,
        _permit: OwnedSemaphorePermit,
    ) -> Result<Self> {
        let ((started, pid), (sender, output)) = (oneshot::channel(), mpsc::unbounded_channel());
        let (number, route) = (fastrand::u64(..), Route::new(started, sender));
        let _ = requests.send(Request::Spawn { command: number, spawn, route });
        let mut this =
            Self { number, pid: 0, output, owed: 0, exited: false, requests, life, _permit };
        this.pid = pid.await.map_err(|_| this.life.error())??;
        Ok(this)
    }

    pub fn id(&self) -> String {
        format!("cmd-{:016x}", self.number)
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
        if self.owed >= OUTPUT_WINDOW_BYTES / 4 {
            let bytes = std::mem::take(&mut self.owed);
            let _ = self.requests.send(Request::Credit { command: self.number, bytes });
        }
        Ok(output)
    }

    pub(crate) fn kill(&self) {
        let _ = self.requests.send(Request::Tell(ToGuest::Kill { command: self.number }));
    }
}

impl Drop for Command {
    fn drop(&mut self) {
        if !self.exited {
            let _ = self.requests.send(Request::Detach { command: self.number });
        }
    }
}

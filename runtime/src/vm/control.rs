//! Sends input, signals and terminal sizes to a running command.

use std::sync::Arc;

use kindling_wire::{MAX_CHUNK_BYTES, Size, ToGuest, chunk_cost};
use rustix::process::Signal;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{Mutex, Semaphore};

use super::Liveness;
use super::session::{self, Request};
use crate::error::{Error, Result};

pub struct Control {
    pub(super) number: u64,
    pub(super) requests: UnboundedSender<Request>,
    /// The flow-control window for input. It is closed when the command ends.
    pub(super) room: Arc<Semaphore>,
    /// Whether the input is open. Locked for a whole write, so that writes do not interleave.
    input: Mutex<bool>,
    pub is_terminal: bool,
    liveness: Arc<Liveness>,
}

impl Control {
    pub(super) fn new(
        number: u64,
        requests: UnboundedSender<Request>,
        room: Arc<Semaphore>,
        mode: kindling_wire::Mode,
        liveness: Arc<Liveness>,
    ) -> Self {
        let is_terminal = mode.terminal.is_some();
        let input = Mutex::new(mode.is_interactive || is_terminal);
        Self { number, requests, room, input, liveness, is_terminal }
    }

    /// Waits while the command has a full window of unread input.
    pub async fn write(&self, bytes: &[u8], close: bool) -> Result<()> {
        let written = self.write_chunks(bytes, close).await;
        // A command that outlives this daemon has not ended, and its client must know that input is missing.
        match self.liveness.has_ended().then(|| self.liveness.error()) {
            Some(error @ Error::Interrupted(_)) => Err(error),
            _ => written,
        }
    }

    async fn write_chunks(&self, bytes: &[u8], close: bool) -> Result<()> {
        let (mut is_open, command) = (self.input.lock().await, self.number);
        self.check_running()?;
        if !*is_open {
            return Err(Error::Conflict(
                "the command's input is closed; `interactive` keeps it open".into(),
            ));
        }
        for chunk in bytes.chunks(MAX_CHUNK_BYTES) {
            self.room.acquire_many(chunk_cost(chunk.len())).await.map_err(|_| ended())?.forget();
            self.send(Request::Input { command, bytes: Some(chunk.into()) });
        }
        if close {
            self.room.acquire_many(chunk_cost(0)).await.map_err(|_| ended())?.forget();
            self.send(Request::Input { command, bytes: None });
            *is_open = self.is_terminal;
        }
        Ok(())
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.check_running()?;
        let command = self.number;
        self.send(Request::Tell(match signal {
            Signal::KILL => ToGuest::Kill { command },
            _ => ToGuest::Signal { command, signal: signal.as_raw() as u8 },
        }));
        Ok(())
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        self.check_running()?;
        if !self.is_terminal {
            return Err(Error::Conflict("the command has no terminal; `pty` gives it one".into()));
        }
        self.send(Request::Tell(ToGuest::Resize { command: self.number, size }));
        Ok(())
    }

    /// Returns once the guest has handled all earlier messages except input. This also paces a
    /// client that floods.
    pub(crate) async fn round_trip(&self) -> Result<()> {
        session::ping(&self.requests).await.map_err(|_| ended())
    }

    pub(crate) fn kill(&self) {
        let _ = self.signal(Signal::KILL);
    }

    /// Asks the guest to resend a recalled command's output. Call it only once.
    pub(crate) fn replay(&self) {
        self.send(Request::Tell(ToGuest::Replay { command: self.number }));
    }

    /// Tells the session that the command's output will not be read again.
    pub(crate) fn detach(&self) {
        self.send(Request::Detach { command: self.number });
    }

    pub(super) fn send(&self, request: Request) {
        let _ = self.requests.send(request);
    }

    fn check_running(&self) -> Result<()> {
        if self.room.is_closed() { Err(ended()) } else { Ok(()) }
    }
}

fn ended() -> Error {
    Error::Conflict("the command has ended".into())
}

//! The host's end of one of the agent's tools. Dropping it kills the tool.

use std::pin::pin;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures_util::{Stream, StreamExt};
use kindling_wire::tool::{self, Entry, Reply};
use kindling_wire::{Exit, Stream as Pipe};
use rustix::io::Errno;

use super::session::escape_controls;
use super::{Command, Control, Output};
use crate::error::{Error, Result};

const MAX_STDERR_BYTES: usize = 4096;

pub struct ToolRun {
    /// Whatever keeps the tool's VM running.
    pub(crate) held: Option<Box<dyn Send + Sync>>,
    command: Command,
    unread: Bytes,
    stderr: Vec<u8>,
    exit: Option<Exit>,
}

impl ToolRun {
    pub(super) fn new(command: Command) -> Self {
        Self { held: None, command, unread: Bytes::new(), stderr: Vec::new(), exit: None }
    }

    pub fn control(&self) -> Arc<Control> {
        self.command.control.clone()
    }

    /// The next raw bytes, or `None` once the tool has succeeded. Cancelling it loses nothing.
    pub async fn bytes(&mut self) -> Result<Option<Bytes>> {
        while self.unread.is_empty() && self.read().await? {}
        Ok(Some(std::mem::take(&mut self.unread)).filter(|bytes| !bytes.is_empty()))
    }

    /// The next reply, or `None` once the tool has succeeded. Cancelling it loses nothing.
    pub async fn reply(&mut self) -> Result<Option<Reply>> {
        loop {
            let mut rest = &self.unread[..];
            if let Some(reply) = tool::take(&mut rest).map_err(|_| unexpected_reply())? {
                self.unread.advance(self.unread.len() - rest.len());
                return Ok(Some(reply));
            }
            if !self.read().await? {
                return Ok(None);
            }
        }
    }

    /// Returns the length of what follows, if that is known.
    pub async fn ready(&mut self) -> Result<Option<u64>> {
        let Some(Reply::Ready { len }) = self.reply().await? else {
            return Err(unexpected_reply());
        };
        Ok(len)
    }

    pub async fn entry(mut self) -> Result<Entry> {
        let Some(Reply::Entry(entry)) = self.reply().await? else { return Err(unexpected_reply()) };
        self.finish().await.map(|()| entry)
    }

    pub async fn finish(mut self) -> Result<()> {
        self.bytes().await?.map_or(Ok(()), |_| Err(unexpected_reply()))
    }

    /// Sends the whole stream and closes the input, unless the stream or the tool fails first.
    pub async fn feed(&mut self, pieces: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        self.send(pieces).await?;
        self.close_input().await;
        Ok(())
    }

    /// Ignores errors: if the tool has ended, its exit status gives the reason.
    pub async fn close_input(&self) {
        let _ = self.control().write(&[], true).await;
    }

    /// Sends the whole stream, unless the stream or the tool fails first.
    pub async fn send(&mut self, pieces: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        let (control, mut pieces) = (self.control(), pin!(pieces));
        let send = async {
            while let Some(piece) = pieces.next().await {
                if control.write(&piece?, false).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        let failure = async {
            while self.unread.is_empty() && self.read().await? {}
            Ok(())
        };
        tokio::select! {
            result = send => result,
            Err(error) = failure => Err(error),
        }
    }

    /// Returns false once the tool has succeeded.
    async fn read(&mut self) -> Result<bool> {
        if let Some(Exit { code, .. }) = self.exit {
            return if code == 0 { Ok(false) } else { Err(self.error(code)) };
        }
        match self.command.next().await? {
            Output::Bytes(Pipe::Stdout, bytes) if self.unread.is_empty() => {
                self.unread = bytes.into()
            }
            Output::Bytes(Pipe::Stdout, bytes) => {
                self.unread = [&self.unread[..], &bytes].concat().into()
            }
            Output::Bytes(Pipe::Stderr, bytes) => {
                self.stderr.extend(bytes.iter().take(MAX_STDERR_BYTES - self.stderr.len()));
            }
            Output::Exit(exit) => self.exit = Some(exit),
        }
        Ok(true)
    }

    fn error(&self, code: u8) -> Error {
        let message = escape_controls(&String::from_utf8_lossy(&self.stderr));
        match Errno::from_raw_os_error(code.into()) {
            _ if message.is_empty() => {
                Error::Guest(format!("the agent's helper was ended, with {code}"))
            }
            Errno::NOENT => Error::NotFound(message),
            Errno::ACCESS | Errno::PERM | Errno::ROFS => Error::Forbidden(message),
            Errno::EXIST | Errno::NOTEMPTY | Errno::ISDIR | Errno::NOTDIR | Errno::BUSY => {
                Error::Conflict(message)
            }
            Errno::NOSPC | Errno::DQUOT | Errno::FBIG => Error::DiskFull(message),
            Errno::CONNREFUSED | Errno::CONNRESET | Errno::TIMEDOUT | Errno::IO => {
                Error::Guest(message)
            }
            _ => Error::Invalid(message),
        }
    }
}

pub fn unexpected_reply() -> Error {
    Error::Guest("the agent's answer makes no sense".into())
}

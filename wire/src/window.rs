//! Numbering, acknowledging and resending: the half of a link that both ends share.

use std::collections::VecDeque;

use serde::{Serialize, de::DeserializeOwned};

use crate::Error;
use crate::frame::{self, Header};

/// Acknowledgements are piggybacked on messages. One is sent alone only after this many messages or
/// bytes, because waking an idle guest costs more than buffering a few messages.
const STANDALONE_ACK_MESSAGES: u64 = 32;
const STANDALONE_ACK_BYTES: usize = 64 * 1024;

/// Messages are framed into one write until it is this long.
const BATCH_BYTES: usize = 64 * 1024;

/// What keeping one message costs beyond its body.
const BOOKKEEPING_BYTES: usize = 64;

#[derive(Default)]
pub struct Window {
    /// Bodies not yet acknowledged. The front one has the number `first_unacked`.
    unacked: VecDeque<Vec<u8>>,
    unacked_bytes: usize,
    first_unacked: u64,
    /// How many of `unacked` have been framed for the current connection.
    framed: usize,
    received: u64,
    /// The last `ack` that was sent, and the bytes received since.
    reported: u64,
    unreported_bytes: usize,
    out: Vec<u8>,
    written: usize,
}

impl Window {
    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn backlog_bytes(&self) -> usize {
        self.unacked_bytes + self.unacked.len() * BOOKKEEPING_BYTES
    }

    pub fn push(&mut self, message: &impl Serialize, max_bytes: usize) -> Result<(), Error> {
        let body = postcard::to_stdvec(message).map_err(|_| Error::Unknown)?;
        if body.len() > max_bytes {
            return Err(Error::Oversized(max_bytes));
        }
        self.unacked_bytes += body.len();
        self.unacked.push_back(body);
        Ok(())
    }

    /// Restarts the numbering in both directions. Unacknowledged messages get new numbers.
    pub fn renumber(&mut self) {
        (self.first_unacked, self.received, self.reported) = (0, 0, 0);
    }

    /// Begins a connection with `greeting`, then resends all that is unacknowledged.
    pub fn restart(&mut self, greeting: Header) {
        // The zero ends any half frame that the last connection left on a serial line.
        (self.out, self.written, self.framed) = (vec![0], 0, 0);
        frame::encode(greeting, &[], &mut self.out);
    }

    pub fn acknowledge(&mut self, ack: u64) -> Result<(), Error> {
        let count = ack.saturating_sub(self.first_unacked);
        if count > self.unacked.len() as u64 {
            return Err(Error::FalseAck);
        }
        for body in self.unacked.drain(..count as usize) {
            self.unacked_bytes -= body.len();
        }
        self.first_unacked += count;
        self.framed = self.framed.saturating_sub(count as usize);
        Ok(())
    }

    /// Decodes message number `seq`, unless it is a repeat.
    pub fn accept<M: DeserializeOwned>(
        &mut self,
        seq: u64,
        body: &[u8],
    ) -> Result<Option<M>, Error> {
        if seq < self.received {
            return Ok(None);
        }
        if seq > self.received {
            return Err(Error::Gap { expected: self.received, got: seq });
        }
        self.received += 1;
        self.unreported_bytes += body.len();
        postcard::from_bytes(body).map(Some).map_err(|_| Error::Unknown)
    }

    pub fn outgoing(&mut self) -> &[u8] {
        if self.written == self.out.len() {
            self.out.clear();
            self.out.shrink_to(4 * BATCH_BYTES);
            self.written = 0;
            self.frame_more();
        }
        &self.out[self.written..]
    }

    pub fn wrote(&mut self, len: usize) {
        self.written += len;
    }

    fn frame_more(&mut self) {
        let ack = self.received;
        while self.out.len() < BATCH_BYTES
            && let Some(body) = self.unacked.get(self.framed)
        {
            let seq = self.first_unacked + self.framed as u64;
            frame::encode(Header::Data { seq, ack }, body, &mut self.out);
            self.framed += 1;
        }
        let overdue = ack - self.reported >= STANDALONE_ACK_MESSAGES
            || self.unreported_bytes >= STANDALONE_ACK_BYTES;
        if self.out.is_empty() && overdue {
            frame::encode(Header::Ack { ack }, &[], &mut self.out);
        }
        if !self.out.is_empty() {
            (self.reported, self.unreported_bytes) = (ack, 0);
        }
    }
}

//! Framing: a header, a body and their CRC-32, COBS-encoded and ended by a zero byte.
//!
//! No frame holds a zero, so a reader that joins a serial line halfway finds the next frame.

use serde::{Deserialize, Serialize};

use crate::{Error, cobs};

/// The first two variants keep their layout in every version, since they carry the version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Header {
    /// Opens a connection. A new `session` restarts the numbering in both directions.
    Hello {
        version: u32,
        session: u64,
        nonce: u64,
        ack: u64,
    },
    /// Answers the hello with this `nonce`. Any bytes before the welcome are stale.
    Welcome {
        version: u32,
        nonce: u64,
        ack: u64,
    },
    /// Carries message number `seq`. In every header, `ack` counts the messages received.
    Data {
        seq: u64,
        ack: u64,
    },
    Ack {
        ack: u64,
    },
}

/// An upper bound on what the header and checksum add to a body.
const OVERHEAD_BYTES: usize = 64;

/// Appends one frame to `out`.
pub fn encode(header: Header, body: &[u8], out: &mut Vec<u8>) {
    let plain = Vec::with_capacity(body.len() + OVERHEAD_BYTES);
    let mut plain = postcard::to_extend(&header, plain).expect("a Vec accepts any header");
    plain.extend_from_slice(body);
    plain.extend_from_slice(&crc32fast::hash(&plain).to_le_bytes());
    cobs::encode(&plain, out);
    out.push(0);
}

/// Splits a byte stream into frames. It holds at most one frame plus one read.
pub struct Decoder {
    buffer: Vec<u8>,
    /// Where the next frame starts.
    start: usize,
    /// No zero lies between `start` and here.
    scanned: usize,
    max_frame_bytes: usize,
}

impl Decoder {
    pub fn new(max_body_bytes: usize) -> Self {
        let max_frame_bytes = cobs::max_encoded_len(max_body_bytes + OVERHEAD_BYTES);
        Self { buffer: Vec::new(), start: 0, scanned: 0, max_frame_bytes }
    }

    pub fn clear(&mut self) {
        (self.buffer, self.start, self.scanned) = (Vec::new(), 0, 0);
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.drain(..self.start);
        self.scanned -= self.start;
        self.start = 0;
        self.buffer.extend_from_slice(bytes);
    }

    /// The next complete frame. After an error, decoding continues after the bad bytes.
    pub fn next(&mut self) -> Result<Option<(Header, &[u8])>, Error> {
        let frame = loop {
            let zero = memchr::memchr(0, &self.buffer[self.scanned..]);
            let end = zero.map_or(self.buffer.len(), |offset| self.scanned + offset);
            let frame = self.start..end;
            self.scanned = end + usize::from(zero.is_some());
            if frame.len() > self.max_frame_bytes {
                self.start = self.scanned;
                return Err(Error::Oversized(self.max_frame_bytes));
            }
            if zero.is_none() {
                return Ok(None);
            }
            self.start = self.scanned;
            if !frame.is_empty() {
                break &mut self.buffer[frame];
            }
        };
        let len = cobs::decode_in_place(frame).ok_or(Error::Corrupt)?;
        let (plain, sum) = frame[..len].split_last_chunk().ok_or(Error::Corrupt)?;
        if crc32fast::hash(plain) != u32::from_le_bytes(*sum) {
            return Err(Error::Corrupt);
        }
        postcard::take_from_bytes(plain).map(Some).map_err(|_| Error::Unknown)
    }
}

//! The two ends of the protocol.
//!
//! The owner of a link writes `outgoing` to its stream and reports the length to `wrote`. It passes
//! what it reads to `feed`, and then calls `receive` until that returns `None`.

use crate::frame::{Decoder, Header};
use crate::window::Window;
use crate::{Error, MAX_CHUNK_BYTES, ToGuest, ToHost, VERSION};

const MAX_TO_HOST_BYTES: usize = MAX_CHUNK_BYTES + 1024;
const MAX_TO_GUEST_BYTES: usize = 4 << 20;

/// The most bytes that the host buffers for a guest that acknowledges nothing.
const MAX_BACKLOG_BYTES: usize = 16 << 20;

/// The most stale bytes that may precede a welcome: a few times what a serial line buffers.
const MAX_STALE_BYTES: usize = 4 << 20;

/// The daemon's end. Any error from [`HostLink::receive`] means that the guest is broken.
pub struct HostLink {
    window: Window,
    decoder: Decoder,
    session: u64,
    nonce: u64,
    welcomed: bool,
    guest_version: u32,
    stale_bytes: usize,
}

impl HostLink {
    /// `session` must be random: the agent uses it to distinguish a new host from a reconnect.
    pub fn new(session: u64) -> Self {
        Self {
            window: Window::default(),
            decoder: Decoder::new(MAX_TO_HOST_BYTES),
            session,
            nonce: session,
            welcomed: false,
            guest_version: 0,
            stale_bytes: 0,
        }
    }

    /// Begins a connection. Messages follow the hello at once, so resuming costs no round trip.
    pub fn connected(&mut self) {
        self.nonce = self.nonce.wrapping_add(1);
        (self.welcomed, self.stale_bytes) = (false, 0);
        self.decoder.clear();
        let (session, nonce, ack) = (self.session, self.nonce, self.window.received());
        self.window.restart(Header::Hello { version: VERSION, session, nonce, ack });
    }

    /// Whether the agent has answered on the current connection.
    pub fn welcomed(&self) -> bool {
        self.welcomed
    }

    /// The protocol version that the agent speaks, or 0 until it has answered.
    pub fn guest_version(&self) -> u32 {
        self.guest_version
    }

    /// Whether there is room for a message of the largest size, with room to spare for small ones.
    pub fn has_room(&self) -> bool {
        self.window.backlog_bytes() < MAX_BACKLOG_BYTES / 2
    }

    /// Whether the backlog is small enough to send more command input. The agent acknowledges
    /// before the backlog reaches this limit.
    pub fn wants_input(&self) -> bool {
        self.window.backlog_bytes() < 1 << 20
    }

    pub fn send(&mut self, message: &ToGuest) -> Result<(), Error> {
        if self.window.backlog_bytes() > MAX_BACKLOG_BYTES {
            return Err(Error::Backlog);
        }
        self.window.push(message, MAX_TO_GUEST_BYTES)
    }

    pub fn outgoing(&mut self) -> &[u8] {
        self.window.outgoing()
    }

    pub fn wrote(&mut self, len: usize) {
        self.window.wrote(len);
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        if !self.welcomed {
            self.stale_bytes += bytes.len();
        }
        self.decoder.feed(bytes);
    }

    pub fn receive(&mut self) -> Result<Option<ToHost>, Error> {
        if !self.welcomed && !self.find_welcome()? {
            return Ok(None);
        }
        while let Some((header, body)) = self.decoder.next()? {
            match header {
                Header::Data { seq, ack } => {
                    self.window.acknowledge(ack)?;
                    if let Some(message) = self.window.accept(seq, body)? {
                        return Ok(Some(message));
                    }
                }
                Header::Ack { ack } => self.window.acknowledge(ack)?,
                Header::Hello { .. } | Header::Welcome { .. } => return Err(Error::Unknown),
            }
        }
        Ok(None)
    }

    fn find_welcome(&mut self) -> Result<bool, Error> {
        loop {
            match self.decoder.next() {
                Ok(Some((Header::Welcome { version, nonce, ack }, _))) if nonce == self.nonce => {
                    if !(1..=VERSION).contains(&version) {
                        return Err(Error::Version(version));
                    }
                    self.window.acknowledge(ack)?;
                    (self.welcomed, self.guest_version) = (true, version);
                    return Ok(true);
                }
                Ok(None) if self.stale_bytes > MAX_STALE_BYTES => {
                    return Err(Error::NoGreeting(MAX_STALE_BYTES));
                }
                Ok(None) => return Ok(false),
                Ok(Some(_)) | Err(_) => {}
            }
        }
    }
}

/// The agent's end. It skips unreadable frames, since a broken connection leaves partial ones.
pub struct GuestLink {
    window: Window,
    decoder: Decoder,
    session: Option<u64>,
    greeted: bool,
}

impl Default for GuestLink {
    fn default() -> Self {
        let decoder = Decoder::new(MAX_TO_GUEST_BYTES);
        Self { window: Window::default(), decoder, session: None, greeted: false }
    }
}

impl GuestLink {
    /// Stops sending until the next hello.
    pub fn disconnected(&mut self) {
        self.greeted = false;
        self.decoder.clear();
    }

    pub fn send(&mut self, message: &ToHost) -> Result<(), Error> {
        self.window.push(message, MAX_TO_HOST_BYTES)
    }

    pub fn outgoing(&mut self) -> &[u8] {
        if self.greeted { self.window.outgoing() } else { &[] }
    }

    pub fn wrote(&mut self, len: usize) {
        self.window.wrote(len);
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.decoder.feed(bytes);
    }

    pub fn receive(&mut self) -> Option<ToGuest> {
        loop {
            let Ok(frame) = self.decoder.next() else { continue };
            match frame? {
                (Header::Hello { session, nonce, ack, .. }, _) => self.greet(session, nonce, ack),
                (Header::Data { seq, ack }, body) if self.greeted => {
                    let _ = self.window.acknowledge(ack);
                    if let Ok(Some(message)) = self.window.accept(seq, body) {
                        return Some(message);
                    }
                }
                (Header::Ack { ack }, _) if self.greeted => drop(self.window.acknowledge(ack)),
                _ => {}
            }
        }
    }

    fn greet(&mut self, session: u64, nonce: u64, ack: u64) {
        if self.session.replace(session) != Some(session) {
            self.window.renumber();
        }
        let _ = self.window.acknowledge(ack);
        let ack = self.window.received();
        self.window.restart(Header::Welcome { version: VERSION, nonce, ack });
        self.greeted = true;
    }
}

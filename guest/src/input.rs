//! A command's input: what the host has sent, until the process has read it.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use kindling_wire::{WINDOW_BYTES, chunk_cost};
use rustix::io::Errno;

/// Ctrl-D, which ends the input on a terminal.
const END_OF_FILE: u8 = 4;

pub struct Input {
    /// Once this is `None`, input is discarded.
    fd: Option<OwnedFd>,
    /// Each chunk, with how much of the host's window it used.
    chunks: VecDeque<(Vec<u8>, u32)>,
    is_closing: bool,
    freed: u32,
}

impl Input {
    pub fn new(fd: Option<OwnedFd>, first: Vec<u8>) -> Self {
        let chunks = Some((first, 0)).filter(|(first, _)| !first.is_empty()).into_iter().collect();
        Self { fd, chunks, is_closing: false, freed: 0 }
    }

    pub fn add(&mut self, bytes: Vec<u8>) {
        let cost = chunk_cost(bytes.len());
        self.chunks.push_back((bytes, cost));
        self.write();
    }

    pub fn close(&mut self, is_terminal: bool) {
        match is_terminal {
            true => self.chunks.push_back((vec![END_OF_FILE], chunk_cost(0))),
            false => self.is_closing = true,
        }
        self.write();
    }

    pub fn write(&mut self) {
        while let Some((bytes, cost)) = self.chunks.front_mut() {
            match self.fd.as_ref().map(|fd| rustix::io::write(fd, bytes)) {
                Some(Ok(len)) if len < bytes.len() => drop(bytes.drain(..len)),
                Some(Err(Errno::AGAIN)) => return,
                Some(Err(_)) => self.fd = None,
                Some(Ok(_)) | None => {
                    self.freed += *cost;
                    self.chunks.pop_front();
                }
            }
        }
        self.fd.take_if(|_| self.is_closing);
    }

    pub fn is_open(&self) -> bool {
        !self.is_closing
    }

    /// Drops the credit owed to an earlier host, since a new host starts with a full window.
    pub fn reset_credit(&mut self) {
        self.chunks.iter_mut().for_each(|(_, cost)| *cost = 0);
        self.freed = 0;
    }

    /// The window credit to return to the host, once there is enough to be worth a message.
    pub fn take_credit(&mut self) -> Option<u32> {
        (self.freed >= WINDOW_BYTES / 4).then(|| std::mem::take(&mut self.freed))
    }
}

//! The latest output of a command or a build, for any number of readers.
//!
//! A command is paced by its fastest reader, and keeps running if it has none. So a single reader
//! loses nothing, and a stalled reader blocks no other: it is told how many records it missed.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use kindling_wire::{Exit, MAX_KEPT_BYTES, MAX_SHARED_BYTES, Stream, chunk_cost};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::utf8::Joiner;

/// How far the writer may be ahead of the fastest reader, in chunks.
const MAX_LEAD_CHUNKS: u64 = 2;

/// Kept regardless of the limits: the writer's lead, and the chunks that are flushed at the end.
const KEPT_CHUNKS: usize = MAX_LEAD_CHUNKS as usize + 2;

/// Rate limit for output that has no reader, so that it cannot monopolize a shard.
const UNREAD_BYTES_PER_MS: usize = 16 * 1024;

/// The event with id 1 is the start, which the log does not hold.
const FIRST_ID: u64 = 2;

#[derive(Clone)]
pub enum Record {
    Output(Stream, Bytes),
    /// This many records were dropped before the reader got to them.
    Lost(u64),
    End(Result<Exit>),
}

#[derive(Default)]
pub struct Log {
    state: Mutex<State>,
    written: Notify,
    read: Notify,
    total_bytes: Arc<AtomicUsize>,
}

#[derive(Default)]
struct State {
    chunks: VecDeque<(Stream, Bytes)>,
    dropped: u64,
    bytes: usize,
    joiners: [Joiner; 2],
    end: Option<Result<Exit>>,
    /// The id that each reader wants next.
    readers: HashMap<u64, u64>,
}

impl State {
    fn first_id(&self) -> u64 {
        FIRST_ID + self.dropped
    }

    fn next_id(&self) -> u64 {
        self.first_id() + self.chunks.len() as u64
    }
}

impl Log {
    pub(crate) fn new(total_bytes: Arc<AtomicUsize>) -> Self {
        Self { state: Mutex::default(), written: Notify::new(), read: Notify::new(), total_bytes }
    }

    /// Reads the records that follow the id `after`.
    pub fn reader(self: &Arc<Self>, after: u64) -> Reader {
        let (key, mut state) = (fastrand::u64(..), self.state.lock());
        let next = after.saturating_add(1).clamp(FIRST_ID, state.next_id());
        state.readers.insert(key, next);
        self.read.notify_one();
        Reader { log: self.clone(), key }
    }

    /// Returns the retained output, and whether it is truncated.
    pub fn contents(&self) -> (Vec<(Stream, Bytes)>, bool) {
        let state = self.state.lock();
        (state.chunks.iter().cloned().collect(), state.dropped > 0)
    }

    pub(crate) fn outcome(&self) -> Option<Result<Exit>> {
        self.state.lock().end.clone()
    }

    pub(crate) async fn room(&self) {
        let is_ahead = |state: &State| {
            state
                .readers
                .values()
                .max()
                .is_some_and(|next| next + MAX_LEAD_CHUNKS <= state.next_id())
        };
        while is_ahead(&self.state.lock()) {
            self.read.notified().await;
        }
        let unread = |state: &State| {
            state.chunks.back().filter(|_| state.readers.is_empty()).map(|it| it.1.len())
        };
        let pause_ms = unread(&self.state.lock()).unwrap_or(0) / UNREAD_BYTES_PER_MS;
        if pause_ms > 0 {
            let _ = timeout(Duration::from_millis(pause_ms as u64), self.read.notified()).await;
        }
    }

    /// Skips the ids of chunks that were dropped before this log was created.
    pub(crate) fn skip(&self, count: u64) {
        self.state.lock().dropped += count;
    }

    /// Chunks are cut at character boundaries. A chunk that this leaves empty still takes an id, so
    /// that ids are the same in every log of one command.
    pub fn write(&self, stream: Stream, bytes: Vec<u8>) {
        let mut state = self.state.lock();
        let bytes = state.joiners[stream as usize].push(bytes);
        self.add(&mut state, stream, bytes);
    }

    /// Adds a chunk from an earlier log, under its original id. Chunks must be added in order.
    pub fn restore(&self, id: u64, stream: Stream, bytes: Vec<u8>) {
        let mut state = self.state.lock();
        if state.chunks.is_empty() {
            state.dropped = id.saturating_sub(FIRST_ID);
        }
        // Readers are never given the empty chunks.
        while state.next_id() < id {
            self.add(&mut state, stream, Vec::new());
        }
        self.add(&mut state, stream, bytes);
    }

    pub fn end(&self, end: Result<Exit>) {
        let mut state = self.state.lock();
        // An interrupted command continues in another log, which gets the rest of a split
        // character.
        let continues = matches!(end, Err(Error::Interrupted(_)));
        state.end = Some(end);
        for stream in [Stream::Stdout, Stream::Stderr] {
            let rest = state.joiners[stream as usize].finish();
            if !rest.is_empty() && !continues {
                self.add(&mut state, stream, rest);
            }
        }
        self.written.notify_waiters();
    }

    /// Discards the output if the command has ended and has no readers.
    pub(crate) fn discard_output(&self) {
        let mut state = self.state.lock();
        while state.end.is_some() && state.readers.is_empty() && self.drop_oldest(&mut state) {}
    }

    fn add(&self, state: &mut State, stream: Stream, bytes: Vec<u8>) {
        let cost = chunk_cost(bytes.len()) as usize;
        state.bytes += cost;
        self.total_bytes.fetch_add(cost, Relaxed);
        state.chunks.push_back((stream, bytes.into()));
        while state.chunks.len() > KEPT_CHUNKS
            && (state.bytes > MAX_KEPT_BYTES || self.total_bytes.load(Relaxed) > MAX_SHARED_BYTES)
        {
            self.drop_oldest(state);
        }
        self.written.notify_waiters();
    }

    fn drop_oldest(&self, state: &mut State) -> bool {
        let Some((_, bytes)) = state.chunks.pop_front() else { return false };
        let cost = chunk_cost(bytes.len()) as usize;
        (state.bytes, state.dropped) = (state.bytes - cost, state.dropped + 1);
        self.total_bytes.fetch_sub(cost, Relaxed);
        true
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.total_bytes.fetch_sub(self.state.get_mut().bytes, Relaxed);
    }
}

pub struct Reader {
    log: Arc<Log>,
    key: u64,
}

impl Reader {
    /// Returns the record and its id. Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> (u64, Record) {
        loop {
            let written = self.log.written.notified();
            if let Some(found) = self.try_next() {
                return found;
            }
            written.await;
        }
    }

    pub fn try_next(&self) -> Option<(u64, Record)> {
        let is_blank = |record: &_| matches!(record, Record::Output(_, bytes) if bytes.is_empty());
        std::iter::from_fn(|| self.step()).find(|(_, record)| !is_blank(record))
    }

    fn step(&self) -> Option<(u64, Record)> {
        let mut state = self.log.state.lock();
        let (next, first) = (state.readers[&self.key], state.first_id());
        let (id, record) = match next.checked_sub(first).map(|at| state.chunks.get(at as usize)) {
            None => (first - 1, Record::Lost(first - next)),
            Some(Some((stream, bytes))) => (next, Record::Output(*stream, bytes.clone())),
            Some(None) => return Some((next, Record::End(state.end.clone()?))),
        };
        state.readers.insert(self.key, id + 1);
        self.log.read.notify_one();
        Some((id, record))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.log.state.lock().readers.remove(&self.key);
        self.log.read.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_fastest_reader_sets_the_pace_and_a_slower_one_hears_of_its_loss() {
        let log = Arc::new(Log::default());
        let (stalled, mut written) = (log.reader(0), 0);
        let mut write = || {
            while log.room().now_or_never().is_some() {
                log.write(Stream::Stdout, vec![b'x'; 60_000]);
                written += 1;
            }
            written
        };
        assert_eq!(write(), MAX_LEAD_CHUNKS);
        let quick = log.reader(0);
        for id in FIRST_ID..100 {
            assert!(matches!(quick.try_next(), Some((found, Record::Output(..))) if found == id));
            write();
        }
        assert!(log.total_bytes.load(Relaxed) <= MAX_KEPT_BYTES);
        let Some((id, Record::Lost(count))) = stalled.try_next() else { panic!("no loss") };
        assert_eq!((id, stalled.try_next().unwrap().0), (count + 1, count + 2));
    }
}

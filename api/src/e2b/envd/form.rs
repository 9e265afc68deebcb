//! Reads a multipart form, buffering little more than one chunk at a time.
//!
//! The parser buffers all the input that it can get, so it is fed only when it cannot make
//! progress.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use kindling_runtime::{Error, Result};
use multer::{Field, Multipart};
use parking_lot::Mutex;

/// The most input that the parser may need for one step, such as a part's head.
const MAX_STEP_BYTES: usize = 256 * 1024;

pub struct Form {
    parser: Multipart<'static>,
    gate: Arc<Mutex<Gate>>,
}

#[derive(Default)]
struct Gate {
    is_open: bool,
    /// Bytes fed to the parser since its last step.
    given_bytes: usize,
}

impl Form {
    pub fn new(pieces: impl Stream<Item = Result<Bytes>> + Send + 'static, boundary: &str) -> Self {
        let (gate, mut pieces) = (Arc::<Mutex<Gate>>::default(), pieces.boxed());
        let own = gate.clone();
        let gated = stream::poll_fn(move |cx| {
            let mut gate = own.lock();
            if !gate.is_open {
                return Poll::Pending;
            }
            if gate.given_bytes > MAX_STEP_BYTES {
                return Poll::Ready(Some(Err(Error::Invalid("a part's head does not end".into()))));
            }
            let piece = ready!(pieces.poll_next_unpin(cx));
            gate.given_bytes += piece.iter().flatten().map(Bytes::len).sum::<usize>();
            gate.is_open = false;
            Poll::Ready(piece)
        });
        Self { parser: Multipart::new(gated, boundary), gate }
    }

    pub async fn next_part(&mut self) -> Result<Option<Field<'static>>> {
        step(&self.gate, self.parser.next_field()).await
    }

    pub fn pieces_of(&self, part: Field<'static>) -> impl Stream<Item = Result<Bytes>> + use<> {
        stream::try_unfold((part, self.gate.clone()), async |(mut part, gate)| {
            Ok(step(&gate, part.chunk()).await?.map(|piece| (piece, (part, gate))))
        })
    }
}

async fn step<T>(gate: &Mutex<Gate>, step: impl Future<Output = multer::Result<T>>) -> Result<T> {
    let mut step = std::pin::pin!(step);
    let outcome = poll_fn(|cx| {
        loop {
            let polled = step.poll_unpin(cx);
            // If the gate is open already, the parser is waiting for the client to send more.
            if polled.is_ready() || std::mem::replace(&mut gate.lock().is_open, true) {
                return polled;
            }
        }
    });
    let outcome = outcome.await;
    *gate.lock() = Gate::default();
    outcome.map_err(|error| match error {
        multer::Error::StreamReadFailed(cause) => Error::Invalid(cause.to_string()),
        error => Error::Invalid(format!("the form cannot be read: {error}")),
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use futures_util::TryStreamExt;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const HEAD: &[u8] = b"--edge\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn parts_survive_any_split_and_little_is_read_ahead(parts: Vec<Vec<u8>>, len in 1..200usize) {
            let mut bytes: Vec<u8> = parts.iter().flat_map(|it| [HEAD, it, b"\r\n"].concat()).collect();
            bytes.extend(b"--edge--\r\n");
            let (given, pieces) = (Arc::new(AtomicUsize::new(0)), bytes.chunks(len).map(Bytes::copy_from_slice));
            let count = given.clone();
            let pieces = stream::iter(pieces.collect::<Vec<_>>()).inspect(move |it| _ = count.fetch_add(it.len(), Relaxed));
            let (mut form, mut read) = (Form::new(pieces.map(Ok), "edge"), 0);
            for expected in parts {
                let part = form.next_part().now_or_never().unwrap().unwrap().unwrap();
                let found = form.pieces_of(part).map_ok(Vec::from).try_concat().now_or_never().unwrap();
                read += HEAD.len() + expected.len() + 2;
                prop_assert_eq!(found.unwrap(), expected);
                prop_assert!(given.load(Relaxed) <= read + HEAD.len() + len);
            }
            prop_assert!(form.next_part().now_or_never().unwrap().unwrap().is_none());
        }
    }
}

//! Masks secrets in what a server sends back. The length stays the same, so no framing changes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use memchr::memmem::Finder;
use tokio::time::timeout;

/// How long to hold back bytes that may be the start of a secret. Without a timeout, a stream that
/// paused on such bytes would stall.
const HOLD_TIMEOUT: Duration = Duration::from_millis(500);

/// A searcher for one encoding of a secret. Built once, and shared by all replies.
pub type Needle = Arc<Finder<'static>>;

pub fn needle(text: &str) -> Needle {
    Finder::new(text).into_owned().into()
}

pub struct Redactor {
    needles: Vec<Needle>,
    held: Vec<u8>,
}

impl Redactor {
    pub fn new(needles: impl Iterator<Item = Needle>) -> Self {
        Self { needles: needles.collect(), held: Vec::new() }
    }

    /// Returns nothing if there is nothing to mask.
    pub fn mask(&self, text: &[u8]) -> Option<Vec<u8>> {
        let mut masked = None;
        for needle in &self.needles {
            for at in needle.find_iter(text) {
                masked.get_or_insert_with(|| text.to_vec())[at..][..needle.needle().len()]
                    .fill(b'*');
            }
        }
        masked
    }

    /// Takes a stream's next piece, and returns what can be sent on.
    pub fn push(&mut self, mut piece: Bytes) -> Bytes {
        if !self.held.is_empty() {
            piece = [&self.held[..], &piece].concat().into();
        }
        let mut piece = self.mask(&piece).map_or(piece, Bytes::from);
        let starts = self.needles.iter().filter_map(|needle| {
            let (needle, len) = (needle.needle(), piece.len());
            (len.saturating_sub(needle.len() - 1)..len).find(|at| needle.starts_with(&piece[*at..]))
        });
        self.held = piece.split_off(starts.min().unwrap_or(piece.len())).into();
        piece
    }

    /// Returns the held-back bytes.
    pub fn flush(&mut self) -> Bytes {
        std::mem::take(&mut self.held).into()
    }

    /// Waits for the stream's next event. Returns nothing if it is time to flush.
    pub async fn wait<T>(&self, next: impl Future<Output = T>) -> Option<T> {
        if self.held.is_empty() { Some(next.await) } else { timeout(HOLD_TIMEOUT, next).await.ok() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_secret_is_masked_across_any_split(
            words in vec("tok_ab12|dG9r==|tok_|tok_ab1|t|d| ", 0..20),
            step in 1..20usize,
        ) {
            let text = words.concat();
            let mut redactor = Redactor::new(["tok_ab12", "dG9r=="].into_iter().map(needle));
            let pieces = text.as_bytes().chunks(step).map(Bytes::copy_from_slice);
            let mut sent: Vec<_> = pieces.flat_map(|piece| redactor.push(piece)).collect();
            sent.extend(redactor.flush());
            let expected = text.replace("tok_ab12", "********").replace("dG9r==", "******");
            prop_assert_eq!(String::from_utf8(sent).unwrap(), expected);
        }
    }
}

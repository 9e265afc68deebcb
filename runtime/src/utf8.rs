//! Keeps a character that straddles two chunks of output in one piece.

#[derive(Default)]
pub struct Joiner(Vec<u8>);

impl Joiner {
    /// Returns what can be sent now, and holds back an incomplete character at the end.
    pub fn push(&mut self, mut bytes: Vec<u8>) -> Vec<u8> {
        bytes.splice(..0, self.finish());
        let is_unfinished = |start: &usize| {
            let error = str::from_utf8(&bytes[*start..]).err();
            error.is_some_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
        };
        if let Some(start) = (bytes.len().saturating_sub(3)..bytes.len()).find(is_unfinished) {
            self.0 = bytes.split_off(start);
        }
        bytes
    }

    /// Returns what was held back.
    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn pieces(bytes: &[u8], step: usize) -> Vec<Vec<u8>> {
        let mut joiner = Joiner::default();
        let mut pieces: Vec<_> =
            bytes.chunks(step).map(|chunk| joiner.push(chunk.into())).collect();
        pieces.push(joiner.finish());
        pieces
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_byte_is_lost(bytes: Vec<u8>, step in 1..9usize) {
            prop_assert_eq!(pieces(&bytes, step).concat(), bytes);
        }

        #[test]
        fn text_stays_text(text: String, step in 1..9usize) {
            prop_assert!(pieces(text.as_bytes(), step).iter().all(|p| str::from_utf8(p).is_ok()));
        }
    }
}

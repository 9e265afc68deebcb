//! Keeps the start and the end of an output of any length, and says what lay between them.

const HEAD_BYTES: usize = 4 << 10;
const TAIL_BYTES: usize = 12 << 10;

#[derive(Default)]
pub struct Clip {
    head: Vec<u8>,
    tail: Vec<u8>,
    cut_bytes: usize,
}

impl Clip {
    pub fn push(&mut self, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(bytes.len().min(HEAD_BYTES - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend_from_slice(tail);
        self.cut_bytes += self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES)).len();
    }

    pub fn is_cut(&self) -> bool {
        self.cut_bytes > 0
    }

    /// Bytes that are not UTF-8 are replaced.
    pub fn text(&self) -> String {
        let mark = if self.is_cut() {
            format!("\n[... {} bytes were cut here ...]\n", self.cut_bytes)
        } else {
            String::new()
        };
        String::from_utf8_lossy(&[&self.head, mark.as_bytes(), &self.tail].concat()).into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..ProptestConfig::default() })]

        #[test]
        fn output_is_whole_or_says_how_much_is_cut(len in 0..3 * TAIL_BYTES, piece in 1..2 * TAIL_BYTES) {
            let (all, mut clip): (String, _) = (('a'..='w').cycle().take(len).collect(), Clip::default());
            all.as_bytes().chunks(piece).for_each(|bytes| clip.push(bytes));
            let expected = match len.checked_sub(HEAD_BYTES + TAIL_BYTES + 1) {
                Some(more) => format!("{}\n[... {} bytes were cut here ...]\n{}", &all[..HEAD_BYTES], more + 1, &all[len - TAIL_BYTES..]),
                None => all,
            };
            prop_assert_eq!(clip.text(), expected);
        }
    }
}

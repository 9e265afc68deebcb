//! Consistent Overhead Byte Stuffing, which removes the zeros from a frame.
//!
//! The `cobs` crate moves one byte at a time, which takes most of a file transfer's CPU time in an
//! emulated guest. This moves whole blocks, and is tested against that crate.

/// A block is a code byte, and then at most this many other bytes.
const MAX_BLOCK_BYTES: usize = 254;

/// The code of a block that is full, and so stands for no zero.
const FULL: u8 = 255;

pub fn max_encoded_len(len: usize) -> usize {
    len + len / MAX_BLOCK_BYTES + 1
}

pub fn encode(mut plain: &[u8], out: &mut Vec<u8>) {
    out.reserve(max_encoded_len(plain.len()));
    loop {
        let zeros = plain.iter().take_while(|byte| **byte == 0).count();
        out.resize(out.len() + zeros, 1);
        plain = &plain[zeros..];
        let block = &plain[..plain.len().min(MAX_BLOCK_BYTES)];
        let zero = memchr::memchr(0, block);
        let len = zero.unwrap_or(block.len());
        out.push(len as u8 + 1);
        out.extend_from_slice(&block[..len]);
        if len == plain.len() {
            return;
        }
        plain = &plain[len + usize::from(zero.is_some())..];
    }
}

/// Decodes a frame that holds no zero, and returns its new length. `None` if it is cut short.
pub fn decode_in_place(frame: &mut [u8]) -> Option<usize> {
    let (mut from, mut to) = (0, 0);
    while let Some(&code) = frame.get(from) {
        let block = from + 1..from + usize::from(code.max(1));
        if block.end > frame.len() {
            return None;
        }
        if !block.is_empty() {
            frame.copy_within(block.clone(), to);
        }
        (from, to) = (block.end, to + block.len());
        if code != FULL && from < frame.len() {
            frame[to] = 0;
            to += 1;
        }
    }
    Some(to)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn runs() -> impl Strategy<Value = Vec<u8>> {
        let run = (0..3u8, prop_oneof![1..4usize, 252..257usize, 507..510usize]);
        let runs = prop::collection::vec(run, 1..8);
        runs.prop_map(|runs| runs.into_iter().flat_map(|(byte, len)| vec![byte; len]).collect())
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        /// Agents in older snapshots use the crate.
        #[test]
        fn each_decodes_what_the_other_encodes(plain in runs()) {
            let mut ours = Vec::new();
            encode(&plain, &mut ours);
            prop_assert!(!ours.contains(&0) && ours.len() <= max_encoded_len(plain.len()));
            let len = ::cobs::decode_in_place(&mut ours).unwrap();
            prop_assert_eq!(&ours[..len], &plain[..]);

            let mut theirs = vec![0; max_encoded_len(plain.len())];
            let len = ::cobs::encode(&plain, &mut theirs);
            let len = decode_in_place(&mut theirs[..len]).unwrap();
            prop_assert_eq!(&theirs[..len], &plain[..]);
        }

        #[test]
        fn any_bytes_decode_to_fewer_or_are_refused(mut frame: Vec<u8>) {
            let len = frame.len();
            prop_assert!(decode_in_place(&mut frame).is_none_or(|plain| plain <= len));
        }
    }
}

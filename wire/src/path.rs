//! Paths as text. A name on Linux is any bytes, and JSON and the protocol carry only Unicode.
//!
//! A byte that is not part of valid UTF-8 is written as the private-use character U+10FE00 plus the
//! byte. A name that holds one of those characters has that character's bytes written the same way,
//! so every path has one spelling, and reads back the same.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// The first protocol version whose agent writes and reads these escapes.
pub const FIRST_VERSION: u32 = 4;

const BASE: u32 = 0x10_fe00;

pub fn to_text(path: &Path) -> String {
    bytes_to_text(path.as_os_str().as_encoded_bytes(), true)
}

/// Escapes only invalid UTF-8. For a client's bytes, which may already hold escapes from a listing.
pub fn escape_invalid(bytes: &[u8]) -> String {
    bytes_to_text(bytes, false)
}

fn bytes_to_text(bytes: &[u8], escapes_escapes: bool) -> String {
    let escape = |byte: &u8| char::from_u32(BASE + u32::from(*byte));
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match escaped_byte(c).filter(|_| escapes_escapes) {
                Some(_) => text.extend(c.to_string().as_bytes().iter().filter_map(escape)),
                None => text.push(c),
            }
        }
        text.extend(chunk.invalid().iter().filter_map(escape));
    }
    text
}

pub fn from_text(text: &str) -> PathBuf {
    let mut bytes = Vec::with_capacity(text.len());
    for c in text.chars() {
        match escaped_byte(c) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    OsString::from_vec(bytes).into()
}

pub fn has_escapes(text: &str) -> bool {
    text.chars().any(|c| escaped_byte(c).is_some())
}

/// ASCII is never escaped, so no escape can stand for a slash or a NUL.
fn escaped_byte(c: char) -> Option<u8> {
    u8::try_from(u32::from(c).checked_sub(BASE)?).ok().filter(|byte| !byte.is_ascii())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn any_name_reads_back_the_same(bytes: Vec<u8>, text in "[aé\u{10fe2f}\u{10fee9}]{0,4}") {
            let path = PathBuf::from(OsString::from_vec([&bytes, text.as_bytes()].concat()));
            prop_assert_eq!(from_text(&to_text(&path)).into_os_string(), path.into_os_string());
        }

        #[test]
        fn ordinary_text_is_unchanged(text in "[ -~é€😀]*") {
            prop_assert_eq!(to_text(text.as_ref()), text);
        }
    }
}

//! Tells TLS and HTTP from other protocols, by the first bytes.
//!
//! It takes for HTTP all that a lenient server might, since the strict parser behind it then
//! refuses what is not.

/// A first line is watched for this long.
const MAX_LINE_BYTES: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Speech {
    /// Nothing yet, or what may be the start of TLS.
    Unheard,
    /// An unfinished line, which may yet be HTTP's.
    Text,
    Tls,
    Http,
    Other,
}

pub fn sniff(bytes: &[u8]) -> Speech {
    match bytes {
        [0x16, 3, 1..=4, ..] => return Speech::Tls,
        // Some servers take any minor version. Another protocol's length may begin like this too.
        [0x16, 3, _, high, low, 1, ..] if high | low != 0 => return Speech::Tls,
        [] | [0x16] | [0x16, 3, ..] if bytes.len() < 6 => return Speech::Unheard,
        _ => {}
    }
    let text = bytes[..bytes.len().min(MAX_LINE_BYTES)].trim_ascii_start();
    let is_token = |byte: &&u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    let rest = &text[text.iter().take_while(is_token).count()..];
    if rest.first().is_some_and(|byte| !byte.is_ascii_whitespace()) {
        return Speech::Other;
    }
    let line = &rest[..memchr::memchr(b'\n', rest).unwrap_or(rest.len())];
    let is_version =
        |at: &[u8]| at[0].is_ascii_whitespace() && at[1..].eq_ignore_ascii_case(b"http/");
    if line.windows(6).any(is_version) {
        Speech::Http
    } else if line.len() < rest.len() {
        Speech::Other
    } else if bytes.len() < MAX_LINE_BYTES {
        Speech::Text
    } else if bytes[0].is_ascii_whitespace()
        || matches!(line.trim_ascii_start(), [b'/', ..] | [b'h', b't', b't', b'p', ..])
        || !line.is_empty() && line.trim_ascii().is_empty()
    {
        Speech::Http
    } else {
        Speech::Other
    }
}

/// Whether a server that spoke unasked is a web server: with HTTP/2's settings, or a complaint.
pub fn is_web_greeting(bytes: &[u8]) -> bool {
    matches!(bytes, [0, _, _, 4, 0, 0, 0, 0, 0, ..] | [0x15, 3, ..]) || bytes.starts_with(b"HTTP/")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn other_protocols_are_known_at_their_first_message() {
        let postgres = b"\0\0\0\x08\x04\xd2\x16\x2f";
        for bytes in [&b"SSH-2.0-OpenSSH_9.2 Debian\r\n"[..], b"*1\r\n", b"get a\r\n", postgres] {
            assert_eq!(sniff(bytes), Speech::Other, "{bytes:?}");
        }
        assert_eq!(sniff(&[b'a'; MAX_LINE_BYTES]), Speech::Other);
        assert_eq!(sniff(format!("GET /{}", "a".repeat(MAX_LINE_BYTES)).as_bytes()), Speech::Http);
    }

    #[test]
    fn an_odd_version_or_padding_hides_neither_tls_nor_http() {
        for minor in [0, 5, 255] {
            assert_eq!(sniff(&[0x16, 3, minor, 0, 200, 1]), Speech::Tls);
        }
        let (lines, gap) = ("\r\n".repeat(MAX_LINE_BYTES / 2), " ".repeat(MAX_LINE_BYTES));
        for text in [&lines, &format!("{}GE", &lines[2..]), &format!("GET{gap}")] {
            assert_eq!(sniff(text.as_bytes()), Speech::Http);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_start_of_a_request_passes_for_another_protocol(
            line in "[\r\n]{0,3}[A-Za-z0-9.-]{1,12}[ \t]{1,2}[^\n]{1,40}[ \t](HTTP|http)/1\\.[01]\r?\n",
        ) {
            let line = line.as_bytes();
            prop_assert_eq!(sniff(line), Speech::Http);
            for len in 1..line.len() {
                prop_assert!(matches!(sniff(&line[..len]), Speech::Text | Speech::Http));
            }
        }

        #[test]
        fn more_bytes_never_change_a_verdict(bytes in proptest::string::bytes_regex("(?s-u)(\x16\x03|GET | HTTP/|.){0,12}").unwrap()) {
            let verdicts = (0..=bytes.len()).map(|len| sniff(&bytes[..len]));
            let mut settled = verdicts.skip_while(|it| matches!(it, Speech::Unheard | Speech::Text));
            let first = settled.next();
            prop_assert!(settled.all(|later| Some(later) == first));
        }
    }
}

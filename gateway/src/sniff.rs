//! Distinguishes TLS and HTTP from other protocols by a connection's first bytes.
//!
//! Anything that a lenient server might accept as HTTP counts as HTTP. The gateway's strict parser
//! then refuses whatever is invalid.

/// The most bytes of the first line that are inspected.
const MAX_LINE_BYTES: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sniffed {
    /// Nothing yet, or what may be the start of TLS.
    Undecided,
    /// An unfinished line, which may still turn out to be an HTTP request line.
    PartialLine,
    Tls,
    Http,
    Other,
}

pub fn sniff(bytes: &[u8]) -> Sniffed {
    match bytes {
        [0x16, 3, 1..=4, ..] => return Sniffed::Tls,
        // Some servers accept any minor version. Another protocol's length prefix could start the
        // same way, so also require a record length and the ClientHello type.
        [0x16, 3, _, high, low, 1, ..] if high | low != 0 => return Sniffed::Tls,
        [] | [0x16] | [0x16, 3, ..] if bytes.len() < 6 => return Sniffed::Undecided,
        _ => {}
    }
    let text = bytes[..bytes.len().min(MAX_LINE_BYTES)].trim_ascii_start();
    let is_token = |byte: &&u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    let rest = &text[text.iter().take_while(is_token).count()..];
    if rest.first().is_some_and(|byte| !byte.is_ascii_whitespace()) {
        return Sniffed::Other;
    }
    let line = &rest[..memchr::memchr(b'\n', rest).unwrap_or(rest.len())];
    let is_version =
        |at: &[u8]| at[0].is_ascii_whitespace() && at[1..].eq_ignore_ascii_case(b"http/");
    if line.windows(6).any(is_version) {
        Sniffed::Http
    } else if line.len() < rest.len() {
        Sniffed::Other
    } else if bytes.len() < MAX_LINE_BYTES {
        Sniffed::PartialLine
    } else if bytes[0].is_ascii_whitespace()
        || matches!(line.trim_ascii_start(), [b'/', ..] | [b'h', b't', b't', b'p', ..])
        || !line.is_empty() && line.trim_ascii().is_empty()
    {
        Sniffed::Http
    } else {
        Sniffed::Other
    }
}

/// Whether a server that sent first is a web server: it sent HTTP/2 SETTINGS, a TLS alert or an
/// HTTP error.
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
            assert_eq!(sniff(bytes), Sniffed::Other, "{bytes:?}");
        }
        assert_eq!(sniff(&[b'a'; MAX_LINE_BYTES]), Sniffed::Other);
        assert_eq!(sniff(format!("GET /{}", "a".repeat(MAX_LINE_BYTES)).as_bytes()), Sniffed::Http);
    }

    #[test]
    fn an_odd_version_or_padding_hides_neither_tls_nor_http() {
        for minor in [0, 5, 255] {
            assert_eq!(sniff(&[0x16, 3, minor, 0, 200, 1]), Sniffed::Tls);
        }
        let (lines, gap) = ("\r\n".repeat(MAX_LINE_BYTES / 2), " ".repeat(MAX_LINE_BYTES));
        for text in [&lines, &format!("{}GE", &lines[2..]), &format!("GET{gap}")] {
            assert_eq!(sniff(text.as_bytes()), Sniffed::Http);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_start_of_a_request_passes_for_another_protocol(
            line in "[\r\n]{0,3}[A-Za-z0-9.-]{1,12}[ \t]{1,2}[^\n]{1,40}[ \t](HTTP|http)/1\\.[01]\r?\n",
        ) {
            let line = line.as_bytes();
            prop_assert_eq!(sniff(line), Sniffed::Http);
            for len in 1..line.len() {
                prop_assert!(matches!(sniff(&line[..len]), Sniffed::PartialLine | Sniffed::Http));
            }
        }

        #[test]
        fn more_bytes_never_change_a_verdict(bytes in proptest::string::bytes_regex("(?s-u)(\x16\x03|GET | HTTP/|.){0,12}").unwrap()) {
            let verdicts = (0..=bytes.len()).map(|len| sniff(&bytes[..len]));
            let mut settled =
                verdicts.skip_while(|it| matches!(it, Sniffed::Undecided | Sniffed::PartialLine));
            let first = settled.next();
            prop_assert!(settled.all(|later| Some(later) == first));
        }
    }
}

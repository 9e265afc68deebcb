//! Host names and addresses in canonical form.

use std::fmt;
use std::net::IpAddr;

const MAX_NAME_LEN: usize = 253;
const MAX_LABEL_LEN: usize = 63;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Host {
    /// In lower-case ASCII, with no final dot.
    Name(String),
    Address(IpAddr),
}

impl Host {
    pub fn parse(text: &str) -> Option<Self> {
        let address = match text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) {
            Some(inner) => inner.parse().map(IpAddr::V6),
            None => text.parse(),
        };
        match address {
            Ok(address) => Some(Self::Address(address.to_canonical())),
            Err(_) => parse_name(text).map(Self::Name),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => out.write_str(name),
            Self::Address(IpAddr::V4(address)) => write!(out, "{address}"),
            Self::Address(IpAddr::V6(address)) => write!(out, "[{address}]"),
        }
    }
}

/// Rejects a name whose last label is a number, since the resolver would read `0x7f.1` as an
/// address.
pub fn parse_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=MAX_LABEL_LEN).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let last = name.rsplit('.').next()?;
    let is_number = match last.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => last.bytes().all(|byte| byte.is_ascii_digit()),
    };
    (name.len() <= MAX_NAME_LEN && name.split('.').all(is_label) && !is_number).then_some(name)
}

/// Splits off a `:port`, if there is one. A bare IPv6 address has none. Returns nothing if the
/// port is not 1 to 65535.
pub fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.contains([']', '/']) => {
            let is_plain = port.bytes().all(|byte| byte.is_ascii_digit());
            Some((host, Some(port.parse().ok().filter(|port| is_plain && *port != 0)?)))
        }
        _ => Some((text, None)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_name_has_one_spelling(name in "([a-zA-Z0-9_-]{1,9}\\.){0,4}[a-zA-Z]{1,9}", dot in "\\.?") {
            prop_assert_eq!(Host::parse(&(name.clone() + &dot)), Some(Host::Name(name.to_lowercase())));
        }

        #[test]
        fn no_spelling_of_an_address_passes_for_a_name(
            text in "((0[xX][0-9a-f]{0,8}|[0-9]{1,10})\\.){0,3}(0[xX][0-9a-f]{0,8}|[0-9]{1,10})\\.?",
        ) {
            prop_assert_eq!(parse_name(&text), None);
        }

        #[test]
        fn a_host_reads_back_with_any_port(address: IpAddr, port in 1..=u16::MAX) {
            let host = Host::Address(address.to_canonical());
            for (text, port) in [(format!("{host}:{port}"), Some(port)), (host.to_string(), None)] {
                let (found, found_port) = split_port(&text).unwrap();
                prop_assert_eq!((Host::parse(found), found_port), (Some(host.clone()), port));
            }
        }
    }
}

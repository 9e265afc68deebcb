//! One host-matching rule, as used in policies, secrets' `hosts` and the gateway's settings.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::address::equivalent_addresses;
use super::host::{Host, parse_name, split_port};

const MAX_LEN: usize = 300;

#[derive(Clone, Debug)]
pub struct Rule {
    /// The rule as written, which the audit log quotes.
    text: Arc<str>,
    pattern: Pattern,
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
enum Pattern {
    Any,
    Name(String),
    /// With its leading dot.
    Suffix(String),
    Range(IpNet),
}

impl Rule {
    pub fn parse_all(field: &str, texts: &[String]) -> Result<Vec<Self>, String> {
        let parse = |text: &String| {
            let quoted = || text.chars().take(MAX_LEN).collect::<String>();
            Self::parse(text)
                .map_err(|why| format!("{field} has the rule {:?}, but {why}", quoted()))
        };
        texts.iter().map(parse).collect()
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.trim();
        if text.len() > MAX_LEN {
            return Err("it is too long for a name");
        }
        if text.contains("://") {
            return Err("a rule is no URL; give the host alone");
        }
        let (host, port) = split_port(text).ok_or("its port is not 1 to 65535")?;
        let pattern = Pattern::parse(host).ok_or(
            "a rule is a name, \"*.suffix\", an address, a CIDR or \"*\", with an optional \":port\"",
        )?;
        Ok(Self { text: text.into(), pattern, port })
    }

    pub fn text(&self) -> Arc<str> {
        self.text.clone()
    }

    pub fn is_any(&self) -> bool {
        self.pattern == Pattern::Any
    }

    pub fn is_for_addresses(&self) -> bool {
        matches!(self.pattern, Pattern::Range(_))
    }

    /// Whether the rule can match hosts that belong to different owners.
    pub fn is_broad(&self) -> bool {
        match &self.pattern {
            Pattern::Any => true,
            Pattern::Name(_) => false,
            Pattern::Suffix(suffix) => !suffix[1..].contains('.'),
            Pattern::Range(range) => range.prefix_len() < range.max_prefix_len(),
        }
    }

    pub fn matches(&self, host: &Host, port: u16) -> bool {
        self.port.is_none_or(|own| own == port) && self.matches_host(host)
    }

    pub fn matches_host(&self, host: &Host) -> bool {
        match (&self.pattern, host) {
            (Pattern::Any, _) => true,
            (Pattern::Name(own), Host::Name(name)) => own == name,
            (Pattern::Suffix(suffix), Host::Name(name)) => name.ends_with(suffix),
            (Pattern::Range(range), Host::Address(address)) => range.contains(address),
            _ => false,
        }
    }

    /// For deny and block rules: also matches any IPv4 address embedded in `address`.
    pub fn matches_any_form(&self, address: IpAddr, port: u16) -> bool {
        equivalent_addresses(address).any(|address| self.matches(&Host::Address(address), port))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.text)
    }
}

impl Pattern {
    fn parse(text: &str) -> Option<Self> {
        let name = |text: &str| match text.is_ascii() {
            true => parse_name(text),
            false => parse_name(&idna::domain_to_ascii(text).ok()?),
        };
        if text == "*" {
            Some(Self::Any)
        } else if let Some(suffix) = text.strip_prefix("*.") {
            Some(Self::Suffix(format!(".{}", name(suffix)?)))
        } else if text.contains('/') {
            Some(Self::Range(unmap(text.replace(['[', ']'], "").parse().ok()?)))
        } else if let Some(Host::Address(address)) = Host::parse(text) {
            Some(Self::Range(address.into()))
        } else {
            name(text).map(Self::Name)
        }
    }
}

/// IPv4-mapped addresses are compared as IPv4, so a range such as `::ffff:10.0.0.0/104` must be
/// converted too.
fn unmap(range: IpNet) -> IpNet {
    match (range.addr().to_canonical(), range.prefix_len().checked_sub(96)) {
        (address @ IpAddr::V4(_), Some(len)) => IpNet::new(address, len).unwrap_or(range),
        _ => range,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_form_matches_what_it_says() {
        for (rule, host, port, expected) in [
            (" Example.COM. ", "example.com", 1, true),
            ("example.com", "www.example.com", 1, false),
            ("*.example.com", "a.b.example.com", 1, true),
            ("*.example.com", "example.com", 1, false),
            ("*.example.com", "badexample.com", 1, false),
            ("bücher.example", "xn--bcher-kva.example", 1, true),
            ("example.com:22", "example.com", 23, false),
            ("*:22", "203.0.113.1", 22, true),
            ("203.0.113.0/24:22", "203.0.113.9", 22, true),
            ("203.0.113.0/24", "203.0.114.9", 22, false),
            ("::ffff:203.0.113.0/120", "203.0.113.9", 22, true),
            ("2001:db8::1", "2001:db8::1", 22, true),
            ("[2001:db8::1]:22", "2001:db8::1", 22, true),
            ("2001:db8::/32", "2001:db8::1", 22, true),
            ("2001:db8::/32:22", "2001:db8::1", 23, false),
        ] {
            let matches = Rule::parse(rule).unwrap().matches(&Host::parse(host).unwrap(), port);
            assert_eq!(matches, expected, "{rule} on {host}:{port}");
        }
    }

    #[test]
    fn what_is_no_rule_is_refused() {
        let wrong = ["", "a b", "a..b", "a*.b", "*a", "*.", "a:0", "a:65536", "a:+1", "a:", "a/b"];
        for text in wrong.into_iter().chain(["https://a", "1.2.3", "1.2.3.4/33", "a,b", "a@b"]) {
            assert!(Rule::parse(text).is_err(), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_text_panics(text in "[*.:/\\[\\]0-9a-fé -]{0,24}|.*") {
            let _ = Rule::parse(&text).map(|rule| rule.is_broad());
        }
    }
}

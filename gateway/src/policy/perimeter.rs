//! The addresses that no sandbox's policy can allow.

use std::net::IpAddr;

use super::address::{classify, equivalent_addresses};
use super::{Host, Rule};

/// The operator's exceptions (`gateway.open` and `gateway.block`) to the default, under which only
/// public addresses may be dialled.
pub struct Perimeter {
    pub open: Vec<Rule>,
    pub block: Vec<Rule>,
}

impl Perimeter {
    /// Describes the address if it may not be dialled.
    pub fn blocked_reason(&self, address: IpAddr, port: u16) -> Option<&'static str> {
        if self.block.iter().any(|rule| rule.matches_any_form(address, port)) {
            return Some("an address in gateway.block");
        }
        if self.open.iter().any(|rule| rule.matches(&Host::Address(address), port)) {
            return None;
        }
        // If the route lookup fails, assume that the address is the host's own.
        let is_own = |address| kindling_netfast::is_own_address(address).unwrap_or(true);
        classify(address).or_else(|| {
            equivalent_addresses(address).any(is_own).then_some("the host's own address")
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::Settings;

    #[test]
    fn the_operator_opens_only_what_is_named_and_a_block_wins() {
        let list = |texts: &[&str]| texts.iter().map(|text| text.to_string()).collect();
        let (open, block) = (list(&["10.1.0.0/16:5432"]), list(&["10.1.9.9", "203.0.113.7"]));
        let perimeter = Settings { open, block, ..Settings::default() }.perimeter().unwrap();
        for (address, port, is_barred) in [
            ("10.1.2.3", 5432, false),
            ("10.1.2.3", 22, true),
            ("10.2.2.3", 5432, true),
            ("10.1.9.9", 5432, true),
            ("203.0.113.7", 443, true),
            ("64:ff9b::203.0.113.7", 443, true),
            ("203.0.113.8", 443, false),
        ] {
            assert_eq!(
                perimeter.blocked_reason(address.parse().unwrap(), port).is_some(),
                is_barred,
                "{address}"
            );
        }
        let wrong = Settings { open: list(&["*"]), ..Settings::default() }.check().unwrap_err();
        assert!(wrong.to_string().contains("gateway.open takes addresses"));
    }
}

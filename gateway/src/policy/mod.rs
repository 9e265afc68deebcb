//! What a sandbox may reach. A policy decides from a destination alone, and looks nothing up.

mod address;
mod host;
mod perimeter;
mod rule;

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use kindling_model::Network;

pub use self::address::classify;
pub use self::host::{Host, parse_name, split_port};
pub use self::perimeter::Perimeter;
pub use self::rule::Rule;
use crate::refusal::Refusal;

/// The default allows nothing.
#[derive(Clone, Default)]
pub struct Policy {
    allow: Vec<Rule>,
    deny: Vec<Rule>,
    passthrough: Vec<Rule>,
    /// The tenant's ceiling, which must allow the traffic too.
    pub(crate) ceiling: Option<Arc<Policy>>,
}

#[derive(Clone, Debug)]
pub struct Destination {
    /// The name that the guest gave in SNI, `Host` or a DNS query. Without one, the address.
    pub host: Host,
    pub port: u16,
    /// The address that the guest connected to.
    pub address: Ipv4Addr,
}

impl fmt::Display for Destination {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}

/// How much of a connection the gateway sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Traffic {
    /// HTTP, either plain or inside TLS that the gateway terminates.
    Web,
    /// TLS that is passed through.
    Passthrough,
    /// Any other protocol.
    Opaque,
}

#[derive(Debug)]
pub struct Grant {
    pub rule: Arc<str>,
    /// Whether the rule matched the address that the guest connected to rather than the name. If
    /// so, the name is never looked up.
    pub by_address: bool,
}

impl Policy {
    pub fn parse(network: &Network) -> Result<Self, String> {
        Ok(Self {
            allow: Rule::parse_all("allow", &network.allow)?,
            deny: Rule::parse_all("deny", &network.deny)?,
            passthrough: Rule::parse_all("passthrough", &network.passthrough)?,
            ceiling: None,
        })
    }

    pub(crate) fn evaluate(&self, to: &Destination, traffic: Traffic) -> Result<Grant, Refusal> {
        let own = self.evaluate_rules(to, traffic)?;
        let Some(ceiling) = &self.ceiling else { return Ok(own) };
        let above = ceiling.evaluate_rules(to, traffic).map_err(|_| Refusal::above_ceiling(to))?;
        if own.by_address == above.by_address {
            return Ok(own);
        }
        // The guest's own choice of address will be dialled, and a rule for a name does not cover it.
        let unnamed = Destination { host: Host::Address(to.address.into()), ..to.clone() };
        let allows = |policy: &Self| policy.evaluate_rules(&unnamed, traffic).is_ok();
        match allows(self) && allows(ceiling) {
            true => Ok(Grant { by_address: true, ..own }),
            false => Err(Refusal::above_ceiling(to)),
        }
    }

    fn evaluate_rules(&self, to: &Destination, traffic: Traffic) -> Result<Grant, Refusal> {
        if let Some(rule) = self.denies(&to.host, to.port) {
            return Err(Refusal::denied(to, rule.text()));
        }
        let (address, allow) = (Host::Address(to.address.into()), &self.allow);
        let rules =
            self.passthrough.iter().chain(allow.iter().filter(|_| traffic != Traffic::Passthrough));
        let mut rules =
            rules.filter(|rule| traffic != Traffic::Opaque || rule.port.is_some() || rule.is_any());
        let by_name = rules.clone().find(|rule| rule.matches(&to.host, to.port));
        let is_name = matches!(to.host, Host::Name(_));
        match by_name.or_else(|| rules.find(|rule| is_name && rule.matches(&address, to.port))) {
            Some(rule) => Ok(Grant { rule: rule.text(), by_address: by_name.is_none() }),
            None if traffic == Traffic::Opaque => Err(Refusal::unlisted(to, to)),
            None => Err(Refusal::unlisted(to, &to.host)),
        }
    }

    /// Whether the sandbox's own rules would pass this TLS through, and its ceiling would not.
    pub(crate) fn ceiling_bars_passthrough(&self, to: &Destination) -> bool {
        self.evaluate_rules(to, Traffic::Passthrough).is_ok()
            && self.evaluate(to, Traffic::Passthrough).is_err()
    }

    /// Whether a `passthrough` rule other than `*` matches.
    pub(crate) fn lists_for_passthrough(&self, to: &Destination) -> bool {
        let hosts = [&to.host, &Host::Address(to.address.into())];
        let matches = |rule: &Rule| hosts.iter().any(|host| rule.matches(host, to.port));
        self.passthrough.iter().any(|rule| !rule.is_any() && matches(rule))
    }

    /// A name may be looked up if it is allowed on some port.
    pub(crate) fn evaluate_lookup(&self, name: &Host) -> Result<Arc<str>, Refusal> {
        if self.ceiling.as_ref().is_some_and(|ceiling| ceiling.evaluate_lookup(name).is_err()) {
            return Err(Refusal::above_ceiling(name));
        }
        let denies = |port| {
            let covers = |rule: &&Rule| rule.port.is_none() || rule.port == port;
            self.deny.iter().filter(covers).find(|rule| rule.matches_host(name))
        };
        let rules = self.passthrough.iter().chain(&self.allow);
        let mut rules = rules.filter(|rule| rule.matches_host(name));
        if let Some(rule) = rules.clone().find(|rule| denies(rule.port).is_none()) {
            return Ok(rule.text());
        }
        Err(match denies(rules.next().and_then(|rule| rule.port)) {
            Some(rule) => Refusal::denied(name, rule.text()),
            None => Refusal::unlisted(name, name),
        })
    }

    pub(crate) fn denies(&self, host: &Host, port: u16) -> Option<&Rule> {
        match host {
            Host::Name(_) => self.deny.iter().find(|rule| rule.matches(host, port)),
            Host::Address(address) => self.denies_address(*address, port),
        }
    }

    pub(crate) fn denies_address(&self, address: IpAddr, port: u16) -> Option<&Rule> {
        let mut rules = self.deny.iter().chain(self.ceiling.iter().flat_map(|it| &it.deny));
        rules.find(|rule| rule.matches_any_form(address, port))
    }
}

#[cfg(test)]
mod tests {
    use Traffic::{Opaque, Passthrough, Web};

    use super::*;

    fn policy(allow: &str, deny: &str, passthrough: &str) -> Policy {
        let [allow, deny, passthrough] = [allow, deny, passthrough]
            .map(|rules| rules.split_whitespace().map(String::from).collect());
        Policy::parse(&Network { allow, deny, passthrough }).unwrap()
    }

    fn evaluate(policy: &Policy, to: &str, traffic: Traffic) -> Option<(String, bool)> {
        let (host, port) = split_port(to).unwrap();
        let (host, address) = (Host::parse(host).unwrap(), Ipv4Addr::new(203, 0, 113, 1));
        let grant =
            policy.evaluate(&Destination { host, port: port.unwrap(), address }, traffic).ok()?;
        Some((grant.rule.to_string(), grant.by_address))
    }

    #[test]
    fn a_rule_allows_only_its_kind_of_traffic_and_deny_wins() {
        let rules = policy("a.test db.test:5432 *.b.test", "x.b.test p.test:81", "p.test");
        for (to, traffic, rule) in [
            ("a.test:8443", Web, Some("a.test")),
            ("a.test:22", Opaque, None),
            ("a.test:443", Passthrough, None),
            ("db.test:5432", Opaque, Some("db.test:5432")),
            ("db.test:443", Web, None),
            ("y.b.test:443", Web, Some("*.b.test")),
            ("x.b.test:443", Web, None),
            ("p.test:443", Passthrough, Some("p.test")),
            ("p.test:81", Passthrough, None),
            ("203.0.113.1:443", Web, None),
        ] {
            assert_eq!(
                evaluate(&rules, to, traffic),
                rule.map(|rule| (rule.into(), false)),
                "{to}"
            );
            assert_eq!(evaluate(&Policy::default(), to, traffic), None);
        }
        assert!(evaluate(&policy("*", "", ""), "a.test:22", Opaque).is_some());
    }

    #[test]
    fn an_address_rule_lets_no_name_or_other_address_be_dialled() {
        let rules = policy("203.0.113.1", "b.test", "");
        assert_eq!(evaluate(&rules, "a.test:443", Web), Some(("203.0.113.1".into(), true)));
        assert_eq!(evaluate(&rules, "b.test:443", Web), None);
        assert_eq!(evaluate(&rules, "203.0.113.2:443", Web), None);
    }

    #[test]
    fn only_a_name_that_some_port_allows_is_looked_up() {
        for (allow, deny, expected) in [
            ("a.test:22", "", true),
            ("*", "a.test:22", true),
            ("a.test:22", "*:22", false),
            ("*", "*.test", false),
            ("0.0.0.0/0 b.test", "", false),
        ] {
            let verdict = policy(allow, deny, "").evaluate_lookup(&Host::Name("a.test".into()));
            assert_eq!(verdict.is_ok(), expected, "{allow} less {deny}");
        }
    }
}

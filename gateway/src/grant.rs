//! What a policy has granted to an open connection.

use std::net::IpAddr;

use tokio_util::sync::CancellationToken;

use crate::policy::{Destination, Policy, Traffic};
use crate::refusal::Refusal;

/// What an open connection was granted, kept so that it can be checked against a new policy.
pub struct ActiveGrant {
    pub to: Destination,
    pub traffic: Traffic,
    pub by_address: bool,
    pub dialled: Vec<IpAddr>,
    pub reset: CancellationToken,
    /// Set if a new policy closed the connection.
    pub revoked: Option<Refusal>,
}

impl ActiveGrant {
    pub fn recheck(&mut self, policy: &Policy) {
        let to = &self.to;
        let mut denials = self.dialled.iter().filter_map(|ip| policy.denies_address(*ip, to.port));
        let refusal = match (policy.evaluate(to, self.traffic), denials.next()) {
            (Err(refusal), _) => refusal,
            (_, Some(rule)) => Refusal::denied(to, rule.text()),
            (Ok(grant), _) if grant.by_address && self.dialled == [to.address] => return,
            // A name rule replaced an address rule, or the reverse, so a different address would
            // have been dialled.
            (Ok(grant), _) if grant.by_address != self.by_address => {
                Refusal::unlisted(to, &to.host)
            }
            _ => return,
        };
        let reason = format!("a new policy closed the connection: {refusal}");
        self.revoked = Some(Refusal { reason, ..refusal });
        self.reset.cancel();
    }
}

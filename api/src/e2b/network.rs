//! Translates E2B's network settings to a policy. In E2B, traffic is allowed unless denied, and an
//! allow rule overrides a deny rule.

use std::collections::BTreeMap;
use std::net::IpAddr;

use axum::http::{HeaderValue, StatusCode};
use ipnet::IpNet;
use kindling_model::{Network, Pairs};
use kindling_runtime::journal::TimeoutChange;
use kindling_runtime::{Caller, HeaderRule};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::errors::{refuse_if_given, refuse_if_off, unsupported};
use super::view::{E2bSettings, View};
use crate::auth::Who;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Id};
use crate::{App, State};

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Settings {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    /// In a create request, this field is outside the network settings.
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    allow_public_traffic: Option<bool>,
    mask_request_host: Option<String>,
    expose_localhost_ports: Option<bool>,
    dns_servers: Value,
    egress_proxy: Value,
    https_ports: Value,
    /// By host.
    rules: Option<BTreeMap<String, Vec<Rule>>>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    transform: Transform,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Transform {
    headers: Pairs,
}

impl Settings {
    /// Replaces all egress rules, but changes only those ingress settings that are given.
    pub fn translate(
        self,
        app: &App,
        caller: &Caller,
        internet: Option<bool>,
        notes: &mut E2bSettings,
    ) -> Result<(Network, Vec<HeaderRule>)> {
        refuse_if_off("network.exposeLocalhostPorts", self.expose_localhost_ports)?;
        refuse_if_given([
            ("network.dnsServers", &self.dns_servers),
            ("network.egressProxy", &self.egress_proxy),
            ("network.httpsPorts", &self.https_ports),
        ])?;
        if self.mask_request_host.as_ref().is_some_and(|it| HeaderValue::try_from(it).is_err()) {
            return Err(ApiError::invalid("maskRequestHost is no host name"));
        }
        notes.is_public = self.allow_public_traffic.unwrap_or(notes.is_public);
        notes.host_mask = self.mask_request_host.or(notes.host_mask.take());
        notes.internet = self.internet.or(internet);
        notes.allow_out = self.allow_out.unwrap_or_default();
        notes.deny_out = self.deny_out.unwrap_or_default();
        let most = app.runtime.config().limits.entries;
        if notes.allow_out.len().max(notes.deny_out.len()) > most {
            let message =
                format!("allowOut or denyOut has over {most} entries, which is limits.entries");
            return Err(ApiError::invalid(message));
        }
        let rules = header_rules(self.rules.unwrap_or_default())?;
        app.runtime.secrets.check_header_rules(caller, &rules)?;
        Ok((policy(&notes.allow_out, &notes.deny_out, notes.internet != Some(false), most)?, rules))
    }
}

/// Of two rules that set one header for one host, the later one counts.
fn header_rules(by_host: BTreeMap<String, Vec<Rule>>) -> Result<Vec<HeaderRule>> {
    let mut all = BTreeMap::new();
    for (host, rules) in by_host {
        for (header, text) in rules.into_iter().flat_map(|it| it.transform.headers) {
            if text.contains("${e2b.identity.") {
                return Err(unsupported("workload identity tokens"));
            }
            let key = (host.clone(), header.to_lowercase());
            all.insert(key, HeaderRule { host: host.clone(), header, text });
        }
    }
    Ok(all.into_values().collect())
}

pub async fn update(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(settings, _): Body<Settings>,
) -> Result<StatusCode> {
    let view = View::find(&app, &caller, id)?;
    let mut notes = view.e2b_settings();
    let (network, rules) = settings.translate(&app, &caller, None, &mut notes)?;
    if view.details.run_timeout.is_none() && (notes.is_public || notes.host_mask.is_some()) {
        return Err(unsupported("public ports or a host mask for a sandbox that has no timeout"));
    }
    app.runtime.secrets.check_room_for_rules(&caller, id, rules.len())?;
    app.runtime.lifecycle.sandboxes.set_network(&caller, id, network).await?;
    app.runtime.secrets.set_header_rules(&caller, id, &rules).await?;
    let note = TimeoutChange::Notes(json!(notes));
    app.runtime.lifecycle.sandboxes.change_timeout(&caller, id, note).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// An unrestricted network does not intercept TLS, as programs that are written for E2B expect.
fn policy(allow: &[String], deny: &[String], internet: bool, most: usize) -> Result<Network> {
    let denied = deny.iter().map(|text| {
        range(text).ok_or_else(|| {
            ApiError::invalid(format!("denyOut has {text:?}, which is no address or CIDR"))
        })
    });
    let denied: Vec<_> = denied.collect::<Result<_>>()?;
    let allowed: Vec<_> = allow.iter().filter_map(|text| range(text)).collect();
    let is_all = |range: &IpNet| range.prefix_len() == 0 && range.addr().is_ipv4();
    let open = Network { passthrough: vec!["*".into()], ..Network::default() };
    if allowed.iter().any(is_all) {
        return Ok(open);
    }
    if !internet || denied.iter().any(is_all) {
        return Ok(Network { allow: allow.into(), ..Network::default() });
    }
    if allowed.len() < allow.len() && !denied.is_empty() {
        return Err(ApiError::invalid(
            "with a name in allowOut, denyOut must be 0.0.0.0/0 or empty",
        ));
    }
    let deny = subtract(denied, &allowed).take(most + 1).map(|range| range.to_string()).collect();
    Ok(Network { allow: allow.into(), deny, ..open })
}

fn range(text: &str) -> Option<IpNet> {
    text.trim().parse().ok().or_else(|| text.trim().parse::<IpAddr>().ok().map(Into::into))
}

/// The addresses of `ranges` that are in none of `holes`.
fn subtract(mut ranges: Vec<IpNet>, holes: &[IpNet]) -> impl Iterator<Item = IpNet> {
    std::iter::from_fn(move || {
        loop {
            let range = ranges.pop()?;
            if holes.iter().any(|hole| hole.contains(&range)) {
                continue;
            }
            if !holes.iter().any(|hole| range.contains(hole)) {
                return Some(range);
            }
            ranges.extend(range.subnets(range.prefix_len() + 1).into_iter().flatten());
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn rules(allow: &str, deny: &str, internet: bool) -> Option<String> {
        let [allow, deny] =
            [allow, deny].map(|it| it.split_whitespace().map(Into::into).collect::<Vec<_>>());
        let Network { allow, deny, passthrough } = policy(&allow, &deny, internet, 99).ok()?;
        Some([allow, deny, passthrough].map(|rules| rules.join(" ")).join("|"))
    }

    #[test]
    fn all_is_allowed_unless_denied_and_allowing_wins() {
        for (allow, deny, internet, expected) in [
            ("", "", true, Some("||*")),
            ("", "", false, Some("||")),
            ("a.test", "", false, Some("a.test||")),
            ("a.test 192.0.2.1", "0.0.0.0/0", true, Some("a.test 192.0.2.1||")),
            ("0.0.0.0/0", "0.0.0.0/0", true, Some("||*")),
            ("192.0.2.1", "192.0.2.0/31", true, Some("192.0.2.1|192.0.2.0/32|*")),
            ("a.test", "192.0.2.1", true, None),
            ("", "a.test", true, None),
        ] {
            assert_eq!(rules(allow, deny, internet).as_deref(), expected, "{allow} less {deny}");
        }
    }

    fn ranges() -> impl Strategy<Value = Vec<IpNet>> {
        let one = (any::<u8>(), 24..=32u8);
        prop::collection::vec(
            one.prop_map(|(at, len)| range(&format!("192.0.2.{at}/{len}")).unwrap()),
            0..5,
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_address_stays_denied_unless_it_is_allowed(denied in ranges(), holes in ranges()) {
            let left: Vec<_> = subtract(denied.clone(), &holes).collect();
            for address in (0..=255).map(|last| IpAddr::from([192, 0, 2, last])) {
                let has = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&address));
                prop_assert_eq!(has(&left), has(&denied) && !has(&holes));
            }
        }
    }
}

//! The `[gateway]` table of the configuration file.

use std::num::NonZeroU32;

use anyhow::{Result, anyhow};
use serde::Deserialize;

use crate::policy::{Perimeter, Rule};
use crate::upstream_proxy::UpstreamProxy;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Non-public addresses that a policy may still allow.
    pub open: Vec<String>,
    /// Addresses that no policy may allow.
    pub block: Vec<String>,
    /// The URL of the HTTP proxy that public destinations are reached through.
    pub proxy: Option<String>,
    /// If set, the proxy resolves host names, and the gateway does not check their addresses.
    pub proxy_resolves: bool,
    /// Rules for the destinations that bypass the proxy.
    pub no_proxy: Vec<String>,
    /// This limit and the rates below apply to each sandbox separately.
    pub connections: NonZeroU32,
    pub requests_per_s: NonZeroU32,
    pub dns_per_s: NonZeroU32,
    pub mib_per_s: NonZeroU32,
    pub audit_mib: NonZeroU32,
}

impl Default for Settings {
    fn default() -> Self {
        let number = |n| NonZeroU32::new(n).expect("it is not 0");
        Self {
            open: Vec::new(),
            block: Vec::new(),
            proxy: None,
            proxy_resolves: false,
            no_proxy: Vec::new(),
            connections: number(256),
            requests_per_s: number(1000),
            dns_per_s: number(200),
            mib_per_s: number(128),
            audit_mib: number(256),
        }
    }
}

impl Settings {
    pub fn check(&self) -> Result<()> {
        self.perimeter()?;
        self.upstream_proxy().map(drop)
    }

    pub(crate) fn upstream_proxy(&self) -> Result<Option<UpstreamProxy>> {
        let bypassed =
            Rule::parse_all("gateway.no_proxy", &self.no_proxy).map_err(|it| anyhow!(it))?;
        self.proxy
            .as_ref()
            .map(|url| UpstreamProxy::new(url, self.proxy_resolves, bypassed))
            .transpose()
    }

    pub(crate) fn perimeter(&self) -> Result<Perimeter> {
        let ranges = |field: &str, texts: &[String]| {
            let rules = Rule::parse_all(field, texts).map_err(|error| anyhow!(error))?;
            match rules.iter().find(|rule| !rule.is_for_addresses()) {
                Some(rule) => Err(anyhow!("{field} takes addresses and CIDRs, and has \"{rule}\"")),
                None => Ok(rules),
            }
        };
        let (open, block) =
            (ranges("gateway.open", &self.open)?, ranges("gateway.block", &self.block)?);
        Ok(Perimeter { open, block })
    }
}

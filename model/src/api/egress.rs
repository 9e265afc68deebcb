//! Network policy, secrets and the audit log.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What a sandbox may reach. A rule is a name, `*.suffix`, an address, a CIDR, or `*` for the
/// public internet, each with an optional `:port`. With no rules nothing gets out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub allow: Vec<String>,
    /// These win over the other rules.
    pub deny: Vec<String>,
    /// Allowed too, but with TLS left unopened: no check of `Host`, and no secrets.
    pub passthrough: Vec<String>,
}

/// A secret's value. It does not show in debug output.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
pub struct SecretValue(pub String);

impl fmt::Debug for SecretValue {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("(hidden)")
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PutSecret {
    pub value: SecretValue,
    /// Where it may be sent: names, `*.suffix` or addresses, each with an optional `:port`.
    pub hosts: Vec<String>,
    /// `Authorization` unless given.
    pub header: Option<String>,
    /// The header's text, with `{}` for the value. Unless given, it is `Bearer {}` for
    /// `Authorization` and `{}` for any other header.
    pub format: Option<String>,
    /// Send the value as this user's password, in Basic auth. It takes the place of `format`.
    pub basic_user: Option<String>,
    /// A variable that commands get with a dummy value, for tools that insist on a token.
    pub placeholder_env: Option<String>,
    /// Any method unless given.
    pub methods: Option<Vec<String>>,
    /// Whole segments with which the path must begin.
    pub path_prefix: Option<String>,
    /// The most uses in any minute, by all sandboxes together.
    pub rate_per_min: Option<u32>,
    /// `tenant`, the caller's, unless given; `sandbox:ID`; or, with the admin key, `tenant:NAME`
    /// or `installation`.
    pub scope: Option<String>,
}

/// All of a secret but its value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Secret {
    pub name: String,
    /// `installation`, `tenant:NAME` or `sandbox:ID`.
    pub scope: String,
    pub hosts: Vec<String>,
    pub header: String,
    pub format: Option<String>,
    pub basic_user: Option<String>,
    pub placeholder_env: Option<String>,
    pub methods: Option<Vec<String>>,
    pub path_prefix: Option<String>,
    pub rate_per_min: Option<u32>,
    #[schema(value_type = String, format = DateTime)]
    pub updated_at: Timestamp,
}

/// One decision of the gateway's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AuditRecord {
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    pub tenant: String,
    pub sandbox: String,
    /// `dns`, `tcp`, `tls`, `http` or `https`.
    pub protocol: String,
    /// A name or an address.
    pub host: String,
    pub port: Option<u16>,
    pub decision: Decision,
    /// The rule that decided, if one did.
    pub rule: Option<String>,
    /// Why it was denied, and the rule that would allow it, if one would.
    pub reason: Option<String>,
    pub method: Option<String>,
    /// Without its query.
    pub path: Option<String>,
    /// The names of the secrets that were added to the request.
    pub secrets: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    Allowed,
    Denied,
}

//! Network policy, secrets and the audit log.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What a sandbox may reach. A rule is a name, `*.suffix`, an address, a CIDR, or `*` for the
/// public internet, each with an optional `:port`. With no rules, all outbound traffic is denied.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub allow: Vec<String>,
    /// Deny rules take precedence over the other rules.
    pub deny: Vec<String>,
    /// Also allowed, but TLS is not decrypted, so `Host` is not checked and no secrets are added.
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PutSecret {
    pub value: SecretValue,
    /// The hosts that may receive the secret: names, `*.suffix` or addresses, each with an optional
    /// `:port`.
    pub hosts: Vec<String>,
    /// The header to set. Defaults to `Authorization`.
    pub header: Option<String>,
    /// The header's text, with `{}` for the value. Defaults to `Bearer {}` for `Authorization` and
    /// `{}` for any other header.
    pub format: Option<String>,
    /// Send the value as this user's password, in Basic auth. It takes the place of `format`.
    pub basic_user: Option<String>,
    /// An environment variable that commands get with a dummy value, for tools that require a
    /// token.
    pub placeholder_env: Option<String>,
    /// The HTTP methods that get the secret. Defaults to any method except `TRACE`.
    pub methods: Option<Vec<String>>,
    /// Add the secret only if the request's path begins with these whole segments.
    pub path_prefix: Option<String>,
    /// The most uses in any minute, by all sandboxes together.
    pub rate_per_min: Option<u32>,
    /// `tenant` (the caller's tenant, and the default) or `sandbox:ID`. The admin key may also give
    /// `tenant:NAME` or `installation`.
    pub scope: Option<String>,
}

/// A secret's settings, without its value.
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

/// The tenant's or the installation's secrets that a sandbox has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretNames {
    pub secrets: Vec<String>,
}

/// A decision, with what came of it. The added fields are set once the request or the connection
/// has ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct AuditDetails {
    #[serde(flatten)]
    pub record: AuditRecord,
    /// The status of the upstream server's reply.
    pub status: Option<u16>,
    /// The bytes of a request's body, or of a whole connection, that the guest sent.
    pub sent_bytes: Option<u64>,
    pub received_bytes: Option<u64>,
}

/// One decision made by the gateway.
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
    /// The request's path, without its query string.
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

//! A tenant's own key, which a key service holds.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::SecretValue;

/// Give exactly one of `vault` and `aws_kms`.
///
/// Later releases add fields. In Rust, end a literal of it with `..Default::default()`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SetCustomerKey {
    pub vault: Option<VaultKey>,
    pub aws_kms: Option<KmsKey>,
    /// How long one answer of the service lets new work start. Defaults to 300.
    pub lease_s: Option<u32>,
    /// How long after the lease a service that does not answer counts as a revocation. Defaults to
    /// 3600.
    pub grace_s: Option<u32>,
}

/// A key in the transit engine of Vault or OpenBao.
///
/// Later releases add fields. In Rust, end a literal of it with `..Default::default()`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct VaultKey {
    pub url: String,
    /// Defaults to `transit`.
    pub mount: Option<String>,
    pub key: String,
    pub token: SecretValue,
}

/// A symmetric key in AWS KMS. With no credentials here, the daemon uses its own.
///
/// Later releases add fields. In Rust, end a literal of it with `..Default::default()`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct KmsKey {
    /// An id, an alias or an ARN.
    pub key_id: String,
    /// Defaults to the ARN's region, or else the daemon's.
    pub region: Option<String>,
    /// Defaults to the region's public endpoint.
    pub endpoint: Option<String>,
    pub access_key_id: Option<SecretValue>,
    pub secret_access_key: Option<SecretValue>,
    pub session_token: Option<SecretValue>,
}

/// Later releases add fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CustomerKey {
    pub tenant: String,
    pub state: KeyState,
    /// Why the key is not active.
    pub reason: Option<String>,
    /// `vault` or `aws_kms`.
    pub provider: String,
    /// The key's name or id in the service.
    pub key: String,
    pub lease_s: u32,
    pub grace_s: u32,
    /// When the data key was last wrapped.
    #[schema(value_type = String, format = DateTime)]
    pub wrapped_at: Timestamp,
    /// For a revoked key: whether nothing of the tenant's is left in the clear, and the data key is
    /// wiped from memory.
    pub sealed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum KeyState {
    #[default]
    Active,
    Unreachable,
    Revoked,
}

//! Tenants, their keys and their quotas.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::extensible;

extensible! {
    #[serde(deny_unknown_fields)]
    pub struct IssueKey {
        /// The tenant is created if it does not exist yet.
        pub tenant: String,
        /// A label of your own.
        pub name: Option<String>,
    }

    pub struct KeySpec {
        /// The key expires after this many seconds. By default it lasts until it is revoked.
        pub ttl_s: Option<u64>,
    }
}

extensible! {
    #[derive(PartialEq, Eq)]
    #[serde()]
    pub struct Key {
        pub id: String,
        pub tenant: String,
        pub name: Option<String>,
        #[schema(value_type = String, format = DateTime)]
        pub created_at: Timestamp,
        /// The key itself, only in the reply that issues it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub key: Option<String>,
    }

    pub struct KeyDetails {
        #[schema(value_type = Option<String>, format = DateTime)]
        pub expires_at: Option<Timestamp>,
        /// To the second. A key that has never been used has none.
        #[schema(value_type = Option<String>, format = DateTime)]
        pub last_used_at: Option<Timestamp>,
    }
}

/// The new admin key.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct AdminKey {
    pub key: String,
}

/// Limits on a tenant's sandboxes in total. An omitted limit comes from the configuration. If that
/// has none either, only the host's limits apply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    pub sandboxes: Option<u32>,
    pub memory_mib: Option<u32>,
    /// Disks count at their full size, however little is written.
    pub disk_mib: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    pub sandboxes: u64,
    pub memory_mib: u64,
    pub disk_mib: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Tenant {
    pub name: String,
    pub quota: Quota,
    pub usage: Usage,
}

//! Backups of a host.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::SecretValue;

/// Later releases add fields. In Rust, end a literal of it with `..Default::default()`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateBackup {
    /// `s3://bucket/prefix`, or `file:///path` on the daemon's host.
    pub url: String,
    /// Seals the host's secrets in the backup. Defaults to the admin key.
    pub passphrase: Option<SecretValue>,
    /// `AWS_*` variables for the bucket. If there are none, the daemon uses its own.
    #[schema(value_type = BTreeMap<String, String>)]
    pub variables: BTreeMap<String, SecretValue>,
}

/// What a backup holds.
///
/// Later releases add fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Backup {
    pub templates: usize,
    pub volumes: usize,
    pub checkpoints: usize,
    /// Suspended sandboxes, and failed ones that have a disk.
    pub sandboxes: usize,
    /// Running and paused sandboxes, of which it holds only the record and the checkpoints.
    pub running_sandboxes: usize,
    /// What this run had to copy.
    pub copied_bytes: u64,
}

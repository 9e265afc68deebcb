//! Volumes: named disks that outlive sandboxes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Later releases add fields. In Rust, end a literal of it with `..Default::default()`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateVolume {
    pub name: String,
    /// For a clone it defaults to the original's size, and cannot be less.
    pub size_mib: Option<u32>,
    /// The volume to clone.
    pub from: Option<String>,
}

/// Later releases add fields. In Rust, end a literal of it with `..Default::default()`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpdateVolume {
    /// Cannot be less than it is. A sandbox that has the volume mounted keeps the old size.
    pub size_mib: Option<u32>,
}

/// Later releases add fields. In Rust, end a literal of it with `..Default::default()`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct VolumeMount {
    pub name: String,
    /// An absolute path, which is created if it is missing.
    pub path: String,
    /// The sandbox sees the volume as it was at the create.
    pub read_only: bool,
}

/// Later releases add fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Volume {
    pub id: String,
    /// The admin key sees another tenant's volume as `NAME@TENANT`.
    pub name: String,
    pub tenant: String,
    pub size_mib: u32,
    /// As of when its writer's changes were last saved.
    pub used_mib: u32,
    /// The sandbox that writes to it.
    pub attached_to: Option<String>,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
}

//! What fills the store.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A block that several files share counts for each, so the parts add up to more than is used.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct StoreUsage {
    pub size_mib: u64,
    /// In the store or under its image, whichever is less.
    pub free_mib: u64,
    /// On the file system that holds the store's image, if it is one.
    pub free_under_image_mib: Option<u64>,
    /// With less free than this, new work is refused.
    pub reserve_mib: u64,
    pub templates_mib: u64,
    pub build_cache_mib: u64,
    /// The disks of running and paused sandboxes.
    pub sandboxes_mib: u64,
    pub suspended_mib: u64,
    pub checkpoints_mib: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Pruned {
    /// The rolling checkpoints that were deleted.
    pub checkpoints: usize,
    pub freed_mib: u64,
    pub free_mib: u64,
}

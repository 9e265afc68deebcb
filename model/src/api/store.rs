//! The store's disk usage.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::extensible;

extensible! {
    /// A block that several files share counts for each, so the parts add up to more than is used.
    #[derive(PartialEq, Eq)]
    #[serde()]
    pub struct StoreUsage {
        pub size_mib: u64,
        /// The free space in the store or on the file system that holds its image, whichever is less.
        pub free_mib: u64,
        /// The free space on the file system that holds the store, if the store is an image file.
        pub free_under_image_mib: Option<u64>,
        /// New work is refused when free space falls below this.
        pub reserve_mib: u64,
        pub templates_mib: u64,
        pub build_cache_mib: u64,
        /// The disks of running, paused and failed sandboxes.
        pub sandboxes_mib: u64,
        pub suspended_mib: u64,
        pub checkpoints_mib: u64,
    }
    pub struct StoreDetails {
        pub volumes_mib: Option<u64>,
        /// The artifacts that are kept in the store, because no bucket is set.
        pub artifacts_mib: Option<u64>,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Pruned {
    /// The rolling checkpoints that were deleted.
    pub checkpoints: usize,
    pub freed_mib: u64,
    pub free_mib: u64,
}

//! Templates: a root disk, booted once and kept as a snapshot from which every sandbox starts.
//!
//! Building and loading block, so they must not run on a shard.

mod artifact;
mod boot;
mod build;
pub(crate) mod initramfs;
mod kernel;
mod manifest;
mod modules;
mod repair;
mod service;
mod start;
mod trust;
mod warm_up;

pub(crate) use artifact::{ArchiveNote, StoredTemplate, template_artifact, template_id_of};
pub(crate) use boot::{BOOT_TIMEOUT, boot_files};
pub use boot::{BootSpec, Booted};
pub(crate) use build::{Loaded, copy, load, open};
pub use build::{build, is_current, self_test};
pub use kernel::Kernel;
pub use manifest::Recipe;
pub(crate) use manifest::host_kernel;
pub use service::Service;
pub(crate) use warm_up::warm_up;

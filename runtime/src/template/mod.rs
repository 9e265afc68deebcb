//! Templates: a root disk, booted once and kept as a snapshot from which every sandbox starts.
//!
//! Building and loading block, so they are done before the daemon serves.

mod build;
mod initramfs;
mod kernel;
mod manifest;
mod rehearsal;
mod trust;

pub(crate) use build::load;
pub use build::{build, is_current, self_test};
pub use kernel::Kernel;
pub use manifest::Recipe;
pub(crate) use rehearsal::rehearse;

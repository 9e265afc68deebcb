//! The types that all other crates share.
//!
//! [`api`] is public, as `kindling_client::model`. The rest is internal: ids and names, which are
//! parsed once where text comes in, and the API's error codes.

#![forbid(unsafe_code)]

pub mod api;
mod error_code;
mod ids;
mod names;

pub use api::*;
pub use error_code::ErrorCode;
pub use ids::{BuildId, SandboxId, SnapshotId, UnknownId, VolumeId};
pub use names::{InvalidName, PoolName, Size, TemplateKey, TemplateName, TenantName};

/// The user as whom E2B's API works in a sandbox whose template names none.
pub const E2B_USER: &str = "user";

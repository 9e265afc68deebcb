//! The types that all other crates share.
//!
//! [`api`] is public, as `kindling_client::model`. The rest is internal: ids and names, which are
//! parsed once where text comes in, and the API's error codes.

#![forbid(unsafe_code)]

pub mod api;
mod error_code;
mod ids;
mod names;
mod usage_csv;

pub use api::*;
pub use error_code::ErrorCode;
pub use ids::{BuildId, SandboxId, SnapshotId, UnknownId, VolumeId};
pub use names::{InvalidName, PoolName, Size, TemplateKey, TemplateName, TenantName};
pub use usage_csv::usage_csv;

/// The user as whom E2B's API works in a sandbox whose template names none.
pub const E2B_USER: &str = "user";

/// The variables by which a program can tell that it is in one of E2B's sandboxes, and in which.
pub fn e2b_variables(id: SandboxId, template: &str) -> [(String, String); 3] {
    let id = id.e2b_form();
    [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &id), ("E2B_TEMPLATE_ID", template)]
        .map(|(name, value)| (name.into(), value.into()))
}

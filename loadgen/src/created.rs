//! What a create returns, through any API.

use kindling_client::model::Source;

/// The metadata key that marks a workload's sandboxes.
pub const MARK: &str = "loadgen";

pub struct Created {
    pub id: String,
    /// The sandbox's access token. Empty except with E2B's API.
    pub token: String,
    pub source: Source,
    pub phases: Vec<(String, f64)>,
}

impl Created {
    /// A sandbox of which only the id is known.
    pub(crate) fn with_id(id: String) -> Self {
        Self { id, token: String::new(), source: Source::Restore, phases: Vec::new() }
    }
}

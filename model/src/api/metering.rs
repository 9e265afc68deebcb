//! What sandboxes have used over time, and their logs.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Pairs;

/// What one sandbox, or one group of them, has used in a range of time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct MeteredUsage {
    /// A group has none.
    pub sandbox_id: Option<String>,
    /// A group has none, unless it is by tenant.
    pub tenant: Option<String>,
    /// A sandbox's last labels in the range, or those that make up a group.
    #[schema(value_type = BTreeMap<String, String>)]
    pub metadata: Pairs,
    pub running_s: f64,
    /// The CPU time of its VMs.
    pub cpu_s: f64,
    /// The guest's memory size, times the seconds for which it was running or paused.
    pub memory_mib_s: f64,
    /// The disk's size, times the seconds for which it had one.
    pub disk_mib_s: f64,
    /// The bytes of its outbound connections, in both directions.
    pub egress_bytes: u64,
}

/// One line of a sandbox's log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct LogLine {
    /// For the console: when the host read the line, which is within 5 s of its writing.
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
    /// `lifecycle`, or `console` for what the guest's kernel, its agent and the VMM have said.
    pub source: String,
    pub message: String,
}

impl LogLine {
    pub fn new(at: Timestamp, source: &str, message: String) -> Self {
        Self { at, source: source.into(), message }
    }
}

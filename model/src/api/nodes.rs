//! A fleet's nodes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Sandbox;

/// A sandbox as the routes send it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PlacedSandbox {
    #[serde(flatten)]
    pub sandbox: Sandbox,
    /// Only in a fleet, and for the admin key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

impl PlacedSandbox {
    pub fn new(sandbox: Sandbox, node: Option<String>) -> Self {
        Self { sandbox, node }
    }
}

/// A host of a fleet, as it last reported itself.
///
/// Later releases add fields. In Rust, end a literal of it with `..Default::default()`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Node {
    pub id: String,
    pub state: NodeState,
    /// Where controls and other nodes reach it.
    pub address: String,
    pub version: String,
    /// Its VMM, CPU and kernel. Nodes with the same platform can load each other's snapshots.
    pub platform: String,
    /// The sandboxes that have a VM.
    pub sandboxes: usize,
    pub max_sandboxes: usize,
    /// The memory that those sandboxes have reserved.
    pub memory_mib: u64,
    pub max_memory_mib: u64,
    pub store_free_mib: u64,
    /// The VMs in all of its pools.
    pub ready_vms: usize,
    #[schema(value_type = String, format = DateTime)]
    pub seen_at: Timestamp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NodeState {
    #[default]
    Starting,
    Ready,
    /// It takes no new sandboxes.
    Draining,
    /// Its daemon has stopped in good order, and its VMs wait for the next.
    Restarting,
    /// It has been silent for too long, and what it had goes to other nodes.
    Lost,
}

impl NodeState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Ready => "ready",
            Self::Draining => "draining",
            Self::Restarting => "restarting",
            Self::Lost => "lost",
        }
    }
}

//! What the lifecycle asks of the rest of a fleet.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use kindling_model::{Sandbox, SnapshotId};

use super::vms::Vms;
use crate::error::Result;
use crate::journal::{CheckpointRecord, SandboxRecord};
use crate::tenants::Caller;

/// It is never set on a host that is not a node.
pub type OtherNodesSlot<V> = Arc<OnceLock<Arc<dyn OtherNodes<V>>>>;

#[async_trait]
pub trait OtherNodes<V: Vms>: Send + Sync {
    /// Another node's checkpoint, and its owner. This node has the snapshot for as long as it holds it.
    async fn borrow_checkpoint(
        &self,
        caller: &Caller,
        id: SnapshotId,
    ) -> Result<(CheckpointRecord, Caller, Arc<V::Snapshot>)>;

    /// Starts all of these children of a fork, or none.
    async fn start_children(
        &self,
        snapshot: &Arc<V::Snapshot>,
        children: Vec<SandboxRecord>,
    ) -> Result<Vec<Sandbox>>;

    async fn delete_children(&self, children: &[Sandbox]);
}

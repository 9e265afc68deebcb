//! Updating, waking, forking and checkpointing sandboxes, and their lifecycle events.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use super::{Pairs, State};

/// An omitted field is unchanged. `null` resets a field to the default that a create gives it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpdateSandbox {
    /// Delete the sandbox this many seconds from now.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u64>)]
    pub ttl_s: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u64>)]
    pub idle_timeout_s: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u64>)]
    pub checkpoint_every_s: Option<Option<u64>>,
    /// Replaces all of the labels.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub metadata: Option<Option<Pairs>>,
}

fn given<'de, T: Deserialize<'de>, D: Deserializer<'de>>(from: D) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Wake {
    /// Boot from the snapshot's disk, losing its processes. For a snapshot that this host cannot
    /// load.
    pub disk_only: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Fork {
    /// The number of forks. Defaults to 1.
    pub count: Option<usize>,
    /// Labels that are added to the parent's, and override them.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub metadata: Option<Pairs>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateCheckpoint {
    /// Delete the checkpoint after this many seconds. By default it is kept until you delete it.
    pub ttl_s: Option<u64>,
    /// Your own labels.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub metadata: Option<Pairs>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Checkpoint {
    pub id: String,
    /// The sandbox that the checkpoint was taken from, which may have been deleted.
    pub sandbox_id: String,
    pub tenant: String,
    pub template: String,
    /// Whether `checkpoint_every_s` made this checkpoint. Fewer rolling checkpoints are kept as
    /// they age, and all are deleted with their sandbox.
    pub rolling: bool,
    #[schema(value_type = BTreeMap<String, String>)]
    pub metadata: Pairs,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
    /// How long the guest was paused to take the checkpoint.
    pub paused_us: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// The id of one of this sandbox's checkpoints.
    pub checkpoint: String,
    /// Boot from the checkpoint's disk, without its processes.
    pub disk_only: Option<bool>,
}

/// A sandbox's size, and what it costs the host now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SandboxUsage {
    pub vcpus: u8,
    pub memory_mib: u32,
    pub disk_mib: u32,
    /// CPU time since the VM last started. Waking from suspension starts a new VM.
    pub cpu_ms: u64,
    /// The VM's resident memory.
    pub memory_bytes: u64,
    /// The disk's allocated blocks, including those shared with the template.
    pub disk_bytes: u64,
}

/// A sandbox lifecycle event. `kind` is also the name of the server-sent event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct LifeEvent {
    pub kind: LifeEventKind,
    pub sandbox_id: String,
    pub tenant: String,
    /// The sandbox's new state, if the event set one.
    pub state: Option<State>,
    /// The checkpoint that was made, deleted or started from.
    pub checkpoint: Option<String>,
    /// The reason for a failure or a warning.
    pub message: Option<String>,
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LifeEventKind {
    Created,
    Updated,
    Paused,
    Suspended,
    Woken,
    RolledBack,
    /// A new daemon took over the sandbox's VM.
    Adopted,
    Failed,
    Deleted,
    Checkpointed,
    CheckpointDeleted,
    /// A rolling checkpoint or an idle suspend failed.
    Warning,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Drained {
    /// How many sandboxes the drain suspended.
    pub suspended: usize,
    /// The sandboxes that still have a VM, each with the reason.
    pub failures: BTreeMap<String, String>,
}

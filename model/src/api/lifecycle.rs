//! Changing, waking, forking and checkpointing sandboxes, and hearing of all that.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use super::{Pairs, State};

/// A field that is left out stays as it is, and `null` is as if a create had left it out.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpdateSandbox {
    /// Counted from now.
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
    /// Boot from the snapshot's disk, giving up its processes. For one that this host cannot load.
    pub disk_only: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Fork {
    /// 1 unless given.
    pub count: Option<usize>,
    /// Laid over the parent's labels.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub metadata: Option<Pairs>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateCheckpoint {
    /// Delete the checkpoint after this many seconds. Without it, it lasts until it is deleted.
    pub ttl_s: Option<u64>,
    /// Your own labels.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub metadata: Option<Pairs>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Checkpoint {
    pub id: String,
    /// The sandbox that it was taken of, which may be gone.
    pub sandbox_id: String,
    pub tenant: String,
    pub template: String,
    /// One that `checkpoint_every_s` made. It is thinned with age, and goes with its sandbox.
    pub rolling: bool,
    #[schema(value_type = BTreeMap<String, String>)]
    pub metadata: Pairs,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
    /// How long the guest stood still for it.
    pub paused_us: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// One of this sandbox's.
    pub checkpoint: String,
    /// As in a wake.
    pub disk_only: Option<bool>,
}

/// A sandbox's size, and what it costs the host now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SandboxUsage {
    pub vcpus: u8,
    pub memory_mib: u32,
    pub disk_mib: u32,
    /// Processor time since its VM last started, as at a wake from suspension.
    pub cpu_ms: u64,
    /// What its VM has resident.
    pub memory_bytes: u64,
    /// The blocks of its disk, those that it shares with its template included.
    pub disk_bytes: u64,
}

/// A change in a sandbox's life. Its `kind` is also the name of its event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct LifeEvent {
    pub kind: LifeEventKind,
    pub sandbox_id: String,
    pub tenant: String,
    /// The state that it brought the sandbox to, if any.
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
    /// A new daemon took over its VM.
    Adopted,
    Failed,
    Deleted,
    Checkpointed,
    CheckpointDeleted,
    /// A rolling checkpoint, or a suspend for idleness, did not work.
    Warning,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Drained {
    /// How many sandboxes this suspended.
    pub suspended: usize,
    /// Those that still have a VM, each with the reason.
    pub failures: BTreeMap<String, String>,
}

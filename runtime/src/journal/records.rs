//! What the journal stores. The API's replies are made from these records, so either can change
//! without the other. Only a reply to an `Idempotency-Key` is stored as it was sent.
//!
//! A fleet also stores these records as JSON, so their fields' names are part of its format.

use jiff::Timestamp;
use kindling_model::{
    self as model, LifeEventKind, Pairs, PoolName, SandboxId, Size, SnapshotId, Source, State,
    TenantName, VolumeId,
};
use kindling_pool::Bounds;
use serde::{Deserialize, Serialize};

use super::{Env, RunTimeout};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SandboxRecord {
    pub id: SandboxId,
    pub tenant: TenantName,
    /// As the create named it.
    pub template: String,
    pub is_from_pool: bool,
    pub created_at: Timestamp,
    pub parent_id: Option<SandboxId>,
    /// The names of the tenant's and the installation's secrets that it has.
    pub secrets: Vec<String>,
    pub settings: Settings,
    pub details: Details,
    pub status: Status,
}

/// What a client can change after the create.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub metadata: Pairs,
    pub network: NetworkRules,
    pub expires_at: Option<Timestamp>,
    /// 0 means never.
    pub idle_timeout_s: u64,
    pub checkpoint_every_s: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkRules {
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub passthrough: Vec<String>,
}

/// What the native API does not show. It is stored as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    pub env: Env,
    pub size: Size,
    /// In the order of the guest's drives.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<MountRecord>,
    /// The sandbox is for one request, and does not survive a daemon restart.
    pub is_disposable: bool,
    #[serde(rename = "lease", skip_serializing_if = "Option::is_none")]
    pub run_timeout: Option<RunTimeout>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MountRecord {
    pub volume: VolumeId,
    pub name: String,
    pub path: String,
    pub size_mib: u32,
    pub access: MountAccess,
}

/// Every sandbox has its own copy of each volume. Only the writer's is saved back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountAccess {
    Writer,
    ReadOnly,
    /// Writable, but no longer the volume itself.
    Private,
}

impl Details {
    pub fn writes_volumes(&self) -> bool {
        self.volumes.iter().any(|it| it.access == MountAccess::Writer)
    }

    /// Whether the VM outlives the daemon. That of a disposable sandbox does only if its volumes
    /// have yet to be saved.
    pub fn is_kept(&self) -> bool {
        !self.is_disposable || self.writes_volumes()
    }

    /// The mounts of a sandbox that starts from a snapshot of this one.
    pub fn private_volumes(&self) -> Vec<MountRecord> {
        let copy = |it: &MountRecord| match it.access {
            MountAccess::Writer => MountRecord { access: MountAccess::Private, ..it.clone() },
            _ => it.clone(),
        };
        self.volumes.iter().map(copy).collect()
    }
}

/// The disk that private copies count for in a quota.
pub fn private_mib(volumes: &[MountRecord]) -> u64 {
    volumes
        .iter()
        .filter(|it| it.access == MountAccess::Private)
        .map(|it| u64::from(it.size_mib))
        .sum()
}

/// What a state transition changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub state: StoredState,
    /// The checkpoint that the sandbox last started from.
    pub checkpoint: Option<SnapshotId>,
    /// When it last went back to a checkpoint.
    pub rolled_back_at: Option<Timestamp>,
    /// For a failed sandbox, the snapshot that has its disk. For one that has just been woken, the
    /// snapshot that it came from, until its own disk is synced.
    pub disk: Option<SnapshotId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoredState {
    /// Only a journal from before format 3 names no jail.
    HasVm {
        jail: Option<String>,
        is_paused: bool,
    },
    Suspended(SnapshotId),
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckpointRecord {
    pub id: SnapshotId,
    pub sandbox_id: SandboxId,
    pub tenant: TenantName,
    pub template: String,
    pub is_rolling: bool,
    pub metadata: Pairs,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    pub paused_us: u64,
    pub env: Env,
    pub size: Size,
    pub volumes: Vec<MountRecord>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EventRecord {
    pub kind: LifeEventKind,
    pub sandbox_id: SandboxId,
    pub tenant: TenantName,
    pub state: Option<State>,
    pub checkpoint: Option<SnapshotId>,
    pub message: Option<String>,
    pub at: Timestamp,
}

/// The reply to a request that had an `Idempotency-Key`.
#[derive(Clone, Debug, PartialEq)]
pub struct ReplyRecord {
    pub tenant: TenantName,
    pub key_sha256: [u8; 32],
    pub request_sha256: [u8; 32],
    pub json: String,
}

#[derive(Clone, Debug)]
pub enum Change {
    SandboxCreated(Box<SandboxRecord>),
    SettingsChanged(SandboxId, Settings),
    DetailsChanged(SandboxId, Details),
    SecretsChanged(SandboxId, Vec<String>),
    StatusChanged(SandboxId, Status),
    /// The sandbox's volumes become [`Details::private_volumes`].
    VolumesDetached(SandboxId),
    SandboxDeleted(SandboxId),
    CheckpointCreated(Box<CheckpointRecord>),
    /// Only its `env` can differ.
    CheckpointChanged(Box<CheckpointRecord>),
    CheckpointDeleted(SnapshotId),
    PoolResized(PoolName, Bounds),
    ReplySaved(ReplyRecord),
    ReplyForgotten(TenantName, [u8; 32]),
    /// Adds events by their ids, and removes those before `first_kept`.
    EventsSaved {
        events: Vec<(u64, EventRecord)>,
        first_kept: u64,
    },
    EventsForgotten(TenantName),
    /// Sets or clears [`Contents::next_event_id`].
    EventsClosed(Option<u64>),
}

/// What the journal held when it was opened.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    pub sandboxes: Vec<SandboxRecord>,
    pub checkpoints: Vec<CheckpointRecord>,
    pub pools: Vec<(PoolName, Bounds)>,
    /// Oldest first, as are the events.
    pub replies: Vec<ReplyRecord>,
    pub events: Vec<(u64, EventRecord)>,
    /// Set only if the last daemon stopped cleanly, and so saved all of its events.
    pub next_event_id: Option<u64>,
}

impl StoredState {
    pub fn state(&self) -> State {
        match self {
            Self::HasVm { is_paused: false, .. } => State::Running,
            Self::HasVm { is_paused: true, .. } => State::Paused,
            Self::Suspended(_) => State::Suspended,
            Self::Failed(_) => State::Failed,
        }
    }

    pub fn jail(&self) -> Option<&str> {
        if let Self::HasVm { jail, .. } = self { jail.as_deref() } else { None }
    }

    pub fn snapshot(&self) -> Option<SnapshotId> {
        if let Self::Suspended(id) = self { Some(*id) } else { None }
    }

    pub fn failure(&self) -> Option<&str> {
        if let Self::Failed(reason) = self { Some(reason) } else { None }
    }
}

impl Status {
    /// For a new sandbox. Its jail is filled in when it is committed.
    pub fn new(checkpoint: Option<SnapshotId>) -> Self {
        let state = StoredState::HasVm { jail: None, is_paused: false };
        Self { state, checkpoint, rolled_back_at: None, disk: None }
    }
}

impl SandboxRecord {
    /// The snapshots that the record refers to.
    pub fn snapshots(&self) -> impl Iterator<Item = SnapshotId> + use<> {
        self.status.state.snapshot().into_iter().chain(self.status.disk)
    }

    pub fn describe(&self) -> model::Sandbox {
        let Settings { metadata, network, expires_at, idle_timeout_s, checkpoint_every_s } =
            self.settings.clone();
        model::Sandbox {
            id: self.id.to_string(),
            state: self.status.state.state(),
            template: self.template.clone(),
            source: if self.is_from_pool { Source::Pool } else { Source::Restore },
            created_at: self.created_at,
            parent_id: self.parent_id.map(|id| id.to_string()),
            failure: self.status.state.failure().map(Into::into),
            tenant: self.tenant.to_string(),
            network: network.into(),
            secrets: self.secrets.clone(),
            checkpoint: self.status.checkpoint.map(|id| id.to_string()),
            metadata,
            expires_at,
            idle_timeout_s,
            checkpoint_every_s,
        }
    }
}

impl CheckpointRecord {
    pub fn describe(&self) -> model::Checkpoint {
        model::Checkpoint {
            id: self.id.to_string(),
            sandbox_id: self.sandbox_id.to_string(),
            tenant: self.tenant.to_string(),
            template: self.template.clone(),
            rolling: self.is_rolling,
            metadata: self.metadata.clone(),
            created_at: self.created_at,
            expires_at: self.expires_at,
            paused_us: self.paused_us,
        }
    }
}

impl EventRecord {
    /// An event that happens now, with none of the optional fields.
    pub fn new(kind: LifeEventKind, sandbox_id: SandboxId, tenant: TenantName) -> Self {
        let at = crate::clock::now();
        Self { kind, sandbox_id, tenant, state: None, checkpoint: None, message: None, at }
    }

    pub fn describe(&self) -> model::LifeEvent {
        model::LifeEvent {
            kind: self.kind,
            sandbox_id: self.sandbox_id.to_string(),
            tenant: self.tenant.to_string(),
            state: self.state,
            checkpoint: self.checkpoint.map(|id| id.to_string()),
            message: self.message.clone(),
            at: self.at,
        }
    }
}

impl From<model::Network> for NetworkRules {
    fn from(model::Network { allow, deny, passthrough }: model::Network) -> Self {
        Self { allow, deny, passthrough }
    }
}

impl From<NetworkRules> for model::Network {
    fn from(NetworkRules { allow, deny, passthrough }: NetworkRules) -> Self {
        Self { allow, deny, passthrough }
    }
}

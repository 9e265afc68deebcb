//! A sandbox, a checkpoint or a volume, and its row in PostgreSQL.

use anyhow::Context;
use kindling_metastore::{Kind, Record};
use kindling_model::{SnapshotId, State, TenantName, Usage};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::age_index::cursor;
use crate::error::Result;
use crate::journal::{CheckpointRecord, SandboxRecord, private_mib};
use crate::lifecycle::checkpoint_usage;
use crate::tenants::disk_usage;
use crate::volume_store::VolumeRecord;

/// The column `records.body`. The database's format covers it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Item {
    Sandbox(Box<SandboxRecord>),
    Checkpoint(Box<CheckpointRecord>),
    Volume(VolumeRecord),
}

/// An entry of the column `records.labels`. Users' text would be too long for its index.
pub fn label(key: &str, value: &str) -> String {
    hex::encode(&Sha256::digest(format!("{} {key}{value}", key.len()))[..16])
}

pub fn state_name(state: State) -> String {
    serde_json::json!(state).as_str().unwrap_or_default().into()
}

impl Item {
    pub fn of(row: &Record) -> Result<Self> {
        let item = serde_json::from_str(&row.body);
        Ok(item.with_context(|| {
            format!("the record of {} is damaged, or needs a newer kindling", row.id)
        })?)
    }

    pub fn id(&self) -> String {
        match self {
            Self::Sandbox(it) => it.id.to_string(),
            Self::Checkpoint(it) => it.id.to_string(),
            Self::Volume(it) => it.id.to_string(),
        }
    }

    pub fn tenant(&self) -> &TenantName {
        match self {
            Self::Sandbox(it) => &it.tenant,
            Self::Checkpoint(it) => &it.tenant,
            Self::Volume(it) => &it.tenant,
        }
    }

    pub fn snapshots(&self) -> Vec<SnapshotId> {
        match self {
            Self::Sandbox(it) => it.snapshots().collect(),
            Self::Checkpoint(it) => vec![it.id],
            Self::Volume(it) => vec![it.snapshot],
        }
    }

    /// Without the columns that say where it is.
    pub fn row(&self) -> Record {
        let (kind, created_at, metadata) = match self {
            Self::Sandbox(it) => (Kind::Sandbox, it.created_at, Some(&it.settings.metadata)),
            Self::Checkpoint(it) => (Kind::Checkpoint, it.created_at, Some(&it.metadata)),
            Self::Volume(it) => (Kind::Volume, it.created_at, None),
        };
        let Usage { sandboxes, disk_mib, .. } = self.usage_without_vm();
        Record {
            id: self.id(),
            tenant: self.tenant().to_string(),
            cursor: cursor(created_at, self.id()),
            name: if let Self::Volume(it) = self { Some(it.name.clone()) } else { None },
            state: match self {
                Self::Sandbox(it) => Some(state_name(it.status.state.state())),
                Self::Checkpoint(it) if it.is_rolling => Some("rolling".into()),
                _ => None,
            },
            labels: metadata.into_iter().flatten().map(|(key, value)| label(key, value)).collect(),
            body: serde_json::to_string(self).expect("records are plain data"),
            kind,
            sandboxes,
            disk_mib,
            ..Record::default()
        }
    }

    /// What it counts for in its tenant's quota once another node has taken it over.
    fn usage_without_vm(&self) -> Usage {
        let sandbox = match self {
            Self::Sandbox(it) => it,
            Self::Checkpoint(it) => return checkpoint_usage(it.size, &it.volumes),
            Self::Volume(it) => return disk_usage(it.size_mib.into()),
        };
        let (size, copies_mib) = (sandbox.details.size, private_mib(&sandbox.details.volumes));
        let (disk_mib, memory_mib) = (u64::from(size.disk_mib), u64::from(size.memory_mib));
        match sandbox.status.state.state() {
            State::Suspended => {
                Usage { sandboxes: 1, ..disk_usage(copies_mib + disk_mib + memory_mib) }
            }
            State::Failed if sandbox.status.disk.is_some() => disk_usage(copies_mib + disk_mib),
            _ => disk_usage(copies_mib),
        }
    }
}

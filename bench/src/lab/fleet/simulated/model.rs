//! Makes a simulated node's records and reports out of those that a real node has stored.

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use kindling_metastore::{Metastore, Record, Report};
use kindling_model::{CreateSandbox, SandboxId, SnapshotId, Usage};
use kindling_runtime::journal::{SandboxRecord, StoredState};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The metadata key of each sandbox that a fleet starts with. Its value is the sandbox's id.
pub const LABEL: &str = "job";

/// No node fills up, although nothing is deleted while creates are counted.
const MAX_SANDBOXES: usize = 100_000;

pub struct Model {
    row: Record,
    sandbox: SandboxRecord,
    report: Report,
}

/// What sets one sandbox apart from the model. It is small, since the lab holds a million.
pub struct Entry {
    created_at: Timestamp,
    expires_at: Option<Timestamp>,
    metadata: Box<[(String, String)]>,
    pub is_running: bool,
}

/// The column `records.body`.
#[derive(Serialize, Deserialize)]
struct Body {
    sandbox: SandboxRecord,
}

impl Entry {
    pub fn running(request: &CreateSandbox) -> Self {
        let created_at = kindling_runtime::now();
        let expiry =
            |seconds| created_at.checked_add(SignedDuration::from_secs(seconds as i64)).ok();
        let metadata = request.metadata.clone().into_iter().flatten().collect();
        Self { created_at, expires_at: request.ttl_s.and_then(expiry), metadata, is_running: true }
    }

    pub fn suspended(id: SandboxId, created_at: Timestamp) -> Self {
        let metadata = [(LABEL.into(), id.to_string())].into();
        Self { created_at, expires_at: None, metadata, is_running: false }
    }
}

impl Model {
    /// Fails if this file would not make the real node's row, so the two cannot drift apart.
    pub async fn read(store: &Metastore, id: &str) -> Result<Self> {
        let row = store.record(id).await?.context("the node has stored no record")?;
        let report = store.nodes().await?.pop().context("the fleet has no node")?.report;
        let this = Self { sandbox: sandbox_in(&row)?, row, report };
        let SandboxRecord { id, created_at, settings, .. } = this.sandbox.clone();
        let (expires_at, metadata) = (settings.expires_at, settings.metadata.into_iter().collect());
        let entry = Entry { created_at, expires_at, metadata, is_running: true };
        let [own, real] =
            [&this.row(&this.row.node, id, &entry), &this.row].map(|it| serde_json::json!(it));
        anyhow::ensure!(own == real, "a simulated node would write {own}, and not {real}");
        Ok(this)
    }

    pub fn sandbox(&self, id: SandboxId, entry: &Entry) -> SandboxRecord {
        let mut sandbox =
            SandboxRecord { id, created_at: entry.created_at, ..self.sandbox.clone() };
        sandbox.settings.metadata = entry.metadata.iter().cloned().collect();
        sandbox.settings.expires_at = entry.expires_at;
        if !entry.is_running {
            let snapshot = SnapshotId::from_bytes(fastrand::u64(..).to_be_bytes());
            sandbox.status.state = StoredState::Suspended(snapshot);
        }
        sandbox
    }

    pub fn row(&self, node: &str, id: SandboxId, entry: &Entry) -> Record {
        let sandbox = self.sandbox(id, entry);
        let (snapshot, size) = (sandbox.status.state.snapshot(), sandbox.details.size);
        let manifest =
            |it: SnapshotId| format!("{it}.{}", hex::encode(Sha256::digest(it.to_string())));
        Record {
            id: id.to_string(),
            node: node.into(),
            unit: id.to_string(),
            cursor: cursor(entry.created_at, id),
            state: Some(if entry.is_running { "running" } else { "suspended" }.into()),
            labels: entry.metadata.iter().map(|(key, value)| label(key, value)).collect(),
            sandboxes: snapshot.iter().count() as u64,
            disk_mib: snapshot.map_or(0, |_| (size.disk_mib + size.memory_mib).into()),
            manifests: snapshot.map(manifest).into_iter().collect(),
            body: serde_json::to_string(&Body { sandbox }).expect("a record is plain data"),
            ..self.row.clone()
        }
    }

    pub fn usage(&self, sandboxes: usize, running: usize) -> (String, Usage) {
        let (size, sandboxes) = (self.sandbox.details.size, sandboxes as u64);
        let memory_mib = running as u64 * u64::from(size.memory_mib);
        let disk_mib = sandboxes * u64::from(size.disk_mib);
        (self.row.tenant.clone(), Usage { sandboxes, memory_mib, disk_mib })
    }

    /// The pool is always as full as the real node's was.
    pub fn report(&self, running: usize) -> Report {
        let each_mib = u64::from(self.sandbox.details.size.memory_mib);
        Report {
            sandboxes: running,
            max_sandboxes: MAX_SANDBOXES,
            memory_mib: running as u64 * each_mib,
            max_memory_mib: MAX_SANDBOXES as u64 * each_mib,
            ..self.report.clone()
        }
    }
}

pub fn sandbox_in(row: &Record) -> Result<SandboxRecord> {
    Ok(serde_json::from_str::<Body>(&row.body)?.sandbox)
}

pub fn new_id() -> SandboxId {
    SandboxId::from_bytes(fastrand::u64(..).to_be_bytes())
}

pub fn cursor(created_at: Timestamp, id: SandboxId) -> String {
    format!("{:018}-{id}", created_at.as_microsecond())
}

pub fn label(key: &str, value: &str) -> String {
    hex::encode(&Sha256::digest(format!("{} {key}{value}", key.len()))[..16])
}

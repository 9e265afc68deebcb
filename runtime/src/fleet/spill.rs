//! Starts sandboxes from another node's snapshot: the children of a fork that do not fit beside their
//! parent, and creates from a checkpoint.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use kindling_artifacts::FleetIndex;
use kindling_metastore::{NodeRow, Session};
use kindling_model::{Sandbox, SnapshotId};
use kindling_peer::protocol::Call;
use kindling_peer::{Peers, placement};

use super::arrivals::Arrivals;
use super::departures::WAKE_TIMEOUT;
use super::items::Item;
use super::mirror::Mirror;
use crate::error::{Error, Result};
use crate::journal::{CheckpointRecord, SandboxRecord};
use crate::lifecycle::OtherNodes;
use crate::microvms::MicroVms;
use crate::snapshot::{self, SnapshotHandle};
use crate::tenants::{Caller, Tenants};

const NO_ROOM: &str = "no node has room for all of the children";
const DELETE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Spill {
    pub session: Arc<Session>,
    pub peers: Peers,
    pub index: Arc<FleetIndex>,
    pub mirror: Arc<Mirror>,
    pub arrivals: Arc<Arrivals>,
    pub tenants: Arc<Tenants>,
}

impl Spill {
    /// Deletes a sandbox, a checkpoint or a volume that another node has.
    pub async fn delete_elsewhere(&self, id: &str, node: &str) -> Result<()> {
        let nodes = self.session.store.nodes().await?;
        let node = nodes
            .iter()
            .find(|it| it.id == node)
            .ok_or_else(|| Error::Busy(format!("{id} is moving")))?;
        Ok(self.peers.call(node, &Call::Delete { id: id.into() }, DELETE_TIMEOUT).await?)
    }

    /// What it has started is in `started` even after an error.
    async fn start_on(
        &self,
        mut nodes: Vec<NodeRow>,
        manifest: String,
        mut left: &[SandboxRecord],
        started: &mut Vec<Sandbox>,
    ) -> Result<()> {
        let mut refusal = Error::HostFull(NO_ROOM.into());
        // A report may be out of date, so a node gets children until it refuses a single one.
        while let Some(first) = left.first() {
            let memory_mib = u64::from(first.details.size.memory_mib);
            let chosen =
                placement::choose(&nodes, None, memory_mib).ok_or_else(|| refusal.clone())?;
            let at = nodes.iter().position(|it| it.id == chosen.id).expect("it is one of them");
            let node = &mut nodes[at];
            let (some, rest) =
                left.split_at(placement::room_for(&node.report, memory_mib).clamp(1, left.len()));
            let children = some.iter().map(|it| serde_json::json!(it)).collect();
            let call = Call::StartChildren { manifest: manifest.clone(), children };
            match self.peers.call::<Vec<Sandbox>>(node, &call, WAKE_TIMEOUT).await {
                Ok(children) => {
                    node.report.sandboxes += some.len();
                    node.report.memory_mib += some.len() as u64 * memory_mib;
                    started.extend(children);
                    left = rest;
                }
                Err(kindling_peer::Error::Refused(_)) if some.len() > 1 => {
                    node.report.max_sandboxes = node.report.sandboxes + some.len() / 2;
                }
                Err(error @ kindling_peer::Error::Refused(_)) => {
                    refusal = match error.into() {
                        Error::Limit(why) => Error::Limit(format!("{NO_ROOM}; on the last, {why}")),
                        error => error,
                    };
                    nodes.remove(at);
                }
                Err(kindling_peer::Error::Unreachable(..)) => drop(nodes.remove(at)),
                Err(error) => {
                    started.extend(some.iter().map(SandboxRecord::describe));
                    return Err(error.into());
                }
            }
        }
        Ok(())
    }
}

#[async_trait]
impl OtherNodes<MicroVms> for Spill {
    async fn borrow_checkpoint(
        &self,
        caller: &Caller,
        id: SnapshotId,
    ) -> Result<(CheckpointRecord, Caller, Arc<SnapshotHandle>)> {
        let row = self.session.store.record(&id.to_string()).await?.ok_or_else(|| id.unknown())?;
        match (Item::of(&row)?, row.manifests.first()) {
            (Item::Checkpoint(record), Some(manifest)) if caller.sees(&record.tenant) => {
                let owner = self.tenants.owner(&record.tenant);
                let snapshot = self.arrivals.borrow(manifest, &owner).await?;
                Ok((*record, owner, snapshot))
            }
            _ => Err(id.unknown().into()),
        }
    }

    async fn start_children(
        &self,
        snapshot: &Arc<SnapshotHandle>,
        children: Vec<SandboxRecord>,
    ) -> Result<Vec<Sandbox>> {
        let (mut nodes, platform) =
            (self.session.store.nodes().await?, self.mirror.holdings.lock().platform.clone());
        nodes.retain(|it| {
            it.id != self.session.node
                && placement::takes_work(it)
                && it.report.platform == platform
        });
        if !nodes.is_empty() {
            snapshot::upload(snapshot).await?;
        }
        let manifest =
            self.index.manifest(&snapshot.artifact()).or(nodes.is_empty().then(String::new));
        let mut started = Vec::new();
        let outcome = self
            .start_on(nodes, manifest.context("it has no artifact")?, &children, &mut started)
            .await;
        if outcome.is_err() {
            self.delete_children(&started).await;
        }
        outcome.map(|()| started)
    }

    async fn delete_children(&self, children: &[Sandbox]) {
        for Sandbox { id, .. } in children {
            let delete = async {
                let Some(owner) = self.session.store.owner(id).await? else { return Ok(()) };
                self.delete_elsewhere(id, &owner.node).await
            };
            if let Err(error) = delete.await {
                tracing::warn!(sandbox = %id, "its fork has failed, and it cannot be deleted: {error}");
            }
        }
    }
}

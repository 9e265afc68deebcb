//! Moves a sandbox, with its checkpoints and the volumes that it writes, to another node.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use kindling_metastore::{NodeRow, Session};
use kindling_model::{Drained, SandboxId, State};
use kindling_peer::protocol::Call;
use kindling_peer::{Peers, placement};
use tokio::sync::OwnedRwLockWriteGuard;

use super::items::Item;
use super::mirror::Mirror;
use super::unit_locks::UnitLocks;
use crate::capacity::Capacity;
use crate::error::{Error, Result};
use crate::lifecycle::Transfers;
use crate::microvms::MicroVms;
use crate::snapshot::{self, SnapshotStore};
use crate::volume_claims::Writer;
use crate::volume_store::VolumeStore;

/// The other node may have to download all of a sandbox.
pub const WAKE_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Departures {
    pub session: Arc<Session>,
    pub peers: Peers,
    pub mirror: Arc<Mirror>,
    pub locks: Arc<UnitLocks>,
    pub transfers: Arc<Transfers<MicroVms>>,
    pub volumes: Arc<VolumeStore>,
    pub snapshots: Arc<SnapshotStore>,
    pub capacity: Arc<Capacity>,
}

#[derive(Clone, PartialEq)]
pub enum Destination {
    /// Any that can load it. It is suspended first, and stays if there is none.
    AnyNode,
    /// It moves only if it has no VM.
    Node(String),
}

/// What became of a unit.
#[derive(Default)]
pub struct Moved {
    pub to: Option<NodeRow>,
    /// The state of its sandbox, if that had a VM.
    was: Option<State>,
}

impl Departures {
    /// Sandboxes that were running or paused are so again on their new nodes. The caller has closed
    /// this node to new VMs.
    pub async fn move_all(self: &Arc<Self>) -> Drained {
        let (mut drained, mut seen) = (Drained::default(), BTreeSet::new());
        // The second pass finds what was being created when the first began.
        for _ in 0..2 {
            let _ = crate::journal::Journal::sync(&*self.mirror).await;
            let mut units: Vec<_> = {
                let holdings = self.mirror.holdings.lock();
                let has_vm = |item: &Item| matches!(item, Item::Sandbox(it) if it.status.state.jail().is_some());
                holdings
                    .held
                    .values()
                    .map(|it| (!has_vm(&it.item), holdings.unit_of(&it.item)))
                    .collect()
            };
            units.sort();
            let units =
                units.into_iter().map(|(_, unit)| unit).filter(|unit| seen.insert(unit.clone()));
            let moves: Vec<_> = units.map(|unit| self.clone().move_and_wake(unit)).collect();
            let mut outcomes = stream::iter(moves).buffer_unordered(self.capacity.max_restores);
            while let Some((unit, outcome)) = outcomes.next().await {
                match outcome {
                    Ok(had_vm) => drained.suspended += usize::from(had_vm),
                    Err(Error::NotFound(_)) => {}
                    Err(error) => drop(drained.failures.insert(unit, error.to_string())),
                }
            }
        }
        drained
    }

    async fn move_and_wake(self: Arc<Self>, unit: String) -> (String, Result<bool>) {
        let work = async {
            let Moved { to, was } = self.move_unit(unit.clone(), Destination::AnyNode).await?;
            let call = Call::TakeOver { unit: unit.clone(), state: was };
            if let Some(to) = to
                && let Err(error) = self.peers.call::<()>(&to, &call, WAKE_TIMEOUT).await
            {
                tracing::warn!(
                    "{unit} has moved to {}, and will wake when it is next used: {error}",
                    to.id
                );
            }
            Ok(was.is_some())
        };
        let outcome = work.await;
        (unit, outcome)
    }

    /// It goes on if it is dropped.
    pub fn move_unit(
        self: &Arc<Self>,
        unit: String,
        to: Destination,
    ) -> impl Future<Output = Result<Moved>> + use<> {
        let this = self.clone();
        async {
            let work =
                async move { this.move_now(this.locks.for_move(&unit).await?, &unit, to).await };
            tokio::spawn(work).await?
        }
    }

    async fn move_now(
        &self,
        _lock: OwnedRwLockWriteGuard<()>,
        unit: &str,
        to: Destination,
    ) -> Result<Moved> {
        let sandbox = unit
            .parse::<SandboxId>()
            .ok()
            .filter(|_| self.mirror.holdings.lock().has(unit).is_some());
        let departure = match sandbox {
            Some(id) => {
                Some(self.transfers.prepare_departure(id, to == Destination::AnyNode).await?)
            }
            None => None,
        };
        let was = departure
            .as_ref()
            .map(|it| it.was)
            .filter(|it| matches!(it, State::Running | State::Paused));
        let mut claim = match unit.parse().ok().and_then(|id| self.volumes.get(id)) {
            Some(volume) => Some(volume.claim(Writer::Brief).await?),
            None => None,
        };
        crate::journal::Journal::sync(&*self.mirror).await?;
        let (items, platform) = self.items_of(unit);
        for id in items.iter().flat_map(Item::snapshots) {
            if let Some(snapshot) = self.snapshots.find(id) {
                snapshot::upload(&snapshot).await?;
            }
        }
        let Some(to) = self.choose(&items, platform, to).await? else {
            return Ok(Moved { to: None, was });
        };

        self.mirror.hand_over(&items.iter().map(Item::id).collect::<Vec<_>>(), &to.id).await?;
        tracing::debug!("{unit} has moved to {}", to.id);
        let mut checkpoints = Vec::new();
        // The sandbox's claims on its volumes last until those are gone.
        for item in &items {
            match item {
                Item::Checkpoint(record) => checkpoints.push(record.id),
                Item::Volume(record) => {
                    let Some(volume) = self.volumes.get(record.id) else { continue };
                    if let Err(error) = self.volumes.forget(volume, claim.take()).await {
                        tracing::error!(
                            "the volume {} has moved, and its old copy stays: {error}",
                            record.name
                        );
                    }
                }
                Item::Sandbox(_) => {}
            }
        }
        self.transfers.forget(departure, &checkpoints).await?;
        // Until then the tenant's quota counts the unit twice.
        let _ = self.mirror.flush().await;
        Ok(Moved { to: Some(to), was })
    }

    /// Also returns the platform on which its sandbox's memory was saved, or else a checkpoint's.
    fn items_of(&self, unit: &str) -> (Vec<Item>, Option<String>) {
        let holdings = self.mirror.holdings.lock();
        let all: Vec<_> =
            holdings.held.values().filter(|it| holdings.unit_of(&it.item) == unit).collect();
        let rank = |item: &Item| match item {
            Item::Sandbox(it) => it.status.state.snapshot().map(|_| 2),
            Item::Checkpoint(_) => Some(1),
            Item::Volume(_) => None,
        };
        let with_memory =
            all.iter().filter(|it| rank(&it.item).is_some()).max_by_key(|it| rank(&it.item));
        (all.iter().map(|it| it.item.clone()).collect(), with_memory.map(|it| it.platform.clone()))
    }

    async fn choose(
        &self,
        items: &[Item],
        platform: Option<String>,
        to: Destination,
    ) -> Result<Option<NodeRow>> {
        let mut nodes = self.session.store.nodes().await?;
        nodes.retain(|it| it.id != self.session.node && !items.is_empty());
        if let Destination::Node(id) = to {
            return Ok(nodes.into_iter().find(|it| it.id == id));
        }
        nodes.retain(|it| placement::takes_work(it) && !placement::is_suspect(it));
        let memory_mib =
            |item: &Item| if let Item::Sandbox(it) = item { it.details.size.memory_mib } else { 0 };
        let able = nodes
            .iter()
            .filter(|it| platform.as_ref().is_none_or(|own| *own == it.report.platform));
        match placement::choose(able, None, items.iter().map(memory_mib).max().unwrap_or(0).into())
        {
            None if !nodes.is_empty() => {
                Err(Error::Unusable("it stays, with no VM, since no other node can load it".into()))
            }
            chosen => Ok(chosen.cloned()),
        }
    }
}

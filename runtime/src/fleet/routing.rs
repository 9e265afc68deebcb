//! Brings a request and the records that it needs to one node: it either fetches the records, or names
//! the node that should have the request.

use std::sync::Arc;
use std::time::Duration;

use kindling_metastore::{Ownership, Session};
use kindling_model::{NodeState, SandboxId};
use kindling_peer::protocol::Call;
use kindling_peer::{Peers, placement};

use super::arrivals::Arrivals;
use super::departures::{Departures, Destination};
use super::items::Item;
use super::lease::Lease;
use super::mirror::Mirror;
use super::unit_locks::{Stay, UnitLocks};
use crate::capacity::Capacity;
use crate::error::{Error, Result};
use crate::tenants::Caller;
use crate::volume_store::VolumeStore;

const GIVE_TIMEOUT: Duration = Duration::from_secs(150);

pub struct Routing {
    pub(super) session: Arc<Session>,
    pub(super) lease: Arc<Lease>,
    pub(super) peers: Peers,
    pub(super) mirror: Arc<Mirror>,
    pub(super) locks: Arc<UnitLocks>,
    pub(super) arrivals: Arc<Arrivals>,
    pub(super) departures: Arc<Departures>,
    pub(super) volumes: Arc<VolumeStore>,
    pub(super) capacity: Arc<Capacity>,
}

impl Routing {
    /// Whether this node has the sandbox, the checkpoint or the volume.
    pub fn has(&self, id: &str) -> bool {
        self.mirror.holdings.lock().has(id).is_some()
    }

    /// Succeeds if the record is on this node, or on none.
    pub async fn require_here(&self, id: &str) -> Result<()> {
        if self.has(id) {
            return Ok(());
        }
        self.lease.check_database().await?;
        match self.session.store.owner(id).await? {
            Some(owner) => self.accept(owner).await,
            None => Ok(()),
        }
    }

    /// Like [`Self::require_here`], and keeps the record here.
    pub async fn keep_here(&self, id: &str) -> Result<Option<Stay>> {
        for _ in 0..3 {
            self.require_here(id).await?;
            let Some(unit) = self.unit_of(id) else { return Ok(None) };
            let stay = self.locks.stay(&unit).await?;
            if self.unit_of(id) == Some(unit) {
                return Ok(Some(stay));
            }
        }
        Err(Error::Busy(format!("{id} keeps moving between nodes")))
    }

    /// The id of the volume that the caller means by `name`, on whichever node.
    pub async fn volume_id(&self, caller: &Caller, name: &str) -> Result<Option<String>> {
        if let Ok(volume) = self.volumes.find(caller, name) {
            return Ok(Some(volume.id.to_string()));
        }
        let (name, tenant) = name.split_once('@').unwrap_or((name, caller.tenant().as_str()));
        if !tenant.parse().is_ok_and(|tenant| caller.sees(&tenant)) || name.contains('\0') {
            return Ok(None);
        }
        Ok(self.session.store.volume_owners(tenant, &[name.into()]).await?.pop().map(|it| it.id))
    }

    /// The request goes to where the volumes are, and above all to one that a sandbox writes to. With
    /// `pull`, the volumes come here if they can. Returns their ids.
    pub async fn gather_volumes(
        &self,
        caller: &Caller,
        names: &[String],
        pull: bool,
    ) -> Result<Vec<String>> {
        let owners = self.session.store.volume_owners(caller.tenant().as_str(), names).await?;
        let written = owners.iter().find(|it| it.unit != it.id);
        if let Some(anchor) = written.or(owners.first().filter(|_| !pull))
            && anchor.node != self.session.node
        {
            return Err(Error::Elsewhere(anchor.node.clone()));
        }
        self.capacity.check_not_drained()?;
        for owner in &owners {
            if owner.node != self.session.node {
                let nodes = self.session.store.nodes().await?;
                let node = nodes.iter().find(|it| it.id == owner.node && placement::is_serving(it));
                let node = node.ok_or_else(|| {
                    Error::Busy(format!("the node {} is not available", owner.node))
                })?;
                let call = Call::GiveVolume { id: owner.id.clone(), to: self.session.node.clone() };
                self.peers.call::<()>(node, &call, GIVE_TIMEOUT).await?;
            }
            self.require_here(&owner.id).await?;
        }
        Ok(owners.into_iter().map(|it| it.id).collect())
    }

    /// Answers another node's [`Self::gather_volumes`].
    pub async fn give_volume(&self, id: String, to: String) -> Result<()> {
        self.require_here(&id).await?;
        self.departures.move_unit(id, Destination::Node(to)).await.map(drop)
    }

    /// Whether the sandbox is this node's, and suspended or failed.
    pub fn has_no_vm(&self, id: SandboxId) -> bool {
        let holdings = self.mirror.holdings.lock();
        matches!(holdings.has(&id.to_string()).map(|it| &it.item), Some(Item::Sandbox(it)) if it.status.state.jail().is_none())
    }

    /// If this node could not wake the sandbox and another could, this moves it there.
    pub async fn prepare_wake(&self, id: SandboxId) -> Result<()> {
        let (memory_mib, platform, is_own_platform) = {
            let holdings = self.mirror.holdings.lock();
            match holdings.has(&id.to_string()).map(|it| (&it.item, &it.platform)) {
                Some((Item::Sandbox(it), platform)) if it.status.state.jail().is_none() => {
                    (it.details.size.memory_mib, platform.clone(), *platform == holdings.platform)
                }
                _ => return Ok(()),
            }
        };
        if is_own_platform && !self.capacity.is_drained() && self.capacity.has_room(memory_mib) {
            return Ok(());
        }
        self.lease.exchange_reports().await?;
        let nodes = self.lease.nodes();
        let able = nodes.iter().filter(|it| {
            let is_free =
                placement::takes_work(it) && placement::has_room(&it.report, memory_mib.into());
            is_free
                && it.id != self.session.node
                && it.report.platform == platform
                && !placement::is_suspect(it)
        });
        let Some(to) = placement::choose(able, None, memory_mib.into()) else { return Ok(()) };
        match self.departures.move_unit(id.to_string(), Destination::Node(to.id.clone())).await {
            // Another request has woken, moved or deleted it.
            Ok(_) | Err(Error::Conflict(_) | Error::NotFound(_)) => {
                self.require_here(&id.to_string()).await
            }
            Err(error) => Err(error),
        }
    }

    /// A tenant's uploads and builds all go to one node, which has its build cache.
    pub async fn require_home(&self, tenant: &str) -> Result<()> {
        self.lease.refresh_nodes().await?;
        let nodes = self.lease.nodes();
        let ready = nodes.iter().filter(|it| it.state == NodeState::Ready);
        match placement::ranked(ready, tenant).first().filter(|it| it.id != self.session.node) {
            Some(home) => Err(Error::Elsewhere(home.id.clone())),
            None => Ok(()),
        }
    }

    /// Where a sandbox is.
    pub async fn node_of(&self, id: &str) -> Option<String> {
        match self.has(id) {
            true => Some(self.session.node.clone()),
            false => Some(self.session.store.owner(id).await.ok()??.node),
        }
    }

    fn unit_of(&self, id: &str) -> Option<String> {
        let holdings = self.mirror.holdings.lock();
        Some(holdings.unit_of(&holdings.has(id)?.item))
    }

    async fn accept(&self, Ownership { node, unit, is_pending, .. }: Ownership) -> Result<()> {
        match (node == self.session.node, is_pending) {
            (false, _) => Err(Error::Elsewhere(node)),
            (true, true) => self.arrivals.take_over(unit).await,
            // It has just been deleted, or is just being created.
            (true, false) => Ok(()),
        }
    }
}

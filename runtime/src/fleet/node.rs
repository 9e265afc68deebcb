//! Holds a node's parts together: their start, the calls from other members, and their stop.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use kindling_metastore::{Metastore, Report, Session};
use kindling_model::{Drained, NodeState, PoolName, Sandbox, SandboxId, State, Usage, VolumeId};
use kindling_peer::placement::USUAL_MEMORY_MIB;
use kindling_pool::Bounds;
use tokio::time::timeout;

use super::arrivals::Arrivals;
use super::departures::Departures;
use super::lease::Lease;
use super::logs::Logs;
use super::membership::Membership;
use super::mirror::Mirror;
use super::pages::Pages;
use super::routing::Routing;
use super::settings::Settings;
use super::spill::Spill;
use super::unit_locks::UnitLocks;
use crate::capacity::Capacity;
use crate::catalog::Catalog;
use crate::ceilings::Ceilings;
use crate::customer_keys::CustomerKeys;
use crate::error::{Error, Result};
use crate::events::Feed;
use crate::host::Host;
use crate::journal::{Journal, SandboxRecord};
use crate::lifecycle::{Checkpoints, Deleter, Forker, Lifecycle, States, Transfers};
use crate::microvms::MicroVms;
use crate::snapshot::{self, SnapshotStore};
use crate::tenant_remains::TenantRemains;
use crate::tenants::Tenants;
use crate::volume_store::VolumeStore;

const FIRST_TAKEOVER_TIME: Duration = Duration::from_secs(5);

pub struct Node {
    pub routing: Routing,
    pub logs: Logs,
    pub(crate) pages: Pages,
    pub(super) membership: Membership,
    pub(super) mirror: Arc<Mirror>,
    pub(super) settings: Arc<Settings>,
    pub(super) arrivals: Arc<Arrivals>,
    pub(super) transfers: Arc<Transfers<MicroVms>>,
    pub(super) host: Arc<Host>,
    pub(super) capacity: Arc<Capacity>,
    departures: Arc<Departures>,
    spill: Arc<Spill>,
    states: Arc<States<MicroVms>>,
    forker: Arc<Forker<MicroVms>>,
    deleter: Arc<Deleter<MicroVms>>,
    checkpoints: Arc<Checkpoints<MicroVms>>,
    drain_turn: tokio::sync::Mutex<()>,
}

/// What a node uses of its host.
pub(crate) struct NodeParts<'a> {
    pub lifecycle: &'a Lifecycle<MicroVms>,
    pub host: Arc<Host>,
    pub tenants: Arc<Tenants>,
    pub customer_keys: Arc<CustomerKeys>,
    pub catalog: Arc<Catalog>,
    pub ceilings: Arc<Ceilings>,
    pub remains: Arc<TenantRemains>,
    pub snapshots: Arc<SnapshotStore>,
    pub volumes: Arc<VolumeStore>,
    pub capacity: Arc<Capacity>,
}

impl Node {
    pub(crate) fn new(membership: Membership, mirror: Arc<Mirror>, parts: NodeParts) -> Arc<Self> {
        let NodeParts {
            lifecycle,
            host,
            tenants,
            customer_keys,
            catalog,
            ceilings,
            remains,
            snapshots,
            volumes,
            capacity,
        } = parts;
        let Membership { session, lease, peers, index, settings: shared, .. } = &membership;
        let Lifecycle {
            transfers, states, forker, deleter, checkpoints, events: own_events, ..
        } = lifecycle;
        let (node, gateway, locks) = (&session.node, &host.gateway, Arc::<UnitLocks>::default());
        // Makes a part out of its own clones of the variables that are named.
        macro_rules! part {
            ($part:ident { $($field:ident),* $(; $($own:ident),*)? }) => {
                $part { $($field: $field.clone(),)* $($($own: Default::default(),)*)? }
            };
        }
        let feed = Arc::new(Feed::new(Vec::new(), 2));
        let settings = Arc::new(
            part!(Settings { node, shared, lease, tenants, customer_keys, gateway, catalog, ceilings, remains, feed; progress, pools }),
        );
        let arrivals = Arc::new(part!(Arrivals {
            session,
            mirror,
            locks,
            settings,
            transfers,
            volumes,
            snapshots,
            tenants
        }));
        let departures = Arc::new(part!(Departures {
            session,
            peers,
            mirror,
            locks,
            transfers,
            volumes,
            snapshots,
            capacity
        }));
        let spill = Arc::new(part!(Spill { session, peers, index, mirror, arrivals, tenants }));
        let _ = lifecycle.other_nodes.set(spill.clone());

        Arc::new(Self {
            routing: part!(Routing {
                session,
                lease,
                peers,
                mirror,
                locks,
                arrivals,
                departures,
                volumes,
                capacity
            }),
            logs: part!(Logs { session, lease, peers, mirror, own_events, gateway, feed; feed_position, audit_position }),
            pages: Pages { store: session.store.clone(), tenants },
            transfers: transfers.clone(),
            states: states.clone(),
            forker: forker.clone(),
            deleter: deleter.clone(),
            checkpoints: checkpoints.clone(),
            drain_turn: Default::default(),
            membership,
            mirror,
            settings,
            arrivals,
            host,
            capacity,
            departures,
            spill,
        })
    }

    /// Brings the node and the fleet up to date with each other. `pools` are the sizes in the journal.
    pub(crate) async fn catch_up(&self, pools: &[(PoolName, Bounds)]) -> anyhow::Result<()> {
        let mut stored = self.membership.stored.clone();
        if std::mem::take(&mut stored.is_joining) {
            tracing::info!("bringing this host's data into the fleet");
            self.settings.share_all(pools).await?;
            for snapshot in self.arrivals.snapshots.all().iter().filter(|it| it.is_kept()) {
                snapshot::upload(snapshot)
                    .await
                    .with_context(|| format!("cannot upload {}", snapshot.artifact()))?;
            }
            self.mirror.open().await;
            self.mirror.sync().await?;
            self.session().end_join().await?;
            stored.write(&self.host.store.state().membership())?;
        }
        let pools = self.host.config.pools.iter().map(|(name, setting)| (name, setting.bounds()));
        self.settings.start(pools).await?;
        // Such as a run's sandbox whose delete the last daemon did not share. The upkeep does the rest.
        let _ = timeout(FIRST_TAKEOVER_TIME, self.arrivals.take_over_all()).await;
        Ok(self.mirror.sync().await?)
    }

    /// From now on the controls send it requests.
    pub async fn announce_ready(&self) {
        self.report();
        // If this fails, the next heartbeat says so.
        let _ = self.lease().set_state(NodeState::Ready).await;
        self.settings.spread_pools();
    }

    /// The controls then wait longer for it, since its VMs have no network until the next daemon.
    pub async fn announce_stop(&self) {
        self.report();
        let stop = async {
            // The fleet takes it that a node which is restarting has stored all of its events.
            let _ = tokio::join!(self.logs.store_events(), self.logs.store_audit());
            // Its sandboxes depend on this, so an error above does not skip it, and gets a second try.
            self.lease().set_state(NodeState::Restarting).await?;
            self.logs.store_events().await?;
            self.mirror.flush().await
        };
        if let Err(error) = stop.await {
            tracing::warn!("the fleet may not know that this node has stopped: {error}");
        }
        self.logs.feed.close();
    }

    pub fn id(&self) -> &str {
        &self.session().node
    }

    pub fn store(&self) -> &Metastore {
        &self.session().store
    }

    /// Waits until the fleet has declared the node lost. Its daemon must then start over.
    pub async fn lost(&self) {
        self.lease().ended.cancelled().await;
    }

    /// Fails while the node's sandboxes may be another's.
    pub fn check_lease(&self) -> Result<()> {
        match self.lease().is_held() {
            true => Ok(()),
            false => Err(Error::Busy(format!("the node {} is cut off from its fleet", self.id()))),
        }
    }

    pub async fn check_database(&self) -> Result<()> {
        Ok(self.lease().check_database().await?)
    }

    pub fn note_outage(&self, control: &str) {
        self.lease().note_outage(control);
    }

    /// Whether any sandbox, build or file request has a VM.
    pub fn has_vms(&self) -> bool {
        self.capacity.sandboxes() > 0
    }

    pub fn is_closed(&self) -> bool {
        self.capacity.is_drained()
    }

    /// Pass it to [`Self::share_changes`].
    pub fn setting_changes(&self) -> u64 {
        self.settings.shared.changes()
    }

    /// Returns once PostgreSQL has this node's records, and the nodes that answer have the settings
    /// that this one has changed since it had made `setting_changes`.
    pub async fn share_changes(&self, setting_changes: u64) -> Result<()> {
        self.mirror.flush().await?;
        // A client that has made room on a full node may use it at once, by a wake on another.
        if !self.lease().has_reported_room() && self.capacity.has_room(USUAL_MEMORY_MIB as u32) {
            self.report();
            let _ = self.lease().send_heartbeat().await;
        }
        if self.setting_changes() > setting_changes {
            tokio::join!(self.apply_settings(), self.settings.shared.announce()).0?;
        }
        Ok(())
    }

    /// See [`Journal::share_submitted`].
    pub async fn share_submitted(&self) -> Result<()> {
        self.mirror.share_submitted().await
    }

    pub async fn apply_settings(&self) -> Result<()> {
        self.settings.pull().await
    }

    /// By tenant.
    pub(crate) async fn usage_elsewhere(&self) -> Result<HashMap<String, Usage>> {
        Ok(self.session().usage_elsewhere().await?)
    }

    pub async fn take_over(&self, unit: String, state: Option<State>) -> Result<()> {
        self.arrivals.take_over(unit.clone()).await?;
        let (Some(state), admin) = (state, self.arrivals.tenants.admin()) else { return Ok(()) };
        self.states.wake(&admin, unit.parse()?, false).await?;
        if state == State::Paused {
            self.states.pause(&admin, unit.parse()?).await?;
        }
        self.report();
        self.mirror.flush().await
    }

    pub async fn start_children(
        &self,
        manifest: &str,
        children: serde_json::Value,
    ) -> Result<Vec<Sandbox>> {
        let children: Vec<SandboxRecord> =
            serde_json::from_value(children).context("the children need a newer kindling")?;
        // They may have secrets of their own.
        self.settings.pull().await?;
        let owner =
            self.arrivals.tenants.owner(&children.first().context("there are no children")?.tenant);
        let snapshot = self.arrivals.borrow(manifest, &owner).await?;
        self.forker.start_for_other_node(&owner, &snapshot, children).await
    }

    /// Deletes a sandbox, a checkpoint or a volume, on whichever node.
    pub async fn delete(&self, id: &str) -> Result<()> {
        let (admin, _stay) = match self.routing.keep_here(id).await {
            Err(Error::Elsewhere(node)) => return self.spill.delete_elsewhere(id, &node).await,
            stay => (self.arrivals.tenants.admin(), stay?),
        };
        match (id.parse::<SandboxId>(), id.parse::<VolumeId>()) {
            (Ok(id), _) => self.deleter.delete(&admin, id)?.await?,
            (_, Ok(id)) => {
                self.arrivals
                    .volumes
                    .remove(self.arrivals.volumes.get(id).ok_or_else(|| id.unknown())?)
                    .await?
            }
            _ => self.checkpoints.delete(&admin, id.parse()?).await?,
        }
        self.mirror.flush().await
    }

    /// Refuses new VMs, and moves all that it can to other nodes. It goes on if it is dropped.
    pub async fn drain(self: &Arc<Self>) -> Result<Drained> {
        self.set_closed(true).await;
        let this = self.clone();
        let drain = async move {
            let _turn = this.drain_turn.lock().await;
            let drained = this.departures.move_all().await;
            this.report();
            let _ = this.lease().exchange_reports().await;
            drained
        };
        Ok(tokio::spawn(drain).await?)
    }

    pub async fn set_closed(&self, is_closed: bool) {
        self.capacity.set_drained(is_closed);
        self.report();
        let _ = self.lease().exchange_reports().await;
    }

    /// Has the next heartbeat carry what the node has now.
    pub(super) fn report(&self) {
        let mut ready = BTreeMap::new();
        for pool in self.settings.catalog.pools.all().iter().filter(|it| it.name.size.is_none()) {
            *ready.entry(pool.name.template.name.to_string()).or_default() += pool.describe().ready;
        }
        ready.retain(|_, count| *count > 0);
        let platform = self.mirror.holdings.lock().platform.clone();
        self.lease().set_report(Report {
            version: env!("CARGO_PKG_VERSION").into(),
            sandboxes: self.capacity.sandboxes(),
            max_sandboxes: self.host.config.limits.sandboxes,
            memory_mib: self.capacity.reserved_mib() as u64,
            max_memory_mib: self.capacity.memory_mib as u64,
            store_free_mib: self.host.space.free_mib(),
            is_closed: self.capacity.is_drained(),
            bucket_failures: self
                .arrivals
                .snapshots
                .artifacts
                .repository
                .bucket
                .traffic()
                .failed_requests,
            platform,
            ready,
        });
    }

    pub(super) fn lease(&self) -> &Lease {
        &self.membership.lease
    }

    pub fn session(&self) -> &Arc<Session> {
        &self.membership.session
    }
}

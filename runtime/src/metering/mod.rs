//! Samples all sandboxes, copies their events to their logs, and answers questions about both. In a
//! fleet, each node records its own sandboxes and sends the rows to PostgreSQL, which has the answers.

mod logs;
mod report;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kindling_metastore::{Metastore, Segment, SegmentQuery};
use kindling_model::{List, LogLine, MeteredUsage, SandboxId, TenantName};
use kindling_peer::protocol::Call;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::report::Report;
pub use self::report::UsageQuery;
use crate::clock::now;
use crate::config::Config;
use crate::error::{Error, Result, require};
use crate::events::Events;
use crate::fleet::Node;
use crate::lifecycle::Directory;
use crate::meter::{Meter, Occasion, Sample};
use crate::microvms::MicroVms;
use crate::tenants::{Caller, Tenants};

const TICK: Duration = Duration::from_secs(1);

/// In ticks: how often sandboxes that have a VM are sampled, how often all are, and how often old rows
/// are deleted.
const SAMPLE_TICKS: u64 = 5;
const SWEEP_TICKS: u64 = 300;
const PRUNE_TICKS: u64 = 1800;

/// How many of a tenant's reports between two sweeps may end segments, each of which takes a row.
const MAX_CUTS: u32 = 10;

const DAY_US: i64 = 86_400_000_000;
const LOG_DAYS: i64 = 3;
const LOG_BYTES_PER_TENANT: i64 = 64 << 20;
const BATCH: i64 = 2000;
const MAX_READERS: usize = 4;
const STORE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Metering {
    meter: Arc<Meter>,
    directory: Arc<Directory<MicroVms>>,
    vms: Arc<MicroVms>,
    events: Arc<Events>,
    tenants: Arc<Tenants>,
    node: Option<Arc<Node>>,
    config: Arc<Config>,
    /// The id of the last event that is in a log, if that is known.
    last_event_id: tokio::sync::Mutex<Option<u64>>,
    share_turn: tokio::sync::Mutex<()>,
    /// By the tenant that a report is about.
    cuts: Mutex<HashMap<Option<String>, u32>>,
    /// Reports and logs take one of these, and a tenant takes one at a time.
    readers: Semaphore,
    turns: Mutex<HashMap<TenantName, Arc<tokio::sync::Mutex<()>>>>,
    /// With connections of its own, so that no create waits for a report.
    fleet_reader: Option<Metastore>,
}

impl Metering {
    pub(crate) fn new(
        vms: Arc<MicroVms>,
        (directory, events): (Arc<Directory<MicroVms>>, Arc<Events>),
        tenants: Arc<Tenants>,
        node: Option<Arc<Node>>,
        config: Arc<Config>,
    ) -> Arc<Self> {
        let (last_event_id, share_turn, cuts, turns) = Default::default();
        Arc::new(Self {
            fleet_reader: node.as_ref().map(|it| it.store().with_own_connections(MAX_READERS)),
            meter: vms.meter.clone(),
            directory,
            vms,
            events,
            tenants,
            node,
            config,
            last_event_id,
            share_turn,
            cuts,
            readers: Semaphore::new(MAX_READERS),
            turns,
        })
    }

    /// It never returns. Sampling goes on while PostgreSQL or the disk is slow.
    pub(crate) async fn run(self: Arc<Self>) {
        tokio::join!(
            self.repeat("sampling", async |tick| {
                self.sample(tick).await;
                Ok(())
            }),
            self.repeat("a write of logs", async |_| self.copy_events().await),
            self.repeat("a write of usage", async |tick| self.share_and_prune(tick).await),
        );
    }

    async fn repeat<F: Future<Output = Result<()>>>(&self, what: &str, job: impl Fn(u64) -> F) {
        let mut has_warned = false;
        for tick in 1.. {
            tokio::time::sleep(self.config.after_first_command(TICK)).await;
            let error = job(tick).await.err();
            if let Some(error) = error.as_ref().filter(|_| !has_warned) {
                tracing::warn!("{what} will be tried again: {error}");
            }
            has_warned = error.is_some() || (has_warned && !tick.is_multiple_of(SWEEP_TICKS));
        }
    }

    async fn sample(&self, tick: u64) {
        let is_sweep = tick % SWEEP_TICKS == SAMPLE_TICKS;
        if tick.is_multiple_of(SAMPLE_TICKS) {
            self.observe_all(Occasion::Sample, |_, has_vm| has_vm || is_sweep).await;
        }
        if is_sweep {
            self.cuts.lock().clear();
            self.meter.history.retain(now().as_microsecond(), |id| self.directory.contains(id));
        }
    }

    async fn share_and_prune(&self, tick: u64) -> Result<()> {
        if tick.is_multiple_of(SAMPLE_TICKS) {
            self.share().await?;
        }
        if tick.is_multiple_of(60) {
            self.store_key_uses().await?;
        }
        // By then the first sweep has extended the segments of all sandboxes that exist.
        if tick % PRUNE_TICKS == 60 { self.prune().await } else { Ok(()) }
    }

    /// `is_wanted` gets a sandbox's tenant, and whether it has a VM.
    async fn observe_all(&self, occasion: Occasion, is_wanted: impl Fn(&TenantName, bool) -> bool) {
        // The VMs of a node that is cut off are paused, and may be another node's.
        let is_cut_off = self.node.as_ref().is_some_and(|node| node.check_lease().is_err());
        for entries in self.directory.all().chunks(64) {
            for entry in entries.iter().filter(|it| is_wanted(it.owner.tenant(), it.vm().is_some()))
            {
                entry.observe(&self.vms, if is_cut_off { Occasion::Skip } else { occasion });
            }
            tokio::task::yield_now().await;
        }
    }

    /// Brings this host's records of a tenant's sandboxes, of one sandbox or of all up to date, and sends
    /// them to the fleet.
    pub async fn store(&self, tenant: Option<String>, sandbox: Option<String>) -> Result<()> {
        match sandbox {
            Some(id) => drop(
                self.directory.get(id.parse()?).map(|it| it.observe(&self.vms, Occasion::Change)),
            ),
            None => {
                let cuts =
                    *self.cuts.lock().entry(tenant.clone()).and_modify(|it| *it += 1).or_default();
                let occasion = if cuts < MAX_CUTS { Occasion::Report } else { Occasion::Change };
                self.observe_all(occasion, |own, _| {
                    tenant.as_ref().is_none_or(|it| it == own.as_str())
                })
                .await;
            }
        }
        self.meter.flush().await;
        self.copy_events().await?;
        self.share().await
    }

    /// Like [`Self::store`], on each node that answers.
    async fn store_everywhere(
        &self,
        tenant: Option<String>,
        sandbox: Option<String>,
    ) -> Result<()> {
        let Some(node) = &self.node else { return self.store(tenant, sandbox).await };
        node.check_database().await?;
        let call = Call::StoreMetering { tenant: tenant.clone(), sandbox: sandbox.clone() };
        tokio::join!(self.store(tenant, sandbox), node.logs.tell_others(&call, STORE_TIMEOUT)).0
    }

    pub async fn store_key_uses(&self) -> Result<()> {
        self.tenants.keys.store_uses(self.node.as_ref().map(|node| node.store())).await
    }

    pub(crate) async fn stop(&self) {
        let store = async { tokio::join!(self.store(None, None), self.store_key_uses()) };
        let _ = tokio::time::timeout(STORE_TIMEOUT, store).await;
    }

    pub async fn usage(
        &self,
        caller: &Caller,
        mut query: UsageQuery,
    ) -> Result<List<MeteredUsage>> {
        require(query.from <= query.to, || "from is after to".into())?;
        require(query.cursor.is_none() || query.group_by.is_empty(), || {
            "groups come in one reply, so group_by takes no cursor".into()
        })?;
        if let Some(own) = caller.visible_tenant()
            && *query.tenant.get_or_insert_with(|| own.to_string()) != own.as_str()
        {
            return Ok(Vec::new().into());
        }
        let _turn = self.take_turn(caller).await?;
        if query.cursor.is_none() {
            let known = query
                .tenant
                .as_ref()
                .map(|name| name.parse().ok().and_then(|name| self.tenants.find(&name)));
            if known.is_none_or(|it| it.is_some()) {
                self.store_everywhere(query.tenant.clone(), None).await?;
            }
        }
        let mut report = Report::new(query);
        loop {
            let segments = self.segments(report.next_query(BATCH)).await?;
            let is_last = segments.len() < BATCH as usize;
            let add = move || report.add_all(segments).map(|has_room| (report, has_room));
            let has_room;
            (report, has_room) = tokio::task::spawn_blocking(add).await??;
            if !has_room || is_last {
                return Ok(report.finish());
            }
        }
    }

    async fn take_turn(&self, caller: &Caller) -> Result<impl Sized> {
        let own = self.turns.lock().entry(caller.tenant().clone()).or_default().clone();
        let take = async { (own.lock_owned().await, self.readers.acquire().await) };
        let busy = |_| Error::Busy("too many reports of usage and logs are being read".into());
        tokio::time::timeout(6 * STORE_TIMEOUT, take).await.map_err(busy)
    }

    async fn segments(&self, query: SegmentQuery) -> Result<Vec<Segment>> {
        match &self.fleet_reader {
            Some(store) => Ok(store.segments(&query).await?),
            None => Ok(self.meter.segments(query).await?),
        }
    }

    /// The latest lines, oldest first. The sandbox may be gone.
    pub async fn logs(&self, caller: &Caller, id: SandboxId) -> Result<Vec<LogLine>> {
        let _turn = self.take_turn(caller).await?;
        self.store_everywhere(None, Some(id.to_string())).await?;
        let mut rows = match &self.fleet_reader {
            Some(store) => store.logs(&id.to_string(), logs::MAX_ROWS).await?,
            None => {
                self.meter.with_tables(move |it| it.logs(&id.to_string(), logs::MAX_ROWS)).await?
            }
        };
        rows.retain(|row| row.tenant.parse().is_ok_and(|tenant| caller.sees(&tenant)));
        if rows.is_empty() {
            let _stay = match &self.node {
                Some(node) => node.routing.keep_here(&id.to_string()).await?,
                None => None,
            };
            self.directory.find(caller, id)?;
        }
        Ok(logs::lines(rows))
    }

    /// The samples of the last hour that this daemon has taken, oldest first.
    pub fn samples(&self, id: SandboxId) -> Vec<Sample> {
        self.meter.history.of(id)
    }

    /// The fleet's part of it. The tenant has no sandboxes any more. Its usage stays, under a name that no tenant can have.
    pub(crate) async fn delete_history_of(&self, tenant: &TenantName) -> Result<()> {
        let name = tenant.to_string();
        self.store_everywhere(Some(name.clone()), None).await?;
        self.turns.lock().remove(tenant);
        match &self.node {
            Some(node) => Ok(node.store().delete_history_of(&name).await?),
            None => Ok(()),
        }
    }

    async fn copy_events(&self) -> Result<()> {
        let mut position = self.last_event_id.lock().await;
        let after = match *position {
            Some(id) => id,
            None => *position.insert(self.meter.with_tables(|it| it.last_event_id()).await? as u64),
        };
        let rows: Vec<_> =
            self.events.feed.following(after).into_iter().map(logs::row_of).collect();
        if let Some(last) = rows.last().map(|it| it.id as u64) {
            self.meter.with_tables(move |it| it.add_events(&rows)).await?;
            *position = Some(last);
        }
        Ok(())
    }

    async fn share(&self) -> Result<()> {
        let Some(node) = &self.node else { return Ok(()) };
        let _turn = self.share_turn.lock().await;
        loop {
            let (segments, logs) = self.meter.with_tables(|it| it.unshared(BATCH)).await?;
            if !segments.is_empty() {
                node.store().put_segments(&segments).await?;
            }
            if !logs.is_empty() {
                node.store().add_logs(&logs).await?;
            }
            let is_last = segments.len().max(logs.len()) < BATCH as usize;
            self.meter.with_tables(move |it| it.note_shared(&segments, &logs)).await?;
            if is_last {
                return Ok(());
            }
        }
    }

    async fn prune(&self) -> Result<()> {
        let ago = |days: i64| Timestamp::now().as_microsecond() - days * DAY_US;
        let (usage, shared, logs) = (
            ago(self.config.limits.usage_days.into()),
            ago(1),
            (ago(LOG_DAYS), LOG_BYTES_PER_TENANT),
        );
        self.meter.with_tables(move |it| it.prune((usage, shared), logs)).await?;
        match &self.node {
            Some(node) if node.routing.require_home("metering").await.is_ok() => {
                Ok(node.store().prune_metering(usage, logs).await?)
            }
            _ => Ok(()),
        }
    }
}

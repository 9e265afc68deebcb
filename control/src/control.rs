//! One control: its heartbeat, and its caches of nodes and of who has which sandbox.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use kindling_metastore::{Leader, Metastore, NodeRow, Result};
use kindling_model::NodeState;
use kindling_peer::protocol::Call;
use kindling_peer::{Credential, Peers, heartbeat_period};
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::{Instant, sleep};

use crate::controller::Controller;
use crate::{Metrics, Nodes};

const NODES_PERIOD: Duration = Duration::from_millis(200);
const NUMBERING_PERIOD: Duration = Duration::from_millis(100);
const CACHED_OWNERS: usize = 200_000;
const ASK_TIMEOUT: Duration = Duration::from_secs(2);

pub struct ControlOptions {
    pub id: String,
    pub lease: Duration,
    pub store: Metastore,
    pub credential: Arc<Credential>,
}

pub struct Control {
    pub id: String,
    pub lease: Duration,
    pub store: Metastore,
    pub peers: Peers,
    pub nodes: Nodes,
    pub metrics: Metrics,
    credential: Arc<Credential>,
    /// By the id of the record. One that is out of date costs a request one more hop.
    owners: Cache<String, Arc<str>>,
    /// Its calls wait behind no request's.
    own_store: Metastore,
    /// When the last heartbeat that succeeded was sent.
    heard_at: Mutex<Instant>,
    /// Cleared by a report of an outage, and set by the next heartbeat.
    is_steady: AtomicBool,
    is_database_up: AtomicBool,
}

impl Control {
    /// It knows no nodes until it [runs](Self::run).
    pub fn new(ControlOptions { id, lease, store, credential }: ControlOptions) -> Arc<Self> {
        Arc::new(Self {
            peers: Peers::new(&credential),
            nodes: Nodes::default(),
            metrics: Metrics::default(),
            owners: Cache::new(CACHED_OWNERS),
            own_store: store.with_own_connections(2),
            heard_at: Instant::now().into(),
            is_steady: false.into(),
            is_database_up: false.into(),
            id,
            lease,
            store,
            credential,
        })
    }

    /// Returns only if a credential is wrong.
    pub async fn run(&self) -> Result<()> {
        kindling_peer::enter_fleet(&self.store, &self.credential).await?;
        let controller = Controller {
            id: &self.id,
            lease: self.lease,
            leader: Leader::new(&self.store),
            store: &self.store,
            nodes: &self.nodes,
            metrics: &self.metrics,
        };
        tokio::join!(
            self.send_heartbeats(),
            self.report_outages(),
            self.read_nodes(),
            self.number_events(),
            controller.run()
        );
        Ok(())
    }

    /// Call it once [`Self::run`] has been dropped. Nodes then no longer wait for its reports.
    pub async fn announce_stop(&self) {
        if self.nodes.are_known() {
            let _ = self.heartbeat(true).await;
        }
    }

    pub fn is_database_up(&self) -> bool {
        self.is_database_up.load(SeqCst)
    }

    /// The id of the node that has a sandbox, a checkpoint or a volume. While PostgreSQL is down, the
    /// nodes are asked, so that running sandboxes can still be reached.
    pub async fn owner_of(&self, id: &str) -> Result<Option<String>> {
        if let Some(node) = self.owners.get(id) {
            return Ok(Some(node.to_string()));
        }
        let ask_nodes =
            async || self.peers.find_holder(self.nodes.all().iter(), id, ASK_TIMEOUT).await;
        let mut owner = if self.is_database_up() { None } else { ask_nodes().await };
        if owner.is_none() {
            owner = match self.store.owner(id).await {
                Ok(row) => row.map(|it| it.node),
                Err(error) => Some(ask_nodes().await.ok_or(error)?),
            };
        }
        owner.iter().for_each(|node| self.note_owner(id, node));
        Ok(owner)
    }

    pub fn note_owner(&self, id: &str, node: &str) {
        self.owners.insert(id.into(), node.into());
    }

    pub fn forget_owner(&self, id: &str) {
        self.owners.remove(id);
    }

    /// Reads the nodes now, and does not wait for the next round.
    pub async fn refresh_nodes(&self) -> Result<Vec<NodeRow>> {
        self.store.nodes().await.inspect(|all| self.nodes.update(all.clone()))
    }

    /// In the OpenMetrics text format.
    pub fn encode_metrics(&self) -> String {
        self.metrics.encode(&self.nodes.all(), self.is_database_up(), self.store.failures())
    }

    async fn heartbeat(&self, has_stopped: bool) -> Result<()> {
        let (sent_at, is_steady) = (Instant::now(), self.is_steady.swap(true, SeqCst));
        let outcome = self
            .own_store
            .control_heartbeat(&self.id, (is_steady, self.max_gap()), has_stopped)
            .await;
        match outcome {
            Ok(()) => *self.heard_at.lock() = sent_at,
            Err(_) => self.is_steady.store(false, SeqCst),
        }
        outcome
    }

    fn max_gap(&self) -> Duration {
        self.lease / 4
    }

    async fn send_heartbeats(&self) {
        loop {
            let outcome = self.heartbeat(false).await;
            match (self.is_database_up.swap(outcome.is_ok(), SeqCst), outcome) {
                (true, Err(error)) => tracing::warn!("{error}"),
                (false, Ok(())) => tracing::info!("PostgreSQL is available"),
                _ => {}
            }
            sleep(heartbeat_period(self.lease)).await;
        }
    }

    /// Lets the nodes keep their VMs running. No report can be taken back, so none may be sent unless
    /// the next heartbeat will say so.
    async fn report_outages(&self) {
        loop {
            if self.heard_at.lock().elapsed() > self.max_gap() {
                self.is_steady.store(false, SeqCst);
                for node in self.nodes.all().into_iter().filter(|it| it.state != NodeState::Lost) {
                    let (peers, call, limit) = (
                        self.peers.clone(),
                        Call::Outage { control: self.id.clone() },
                        self.max_gap(),
                    );
                    tokio::spawn(async move { peers.call::<()>(&node, &call, limit).await });
                }
            }
            sleep(heartbeat_period(self.lease) / 2).await;
        }
    }

    /// Every control does it, so that events do not wait for a new leader.
    async fn number_events(&self) {
        let mut has_failed = false;
        loop {
            let outcome = self.store.number_events().await;
            if let (false, Err(error)) = (has_failed, &outcome) {
                tracing::warn!("new events wait for now: {error}");
            }
            has_failed = outcome.is_err();
            sleep(NUMBERING_PERIOD).await;
        }
    }

    async fn read_nodes(&self) {
        loop {
            if let Ok(all) = self.own_store.nodes().await {
                self.nodes.update(all);
            }
            sleep(NODES_PERIOD).await;
        }
    }
}

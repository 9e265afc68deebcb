//! Simulated nodes behind a real control, on a real database.

mod model;
mod node;
mod routes;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use kindling_loadgen::Workload;
use kindling_metastore::{Metastore, Record};
use kindling_model::{CreateSandbox, SandboxId};
use kindling_peer::Credential;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::time::sleep;

use self::model::Entry;
pub use self::model::{LABEL, Model};
use self::node::Node;
use super::Control;
use super::database::Database;
use crate::lab::Lab;
use crate::lab::daemon::POLL;

pub const NODE_PREFIX: &str = "simulated-";

/// About as many as a real node writes in one statement.
const SEED_BATCH: usize = 500;
const SEEDERS: usize = 2;

/// A control reads the nodes more often than this.
const CONTROL_LAG: Duration = Duration::from_millis(300);
const SETTLE_TIMEOUT: Duration = Duration::from_secs(120);

pub struct SimulatedFleet {
    pub control: Control,
    pub database: Database,
    /// The sandboxes that it had at its start, oldest first. They are dealt to the nodes in turn.
    pub seeded: Vec<Seeded>,
    pub request: CreateSandbox,
    nodes: Vec<Arc<Node>>,
    shared: Arc<Shared>,
    threads: Option<Runtime>,
}

pub struct Seeded {
    pub id: SandboxId,
    created_at: Timestamp,
}

/// What all nodes of a fleet have in common.
struct Shared {
    model: Arc<Model>,
    authorization: String,
    /// The nodes send heartbeats only while this is set.
    has_turn: AtomicBool,
    writes: AtomicU64,
    heartbeats: AtomicU64,
    event_writes: AtomicU64,
    /// Of the calls that no request waits for. A node repeats those.
    background_failures: AtomicU64,
}

/// Dropping it silences the nodes, so that they do not slow down what is measured next.
pub struct Turn<'a>(&'a Shared);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.has_turn.store(false, Relaxed);
    }
}

impl Seeded {
    pub fn cursor(&self) -> String {
        model::cursor(self.created_at, self.id)
    }
}

impl SimulatedFleet {
    pub async fn start(
        lab: &Lab<'_>,
        database: Database,
        model: Arc<Model>,
        (node_count, records): (usize, usize),
    ) -> Result<Self> {
        (lab.plan.progress)(format!("Starting {node_count} simulated nodes"));
        let control = Control::start(lab.plan.program, database.url()).await?;
        let (store, tls) =
            (Metastore::open(&database.url(), 1)?, Credential::new(&control.fleet_key)?);
        let (has_turn, writes, heartbeats, event_writes, background_failures) = Default::default();
        let authorization = format!("Bearer {}", control.admin_key);
        let shared = Shared {
            model,
            authorization,
            has_turn,
            writes,
            heartbeats,
            event_writes,
            background_failures,
        };
        let (request, seeded, nodes) =
            (Workload::new(control.client.clone()).request(), vec![], vec![]);
        let (shared, threads) = (Arc::new(shared), Runtime::new()?);
        let handle = threads.handle().clone();
        let mut this =
            Self { control, database, seeded, request, nodes, shared, threads: Some(threads) };
        for number in 0..node_count {
            let (id, shared) = (format!("{NODE_PREFIX}{number}"), this.shared.clone());
            let (store, tls) = (store.clone(), tls.server());
            let start = async move {
                let listener = TcpListener::bind("127.0.0.1:0").await?;
                let node = Node::start(id, store, listener.local_addr()?, shared).await?;
                tokio::spawn(routes::serve(node.clone(), listener, tls));
                anyhow::Ok(node)
            };
            this.nodes.push(handle.spawn(start).await??);
        }
        this.seed(lab, records).await?;
        Ok(this)
    }

    /// The nodes write suspended sandboxes, by the statement that stores a create.
    async fn seed(&mut self, lab: &Lab<'_>, count: usize) -> Result<()> {
        let now = kindling_runtime::now();
        let seeded = (1..=count as i64).rev().map(|age| Seeded {
            id: model::new_id(),
            created_at: now - SignedDuration::from_millis(age),
        });
        self.seeded = seeded.collect();
        let step = self.nodes.len();
        for (index, part) in self.seeded.chunks(step * SEED_BATCH).enumerate() {
            (lab.plan.progress)(format!(
                "Writing records, {} of {count}",
                index * step * SEED_BATCH
            ));
            let writes = self.nodes.iter().enumerate().map(|(number, node)| {
                let own = part.iter().skip(number).step_by(step);
                node.seed(own.map(|it| (it.id, Entry::suspended(it.id, it.created_at))))
            });
            stream::iter(writes).buffer_unordered(SEEDERS).try_collect::<()>().await?;
        }
        // Otherwise the server would do both during the measurements.
        self.database.sql.batch_execute("VACUUM ANALYZE").await?;
        self.database.sql.batch_execute("CHECKPOINT").await?;
        ensure!(
            self.count_records().await? == count as u64,
            "the nodes have not written all records"
        );
        Ok(())
    }

    /// Returns once the control has a new report of each node, and a connection to it.
    pub async fn take_turn(&self) -> Result<Turn<'_>> {
        self.shared.has_turn.store(true, Relaxed);
        let turn = Turn(&self.shared);
        self.await_none(
            "SELECT count(*) FROM nodes WHERE state <> 'ready' OR seen_at < now() - interval '2 s'",
        )
        .await?;
        sleep(CONTROL_LAG).await;
        for sandbox in &self.seeded[..self.nodes.len()] {
            self.control.client.sandbox(&sandbox.id.to_string()).await?;
        }
        Ok(turn)
    }

    /// Waits until the nodes have written their last events.
    pub async fn wait_until_quiet(&self) -> Result<()> {
        let began = Instant::now();
        while !self.nodes.iter().all(|node| node.is_idle()) {
            ensure!(began.elapsed() < SETTLE_TIMEOUT, "a simulated node cannot write its events");
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn await_none(&self, count: &str) -> Result<()> {
        let began = Instant::now();
        while self.database.number(count).await? > 0 {
            ensure!(
                began.elapsed() < SETTLE_TIMEOUT,
                "a simulated node is silent; is PostgreSQL's max_connections too low?"
            );
            sleep(4 * POLL).await;
        }
        Ok(())
    }

    /// In random order, the sandboxes that [`Self::take_turn`] does not ask the control for.
    pub fn unasked(&self) -> std::vec::IntoIter<&Seeded> {
        let mut all = Vec::from_iter(&self.seeded[self.nodes.len()..]);
        fastrand::shuffle(&mut all);
        all.into_iter()
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub async fn count_records(&self) -> Result<u64> {
        Ok(self.database.number("SELECT count(*) FROM records").await? as u64)
    }

    /// What a node writes for [`Self::request`].
    pub fn row_of_create(&self, id: SandboxId) -> Record {
        self.shared.model.row("", id, &Entry::running(&self.request))
    }

    /// How many calls of each kind the nodes have made.
    pub fn statement_counts(&self) -> [(&'static str, u64); 3] {
        let Shared { writes, heartbeats, event_writes, .. } = &*self.shared;
        [("writes", writes), ("heartbeats", heartbeats), ("event_writes", event_writes)]
            .map(|(kind, count)| (kind, count.load(Relaxed)))
    }

    pub fn background_failures(&self) -> u64 {
        self.shared.background_failures.load(Relaxed)
    }
}

impl Drop for SimulatedFleet {
    fn drop(&mut self) {
        self.threads.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

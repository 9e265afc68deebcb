//! One simulated node: what it holds, and its calls to PostgreSQL.
//!
//! It makes the calls that `mirror.rs`, `lease.rs` and `upkeep.rs` in `runtime/src/fleet` make, as
//! often and on as many connections of its own. Keep it in step with those.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use kindling_metastore::{Batch, Metastore, NodeUsage, Session};
use kindling_model::{CreateSandbox, LifeEventKind, NodeState, Sandbox, SandboxId};
use kindling_peer::heartbeat_period;
use kindling_runtime::journal::{EventRecord, SandboxRecord};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::Shared;
use super::model::{self, Entry};
use crate::lab::fleet::control::LEASE;

const CONNECTIONS: usize = 4;

/// How often a node looks for a change in its report, and for events to write.
const OFTEN: Duration = Duration::from_millis(100);
const SEED_ATTEMPTS: usize = 5;

pub struct Node {
    pub session: Session,
    pub shared: Arc<Shared>,
    holdings: Mutex<Holdings>,
    /// Held during a write, so that all changes which come meanwhile share the next.
    write_turn: tokio::sync::Mutex<()>,
    report_changed: Notify,
}

#[derive(Default)]
struct Holdings {
    sandboxes: HashMap<SandboxId, Entry>,
    running: usize,
    /// Those that have been created or deleted since the last write.
    unwritten: Vec<SandboxId>,
    /// Each stays until it has been written.
    events: Vec<String>,
}

impl Node {
    pub async fn start(
        id: String,
        store: Metastore,
        address: SocketAddr,
        shared: Arc<Shared>,
    ) -> Result<Arc<Self>> {
        let store = store.with_own_connections(CONNECTIONS);
        let session = store
            .register(&id, &id, &address.to_string(), false)
            .await?
            .context("its id is taken")?;
        let (holdings, write_turn, report_changed) = Default::default();
        let node = Arc::new(Self { session, shared, holdings, write_turn, report_changed });
        let this = node.clone();
        tokio::spawn(async move {
            // Real nodes do not start in the same instant.
            sleep(heartbeat_period(LEASE).mul_f64(fastrand::f64())).await;
            tokio::join!(this.send_heartbeats(), this.watch_report(), this.write_events());
        });
        Ok(node)
    }

    pub async fn seed(&self, sandboxes: impl Iterator<Item = (SandboxId, Entry)>) -> Result<()> {
        sandboxes.for_each(|(id, entry)| self.holdings.lock().add(id, entry));
        for _ in 1..SEED_ATTEMPTS {
            if self.flush().await.is_ok() {
                return Ok(());
            }
        }
        self.flush().await
    }

    pub async fn create(&self, request: &CreateSandbox) -> Result<Sandbox> {
        let (id, entry) = (model::new_id(), Entry::running(request));
        let sandbox = self.shared.model.sandbox(id, &entry);
        self.holdings.lock().add(id, entry);
        self.note_event(LifeEventKind::Created, &sandbox);
        self.flush().await.map(|()| sandbox.describe())
    }

    pub fn find(&self, id: SandboxId) -> Result<SandboxRecord> {
        let holdings = self.holdings.lock();
        let entry = holdings.sandboxes.get(&id).context("the request is at the wrong node")?;
        Ok(self.shared.model.sandbox(id, entry))
    }

    pub async fn delete(&self, id: SandboxId) -> Result<()> {
        self.note_event(LifeEventKind::Deleted, &self.find(id)?);
        self.holdings.lock().remove(id);
        self.flush().await
    }

    pub fn is_idle(&self) -> bool {
        self.holdings.lock().events.is_empty()
    }

    fn note_event(&self, kind: LifeEventKind, sandbox: &SandboxRecord) {
        let event = EventRecord::new(kind, sandbox.id, sandbox.tenant.clone());
        let event = EventRecord { state: Some(sandbox.status.state.state()), ..event };
        self.holdings.lock().events.push(serde_json::json!(event).to_string());
    }

    /// Returns once PostgreSQL has each change that was made before the call.
    async fn flush(&self) -> Result<()> {
        let _turn = self.write_turn.lock().await;
        let ids = std::mem::take(&mut self.holdings.lock().unwritten);
        if ids.is_empty() {
            return Ok(());
        }
        self.shared.writes.fetch_add(1, Relaxed);
        let outcome = self.session.write(&self.batch(&ids)).await;
        Ok(outcome.inspect_err(|_| self.holdings.lock().unwritten.extend(ids))?)
    }

    fn batch(&self, ids: &[SandboxId]) -> Batch {
        let (holdings, model) = (self.holdings.lock(), &self.shared.model);
        let (tenant, usage) = model.usage(holdings.sandboxes.len(), holdings.running);
        let usage = vec![NodeUsage { tenant, written: self.session.next_write(), usage }];
        let mut batch = Batch { usage, ..Batch::default() };
        for id in ids {
            match holdings.sandboxes.get(id) {
                Some(entry) => batch.records.push(model.row(&self.session.node, *id, entry)),
                None => batch.deleted.push((id.to_string(), 1)),
            }
        }
        batch
    }

    async fn send_heartbeats(&self) {
        let (period, mut read_at, mut controls) =
            (heartbeat_period(LEASE), None::<Instant>, vec![]);
        loop {
            if self.shared.has_turn.load(Relaxed) {
                let is_due = read_at.is_none_or(|it| it.elapsed() >= period);
                let report = self.shared.model.report(self.holdings.lock().running);
                let answer =
                    self.session.heartbeat(NodeState::Ready, &report, &controls, LEASE).await;
                self.shared.heartbeats.fetch_add(1, Relaxed);
                if let Some(answer) = self.count_failure(answer) {
                    controls = answer.controls;
                    if is_due {
                        read_at = Some(Instant::now());
                        self.count_failure(self.session.nodes().await);
                    }
                }
            }
            let _ = timeout(period, self.report_changed.notified()).await;
        }
    }

    async fn watch_report(&self) {
        let mut reported = 0;
        loop {
            let running = self.holdings.lock().running;
            if std::mem::replace(&mut reported, running) != running {
                self.report_changed.notify_one();
            }
            sleep(OFTEN).await;
        }
    }

    async fn write_events(&self) {
        loop {
            let events = self.holdings.lock().events.clone();
            if !events.is_empty() && self.count_failure(self.flush().await).is_some() {
                self.shared.event_writes.fetch_add(1, Relaxed);
                if self.count_failure(self.session.store.add_events(&events).await).is_some() {
                    self.holdings.lock().events.drain(..events.len());
                }
            }
            sleep(OFTEN).await;
        }
    }

    fn count_failure<T, E>(&self, outcome: Result<T, E>) -> Option<T> {
        self.shared.background_failures.fetch_add(outcome.is_err().into(), Relaxed);
        outcome.ok()
    }
}

impl Holdings {
    fn add(&mut self, id: SandboxId, entry: Entry) {
        self.running += usize::from(entry.is_running);
        self.sandboxes.insert(id, entry);
        self.unwritten.push(id);
    }

    fn remove(&mut self, id: SandboxId) {
        if let Some(entry) = self.sandboxes.remove(&id) {
            self.running -= usize::from(entry.is_running);
            self.unwritten.push(id);
        }
    }
}

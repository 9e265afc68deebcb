//! One simulated node: what it holds, and its calls to PostgreSQL.
//!
//! Its heartbeats are a real node's. It writes as `mirror.rs` and `logs.rs` in `runtime/src/fleet` do,
//! as often and on as many connections of its own. Keep it in step with those.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use kindling_metastore::{Batch, Metastore, NodeUsage, Session};
use kindling_model::{CreateSandbox, LifeEventKind, NodeState, Sandbox, SandboxId};
use kindling_peer::heartbeat_period;
use kindling_runtime::fleet::{EVENTS_PERIOD, Lease, REPORT_PERIOD};
use kindling_runtime::journal::{EventRecord, SandboxRecord};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::Shared;
use super::model::{self, Entry};
use crate::lab::fleet::control::LEASE;

const CONNECTIONS: usize = 4;
const SEED_ATTEMPTS: usize = 5;

pub struct Node {
    pub session: Arc<Session>,
    pub shared: Arc<Shared>,
    holdings: Mutex<Holdings>,
    /// Held during a write, so that all changes which come meanwhile share the next.
    write_turn: tokio::sync::Mutex<()>,
    lease: Lease,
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
        let (session, (holdings, write_turn)) = (Arc::new(session), Default::default());
        let lease = Lease::new(session.clone(), LEASE);
        let node = Arc::new(Self { session, shared, holdings, write_turn, lease });
        let this = node.clone();
        tokio::spawn(async move {
            // Real nodes do not start in the same instant.
            sleep(heartbeat_period(LEASE).mul_f64(fastrand::f64())).await;
            this.report();
            this.count_failure(this.lease.set_state(NodeState::Ready).await);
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
        loop {
            if self.shared.has_turn.load(Relaxed) {
                self.count_failure(self.lease.send_heartbeat().await);
                self.shared.heartbeats.fetch_add(1, Relaxed);
            }
            self.lease.await_next_heartbeat().await;
        }
    }

    async fn watch_report(&self) {
        loop {
            self.report();
            sleep(REPORT_PERIOD).await;
        }
    }

    fn report(&self) {
        self.lease.set_report(self.shared.model.report(self.holdings.lock().running));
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
            sleep(EVENTS_PERIOD).await;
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

//! Copies this node's events and audit records to PostgreSQL, and reads the whole fleet's from there.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use kindling_gateway::{AuditFilter, Gateway};
use kindling_metastore::{AuditRow, Session};
use kindling_model::{AuditDetails, List};
use kindling_peer::Peers;
use kindling_peer::protocol::Call;
use tokio::sync::Mutex;

use super::lease::Lease;
use super::mirror::Mirror;
use crate::error::Result;
use crate::events::{Events, Feed, MAX_KEPT, Subscription};
use crate::journal::Journal;
use crate::tenants::Caller;

const AUDIT_BATCH: usize = 1000;

/// A query reads no more batches than this for one page.
const MAX_SCANS: usize = 10;
const STORE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Logs {
    pub(super) session: Arc<Session>,
    pub(super) lease: Arc<Lease>,
    pub(super) peers: Peers,
    pub(super) mirror: Arc<Mirror>,
    pub(super) own_events: Arc<Events>,
    pub(super) gateway: Arc<Gateway>,
    /// The fleet's events. It is kept up to date only while it has subscribers.
    pub(crate) feed: Arc<Feed>,
    /// The id of the last event that has been read.
    pub(super) feed_position: Mutex<u64>,
    /// This node's revision of the last audit record that PostgreSQL has, if that is known.
    pub(super) audit_position: Mutex<Option<i64>>,
}

impl Logs {
    pub async fn subscribe(
        &self,
        caller: Caller,
        sandbox: Option<String>,
        after: Option<u64>,
    ) -> Result<Subscription> {
        self.lease.check_database().await?;
        // Otherwise events from before the call would come as new ones.
        if after.is_none() {
            tokio::join!(self.store_events(), self.tell_others(&Call::StoreEvents, STORE_TIMEOUT))
                .0?;
            self.session.store.number_events().await?;
        }
        self.read_events().await?;
        Ok(self.feed.subscribe(caller, sandbox, after))
    }

    pub(super) async fn follow_events(&self) -> Result<()> {
        if Arc::strong_count(&self.feed) > 1 { self.read_events().await } else { Ok(()) }
    }

    pub(crate) async fn tell_others(&self, call: &Call, timeout: Duration) {
        let nodes = self.session.store.nodes().await.unwrap_or_default();
        self.peers
            .tell_all(nodes.iter().filter(|it| it.id != self.session.node), call, timeout)
            .await;
    }

    async fn read_events(&self) -> Result<()> {
        let mut position = self.feed_position.lock().await;
        for (id, json) in self.session.store.events_after(*position, MAX_KEPT).await? {
            // What is no event, or one that only a later release knows, leaves a gap.
            match serde_json::from_str(&json) {
                Ok(event) => self.feed.add(Some(id), event),
                Err(_) => self.feed.add_gap(id),
            }
            *position = id;
        }
        Ok(())
    }

    pub async fn store_events(&self) -> Result<()> {
        if self.own_events.save() {
            <dyn Journal>::await_submitted(&*self.mirror).await?;
        }
        self.mirror.store_events().await
    }

    pub async fn store_audit(&self) -> Result<()> {
        let mut position = self.audit_position.lock().await;
        loop {
            let from = match position.take() {
                Some(from) => from,
                None => self.session.audit_position().await?,
            };
            let records = self.gateway.audit().following(from, AUDIT_BATCH).await?;
            let row = |(_, id, it): &(_, i64, AuditDetails)| AuditRow {
                tenant: it.record.tenant.clone(),
                sandbox: it.record.sandbox.clone(),
                origin: format!("{} {id} {}", self.session.node, it.record.time),
                json: serde_json::json!(it).to_string(),
            };
            let (to, rows) = (
                records.last().map_or(from, |it| it.0),
                records.iter().map(row).collect::<Vec<_>>(),
            );
            let is_stored = rows.is_empty() || self.session.add_audit((from, to), &rows).await?;
            *position = is_stored.then_some(to);
            if is_stored && rows.len() < AUDIT_BATCH {
                return Ok(());
            }
        }
    }

    /// Has each node that answers store its audit records.
    pub(crate) async fn store_all_audit(&self) {
        let own = tokio::time::timeout(STORE_TIMEOUT, self.store_audit());
        let _ = tokio::join!(own, self.tell_others(&Call::StoreAudit, STORE_TIMEOUT));
    }

    /// The first page has each decision that a node which answers has made before the call.
    pub(crate) async fn audit(&self, filter: AuditFilter) -> Result<List<AuditDetails>> {
        self.lease.check_database().await?;
        if filter.cursor.is_none() {
            self.store_all_audit().await;
        }
        let (mut data, mut last) = (Vec::new(), filter.cursor.unwrap_or(i64::MAX));
        for _ in 0..MAX_SCANS {
            let of = (filter.tenant.as_deref(), filter.sandbox.as_deref());
            let rows = self.session.store.audit(of, last, AUDIT_BATCH).await?;
            for (id, json) in &rows {
                if data.len() == filter.limit {
                    return Ok(List { data, next_cursor: Some(last.to_string()) });
                }
                let found: AuditDetails =
                    serde_json::from_str(json).context("an audit record is damaged")?;
                data.extend(filter.passes(&found.record).then_some(found));
                last = *id;
            }
            if rows.len() < AUDIT_BATCH {
                return Ok(data.into());
            }
        }
        Ok(List { data, next_cursor: Some(last.to_string()) })
    }
}

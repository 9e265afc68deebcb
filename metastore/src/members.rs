//! The controls and nodes, and their heartbeats. All times are PostgreSQL's.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use kindling_model::{Node, NodeState};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Json;

use crate::connections::{NO_SYNC, PLAN_ONCE, WRITE_OPTIONS};
use crate::{Error, Metastore, Result};

/// A node keeps its VMs running through an outage of PostgreSQL for at most this long.
pub const MAX_OUTAGE: Duration = Duration::from_secs(3600);

/// What a node says of itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub version: String,
    /// Nodes with the same platform can load each other's snapshots.
    pub platform: String,
    pub sandboxes: usize,
    pub max_sandboxes: usize,
    /// What its sandboxes have reserved.
    pub memory_mib: u64,
    pub max_memory_mib: u64,
    pub store_free_mib: u64,
    /// Warm VMs, by the name of the template without its tenant.
    pub ready: BTreeMap<String, usize>,
    /// Whether it refuses new VMs, whatever room it has.
    pub is_closed: bool,
    pub bucket_failures: u64,
}

#[derive(Clone, Debug)]
pub struct NodeRow {
    pub id: String,
    pub address: String,
    pub state: NodeState,
    pub seen_at: SystemTime,
    pub silent_for: Duration,
    pub report: Report,
}

impl NodeRow {
    pub fn describe(&self) -> Node {
        let report = &self.report;
        Node {
            id: self.id.clone(),
            state: self.state,
            address: self.address.clone(),
            version: report.version.clone(),
            platform: report.platform.clone(),
            sandboxes: report.sandboxes,
            max_sandboxes: report.max_sandboxes,
            memory_mib: report.memory_mib,
            max_memory_mib: report.max_memory_mib,
            store_free_mib: report.store_free_mib,
            ready_vms: report.ready.values().sum(),
            seen_at: jiff::Timestamp::try_from(self.seen_at).unwrap_or_default(),
        }
    }
}

/// One run of one node.
pub struct Session {
    pub store: Metastore,
    pub node: String,
    pub(crate) number: i64,
    next_write: AtomicI64,
    /// Whether the host had yet to bring in its data when this session began.
    pub is_joining: bool,
    heartbeats: Metastore,
    pub(crate) writes: Metastore,
}

/// The answer to a node's heartbeat.
pub struct Heartbeat {
    pub is_draining: bool,
    /// The controls that are running.
    pub controls: Vec<String>,
    /// That of the latest change to the settings.
    pub revision: i64,
    pub has_pending_records: bool,
    /// It changes when a node comes, goes, or changes its state or address.
    pub membership: i64,
}

impl Metastore {
    /// Sorted by id. A lost node has no ready VMs.
    pub async fn nodes(&self) -> Result<Vec<NodeRow>> {
        let sql = "SELECT id, address, seen_at, now(),
            CASE WHEN state = 'lost' THEN report - 'ready' ELSE report END,
            to_jsonb(CASE WHEN state = 'ready' AND is_draining THEN 'draining' ELSE state END)
            FROM nodes ORDER BY id COLLATE \"C\"";
        let read = |row: &tokio_postgres::Row| NodeRow {
            id: row.get(0),
            address: row.get(1),
            seen_at: row.get(2),
            silent_for: row.get::<_, SystemTime>(3).duration_since(row.get(2)).unwrap_or_default(),
            report: row.try_get(4).map(|Json(report)| report).unwrap_or_default(),
            state: row.try_get(5).map_or(NodeState::Starting, |Json(state)| state),
        };
        Ok(self.query(sql, &[]).await?.iter().map(read).collect())
    }

    /// See [`Heartbeat::membership`].
    pub async fn membership(&self) -> Result<i64> {
        Ok(self.query("SELECT revision FROM membership", &[]).await?[0].get(0))
    }

    /// Returns false if there is no such node.
    pub async fn set_draining(&self, node: &str, is_draining: bool) -> Result<bool> {
        let sql = "UPDATE nodes SET is_draining = $2 WHERE id = $1 RETURNING 1";
        Ok(!self.query(sql, &[&node, &is_draining]).await?.is_empty())
    }

    /// Ends the node's earlier session. `None` if a host with another `state_id` has this id, and is
    /// not lost.
    pub async fn register(
        &self,
        node: &str,
        state_id: &str,
        address: &str,
        is_joining: bool,
    ) -> Result<Option<Session>> {
        let sql = "INSERT INTO nodes (id, state_id, address, is_joining, session, state, seen_at)
            VALUES ($1, $2, $3, $4, 1, 'starting', now())
            ON CONFLICT (id) DO UPDATE SET
                state_id = $2, address = $3, session = nodes.session + 1, state = 'starting',
                seen_at = now(), witnesses = '{}',
                is_joining = $4 AND (nodes.is_joining OR nodes.state_id <> $2),
                audit_position = CASE WHEN nodes.state_id = $2 THEN nodes.audit_position ELSE 0 END
            WHERE nodes.state_id = $2 OR nodes.state = 'lost'
            RETURNING session, is_joining";
        let rows = self.query(sql, &[&node, &state_id, &address, &is_joining]).await?;
        Ok(rows.first().map(|row| (row.get::<_, i64>(0), row.get(1))).map(
            |(number, is_joining)| Session {
                is_joining,
                writes: self.with_own_connection(WRITE_OPTIONS),
                store: self.clone(),
                node: node.into(),
                next_write: (number << 40).into(),
                heartbeats: self.with_own_connection(PLAN_ONCE),
                number,
            },
        ))
    }

    /// `is_steady` is false if the control has reported an outage since its last heartbeat, or has
    /// just started. A gap of over `max_gap` counts as an outage too.
    pub async fn control_heartbeat(
        &self,
        control: &str,
        (is_steady, max_gap): (bool, Duration),
        has_stopped: bool,
    ) -> Result<()> {
        let sql = format!(
            "INSERT INTO controls SELECT $1, now(), now(), $4 FROM {NO_SYNC}
            ON CONFLICT (id) DO UPDATE SET seen_at = now(), has_stopped = $4, steady_since = CASE
                WHEN $2 AND now() < controls.seen_at + make_interval(secs => $3)
                THEN controls.steady_since ELSE now() END"
        );
        self.query(&sql, &[&control, &is_steady, &max_gap.as_secs_f64(), &has_stopped])
            .await
            .map(drop)
    }
}

impl Session {
    /// `witnesses` are the controls that the last answer named.
    pub async fn heartbeat(
        &self,
        state: NodeState,
        report: &Report,
        witnesses: &[String],
        lease: Duration,
    ) -> Result<Heartbeat> {
        let sql = format!(
            "UPDATE nodes SET seen_at = now(), state = $3::jsonb #>> '{{}}', report = $4,
                witnesses = $5, lease_s = $6
            FROM {NO_SYNC} WHERE id = $1 AND session = $2
            RETURNING is_draining,
                ARRAY(SELECT id FROM controls
                    WHERE NOT has_stopped AND now() < seen_at + make_interval(secs => $6)),
                (SELECT revision FROM fleet),
                EXISTS (SELECT FROM records WHERE node = $1 AND is_pending),
                (SELECT revision FROM membership)"
        );
        let (state, report, lease) = (Json(state), Json(report), lease.as_secs_f64());
        let values: [&(dyn tokio_postgres::types::ToSql + Sync); 6] =
            [&self.node, &self.number, &state, &report, &witnesses, &lease];
        let rows = self.heartbeats.query(&sql, &values).await?;
        let row = rows.first().ok_or(Error::SessionEnded)?;
        Ok(Heartbeat {
            is_draining: row.get(0),
            controls: row.get(1),
            revision: row.get(2),
            has_pending_records: row.get(3),
            membership: row.get(4),
        })
    }

    /// From now on the node's records go to others if it is lost.
    pub async fn end_join(&self) -> Result<()> {
        let sql = "UPDATE nodes SET is_joining = false WHERE id = $1 AND session = $2 RETURNING 1";
        self.store
            .query(sql, &[&self.node, &self.number])
            .await?
            .first()
            .map(drop)
            .ok_or(Error::SessionEnded)
    }

    /// Like [`Metastore::nodes`], and it waits behind no other call.
    pub async fn nodes(&self) -> Result<Vec<NodeRow>> {
        self.heartbeats.nodes().await
    }

    /// Higher than each that this node has had, in any session.
    pub fn next_write(&self) -> i64 {
        self.next_write.fetch_add(1, SeqCst)
    }
}

//! A node's writes to `records`. Each is one statement, which takes effect only while the session
//! lasts, only if no later write has come first, and only on records whose epoch is the node's.

use std::sync::LazyLock;

use serde_json::json;
use tokio_postgres::types::Json;

use crate::{Error, NodeUsage, Record, Reply, Result, Session};

/// It takes the node, its session and the write's number.
const GUARD: &str = "guard AS (
    UPDATE nodes SET last_write = $3 WHERE id = $1 AND session = $2 AND last_write < $3 RETURNING 1
)";

// The statements compare `node || ''`, so that the planner looks records up by id, and not by node.
const COLUMNS: &str =
    "id, kind, tenant, node, epoch, is_pending, unit, cursor, name, state, labels,
    platform, sandboxes, disk_mib, manifests, body";

/// The statement of [`Session::write`]. The benchmark lab gives it to pgbench.
pub static WRITE_STATEMENT: LazyLock<String> = LazyLock::new(|| {
    format!(
        "WITH {GUARD},
        written AS (
            INSERT INTO records ({COLUMNS})
            SELECT {COLUMNS} FROM json_populate_recordset(NULL::records, $4), guard
            ON CONFLICT (id) DO UPDATE SET
                is_pending = false, unit = excluded.unit, state = excluded.state,
                labels = excluded.labels, platform = excluded.platform,
                sandboxes = excluded.sandboxes, disk_mib = excluded.disk_mib,
                manifests = excluded.manifests, body = excluded.body
            WHERE records.node = $1 AND records.epoch = excluded.epoch
        ), deleted AS (
            DELETE FROM records WHERE id = ANY($5) AND EXISTS (SELECT FROM guard)
                AND node || '' = $1 AND epoch = ($6::bigint[])[array_position($5, id)]
        ), used AS (
            INSERT INTO usage SELECT tenant, $1, written, sandboxes, memory_mib, disk_mib
            FROM json_populate_recordset(NULL::usage, $7), guard {}
        ), replied AS (
            INSERT INTO replies SELECT tenant, key_sha256, request_sha256, $1, reply
            FROM json_populate_recordset(NULL::replies, $8), guard WHERE reply IS NOT NULL
            ON CONFLICT (tenant, key_sha256) DO UPDATE SET reply = excluded.reply
            WHERE replies.node = $1
        )
        SELECT FROM guard",
        crate::usage::KEEP_NEWER
    )
});

/// All of it is committed, or none.
#[derive(Default)]
pub struct Batch {
    /// New or changed. A pending one stops being so.
    pub records: Vec<Record>,
    /// Ids, each with its epoch.
    pub deleted: Vec<(String, i64)>,
    pub usage: Vec<NodeUsage>,
    /// One that has no reply is deleted.
    pub replies: Vec<Reply>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.records.len() + self.deleted.len() + self.usage.len() + self.replies.len() == 0
    }
}

impl Session {
    /// Only one of this and [`Self::hand_over`] may be under way at a time.
    pub async fn write(&self, Batch { records, deleted, usage, replies }: &Batch) -> Result<()> {
        let (ids, epochs): (Vec<_>, Vec<_>) =
            deleted.iter().map(|(id, epoch)| (id, *epoch)).unzip();
        let (write, records, usage) = (self.next_write(), Json(records), json!(usage));
        let values: [&(dyn tokio_postgres::types::ToSql + Sync); 8] =
            [&self.node, &self.number, &write, &records, &ids, &epochs, &usage, &Json(replies)];
        self.writes.query(&WRITE_STATEMENT, &values).await?.first().ok_or(Error::SessionEnded)?;
        for reply in replies.iter().filter(|it| it.reply.is_none()) {
            self.forget_reply(reply).await?;
        }
        Ok(())
    }

    /// Adds a record, as pending. Returns false if its tenant has another of that name.
    pub async fn reserve_name(&self, record: &Record) -> Result<bool> {
        let sql = format!(
            "INSERT INTO records ({COLUMNS})
            SELECT {COLUMNS} FROM json_populate_record(NULL::records, $3)
            WHERE EXISTS (SELECT FROM nodes WHERE id = $1 AND session = $2 FOR SHARE)
            ON CONFLICT DO NOTHING RETURNING 1"
        );
        let pending = Json(Record { is_pending: true, ..record.clone() });
        Ok(!self.store.query(&sql, &[&self.node, &self.number, &pending]).await?.is_empty())
    }

    /// Gives records to another node. After an error it must be repeated until it succeeds, since
    /// only then is it known who has them. `records` are ids, each with its epoch.
    pub async fn hand_over(&self, records: &[(String, i64)], to: &str) -> Result<()> {
        let sql = format!(
            "WITH {GUARD}, moved AS (
                UPDATE records SET node = $6, epoch = epoch + 1, is_pending = true
                WHERE id = ANY($4) AND EXISTS (SELECT FROM guard)
                    AND node || '' = $1 AND epoch = ($5::bigint[])[array_position($4, id)]
            )
            SELECT FROM guard"
        );
        let (ids, epochs): (Vec<_>, Vec<_>) =
            records.iter().map(|(id, epoch)| (id, *epoch)).unzip();
        let write = self.next_write();
        let rows =
            self.store.query(&sql, &[&self.node, &self.number, &write, &ids, &epochs, &to]).await?;
        rows.first().map(drop).ok_or(Error::SessionEnded)
    }

    /// Marks records of this node as yet to be taken over, for a node that has lost its own copies.
    pub async fn mark_pending(&self, ids: &[String]) -> Result<()> {
        let sql = "UPDATE records SET is_pending = true WHERE node = $1 AND id = ANY($2)";
        self.store.query(sql, &[&self.node, &ids]).await.map(drop)
    }
}

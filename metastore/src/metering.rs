//! What the fleet's sandboxes have used, and their logs. A node may send a row any number of times.

use crate::connections::{LONG_TIMEOUT, Metastore, Result};

/// A period in which a sandbox's state and labels did not change.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Segment {
    pub sandbox: String,
    pub from_us: i64,
    pub to_us: i64,
    pub tenant: String,
    /// As JSON.
    pub metadata: String,
    pub is_running: bool,
    /// The sizes that it had for the whole period. They are 0 while it has no VM, or no disk.
    pub memory_mib: i64,
    pub disk_mib: i64,
    pub cpu_ms: i64,
    pub egress_bytes: i64,
}

/// Asks for segments that overlap a range, in the order of their sandboxes and their times.
#[derive(Clone)]
pub struct SegmentQuery {
    pub from_us: i64,
    pub to_us: i64,
    pub tenant: Option<String>,
    /// The `sandbox` and the `from_us` of the last segment that has been read.
    pub after: (String, i64),
    pub limit: i64,
}

/// One lifecycle event, or some lines of a console.
#[derive(Clone, Debug, PartialEq)]
pub struct LogRow {
    pub sandbox: String,
    pub at_us: i64,
    pub id: i64,
    pub tenant: String,
    pub is_console: bool,
    pub text: String,
}

/// Usage is kept after its tenant is deleted, under the name and this suffix, which no name can have.
pub const DELETED_SUFFIX: &str = " (deleted)";

/// Deletes the logs from before `$1`, and each tenant's oldest beyond `$2` bytes. SQLite runs it too.
pub const PRUNE_LOGS: &str = "DELETE FROM logs WHERE (sandbox, at_us, id) IN (
    SELECT sandbox, at_us, id FROM (
        SELECT sandbox, at_us, id,
            sum(octet_length(text) + 100) OVER (PARTITION BY tenant ORDER BY at_us DESC) AS bytes
        FROM logs
    ) sums WHERE at_us < $1 OR bytes > $2
)";

/// One array for each of the fields, which `unnest` turns back into rows.
macro_rules! columns {
    ($rows:ident: $($field:ident),*) => {
        &[$(&$rows.iter().map(|it| &it.$field).collect::<Vec<_>>()),*]
    };
}

impl Metastore {
    pub async fn put_segments(&self, rows: &[Segment]) -> Result<()> {
        let sql = "INSERT INTO segments SELECT * FROM unnest(
                $1::text[], $2::bigint[], $3::bigint[], $4::text[], $5::text[], $6::boolean[],
                $7::bigint[], $8::bigint[], $9::bigint[], $10::bigint[]
            )
            ON CONFLICT (sandbox, from_us) DO UPDATE
            SET to_us = excluded.to_us, cpu_ms = excluded.cpu_ms, egress_bytes = excluded.egress_bytes
            WHERE segments.to_us < excluded.to_us";
        self.query(sql, columns!(rows: sandbox, from_us, to_us, tenant, metadata, is_running, memory_mib, disk_mib, cpu_ms, egress_bytes)).await.map(drop)
    }

    pub async fn segments(&self, query: &SegmentQuery) -> Result<Vec<Segment>> {
        let SegmentQuery { from_us, to_us, tenant, after, limit } = query;
        let of_tenant = if tenant.is_some() { "tenant = $6" } else { "$6::text IS NULL" };
        let sql = format!(
            "SELECT * FROM segments WHERE to_us > $1 AND from_us < $2 AND (sandbox, from_us) > ($3, $4)
            AND {of_tenant} ORDER BY sandbox, from_us LIMIT $5"
        );
        let rows = self
            .query_within(LONG_TIMEOUT, &sql, &[from_us, to_us, &after.0, &after.1, limit, tenant])
            .await?;
        let read = |row: &tokio_postgres::Row| Segment {
            sandbox: row.get("sandbox"),
            from_us: row.get("from_us"),
            to_us: row.get("to_us"),
            tenant: row.get("tenant"),
            metadata: row.get("metadata"),
            is_running: row.get("is_running"),
            memory_mib: row.get("memory_mib"),
            disk_mib: row.get("disk_mib"),
            cpu_ms: row.get("cpu_ms"),
            egress_bytes: row.get("egress_bytes"),
        };
        Ok(rows.iter().map(read).collect())
    }

    pub async fn add_logs(&self, rows: &[LogRow]) -> Result<()> {
        let sql = "INSERT INTO logs SELECT * FROM unnest(
                $1::text[], $2::bigint[], $3::bigint[], $4::text[], $5::boolean[], $6::text[]
            ) ON CONFLICT DO NOTHING";
        self.query(sql, columns!(rows: sandbox, at_us, id, tenant, is_console, text))
            .await
            .map(drop)
    }

    /// Newest first.
    pub async fn logs(&self, sandbox: &str, limit: i64) -> Result<Vec<LogRow>> {
        let sql = "SELECT * FROM logs WHERE sandbox = $1 ORDER BY at_us DESC LIMIT $2";
        let read = |row: &tokio_postgres::Row| LogRow {
            sandbox: row.get("sandbox"),
            at_us: row.get("at_us"),
            id: row.get("id"),
            tenant: row.get("tenant"),
            is_console: row.get("is_console"),
            text: row.get("text"),
        };
        Ok(self.query(sql, &[&sandbox, &limit]).await?.iter().map(read).collect())
    }

    pub async fn prune_metering(
        &self,
        usage_before_us: i64,
        (logs_before_us, log_bytes): (i64, i64),
    ) -> Result<()> {
        self.query_within(
            LONG_TIMEOUT,
            "DELETE FROM segments WHERE to_us < $1",
            &[&usage_before_us],
        )
        .await?;
        self.query_within(LONG_TIMEOUT, PRUNE_LOGS, &[&logs_before_us, &log_bytes]).await.map(drop)
    }
}

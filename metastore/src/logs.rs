//! The fleet's lifecycle events and audit records.

use tokio_postgres::types::ToSql;

use crate::connections::{Lock, query};
use crate::{Error, Metastore, Result, Session};

/// Stands in the place of events that are lost.
pub const EVENT_GAP: &str = "gap";

/// A statement takes no more batches once it has this many events.
const MAX_NUMBERED: i64 = 10_000;

pub struct AuditRow {
    pub tenant: String,
    pub sandbox: String,
    pub json: String,
    /// A row replaces an earlier one with the same origin.
    pub origin: String,
}

impl Metastore {
    /// Readers get them after the next [`Self::number_events`].
    pub async fn add_events(&self, events: &[String]) -> Result<()> {
        self.query("INSERT INTO new_events (bodies) VALUES ($1)", &[&events]).await.map(drop)
    }

    /// Gives the new events consecutive ids, which are committed in their order.
    pub async fn number_events(&self) -> Result<()> {
        if self.query("SELECT FROM new_events LIMIT 1", &[]).await?.is_empty() {
            return Ok(());
        }
        self.in_time(async {
            let db = self.lock(&Lock::Events.exclusive(0)).await?;
            // The first id is 2, which is where a node's empty feed stands.
            let sql = "WITH taken AS (
                    DELETE FROM new_events WHERE batch IN (
                        SELECT batch FROM (
                            SELECT batch,
                                sum(cardinality(bodies)) OVER (ORDER BY batch) - cardinality(bodies)
                            FROM new_events ORDER BY batch LIMIT $1
                        ) oldest (batch, earlier) WHERE earlier < $1
                    ) RETURNING *
                )
                INSERT INTO events SELECT
                    (SELECT coalesce(max(id), 1) FROM events)
                        + row_number() OVER (ORDER BY batch, place),
                    body
                FROM taken, unnest(bodies) WITH ORDINALITY AS new (body, place)";
            query(&db, sql, &[&MAX_NUMBERED]).await?;
            db.commit().await
        })
        .await
    }

    /// The newest `most` of those that follow the id `after`, oldest first.
    pub async fn events_after(&self, after: u64, most: usize) -> Result<Vec<(u64, String)>> {
        let sql = "SELECT id, body FROM events WHERE id > $1 ORDER BY id DESC LIMIT $2";
        let rows = self.query(sql, &[&(after as i64), &(most as i64)]).await?;
        Ok(rows.iter().rev().map(|row| (row.get::<_, i64>(0) as u64, row.get(1))).collect())
    }

    /// Up to `most` records before the id `before`, newest first, each with its id.
    pub async fn audit(
        &self,
        (tenant, sandbox): (Option<&str>, Option<&str>),
        before: i64,
        most: usize,
    ) -> Result<Vec<(i64, String)>> {
        if tenant.into_iter().chain(sandbox).any(|text| text.contains('\0')) {
            return Ok(Vec::new());
        }
        let (mut sql, most) = ("SELECT id, body FROM audit WHERE id < $1".to_owned(), most as i64);
        let mut values: Vec<&(dyn ToSql + Sync)> = vec![&before, &most];
        for (column, value) in [("tenant", &tenant), ("sandbox", &sandbox)] {
            if let Some(value) = value {
                values.push(value);
                sql += &format!(" AND {column} = ${}", values.len());
            }
        }
        let rows = self.query(&(sql + " ORDER BY id DESC LIMIT $2"), &values).await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }
}

impl Session {
    /// The node's own revision of the last audit record that it has added.
    pub async fn audit_position(&self) -> Result<i64> {
        let sql = "SELECT audit_position FROM nodes WHERE id = $1 AND session = $2";
        let rows = self.store.query(sql, &[&self.node, &self.number]).await?;
        Ok(rows.first().ok_or(Error::SessionEnded)?.get(0))
    }

    /// Moves the position, and adds the records only if it was at `from`, so none is added twice.
    pub async fn add_audit(&self, (from, to): (i64, i64), rows: &[AuditRow]) -> Result<bool> {
        let sql = "WITH moved AS (
                UPDATE nodes SET audit_position = $4
                WHERE id = $1 AND session = $2 AND audit_position = $3 RETURNING 1
            ), added AS (
                INSERT INTO audit (tenant, sandbox, body, origin)
                SELECT new.* FROM unnest($5::text[], $6::text[], $7::text[], $8::text[]) new, moved
                ON CONFLICT (origin) DO UPDATE SET body = excluded.body
            )
            SELECT FROM moved";
        let column = |of: fn(&AuditRow) -> &String| rows.iter().map(of).collect::<Vec<_>>();
        let (tenants, sandboxes, bodies) =
            (column(|it| &it.tenant), column(|it| &it.sandbox), column(|it| &it.json));
        let origins = column(|it| &it.origin);
        let values: [&(dyn ToSql + Sync); 8] =
            [&self.node, &self.number, &from, &to, &tenants, &sandboxes, &bodies, &origins];
        Ok(!self.store.query(sql, &values).await?.is_empty())
    }
}

//! What only the leader among the controls does. Each step is conditional, so two that both take
//! themselves for the leader do no harm.

use std::time::Duration;

use crate::connections::{LONG_TIMEOUT, Lock};
use crate::{MAX_OUTAGE, Metastore, Result};

/// How long a node that has stopped in good order may take to come back.
const RESTART_TIME: Duration = Duration::from_secs(300);

/// A node that has stopped with no VM is waited for only as long as any other, though it is not lost.
const IS_ABSENT: &str = "NOT is_joining AND (state = 'lost' OR (
    state = 'restarting' AND report -> 'sandboxes' = '0' AND now() > seen_at + make_interval(secs => lease_s)
))";

/// Each deletes the rows that are no longer needed.
const CLEAN_UPS: [&str; 9] = [
    "DELETE FROM key_uses WHERE key NOT IN (SELECT name FROM settings WHERE kind = 'key')",
    "DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - 100000",
    "DELETE FROM replies WHERE created_at < now() - interval '1 day'",
    "DELETE FROM settings WHERE sealed IS NULL AND changed_at < now() - interval '1 day'",
    "DELETE FROM commits WHERE committed_at < now() - interval '7 days'",
    "DELETE FROM garbage
        WHERE deleted_by < least(now(), (SELECT min(began_at) FROM artifacts WHERE name IS NULL))
            - interval '1 minute'",
    "DELETE FROM controls WHERE seen_at < now() - interval '1 day'",
    "DELETE FROM nodes WHERE state = 'lost' AND seen_at < now() - interval '1 day'
        AND NOT is_joining AND NOT EXISTS (SELECT FROM records WHERE node = nodes.id)",
    "DELETE FROM audit USING (
        SELECT tenant, (
            SELECT id FROM audit WHERE tenant = tenants.tenant ORDER BY id DESC OFFSET 1000000 LIMIT 1
        ) AS last FROM (SELECT DISTINCT tenant FROM usage) tenants
    ) old WHERE audit.tenant = old.tenant AND id <= last",
];

/// A connection of its own, which holds the leader's lock once it has got it.
pub struct Leader(Metastore);

/// Records of a lost node that move together.
pub struct StrandedUnit {
    pub unit: String,
    pub platform: String,
}

impl Leader {
    pub fn new(store: &Metastore) -> Self {
        Self(store.with_own_connections(1))
    }

    /// A leader that does not call this again within `lease` loses its connection, and the lock.
    pub async fn is_elected(&self, lease: Duration) -> Result<bool> {
        let sql = "SELECT set_config('idle_session_timeout', $2, false), CASE WHEN EXISTS (
                SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
            ) THEN true ELSE pg_try_advisory_lock($1, 0) END";
        let rows =
            self.0.query(sql, &[&(Lock::Leader as i32), &lease.as_millis().to_string()]).await?;
        Ok(rows[0].get(1))
    }

    /// Ends the sessions of the nodes that are sure to have paused their VMs, and returns their ids.
    ///
    /// A node that cannot reach PostgreSQL goes on only while all of its witnesses report an outage.
    /// So it has paused once one of them has been steady for a lease in which the node was silent.
    pub async fn declare_lost(&self, own_id: &str, lease: Duration) -> Result<Vec<String>> {
        let sql = "WITH steady AS (
                SELECT id, steady_since AS since,
                    CASE WHEN has_stopped THEN now() ELSE seen_at END AS till
                FROM controls
            )
            UPDATE nodes SET state = 'lost', session = session + 1
            WHERE state <> 'lost'
                AND (state <> 'restarting' OR now() > seen_at + make_interval(secs => $3))
                AND (
                    SELECT bool_or(id = $1) AND (
                        witnesses = '{}' OR bool_or(id = ANY(witnesses))
                        OR now() > seen_at + make_interval(secs => $4 + greatest($2::float8, lease_s))
                    ) FROM steady
                    WHERE till > greatest(since, seen_at) + make_interval(secs => greatest($2, lease_s))
                )
            RETURNING id";
        let [lease, restart, outage] = [lease, RESTART_TIME, MAX_OUTAGE].map(|it| it.as_secs_f64());
        let rows = self.0.query(sql, &[&own_id, &lease, &restart, &outage]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    pub async fn stranded_units(&self, node: &str, most: usize) -> Result<Vec<StrandedUnit>> {
        let sql = "SELECT DISTINCT ON (unit) unit, platform FROM records WHERE node = $1
            ORDER BY unit, kind = 'sandbox' DESC LIMIT $2";
        let rows = self.0.query(sql, &[&node, &(most as i64)]).await?;
        Ok(rows.iter().map(|row| StrandedUnit { unit: row.get(0), platform: row.get(1) }).collect())
    }

    /// The nodes whose records are to go to others.
    pub async fn absent_nodes(&self) -> Result<Vec<String>> {
        let rows = self.0.query(&format!("SELECT id FROM nodes WHERE {IS_ABSENT}"), &[]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    /// Does nothing if `from` has come back. Returns how many records have moved.
    pub async fn reassign(&self, from: &str, units: &[String], to: &[String]) -> Result<usize> {
        let sql = format!(
            "UPDATE records SET node = moves.node, epoch = epoch + 1, is_pending = true
            FROM unnest($2::text[], $3::text[]) AS moves (unit, node)
            WHERE records.unit = moves.unit AND records.node = $1
                AND EXISTS (SELECT FROM nodes WHERE id = $1 AND {IS_ABSENT} FOR SHARE)
            RETURNING 1"
        );
        Ok(self.0.query(&sql, &[&from, &units, &to]).await?.len())
    }

    /// Frees what an absent node holds, once it has no records.
    pub async fn release(&self, node: &str) -> Result<()> {
        let sql = format!(
            "WITH gone AS (
                SELECT id FROM nodes WHERE id = $1 AND {IS_ABSENT}
                    AND NOT EXISTS (SELECT FROM records WHERE node = $1) FOR SHARE
            ), used AS (DELETE FROM usage WHERE node IN (TABLE gone)),
            kept AS (DELETE FROM artifacts WHERE node IN (TABLE gone) RETURNING 1),
            claims AS (DELETE FROM replies WHERE node IN (TABLE gone) AND reply IS NULL)
            UPDATE fleet SET next_collection_at = now() - interval '1 day' WHERE EXISTS (TABLE kept)"
        );
        self.0.query(&sql, &[&node]).await.map(drop)
    }
}

impl Metastore {
    pub async fn delete_old_rows(&self) -> Result<()> {
        for sql in CLEAN_UPS {
            self.query_within(LONG_TIMEOUT, sql, &[]).await?;
        }
        Ok(())
    }
}

//! What the fleet knows of tenants besides their settings: when their keys were used, and their history.

use crate::connections::{LONG_TIMEOUT, Metastore, Result};
use crate::metering::DELETED_SUFFIX;

impl Metastore {
    /// Takes keys' ids, and the Unix times of their last uses on one node.
    pub async fn note_key_uses(&self, uses: Vec<(String, i64)>) -> Result<()> {
        let (keys, times): (Vec<_>, Vec<_>) = uses.into_iter().unzip();
        let sql = "INSERT INTO key_uses SELECT * FROM unnest($1::text[], $2::bigint[]) ORDER BY 1
            ON CONFLICT (key) DO UPDATE SET at_s = greatest(key_uses.at_s, excluded.at_s)";
        self.query(sql, &[&keys, &times]).await.map(drop)
    }

    pub async fn key_uses(&self) -> Result<Vec<(String, i64)>> {
        let rows = self.query("SELECT key, at_s FROM key_uses", &[]).await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// Leaves nothing that a new tenant of the same name could read.
    pub async fn delete_history_of(&self, tenant: &str) -> Result<()> {
        for table in ["audit", "builds", "logs", "replies"] {
            self.query_within(
                LONG_TIMEOUT,
                &format!("DELETE FROM {table} WHERE tenant = $1"),
                &[&tenant],
            )
            .await?;
        }
        let sql =
            "UPDATE events SET body = 'gap' WHERE strpos(body, '\"tenant\":\"' || $1 || '\"') > 0";
        self.query_within(LONG_TIMEOUT, sql, &[&tenant]).await?;
        let sql = "UPDATE segments SET tenant = tenant || $2 WHERE tenant = $1";
        self.query_within(LONG_TIMEOUT, sql, &[&tenant, &DELETED_SUFFIX]).await.map(drop)
    }
}

//! What each tenant uses on each node, so that a quota holds for the whole fleet.

use std::collections::HashMap;

use kindling_model::Usage;
use serde::Serialize;
use tokio_postgres::Row;

use crate::connections::{Lock, query};
use crate::{Error, Result, Session};

pub(crate) const KEEP_NEWER: &str = "ON CONFLICT (tenant, node) DO UPDATE SET
    written = excluded.written, sandboxes = excluded.sandboxes, memory_mib = excluded.memory_mib,
    disk_mib = excluded.disk_mib WHERE usage.written < excluded.written";

/// What the other nodes count, and the records that are between two nodes. It takes the node.
const ELSEWHERE: &str = "SELECT tenant, sum(sandboxes)::bigint, sum(memory_mib)::bigint, sum(disk_mib)::bigint
    FROM (
        SELECT tenant, sandboxes, memory_mib, disk_mib FROM usage WHERE node <> $1
        UNION ALL SELECT tenant COLLATE \"default\", sandboxes, 0, disk_mib FROM records WHERE is_pending
    ) parts";

/// What a tenant uses on this node.
#[derive(Serialize)]
pub struct NodeUsage {
    pub tenant: String,
    /// From [`Session::next_write`], taken together with `usage`.
    pub written: i64,
    #[serde(flatten)]
    pub usage: Usage,
}

impl Session {
    /// By tenant.
    pub async fn usage_elsewhere(&self) -> Result<HashMap<String, Usage>> {
        let rows = self.store.query(&format!("{ELSEWHERE} GROUP BY 1"), &[&self.node]).await?;
        Ok(rows.iter().map(|row| (row.get(0), read(row))).collect())
    }

    /// Tells `decide` what the tenant uses elsewhere, and stores the usage that it returns. No other
    /// node decides for this tenant meanwhile.
    pub async fn raise_usage<E>(
        &self,
        tenant: &str,
        decide: impl FnOnce(Usage) -> std::result::Result<NodeUsage, E>,
    ) -> Result<std::result::Result<(), E>> {
        let part = tenant.bytes().fold(0u16, |sum, byte| sum.wrapping_mul(31) ^ u16::from(byte));
        let raise = async {
            let db = self.store.lock(&Lock::Quota.exclusive(part.into())).await?;
            let sql = format!("{ELSEWHERE} WHERE tenant = $2 GROUP BY 1");
            let elsewhere = query(&db, &sql, &[&self.node, &tenant]).await?;
            let NodeUsage { written, usage, .. } =
                match decide(elsewhere.first().map(read).unwrap_or_default()) {
                    Ok(own) => own,
                    Err(refusal) => return db.commit().await.map(|()| Err(refusal)),
                };
            let sql = format!(
                "WITH own AS (SELECT FROM nodes WHERE id = $1 AND session = $2),
                used AS (INSERT INTO usage SELECT $3, $1, $4, $5, $6, $7 FROM own {KEEP_NEWER})
                SELECT FROM own"
            );
            let [a, b, c] = [usage.sandboxes, usage.memory_mib, usage.disk_mib].map(|it| it as i64);
            let own = query(&db, &sql, &[&self.node, &self.number, &tenant, &written, &a, &b, &c])
                .await?;
            own.first().ok_or(Error::SessionEnded)?;
            db.commit().await.map(Ok)
        };
        self.store.in_time(raise).await
    }
}

fn read(row: &Row) -> Usage {
    let [sandboxes, memory_mib, disk_mib] = [1, 2, 3].map(|at| row.get::<_, i64>(at) as u64);
    Usage { sandboxes, memory_mib, disk_mib }
}

//! Template builds. One that is under way is known in full only to its node.

use tokio_postgres::Row;
use tokio_postgres::types::ToSql;

use crate::{Metastore, Result, Session};

const SELECT: &str =
    "SELECT builds.id, tenant, template, alias, created_at_us, has_begun, exit_code,
        error, nodes.id
    FROM builds LEFT JOIN nodes ON nodes.id = builds.node AND nodes.session = builds.session
    WHERE coalesce(tenant = $1, true)";

pub struct BuildRow {
    pub id: String,
    pub tenant: String,
    pub template: String,
    pub alias: Option<String>,
    pub created_at_us: i64,
    pub has_begun: bool,
    /// Set once it has ended.
    pub exit_code: Option<i32>,
    pub error: Option<String>,
    /// The node that took it, unless that has restarted or been lost since. It is not written.
    pub live_node: Option<String>,
}

/// An event's id, whether it is of standard error, and its bytes.
pub type LogChunk = (i64, bool, Vec<u8>);

impl Session {
    /// Of the tenant's builds, the newest `most` are kept, and those that are under way.
    pub async fn put_build(&self, row: &BuildRow, log: &[LogChunk], most: usize) -> Result<()> {
        let sql = "WITH old AS (
                DELETE FROM builds WHERE id <> $3 AND id IN (
                    SELECT id FROM builds WHERE tenant = $4 AND id <> $3
                    ORDER BY created_at_us DESC OFFSET $14
                ) AND (exit_code IS NOT NULL OR (node, session) NOT IN (SELECT id, session FROM nodes))
            )
            INSERT INTO builds VALUES ($3, $1, $2, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)
            ON CONFLICT (id) DO UPDATE SET has_begun = $8, exit_code = $9, error = $10,
                log_ids = $11, log_is_stderr = $12, log_bytes = $13
            WHERE builds.exit_code IS NULL";
        let BuildRow {
            id,
            tenant,
            template,
            alias,
            created_at_us,
            has_begun,
            exit_code,
            error,
            ..
        } = row;
        let (ids, streams, bytes): (Vec<_>, Vec<_>, Vec<_>) =
            log.iter().map(|it| (it.0, it.1, &it.2[..])).collect();
        let others = most as i64 - 1;
        let values: [&(dyn ToSql + Sync); 14] = [
            &self.node,
            &self.number,
            id,
            tenant,
            template,
            alias,
            created_at_us,
            has_begun,
            exit_code,
            error,
            &ids,
            &streams,
            &bytes,
            &others,
        ];
        self.store.query(sql, &values).await.map(drop)
    }
}

impl Metastore {
    /// Oldest first. With no `tenant`, those of all.
    pub async fn builds(&self, tenant: Option<&str>) -> Result<Vec<BuildRow>> {
        Ok(self
            .query(&format!("{SELECT} ORDER BY created_at_us"), &[&tenant])
            .await?
            .iter()
            .map(read)
            .collect())
    }

    /// The newest that has this id or alias.
    pub async fn build(&self, tenant: Option<&str>, name: &str) -> Result<Option<BuildRow>> {
        let sql = format!(
            "{SELECT} AND (builds.id = $2 OR alias = $2) ORDER BY created_at_us DESC LIMIT 1"
        );
        Ok(self.query(&sql, &[&tenant, &name.replace('\0', " ")]).await?.first().map(read))
    }

    /// It is empty until the build has ended.
    pub async fn build_log(&self, id: &str) -> Result<Vec<LogChunk>> {
        let sql = "SELECT log.* FROM builds, unnest(log_ids, log_is_stderr, log_bytes) log WHERE id = $1 ORDER BY 1";
        Ok(self
            .query(sql, &[&id])
            .await?
            .iter()
            .map(|row| (row.get(0), row.get(1), row.get(2)))
            .collect())
    }
}

fn read(row: &Row) -> BuildRow {
    BuildRow {
        id: row.get(0),
        tenant: row.get(1),
        template: row.get(2),
        alias: row.get(3),
        created_at_us: row.get(4),
        has_begun: row.get(5),
        exit_code: row.get(6),
        error: row.get(7),
        live_node: row.get(8),
    }
}

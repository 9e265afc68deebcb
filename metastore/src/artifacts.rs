//! Lets all nodes keep artifacts in one place, and any of them collect its garbage.
//!
//! A collection lists an object in `garbage` before it deletes it, and a commit checks that list.
//! One lock orders the two. So either the collection learns of the artifact and spares its objects,
//! or the commit fails.

use std::time::{Duration, SystemTime};

use crate::connections::{LONG_TIMEOUT, Lock, query};
use crate::{Metastore, Result, Session};

pub struct UsedArtifact {
    pub id: i64,
    /// Its name and digest, unless it was never committed.
    pub manifest: Option<(String, String)>,
}

impl Session {
    pub async fn used_artifacts(&self) -> Result<Vec<UsedArtifact>> {
        let sql = "SELECT id, name, digest FROM artifacts WHERE node = $1";
        let rows = self.store.query_within(LONG_TIMEOUT, sql, &[&self.node]).await?;
        let read = |row: &tokio_postgres::Row| UsedArtifact {
            id: row.get(0),
            manifest: row.get::<_, Option<_>>(1).zip(row.get(2)),
        };
        Ok(rows.iter().map(read).collect())
    }

    /// Call it before any of the artifact's objects is written or read.
    pub async fn begin_artifact(&self, id: i64) -> Result<()> {
        let sql = "INSERT INTO artifacts (node, id) VALUES ($1, $2)";
        self.store.query(sql, &[&self.node, &id]).await.map(drop)
    }

    /// Returns false if one of the `objects` may have been deleted since the artifact was begun. A
    /// sealed artifact also takes the place of the one that a setting keeps under its name.
    pub async fn commit_artifact(
        &self,
        id: i64,
        (name, digest, is_sealed): (&str, &str, bool),
        objects: &[String],
    ) -> Result<bool> {
        let sql = "WITH done AS (
                UPDATE artifacts SET name = $3, digest = $4 WHERE node = $1 AND id = $2 AND NOT EXISTS (
                    SELECT FROM garbage WHERE garbage.digest = ANY($5) AND deleted_by >= began_at
                ) RETURNING name || '.' || digest AS manifest
            ), sealed AS (
                UPDATE settings SET manifest = done.manifest FROM done
                WHERE $6 AND starts_with(settings.manifest, $3 || '.')
            )
            INSERT INTO commits (manifest) SELECT manifest FROM done RETURNING 1";
        let commit = async {
            let db = self.store.lock(&Lock::Garbage.shared()).await?;
            let rows =
                query(&db, sql, &[&self.node, &id, &name, &digest, &objects, &is_sealed]).await?;
            db.commit().await.map(|()| !rows.is_empty())
        };
        self.store.in_time(commit).await
    }

    pub async fn release_artifacts(&self, ids: &[i64]) -> Result<()> {
        let sql = "DELETE FROM artifacts WHERE node = $1 AND id = ANY($2)";
        self.store.query(sql, &[&self.node, &ids]).await.map(drop)
    }
}

impl Metastore {
    /// Returns false unless a collection has been due for `overdue`. If one has, the next is put off.
    pub async fn claim_collection(&self, overdue: Duration) -> Result<bool> {
        let sql = "UPDATE fleet SET next_collection_at = now() + interval '10 minutes'
            WHERE next_collection_at + make_interval(secs => $1) <= now() RETURNING 1";
        Ok(!self.query(sql, &[&overdue.as_secs_f64()]).await?.is_empty())
    }

    pub async fn schedule_collection(&self, delay: Duration) -> Result<()> {
        let sql = "UPDATE fleet SET next_collection_at = now() + make_interval(secs => $1)";
        self.query(sql, &[&delay.as_secs_f64()]).await.map(drop)
    }

    /// The id of the last commit, and `NAME.DIGEST` of each artifact that is in use.
    pub async fn manifests_in_use(&self) -> Result<(i64, Vec<String>)> {
        let last_commit = self.in_time(async {
            let db = self.lock(&Lock::Garbage.exclusive(0)).await?;
            let row = db.query_one("SELECT coalesce(max(id), 0) FROM commits", &[]).await?;
            db.commit().await.map(|()| row.get(0))
        });
        let sql = "SELECT name || '.' || digest FROM artifacts WHERE name IS NOT NULL
            UNION SELECT unnest(manifests) FROM records
            UNION SELECT manifest FROM settings WHERE manifest IS NOT NULL";
        let (last_commit, rows) =
            (last_commit.await?, self.query_within(LONG_TIMEOUT, sql, &[]).await?);
        Ok((last_commit, rows.iter().map(|row| row.get(0)).collect()))
    }

    /// PostgreSQL's time, and when the oldest artifact that is still being written was begun.
    pub async fn oldest_upload(&self) -> Result<(SystemTime, Option<SystemTime>)> {
        let sql = "SELECT now(), min(began_at) FROM artifacts WHERE name IS NULL
            AND node IN (SELECT id FROM nodes WHERE state <> 'lost')";
        let rows = self.query(sql, &[]).await?;
        Ok((rows[0].get(0), rows[0].get(1)))
    }

    /// Announces that these objects may be deleted within `time`. Returns the commits that follow the
    /// id `after`, whose objects must be spared.
    pub async fn begin_deletes(
        &self,
        (batch, time): (i64, Duration),
        objects: &[String],
        after: i64,
    ) -> Result<Vec<(i64, String)>> {
        self.in_time(async {
            let db = self.lock(&Lock::Garbage.exclusive(0)).await?;
            let sql = "INSERT INTO garbage
                SELECT DISTINCT unnest($1::text[]), $2::bigint, now() + make_interval(secs => $3)";
            query(&db, sql, &[&objects, &batch, &time.as_secs_f64()]).await?;
            let sql = "SELECT id, manifest FROM commits WHERE id > $1 ORDER BY id";
            let rows = query(&db, sql, &[&after]).await?;
            db.commit().await?;
            Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
        })
        .await
    }

    pub async fn end_deletes(&self, batch: i64) -> Result<()> {
        self.query("UPDATE garbage SET deleted_by = now() WHERE batch = $1", &[&batch])
            .await
            .map(drop)
    }
}

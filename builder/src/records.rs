//! Stores builds in SQLite: a build's record when it is queued, and its outcome and log when it ends.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kindling_model::BuildId;
use kindling_snapfs::{Database, open_database};
use rusqlite::{Connection, Row, params};
use tokio_util::sync::CancellationToken;

use crate::build::{Build, BuildRecord, Outcome};

const SCHEMA: &str = "
    CREATE TABLE builds (
        id TEXT PRIMARY KEY,
        template TEXT NOT NULL,
        tenant TEXT NOT NULL,
        created_at_us INTEGER NOT NULL,
        alias TEXT,
        exit_code INTEGER,
        error TEXT
    ) STRICT;
    CREATE TABLE output (
        build TEXT NOT NULL REFERENCES builds ON DELETE CASCADE,
        event_id INTEGER NOT NULL,
        is_stderr INTEGER NOT NULL,
        bytes BLOB NOT NULL,
        PRIMARY KEY (build, event_id)
    ) STRICT";

pub struct Records(Database);

impl Records {
    /// Also returns the builds, oldest first.
    pub fn open(path: &Path) -> Result<(Self, Vec<Build>)> {
        let db = open_database(path, &[SCHEMA])?;
        db.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON")?;
        let read = || -> Result<Vec<_>> {
            let mut select = db.prepare("SELECT * FROM builds ORDER BY created_at_us")?;
            select.query_and_then([], |row| read_build(&db, row))?.collect()
        };
        let builds = read().with_context(|| format!("cannot read {}", path.display()))?;
        Ok((Self(Database::start("builds", db)?), builds))
    }

    pub async fn insert(&self, record: BuildRecord, forgotten: Option<BuildId>) -> Result<()> {
        let insert = move |db: &Connection| {
            let BuildRecord { id, template, tenant, created_at, alias } = record;
            db.execute("DELETE FROM builds WHERE id = ?", [forgotten.map(|id| id.to_string())])?;
            let (id, template, time) =
                (id.to_string(), template.to_string(), created_at.as_microsecond());
            let values = params![id, template, tenant.as_str(), time, alias];
            db.execute("INSERT INTO builds VALUES (?, ?, ?, ?, ?, NULL, NULL)", values)?;
            Ok(())
        };
        self.0.run(insert).await.context("cannot record the build")
    }

    pub async fn delete_tenant(&self, tenant: String) -> Result<()> {
        self.0
            .run(|db| Ok(db.execute("DELETE FROM builds WHERE tenant = ?", [tenant]).map(drop)?))
            .await
    }

    pub async fn finish(&self, build: Arc<Build>) -> Result<()> {
        let finish = move |db: &Connection| {
            let (db, id) = (db.unchecked_transaction()?, build.record.id.to_string());
            let Outcome { code, error } = build.outcome.get().context("it has not ended")?;
            db.execute(
                "UPDATE builds SET exit_code = ?, error = ? WHERE id = ?",
                params![code, error, id],
            )?;
            for (event_id, is_stderr, bytes) in build.chunks() {
                db.execute(
                    "INSERT INTO output VALUES (?, ?, ?, ?)",
                    params![id, event_id, is_stderr, bytes],
                )?;
            }
            Ok(db.commit()?)
        };
        self.0.run(finish).await
    }
}

fn read_build(db: &Connection, row: &Row) -> Result<Build> {
    let id: String = row.get("id")?;
    let record = BuildRecord {
        id: id.parse()?,
        template: row.get::<_, String>("template")?.parse()?,
        tenant: row.get::<_, String>("tenant")?.parse()?,
        created_at: Timestamp::from_microsecond(row.get("created_at_us")?)?,
        alias: row.get("alias")?,
    };
    let build = Build::new(record, CancellationToken::new());
    let mut select = db.prepare_cached(
        "SELECT event_id, is_stderr, bytes FROM output WHERE build = ? ORDER BY 1",
    )?;
    for chunk in select.query_map([id], |row| row.try_into())? {
        build.restore_chunk(chunk?);
    }
    if let Some(code) = row.get("exit_code")? {
        build.set_outcome(Outcome { code, error: row.get("error")? });
    }
    Ok(build)
}

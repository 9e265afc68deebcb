//! The journal: what the next daemon must know, in SQLite.
//!
//! One thread writes, and commits together whatever has queued up. A commit survives a crash of
//! the daemon without an fsync. A second thread does the checkpoints, so no create waits for one.

use std::path::Path;
use std::sync::mpsc;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kindling_client::model::{Network, Sandbox, Source, State};
use kindling_snapfs::open_database;
use rusqlite::{Connection, Row, params};
use tokio::sync::oneshot;

use crate::Error;

const MIGRATIONS: [&str; 2] = [SCHEMA, TENANTS];

const SCHEMA: &str = "
    CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY,
        template TEXT NOT NULL,
        from_pool INTEGER NOT NULL,
        metadata_json TEXT NOT NULL,
        created_at_us INTEGER NOT NULL,
        expires_at_us INTEGER,
        failure TEXT
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE pools (template TEXT PRIMARY KEY, size INTEGER NOT NULL) STRICT, WITHOUT ROWID";

const TENANTS: &str = "
    ALTER TABLE sandboxes ADD tenant TEXT NOT NULL DEFAULT 'admin';
    ALTER TABLE sandboxes ADD network_json TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE sandboxes ADD secrets_json TEXT NOT NULL DEFAULT '[]'";

const COMMITS_PER_CHECKPOINT: u32 = 1000;

/// The log starts over only if no commit came during its checkpoint. When commits never pause,
/// they are made to wait for one at this size.
const MAX_LOG_PAGES: i64 = 16_384;

pub enum Change {
    Created(Box<Sandbox>),
    Network { id: String, network: Network },
    Failed { id: String, reason: String },
    Deleted { id: String },
    Resized { template: String, size: usize },
}

/// What the journal held when it was opened.
#[derive(Debug, PartialEq)]
pub struct Contents {
    pub sandboxes: Vec<Sandbox>,
    pub pools: Vec<(String, usize)>,
}

type Entry = (Change, oneshot::Sender<crate::Result<()>>);

/// The queue has no bound of its own: each change belongs to a request or a sandbox.
pub struct Journal(mpsc::Sender<Entry>);

impl Journal {
    pub fn open(path: &Path) -> Result<(Self, Contents)> {
        let open = || -> Result<_> {
            let db = connect(path)?;
            Ok((read(&db)?, db, connect(path)?))
        };
        let (contents, db, checkpointer) =
            open().with_context(|| format!("cannot use the journal {}", path.display()))?;
        let (changes, queue) = mpsc::channel();
        let (due, requests) = mpsc::sync_channel(1);
        let named = |name: &str| std::thread::Builder::new().name(name.into());
        named("journal").spawn(move || write(&db, &queue, &due))?;
        named("checkpoint")
            .spawn(move || requests.iter().for_each(|()| checkpoint(&checkpointer)))?;
        Ok((Self(changes), contents))
    }

    /// Queues the change at once, in order. The future tells when it is committed.
    pub fn record(&self, change: Change) -> impl Future<Output = crate::Result<()>> + use<> {
        let (done, committed) = oneshot::channel();
        let _ = self.0.send((change, done));
        async { committed.await.map_err(|_| Error::Host("the journal has stopped".into()))? }
    }

    /// Queues a change that nobody waits for.
    pub fn note(&self, change: Change) {
        drop(self.record(change));
    }
}

fn connect(path: &Path) -> Result<Connection> {
    let db = open_database(path, &MIGRATIONS)?;
    db.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0")?;
    Ok(db)
}

fn read(db: &Connection) -> Result<Contents> {
    let mut sandboxes = db.prepare("SELECT * FROM sandboxes")?;
    let mut pools = db.prepare("SELECT template, size FROM pools")?;
    let pool = |row: &Row| Ok((row.get(0)?, row.get::<_, u32>(1)? as usize));
    Ok(Contents {
        sandboxes: sandboxes.query_and_then([], sandbox)?.collect::<Result<_>>()?,
        pools: pools.query_and_then([], pool)?.collect::<Result<_>>()?,
    })
}

fn sandbox(row: &Row) -> Result<Sandbox> {
    let failure: Option<String> = row.get("failure")?;
    let expires_at: Option<i64> = row.get("expires_at_us")?;
    Ok(Sandbox {
        id: row.get("id")?,
        state: if failure.is_some() { State::Failed } else { State::Running },
        template: row.get("template")?,
        source: if row.get("from_pool")? { Source::Pool } else { Source::Restore },
        metadata: serde_json::from_str(&row.get::<_, String>("metadata_json")?)?,
        created_at: Timestamp::from_microsecond(row.get("created_at_us")?)?,
        expires_at: expires_at.map(Timestamp::from_microsecond).transpose()?,
        parent_id: None,
        failure,
        tenant: row.get("tenant")?,
        network: serde_json::from_str(&row.get::<_, String>("network_json")?)?,
        secrets: serde_json::from_str(&row.get::<_, String>("secrets_json")?)?,
    })
}

fn write(db: &Connection, queue: &mpsc::Receiver<Entry>, checkpoint_due: &mpsc::SyncSender<()>) {
    let mut commits = 0;
    while let Ok(first) = queue.recv() {
        let batch: Vec<_> = [first].into_iter().chain(queue.try_iter()).collect();
        let result = commit(db, &batch).map_err(|error| {
            tracing::error!("cannot write the journal: {error}");
            match error.sqlite_error_code() {
                Some(rusqlite::ErrorCode::DiskFull) => {
                    Error::StoreFull("the disk that holds the journal is full".into())
                }
                _ => Error::Host(format!("cannot write the journal: {error}")),
            }
        });
        for (_, done) in batch {
            let _ = done.send(result.clone());
        }
        commits += 1;
        if commits >= COMMITS_PER_CHECKPOINT || result.is_err() {
            let _ = checkpoint_due.try_send(());
            commits = 0;
        }
    }
}

fn commit(db: &Connection, batch: &[Entry]) -> rusqlite::Result<()> {
    if let [(change, _)] = batch {
        return apply(db, change);
    }
    let transaction = db.unchecked_transaction()?;
    batch.iter().try_for_each(|(change, _)| apply(db, change))?;
    transaction.commit()
}

fn apply(db: &Connection, change: &Change) -> rusqlite::Result<()> {
    let run =
        |sql, values: &[&dyn rusqlite::ToSql]| db.prepare_cached(sql)?.execute(values).map(drop);
    match change {
        Change::Created(sandbox) => run(
            "INSERT INTO sandboxes VALUES (?, ?, ?, ?, ?, ?, NULL, ?, ?, ?)",
            params![
                sandbox.id,
                sandbox.template,
                sandbox.source == Source::Pool,
                serde_json::json!(sandbox.metadata).to_string(),
                sandbox.created_at.as_microsecond(),
                sandbox.expires_at.map(Timestamp::as_microsecond),
                sandbox.tenant,
                serde_json::json!(sandbox.network).to_string(),
                serde_json::json!(sandbox.secrets).to_string(),
            ],
        ),
        Change::Network { id, network } => run(
            "UPDATE sandboxes SET network_json = ? WHERE id = ?",
            params![serde_json::json!(network).to_string(), id],
        ),
        Change::Failed { id, reason } => {
            run("UPDATE sandboxes SET failure = ? WHERE id = ?", params![reason, id])
        }
        Change::Deleted { id } => run("DELETE FROM sandboxes WHERE id = ?", params![id]),
        Change::Resized { template, size } => {
            run("REPLACE INTO pools VALUES (?, ?)", params![template, *size as i64])
        }
    }
}

fn checkpoint(db: &Connection) {
    let run = |mode| db.query_row(&format!("PRAGMA wal_checkpoint({mode})"), [], |row| row.get(1));
    let result = run("PASSIVE")
        .and_then(|pages: i64| if pages > MAX_LOG_PAGES { run("TRUNCATE") } else { Ok(pages) });
    if let Err(error) = result {
        tracing::warn!("cannot checkpoint the journal: {error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example(id: &str) -> Sandbox {
        Sandbox {
            id: id.into(),
            state: State::Running,
            template: "base".into(),
            source: Source::Pool,
            metadata: [("it's".into(), "\"; DROP TABLE pools; --\0é".into())].into(),
            created_at: Timestamp::from_microsecond(1_700_000_000_000_001).unwrap(),
            expires_at: Timestamp::from_second(1_800_000_000).ok(),
            parent_id: None,
            failure: None,
            tenant: "acme".into(),
            network: Network { allow: vec!["a.test".into()], ..Network::default() },
            secrets: vec!["token".into()],
        }
    }

    #[tokio::test]
    async fn what_was_committed_is_there_for_the_next_daemon() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal.db");
        let (journal, _) = Journal::open(&path).unwrap();
        ["a", "b", "c"]
            .into_iter()
            .for_each(|id| journal.note(Change::Created(example(id).into())));
        journal.note(Change::Failed { id: "b".into(), reason: "why".into() });
        journal.note(Change::Network { id: "b".into(), network: Network::default() });
        journal.note(Change::Deleted { id: "c".into() });
        journal.record(Change::Resized { template: "base".into(), size: 7 }).await.unwrap();

        let failed = Sandbox { state: State::Failed, failure: Some("why".into()), ..example("b") };
        let failed = Sandbox { network: Network::default(), ..failed };
        let (sandboxes, pools) = (vec![example("a"), failed], vec![("base".into(), 7)]);
        assert_eq!(Journal::open(&path).unwrap().1, Contents { sandboxes, pools });
    }

    #[test]
    fn a_journal_of_format_1_opens_whole() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal.db");
        let rows = r#"
            INSERT INTO sandboxes VALUES ('a', 'base', 1, '{"k": "v"}', 1700000000000001, NULL, NULL);
            INSERT INTO pools VALUES ('base', 7)"#;
        open_database(&path, &MIGRATIONS[..1]).unwrap().execute_batch(rows).unwrap();
        let sandbox = Sandbox {
            metadata: [("k".into(), "v".into())].into(),
            expires_at: None,
            tenant: crate::tenants::ADMIN.into(),
            network: Network::default(),
            secrets: Vec::new(),
            ..example("a")
        };
        let (sandboxes, pools) = (vec![sandbox], vec![("base".into(), 7)]);
        assert_eq!(Journal::open(&path).unwrap().1, Contents { sandboxes, pools });
    }

    #[test]
    fn a_newer_journal_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal.db");
        connect(&path)
            .unwrap()
            .pragma_update(None, "user_version", MIGRATIONS.len() as u32 + 1)
            .unwrap();
        let error = Journal::open(&path).err().unwrap();
        assert!(format!("{error:#}").contains("needs a newer kindling"));
    }
}

//! The journal: what the next daemon must know, in SQLite.
//!
//! One thread writes, and commits together whatever has queued up. A commit survives a crash of
//! the daemon without an fsync. A second thread does the checkpoints, so no create waits for one.
//! Whoever needs a commit to survive a crash of the host syncs the log on a thread of its own.

mod records;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::{Context, Result};
use kindling_snapfs::open_database;
pub use records::{Change, Contents, Details, Record, Size, Standing};
use records::{MIGRATIONS, apply, read};
use rusqlite::Connection;
use tokio::sync::oneshot;

use crate::Error;

const COMMITS_PER_CHECKPOINT: u32 = 1000;

/// The log starts over only if no commit came during its checkpoint. When commits never pause,
/// they are made to wait for one at this size.
const MAX_LOG_PAGES: i64 = 16_384;

type Entry = (Change, Box<dyn FnOnce(crate::Result<()>) + Send>);

/// The queue has no bound of its own: each change belongs to a request or a sandbox.
pub struct Journal {
    changes: mpsc::Sender<Entry>,
    log: PathBuf,
}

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
        Ok((Self { changes, log: path.with_extension("db-wal") }, contents))
    }

    /// Queues the change at once, in order. The future tells when it is committed.
    pub fn record(&self, change: Change) -> impl Future<Output = crate::Result<()>> + use<> {
        let committed = self.queue(change, || ());
        async { committed.await.map_err(|_| Error::Host("the journal has stopped".into()))? }
    }

    /// `then` ends what the journal names until this change, so it runs only after the commit,
    /// failed or not. It runs on the writer, even if nobody waits, and must not block.
    pub fn queue(
        &self,
        change: Change,
        then: impl FnOnce() + Send + 'static,
    ) -> oneshot::Receiver<crate::Result<()>> {
        let (done, committed) = oneshot::channel();
        let finish = move |result| {
            then();
            let _ = done.send(result);
        };
        if let Err(mpsc::SendError((_, finish))) = self.changes.send((change, Box::new(finish))) {
            finish(Err(Error::Host("the journal has stopped".into())));
        }
        committed
    }

    /// Queues a change that nobody waits for.
    pub fn note(&self, change: Change) {
        drop(self.record(change));
    }

    /// Blocks until all that was queued would survive a crash of the host. The writer goes on.
    pub fn sync_now(&self) -> Result<()> {
        let committed = self.queue(Change::Nothing, || ());
        committed.blocking_recv().context("the journal has stopped")??;
        // What has left the log was synced on its way out. SQLite keeps no lock on this file.
        let folder = self.log.parent().unwrap_or(&self.log);
        [&self.log, folder]
            .into_iter()
            .try_for_each(|path| File::open(path)?.sync_all())
            .context("cannot sync the journal")
    }
}

fn connect(path: &Path) -> Result<Connection> {
    let db = open_database(path, &MIGRATIONS)?;
    db.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0")?;
    Ok(db)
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
        batch.into_iter().for_each(|(_, finish)| finish(result.clone()));
        commits += 1;
        if commits >= COMMITS_PER_CHECKPOINT || result.is_err() {
            let _ = checkpoint_due.try_send(());
            commits = 0;
        }
    }
}

fn commit(db: &Connection, batch: &[Entry]) -> rusqlite::Result<()> {
    if let [(change, _)] = batch
        && !matches!(change, Change::Created(all) if all.len() > 1)
    {
        return apply(db, change);
    }
    let transaction = db.unchecked_transaction()?;
    batch.iter().try_for_each(|(change, _)| apply(db, change))?;
    transaction.commit()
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
    use jiff::Timestamp;
    use kindling_model::{Checkpoint, Network, Sandbox, Source, State};

    use super::*;

    fn example(id: &str) -> Record {
        let sandbox = Sandbox {
            id: id.into(),
            state: State::Running,
            template: "base".into(),
            source: Source::Pool,
            metadata: [("it's".into(), "\"; DROP TABLE pools; --\0é".into())].into(),
            created_at: Timestamp::from_microsecond(1_700_000_000_000_001).unwrap(),
            expires_at: Timestamp::from_second(1_800_000_000).ok(),
            parent_id: Some("parent".into()),
            failure: None,
            tenant: "acme".into(),
            network: Network { allow: vec!["a.test".into()], ..Network::default() },
            secrets: vec!["token".into()],
            idle_timeout_s: 5,
            checkpoint_every_s: Some(60),
            checkpoint: None,
        };
        let (env, jail) = (vec![("A".into(), "b".into())], Some("vm-1".into()));
        let size = Size { vcpus: 1, memory_mib: 2, disk_mib: 3 };
        Record { sandbox, details: Details { env, size, jail, ..Details::default() } }
    }

    #[test]
    fn what_was_committed_is_there_for_the_next_daemon() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal.db");
        let (journal, _) = Journal::open(&path).unwrap();
        journal.note(Change::Created(["a", "b", "c"].map(example).into()));
        let (mut moved, snapshot) = (example("b"), Some("cp-1".into()));
        let (state, checkpoint) = (State::Suspended, Some("cp-0".into()));
        let rewound_at = moved.sandbox.expires_at;
        let standing =
            Standing { state, jail: None, snapshot, failure: None, checkpoint, rewound_at };
        moved.stand(standing.clone());
        (moved.sandbox.network, moved.sandbox.idle_timeout_s) = Default::default();
        journal.note(Change::Moved { id: "b".into(), standing });
        journal.note(Change::Amended(moved.sandbox.clone().into()));
        journal.note(Change::Deleted { id: "c".into() });
        journal.note(Change::Resized { template: "base".into(), size: 7 });
        // Stored checkpoints have exactly this form.
        let about = r#"{"id": "cp-0", "sandbox_id": "b", "tenant": "acme", "template": "base",
            "rolling": true, "metadata": {}, "created_at": "2026-01-01T00:00:00Z",
            "expires_at": null, "paused_us": 1}"#;
        let about: Checkpoint = serde_json::from_str(about).unwrap();
        journal.note(Change::Checkpointed(about.clone().into(), Details::default()));
        journal.sync_now().unwrap();
        journal.note(Change::Created(["d", "a"].map(example).into()));
        let _ = journal.sync_now();

        let (sandboxes, pools) = (vec![example("a"), moved], vec![("base".into(), 7)]);
        let checkpoints = vec![(about, Details::default())];
        assert_eq!(Journal::open(&path).unwrap().1, Contents { sandboxes, checkpoints, pools });
    }

    #[test]
    fn a_journal_of_each_earlier_format_opens_whole() {
        for (format, more) in [(1, ""), (2, ", 'admin', '{}', '[]'")] {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("journal.db");
            let rows = format!(
                r#"INSERT INTO pools VALUES ('base', 7); INSERT INTO sandboxes
                VALUES ('a', 'base', 1, '{{"k": "v"}}', 1700000000000001, NULL, NULL{more})"#
            );
            open_database(&path, &MIGRATIONS[..format]).unwrap().execute_batch(&rows).unwrap();
            let sandbox = Sandbox {
                metadata: [("k".into(), "v".into())].into(),
                expires_at: None,
                parent_id: None,
                tenant: crate::tenants::ADMIN.into(),
                network: Network::default(),
                secrets: Vec::new(),
                idle_timeout_s: 21_600,
                checkpoint_every_s: None,
                ..example("a").sandbox
            };
            let sandboxes = vec![Record { sandbox, details: Details::default() }];
            let (pools, checkpoints) = (vec![("base".into(), 7)], Vec::new());
            assert_eq!(Journal::open(&path).unwrap().1, Contents { sandboxes, checkpoints, pools });
        }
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

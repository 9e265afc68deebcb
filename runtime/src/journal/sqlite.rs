//! The journal in SQLite.
//!
//! One thread writes, and commits together whatever has queued up. A second thread checkpoints the
//! write-ahead log, so that no create waits for that.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use kindling_snapfs::open_database;
use rusqlite::Connection;

use super::sql::{MIGRATIONS, apply, read};
use super::{Change, Contents, Journal, Transaction, stopped};
use crate::error::{self, Error};

const COMMITS_PER_CHECKPOINT: u32 = 1000;

/// SQLite starts the log over only if no commit came during its checkpoint. When commits never
/// pause, they are made to wait for a checkpoint once the log has this size.
const MAX_LOG_PAGES: i64 = 16_384;

/// The queue needs no bound of its own: each transaction belongs to a request or a sandbox.
pub struct SqliteJournal {
    queue: mpsc::Sender<Transaction>,
    log: PathBuf,
}

impl SqliteJournal {
    pub fn open(path: &Path) -> Result<(Self, Contents)> {
        let open = || -> Result<_> {
            let db = connect(path)?;
            Ok((read(&db)?, db, connect(path)?))
        };
        let (contents, db, checkpointer) =
            open().with_context(|| format!("cannot use the journal {}", path.display()))?;
        let (queue, queued) = mpsc::channel();
        let (due, requests) = mpsc::sync_channel(1);
        let named = |name: &str| std::thread::Builder::new().name(name.into());
        named("journal").spawn(move || write(&db, &queued, &due))?;
        named("checkpoint")
            .spawn(move || requests.iter().for_each(|()| checkpoint(&checkpointer)))?;
        Ok((Self { queue, log: path.with_extension("db-wal") }, contents))
    }

    /// Reads a journal that no daemon writes to.
    pub fn read(path: &Path) -> Result<Contents> {
        read(&connect(path)?)
    }

    /// [`Journal::sync`], for a thread that may block.
    pub fn sync_blocking(&self) -> Result<()> {
        let (sender, outcome) = mpsc::channel();
        let on_done = Box::new(move |result| drop(sender.send(result)));
        self.submit(Transaction { changes: Vec::new(), on_done });
        outcome.recv().map_err(|_| stopped())??;
        sync_log(&self.log)
    }
}

#[async_trait]
impl Journal for SqliteJournal {
    fn submit(&self, transaction: Transaction) {
        if let Err(mpsc::SendError(transaction)) = self.queue.send(transaction) {
            (transaction.on_done)(Err(stopped()));
        }
    }

    async fn sync(&self) -> error::Result<()> {
        <dyn Journal>::await_submitted(self).await?;
        let log = self.log.clone();
        Ok(tokio::task::spawn_blocking(move || sync_log(&log)).await??)
    }
}

/// The writer is not held up. Commits that have left the log were synced by their checkpoint.
fn sync_log(log: &Path) -> Result<()> {
    // Closing a file drops the process's locks on it, but SQLite keeps none on the log.
    let paths = [log, log.parent().unwrap_or(log)];
    paths
        .iter()
        .try_for_each(|path| File::open(path)?.sync_all())
        .context("cannot sync the journal")
}

fn connect(path: &Path) -> Result<Connection> {
    let db = open_database(path, &MIGRATIONS)?;
    db.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0")?;
    Ok(db)
}

fn write(
    db: &Connection,
    queued: &mpsc::Receiver<Transaction>,
    checkpoint_due: &mpsc::SyncSender<()>,
) {
    let mut commits = 0;
    while let Ok(first) = queued.recv() {
        let batch: Vec<_> = [first].into_iter().chain(queued.try_iter()).collect();
        let changes: Vec<_> = batch.iter().flat_map(|transaction| &transaction.changes).collect();
        let result = commit(db, &changes).map_err(|error| {
            tracing::error!("cannot write the journal: {error}");
            match error.sqlite_error_code() {
                Some(rusqlite::ErrorCode::DiskFull) => {
                    Error::StoreFull("the disk that holds the journal is full".into())
                }
                _ => Error::Host(format!("cannot write the journal: {error}")),
            }
        });
        batch.into_iter().for_each(|transaction| (transaction.on_done)(result.clone()));
        commits += 1;
        if commits >= COMMITS_PER_CHECKPOINT || result.is_err() {
            let _ = checkpoint_due.try_send(());
            commits = 0;
        }
    }
}

fn commit(db: &Connection, changes: &[&Change]) -> rusqlite::Result<()> {
    match changes {
        [] => Ok(()),
        // One statement is atomic by itself, which saves a create the BEGIN and the COMMIT.
        [change @ Change::SandboxCreated(_)] => apply(db, change),
        _ => {
            let transaction = db.unchecked_transaction()?;
            changes.iter().try_for_each(|change| apply(db, change))?;
            transaction.commit()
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
    use jiff::Timestamp;
    use kindling_model::{LifeEventKind, SandboxId, Size, SnapshotId, TenantName, VolumeId};
    use kindling_pool::Bounds;

    use super::super::*;
    use super::*;

    fn id(number: u8) -> SandboxId {
        SandboxId::from_bytes([number; 8])
    }

    fn example(number: u8) -> SandboxRecord {
        let size = Size { vcpus: 1, memory_mib: 2, disk_mib: 3 };
        let state = StoredState::HasVm { jail: Some("vm-1".into()), is_paused: false };
        SandboxRecord {
            id: id(number),
            tenant: "acme".parse().unwrap(),
            template: "base".into(),
            is_from_pool: true,
            created_at: Timestamp::from_microsecond(1_700_000_000_000_001).unwrap(),
            parent_id: Some(id(9)),
            secrets: vec!["token".into()],
            settings: Settings {
                metadata: [("it's".into(), "\"; DROP TABLE pools; --\0é".into())].into(),
                network: NetworkRules { allow: vec!["a.test".into()], ..Default::default() },
                expires_at: Timestamp::from_second(1_800_000_000).ok(),
                idle_timeout_s: 5,
                checkpoint_every_s: Some(60),
            },
            details: Details {
                env: Env::Clear(vec![("A".into(), "b".into())]),
                size,
                ..Details::default()
            },
            status: Status { state, ..Status::new(None) },
        }
    }

    #[tokio::test]
    async fn what_was_committed_is_there_for_the_next_daemon() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal.db");
        let journal: &dyn Journal = &SqliteJournal::open(&path).unwrap().0;
        let created = |number| Change::SandboxCreated(example(number).into());
        let (mut changed, snapshot) = (example(2), SnapshotId::from_bytes([7; 8]));
        let (tenant, at) = (changed.tenant.clone(), changed.created_at);
        let state = StoredState::Suspended(snapshot);
        changed.status = Status {
            state,
            checkpoint: Some(snapshot),
            rolled_back_at: Some(at),
            disk: Some(snapshot),
        };
        changed.details.env = Env::Sealed("abc".into());
        changed.settings = Settings::default();
        changed.details.run_timeout = Some(RunTimeout { seconds: 9, ..RunTimeout::default() });
        let checkpoint = CheckpointRecord {
            id: snapshot,
            sandbox_id: changed.id,
            tenant: tenant.clone(),
            template: "base".into(),
            is_rolling: true,
            metadata: example(1).settings.metadata,
            created_at: at,
            expires_at: Some(at),
            paused_us: 1,
            env: changed.details.env.clone(),
            size: changed.details.size,
            volumes: vec![MountRecord {
                volume: VolumeId::from_bytes([1; 8]),
                name: "data".into(),
                path: "/data".into(),
                size_mib: 16,
                access: MountAccess::Private,
            }],
        };
        let event = EventRecord::new(LifeEventKind::Paused, changed.id, tenant.clone());
        let reply = |key| ReplyRecord {
            tenant: tenant.clone(),
            key_sha256: [key; 32],
            request_sha256: [0; 32],
            json: "[]".into(),
        };
        let expected = Contents {
            sandboxes: vec![example(1), changed.clone()],
            checkpoints: vec![checkpoint.clone()],
            pools: vec![("app@acme+1x2x3".parse().unwrap(), Bounds { min: 7, max: 9 })],
            replies: vec![reply(2)],
            events: vec![(5, event.clone())],
            next_event_id: Some(6),
        };
        let changes = [
            Change::StatusChanged(changed.id, changed.status),
            Change::SettingsChanged(changed.id, changed.settings),
            Change::DetailsChanged(changed.id, changed.details),
            Change::SandboxDeleted(id(3)),
            Change::CheckpointCreated(checkpoint.into()),
            Change::PoolResized(expected.pools[0].0.clone(), expected.pools[0].1),
            Change::ReplySaved(reply(1)),
            Change::ReplySaved(reply(2)),
            Change::ReplyForgotten(tenant.clone(), [1; 32]),
            Change::EventsSaved { events: vec![(4, event.clone()), (5, event)], first_kept: 5 },
            Change::EventsClosed(Some(6)),
        ];
        journal.commit([1, 2, 3].map(created).into()).await.unwrap();
        changes.into_iter().for_each(|change| journal.queue(change));
        journal.sync().await.unwrap();
        // The second of these fails, and takes the first with it.
        assert!(journal.commit([4, 1].map(created).into()).await.is_err());
        assert_eq!(SqliteJournal::open(&path).unwrap().1, expected);
    }

    #[test]
    fn a_journal_of_each_earlier_format_opens_whole() {
        let third = ", 'admin', '{}', '[]', NULL, 21600, NULL, NULL, '{}', NULL, NULL, 0, NULL";
        for (format, more) in [(1, ""), (2, ", 'admin', '{}', '[]'"), (3, third)] {
            let dir = tempfile::tempdir().unwrap();
            let (path, id) = (dir.path().join("journal.db"), id(1));
            let rows = format!(
                r#"INSERT INTO pools VALUES ('base', 7); INSERT INTO sandboxes
                VALUES ('{id}', 'base', 1, '{{"k": "v"}}', 1700000000000001, NULL, NULL{more})"#
            );
            open_database(&path, &MIGRATIONS[..format]).unwrap().execute_batch(&rows).unwrap();
            let metadata = [("k".into(), "v".into())].into();
            let sandbox = SandboxRecord {
                tenant: TenantName::admin(),
                parent_id: None,
                secrets: Vec::new(),
                settings: Settings { metadata, idle_timeout_s: 21_600, ..Settings::default() },
                details: Details::default(),
                status: Status::new(None),
                ..example(1)
            };
            let (sandboxes, pools) = (vec![sandbox], vec![("base".parse().unwrap(), 7.into())]);
            let expected = Contents { sandboxes, pools, ..Contents::default() };
            assert_eq!(SqliteJournal::open(&path).unwrap().1, expected);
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
        let error = SqliteJournal::open(&path).err().unwrap();
        assert!(format!("{error:#}").contains("needs a newer kindling"));
    }
}

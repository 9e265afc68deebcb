//! The state directory's SQLite files: private to root, versioned, and used from threads of their
//! own.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use rusqlite::Connection;
use rusqlite_migration::{M, Migrations};
use tokio::sync::{mpsc, oneshot};

/// The most jobs that may be queued for a database. Further callers wait for room.
const MAX_QUEUED_JOBS: usize = 256;

/// Opens a database in WAL mode. `migrations[n]` takes it from version n to the next, and the
/// version is kept in `user_version`.
pub fn open_database(path: &Path, migrations: &[&str]) -> Result<Connection> {
    let open = || -> Result<_> {
        // Closing any descriptor of a file drops the process's locks on it, so an existing file is
        // not opened here.
        let _ = File::options().write(true).create_new(true).mode(0o600).open(path);
        let mut db = Connection::open(path)?;
        db.execute_batch("PRAGMA journal_mode = WAL")?;
        let migrations = Migrations::from_iter(migrations.iter().copied().map(M::up));
        if migrations.pending_migrations(&db)? < 0 {
            let version = usize::from(&migrations.current_version(&db)?);
            bail!("it has format {version}, and needs a newer kindling");
        }
        migrations.to_latest(&mut db)?;
        Ok(db)
    };
    open().with_context(|| format!("cannot open {}", path.display()))
}

type Job = Box<dyn FnOnce(&Connection) + Send>;

/// A connection on a thread that runs one job at a time, in order.
pub struct Database(mpsc::Sender<Job>);

impl Database {
    pub fn start(name: &str, db: Connection) -> Result<Self> {
        let (jobs, mut queue) = mpsc::channel::<Job>(MAX_QUEUED_JOBS);
        std::thread::Builder::new().name(name.into()).spawn(move || {
            while let Some(job) = queue.blocking_recv() {
                job(&db);
            }
        })?;
        Ok(Self(jobs))
    }

    /// Once it is queued, the job runs to its end even if the caller stops waiting.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, result) = oneshot::channel();
        let _ = self.0.send(Box::new(|db| drop(done.send(job(db))))).await;
        result.await.map_err(|_| anyhow!("the database has stopped"))?
    }
}

/// Overwrites what deleted and replaced rows have left in a database's files. It may be in use.
pub fn scrub_database(path: &Path) -> Result<()> {
    let scrub = || -> Result<()> {
        let db = Connection::open(path)?;
        db.execute_batch("VACUUM")?;
        let is_busy: bool =
            db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
        anyhow::ensure!(!is_busy, "it is busy");
        Ok(())
    };
    scrub().with_context(|| format!("cannot scrub {}", path.display()))
}

/// Copies a database as it is at one moment. It may be in use.
pub fn copy_database(path: &Path, to: &Path) -> Result<()> {
    let to = to.to_str().context("the store's path is not UTF-8")?;
    let copied = Connection::open(path).and_then(|db| db.execute("VACUUM INTO ?", [to]));
    copied.map(drop).with_context(|| format!("cannot copy {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_database_is_migrated_once_and_never_backwards() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("test.db");
        let steps = ["CREATE TABLE t (a); INSERT INTO t VALUES (1)", "UPDATE t SET a = a + 1"];
        for known in [1, 2, 2] {
            let db = open_database(&path, &steps[..known]).unwrap();
            assert_eq!(db.query_row("SELECT a FROM t", [], |row| row.get(0)), Ok(known as u32));
        }
        let error = open_database(&path, &steps[..1]).unwrap_err();
        assert!(format!("{error:#}").contains("format 2, and needs a newer kindling"));
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

//! The connections to PostgreSQL, and the time limit and errors of each call.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::anyhow;
use deadpool_postgres::{Manager, Object, Pool, PoolError};
use kindling_client::tls::{Trust, trusting_nobody};
use tokio::runtime::{Builder, Runtime};
use tokio_postgres::Row;
use tokio_postgres::config::SslMode;
use tokio_postgres::types::ToSql;
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::context::TokioContext;

const MIN_TIMEOUT: Duration = Duration::from_secs(4);

/// For the calls that read a whole table, and that no request waits for.
pub(crate) const LONG_TIMEOUT: Duration = Duration::from_secs(120);

/// A statement that selects from this is committed without waiting for the disk.
pub(crate) const NO_SYNC: &str = "set_config('synchronous_commit', 'off', true)";

pub(crate) const PLAN_ONCE: &str = "-c plan_cache_mode=force_generic_plan";

/// Planning a write takes longer than running it, so it is planned once. That plan must use the
/// indexes although the tables may still be small.
pub const WRITE_OPTIONS: &str =
    "-c plan_cache_mode=force_generic_plan -c enable_seqscan=off -c jit=off";

/// Runs the connections' tasks, so that a call can come from any thread.
static CONNECTIONS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(2).thread_name("postgres").enable_all().build().expect("it starts")
});

/// The first halves of the advisory locks' keys.
#[derive(Clone, Copy)]
pub(crate) enum Lock {
    Schema = 0x4b69_6e00,
    Leader,
    Quota,
    Events,
    Garbage,
}

impl Lock {
    /// The call that takes it until the end of the transaction.
    pub fn exclusive(self, part: i32) -> String {
        format!("pg_advisory_xact_lock({}, {part})", self as i32)
    }

    pub fn shared(self) -> String {
        format!("pg_advisory_xact_lock_shared({}, 0)", self as i32)
    }
}

pub(crate) type Values<'a> = &'a [&'a (dyn ToSql + Sync)];

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A retry may succeed. A write may or may not have been committed.
    #[error("PostgreSQL is not available: {0}")]
    Unavailable(String),
    /// The operator must change something.
    #[error("{0}")]
    Refused(String),
    #[error("the fleet has given this node up for lost")]
    SessionEnded,
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        match error.as_db_error() {
            // These classes are a wrong login, a missing database and a missing privilege.
            Some(it) if ["28", "3D", "42501"].iter().any(|c| it.code().code().starts_with(c)) => {
                Self::Refused(format!("PostgreSQL refuses: {}", it.message()))
            }
            Some(it) => Self::Unavailable(it.message().into()),
            None => Self::Unavailable(format!("{:#}", anyhow::Error::from(error))),
        }
    }
}

#[derive(Clone)]
pub struct Metastore {
    pool: Pool,
    settings: Arc<(tokio_postgres::Config, MakeRustlsConnect)>,
    failures: Arc<AtomicU64>,
    timeout: Duration,
}

/// One that is dropped may be in the middle of anything, so it is closed.
pub(crate) struct Connection(Option<Object>);

impl Connection {
    pub async fn commit(self) -> Result<()> {
        self.batch_execute("COMMIT").await?;
        self.release();
        Ok(())
    }

    /// Gives it back to the pool.
    fn release(mut self) {
        self.0 = None;
    }
}

impl std::ops::Deref for Connection {
    type Target = Object;

    fn deref(&self) -> &Object {
        self.0.as_ref().expect("only its end takes it")
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}

impl Metastore {
    /// Sends nothing. Call it on a thread that is not pinned to a core. No error quotes the URL.
    pub fn open(url: &str, connections: usize) -> anyhow::Result<Self> {
        Self::open_for_lease(url, connections, Duration::ZERO)
    }

    /// A long lease is for slow machines, so a call may then take a quarter of it.
    pub fn open_for_lease(url: &str, connections: usize, lease: Duration) -> anyhow::Result<Self> {
        let invalid = || {
            anyhow!("it must be a URL like postgres://USER:PASSWORD@HOST/DATABASE?sslmode=require")
        };
        // The driver does not know these two, and here `require` verifies as much.
        let url = ["verify-full", "verify-ca"].iter().fold(url.to_owned(), |url, mode| {
            url.replace(&format!("sslmode={mode}"), "sslmode=require")
        });
        let mut config: tokio_postgres::Config = url.parse().map_err(|_| invalid())?;
        if config.get_hosts().is_empty() {
            return Err(invalid());
        }
        let tls = if config.get_ssl_mode() == SslMode::Require {
            Trust::of_host()?.into_config()
        } else {
            config.ssl_mode(SslMode::Disable);
            trusting_nobody()
        };
        let timeout = MIN_TIMEOUT.max(lease / 4);
        // A client that has vanished must not keep its locks.
        let options = format!(
            "-c idle_in_transaction_session_timeout={} -c client_connection_check_interval=2s {}",
            timeout.as_millis() + 1000,
            config.get_options().unwrap_or_default()
        );
        config.application_name("kindling").options(options.trim());
        LazyLock::force(&CONNECTIONS);
        let settings = Arc::new((config, MakeRustlsConnect::new(tls)));
        Ok(Self { pool: pool(&settings, connections), settings, failures: Arc::default(), timeout })
    }

    /// For calls that must not wait behind others.
    pub fn with_own_connections(&self, count: usize) -> Self {
        Self { pool: pool(&self.settings, count), ..self.clone() }
    }

    /// One connection for calls that are frequent, with more `options` for the server.
    pub(crate) fn with_own_connection(&self, options: &str) -> Self {
        let mut settings = (*self.settings).clone();
        settings.0.options(format!("{} {options}", self.settings.0.get_options().unwrap_or("")));
        Self { pool: pool(&settings, 1), ..self.clone() }
    }

    /// How many calls have failed so far.
    pub fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    pub(crate) async fn query(&self, sql: &str, values: Values<'_>) -> Result<Vec<Row>> {
        self.query_within(self.timeout, sql, values).await
    }

    pub(crate) async fn query_within(
        &self,
        limit: Duration,
        sql: &str,
        values: Values<'_>,
    ) -> Result<Vec<Row>> {
        self.within(limit, async {
            let db = self.connection().await?;
            let rows = query(&db, sql, values).await?;
            db.release();
            Ok(rows)
        })
        .await
    }

    /// Begins a transaction that holds an advisory lock. `lock` is the call that takes it. Use it
    /// inside [`Self::in_time`].
    pub(crate) async fn lock(&self, lock: &str) -> Result<Connection> {
        let db = self.connection().await?;
        db.batch_execute(&format!("BEGIN; SELECT {lock}")).await?;
        Ok(db)
    }

    pub(crate) async fn in_time<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.within(self.timeout, call).await
    }

    pub(crate) async fn within<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let limited = async { tokio::time::timeout(limit, call).await };
        let late = |_| Error::Unavailable(format!("it did not answer in {} s", limit.as_secs()));
        let outcome = TokioContext::new(limited, CONNECTIONS.handle().clone()).await;
        outcome.map_err(late).flatten().inspect_err(|_| _ = self.failures.fetch_add(1, Relaxed))
    }

    async fn connection(&self) -> Result<Connection> {
        match self.pool.get().await {
            Ok(db) => Ok(Connection(Some(db))),
            Err(PoolError::Backend(error)) => Err(error.into()),
            Err(error) => Err(Error::Unavailable(error.to_string())),
        }
    }
}

pub(crate) async fn query(db: &Object, sql: &str, values: Values<'_>) -> Result<Vec<Row>> {
    Ok(db.query(&db.prepare_cached(sql).await?, values).await?)
}

fn pool((config, tls): &(tokio_postgres::Config, MakeRustlsConnect), size: usize) -> Pool {
    let pool = Pool::builder(Manager::new(config.clone(), tls.clone())).max_size(size);
    pool.build().expect("it has no timeout, and so needs no runtime")
}

/// Makes a call from a thread that may block, whether or not that thread has a runtime.
pub fn block_on<T>(call: impl Future<Output = T>) -> T {
    futures_executor::block_on(tokio::task::unconstrained(call))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mode_that_demands_tls_gets_it() {
        for (mode, wanted) in [
            ("require", SslMode::Require),
            ("verify-full", SslMode::Require),
            ("verify-ca", SslMode::Require),
            ("prefer", SslMode::Disable),
        ] {
            let store =
                Metastore::open(&format!("postgres://me@host/db?sslmode={mode}"), 1).unwrap();
            assert_eq!(store.settings.0.get_ssl_mode(), wanted, "{mode}");
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_being_quoted() {
        for url in ["", "mysql://me:hunter2@host/db", "postgres://me:hunter2@host:port/db"] {
            let error = Metastore::open(url, 1).err().unwrap().to_string();
            assert!(error.contains("postgres://USER") && !error.contains("hunter2"), "{error}");
        }
    }
}

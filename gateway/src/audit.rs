//! The audit log: every decision, written to SQLite by a dedicated thread.
//!
//! A guest that produces records faster than they are written is slowed down, so none is skipped.
//! At its size limit, the log deletes the oldest records of the sandbox or tenant that has the
//! most. A guest therefore cannot push out others' records, or those of its own uses of secrets.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result};
use jiff::Timestamp;
use kindling_model::{AuditDetails, AuditRecord, Decision, List};
use kindling_snapfs::open_database;
use rusqlite::{Connection, named_params, params};
use tokio::sync::{Mutex, mpsc, oneshot};

use crate::Owner;
use crate::byte_counts::{ByteCounts, Direction};
use crate::policy::{Destination, Host};
use crate::refusal::Refusal;

const SCHEMA: &str = "
    CREATE TABLE records (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        tenant TEXT NOT NULL,
        sandbox TEXT NOT NULL,
        has_secrets INTEGER NOT NULL,
        record_json TEXT NOT NULL
    ) STRICT;
    CREATE INDEX by_tenant ON records (tenant);
    CREATE INDEX by_sandbox ON records (sandbox);
    CREATE INDEX by_kind ON records (sandbox, has_secrets)";

/// A record that is completed takes another number from the sequence of ids, as its revision.
const REVISIONS: &str = "
    ALTER TABLE records ADD revision INTEGER;
    CREATE INDEX by_revision ON records (coalesce(revision, id))";

const QUEUE_LEN: usize = 1024;

/// How many records are deleted at a time.
const PRUNE_BATCH: i64 = 256;

/// A query reads no more records than this for one page, since writes wait meanwhile.
const MAX_SCAN: usize = 10_000;

/// The longest guest-supplied text in a record, in characters.
const MAX_TEXT_LEN: usize = 400;

/// The connection or request that a record describes.
#[derive(Clone)]
pub struct Entry {
    protocol: &'static str,
    host: String,
    port: Option<u16>,
    /// The method and the path.
    request: Option<(String, String)>,
    pub secrets: Vec<String>,
    /// The record's `reason`, if the traffic is allowed.
    pub warning: Option<String>,
}

impl Entry {
    pub fn new(protocol: &'static str, host: &Host, port: Option<u16>) -> Self {
        Self {
            protocol,
            host: host.to_string(),
            port,
            request: None,
            secrets: Vec::new(),
            warning: None,
        }
    }

    pub fn to(protocol: &'static str, to: &Destination) -> Self {
        Self::new(protocol, &to.host, Some(to.port))
    }

    pub fn with_request(self, method: &str, path: &str) -> Self {
        Self { request: Some((truncate(method), truncate(path))), ..self }
    }

    pub fn complete(self, owner: &Owner, verdict: Result<&str, &Refusal>) -> AuditRecord {
        let (method, path) = self.request.unzip();
        AuditRecord {
            time: Timestamp::now(),
            tenant: owner.tenant.clone(),
            sandbox: owner.sandbox.clone(),
            protocol: self.protocol.into(),
            host: self.host,
            port: self.port,
            decision: if verdict.is_ok() { Decision::Allowed } else { Decision::Denied },
            rule: verdict.map_or_else(|refusal| refusal.rule.as_deref(), Some).map(Into::into),
            reason: verdict.err().map(|refusal| truncate(&refusal.for_audit())).or(self.warning),
            secrets: self.secrets,
            method,
            path,
        }
    }
}

pub fn truncate(text: &str) -> String {
    text.chars().take(MAX_TEXT_LEN).collect()
}

/// Which records to list.
#[derive(Default)]
pub struct AuditFilter {
    pub tenant: Option<String>,
    pub sandbox: Option<String>,
    pub host: Option<String>,
    pub decision: Option<Decision>,
    pub secret: Option<String>,
    pub since: Option<Timestamp>,
    pub cursor: Option<i64>,
    pub limit: usize,
}

/// The id that a record has been given, once it is written.
type WrittenId = Arc<AtomicI64>;

#[expect(clippy::large_enum_variant, reason = "most jobs are inserts")]
enum Write {
    Insert(AuditRecord, WrittenId),
    /// Adds these fields to a record.
    Complete(WrittenId, serde_json::Value),
}

#[expect(clippy::large_enum_variant, reason = "nearly every job is a write")]
enum Job {
    Write(Write),
    /// It runs after the writes that were queued before it.
    Read(Box<dyn FnOnce(&Log) + Send>),
}

/// The record of a request or a connection that is under way. Dropping this adds its outcome.
pub struct OpenRecord {
    pub status: Option<u16>,
    pub counts: Arc<ByteCounts>,
    id: WrittenId,
    jobs: mpsc::Sender<Job>,
}

impl Drop for OpenRecord {
    fn drop(&mut self) {
        let outcome = serde_json::json!({
            "status": self.status,
            "sent_bytes": self.counts.get(Direction::FromGuest),
            "received_bytes": self.counts.get(Direction::ToGuest),
        });
        let job = Job::Write(Write::Complete(self.id.clone(), outcome));
        if let Err(full) = self.jobs.try_send(job)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let jobs = self.jobs.clone();
            runtime.spawn(async move { drop(jobs.send(full.into_inner()).await) });
        }
    }
}

pub struct Audit {
    jobs: mpsc::Sender<Job>,
    /// Allows one query at a time, so that queries cannot fill the queue.
    reader: Mutex<()>,
    allowed: AtomicU64,
    denied: AtomicU64,
}

impl Audit {
    pub(crate) fn open(path: &Path, max_bytes: u64) -> Result<Self> {
        let mut log = Log::open(path, max_bytes)?;
        let (jobs, mut queue) = mpsc::channel(QUEUE_LEN);
        std::thread::Builder::new().name("audit".into()).spawn(move || {
            let _ = rustix::process::setpriority_process(None, crate::NICE);
            let mut batch = Vec::new();
            while queue.blocking_recv_many(&mut batch, QUEUE_LEN) > 0 {
                log.serve(batch.drain(..));
            }
        })?;
        Ok(Self { jobs, reader: Mutex::new(()), allowed: 0.into(), denied: 0.into() })
    }

    pub(crate) async fn write_open(
        &self,
        record: AuditRecord,
        counts: Arc<ByteCounts>,
    ) -> OpenRecord {
        OpenRecord { id: self.write(record).await, status: None, counts, jobs: self.jobs.clone() }
    }

    pub(crate) async fn write(&self, record: AuditRecord) -> WrittenId {
        let count = if record.decision == Decision::Allowed { &self.allowed } else { &self.denied };
        count.fetch_add(1, Relaxed);
        let id = WrittenId::default();
        let _ = self.jobs.send(Job::Write(Write::Insert(record, id.clone()))).await;
        id
    }

    /// Lists records newest first, including every decision made before the call. A page may be
    /// short or empty and still have a next page.
    pub async fn list(&self, filter: AuditFilter) -> Result<List<AuditDetails>> {
        self.read(move |log| log.read(&filter)).await
    }

    /// Up to `most` records that were written or completed after the revision `after`, in that order.
    /// Each comes with its revision and its id.
    pub async fn following(
        &self,
        after: i64,
        most: usize,
    ) -> Result<Vec<(i64, i64, AuditDetails)>> {
        let read = move |log: &Log| {
            let sql = "SELECT coalesce(revision, id), id, record_json FROM records \
                       WHERE coalesce(revision, id) > ? ORDER BY 1 LIMIT ?";
            let parse = |row: &rusqlite::Row| {
                Ok((row.get(0)?, row.get(1)?, serde_json::from_str(row.get_ref(2)?.as_str()?)?))
            };
            log.db.prepare_cached(sql)?.query_and_then([after, most as i64], parse)?.collect()
        };
        self.read(read).await
    }

    pub async fn delete_tenant(&self, tenant: String) -> Result<()> {
        self.read(|log| {
            Ok(log.db.execute("DELETE FROM records WHERE tenant = ?", [tenant]).map(drop)?)
        })
        .await
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Log) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (_turn, (done, outcome)) = (self.reader.lock().await, oneshot::channel());
        let job = move |log: &Log| {
            if !done.is_closed() {
                let _ = done.send(read(log).context("cannot read the audit log"));
            }
        };
        let _ = self.jobs.send(Job::Read(Box::new(job))).await;
        outcome.await.context("the audit log has stopped")?
    }

    /// Returns once all that is queued has been written.
    pub async fn flush(&self) {
        let _ = self.list(AuditFilter::default()).await;
    }

    /// The numbers of allowed and of denied decisions since the daemon started.
    pub fn counts(&self) -> (u64, u64) {
        (self.allowed.load(Relaxed), self.denied.load(Relaxed))
    }
}

struct Log {
    db: Connection,
    max_bytes: u64,
    eviction_target: Option<EvictionTarget>,
    is_failing: bool,
}

impl Log {
    fn open(path: &Path, max_bytes: u64) -> Result<Self> {
        let db = open_database(path, &[SCHEMA, REVISIONS])?;
        db.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 4194304")?;
        Ok(Self { db, max_bytes, eviction_target: None, is_failing: false })
    }

    fn serve(&mut self, jobs: impl Iterator<Item = Job>) {
        let (mut records, mut reads) = (Vec::new(), Vec::new());
        for job in jobs {
            match job {
                Job::Write(record) => records.push(record),
                Job::Read(read) => reads.push(read),
            }
        }
        if !records.is_empty() {
            let error = self.write(&records).err();
            if let Some(error) = error.as_ref().filter(|_| !self.is_failing) {
                tracing::error!("audit records are being lost: {error}");
            }
            self.is_failing = error.is_some();
            // The ids of a failed transaction go to other records.
            for write in records.iter().filter(|_| self.is_failing) {
                if let Write::Insert(_, id) = write {
                    id.store(0, Relaxed);
                }
            }
        }
        reads.into_iter().for_each(|read| read(self));
    }

    fn write(&mut self, writes: &[Write]) -> Result<()> {
        let db = self.db.transaction()?;
        let used_bytes = || {
            let sql = "SELECT (page_count - freelist_count) * page_size \
                       FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
            db.prepare_cached(sql)?.query_row([], |row| row.get::<_, i64>(0))
        };
        for write in writes {
            write.apply(&db)?;
        }
        while used_bytes()? as u64 > self.max_bytes {
            let mut target =
                self.eviction_target.take().map_or_else(|| EvictionTarget::choose(&db), Ok)?;
            self.eviction_target = target.prune(&db)?.then_some(target);
        }
        Ok(db.commit()?)
    }

    fn read(&self, filter: &AuditFilter) -> Result<List<AuditDetails>> {
        let (narrowing, key) = match (&filter.sandbox, &filter.tenant) {
            (Some(sandbox), _) => ("sandbox = :key", Some(sandbox)),
            (None, Some(tenant)) => ("tenant = :key", Some(tenant)),
            (None, None) => (":key IS NULL", None),
        };
        // Another tenant's sandbox is not scanned, and gives no cursor.
        let sql = "SELECT tenant != ? FROM records WHERE sandbox = ? LIMIT 1";
        let values = params![filter.tenant, filter.sandbox];
        if matches!(self.db.query_row(sql, values, |row| row.get(0)), Ok(Some(true))) {
            return Ok(Vec::new().into());
        }
        let mut select = self.db.prepare_cached(&format!(
            "SELECT id, record_json FROM records WHERE {narrowing} AND id < :cursor \
             AND coalesce(tenant = :tenant, true) ORDER BY id DESC"
        ))?;
        let cursor = filter.cursor.unwrap_or(i64::MAX);
        let values = named_params! {":key": key, ":cursor": cursor, ":tenant": filter.tenant};
        let (mut rows, mut data, mut last, mut scanned) =
            (select.query(values)?, Vec::new(), cursor, 0);
        while let Some(row) = rows.next()? {
            if data.len() == filter.limit || scanned == MAX_SCAN {
                return Ok(List { data, next_cursor: Some(last.to_string()) });
            }
            let found: AuditDetails = serde_json::from_str(row.get_ref(1)?.as_str()?)?;
            data.extend(filter.passes(&found.record).then_some(found));
            (last, scanned) = (row.get(0)?, scanned + 1);
        }
        Ok(data.into())
    }
}

impl Write {
    fn apply(&self, db: &Connection) -> Result<()> {
        match self {
            Self::Insert(record, id) => {
                let (has_secrets, json) =
                    (!record.secrets.is_empty(), serde_json::to_string(record)?);
                let values = params![record.tenant, record.sandbox, has_secrets, json];
                let sql = "INSERT INTO records VALUES (NULL, ?, ?, ?, ?, NULL)";
                id.store(db.prepare_cached(sql)?.insert(values)?, Relaxed);
            }
            Self::Complete(id, outcome) => {
                db.prepare_cached("UPDATE sqlite_sequence SET seq = seq + 1")?.execute([])?;
                let sql = "UPDATE records SET record_json = json_patch(record_json, ?), \
                           revision = (SELECT seq FROM sqlite_sequence) WHERE id = ?";
                db.prepare_cached(sql)?.execute(params![outcome.to_string(), id.load(Relaxed)])?;
            }
        }
        Ok(())
    }
}

/// The sandbox or tenant whose records are deleted next. Choosing it scans whole indexes, so one
/// choice is reused for many records.
struct EvictionTarget {
    condition: &'static str,
    key: String,
    left: i64,
}

impl EvictionTarget {
    /// A sandbox that has over an eighth of the log, or else the tenant that has the most.
    fn choose(db: &Connection) -> Result<Self> {
        let largest = |columns, group| {
            let sql = format!(
                "SELECT {columns}, count(*) AS n FROM records GROUP BY {group} ORDER BY n DESC LIMIT 1"
            );
            db.query_row(&sql, [], |row| <(String, bool, i64)>::try_from(row))
        };
        let all: i64 = db.query_row("SELECT count(*) FROM records", [], |row| row.get(0))?;
        let (condition, key) = match largest("sandbox, has_secrets", "1, 2")? {
            (key, true, count) if count > all / 8 => ("sandbox = ? AND has_secrets = 1", key),
            (key, false, count) if count > all / 8 => ("sandbox = ? AND has_secrets = 0", key),
            _ => ("tenant = ?", largest("tenant, 0", "1")?.0),
        };
        Ok(Self { condition, key, left: all / 64 })
    }

    /// Deletes one batch. Returns whether more of this target's records should be deleted.
    fn prune(&mut self, db: &Connection) -> Result<bool> {
        let oldest = format!("SELECT id FROM records WHERE {} ORDER BY id LIMIT ?", self.condition);
        let mut delete =
            db.prepare_cached(&format!("DELETE FROM records WHERE id IN ({oldest})"))?;
        let count = delete.execute(params![self.key, PRUNE_BATCH])?;
        self.left -= PRUNE_BATCH;
        Ok(count > 0 && self.left > 0)
    }
}

impl AuditFilter {
    /// By all but its tenant and its sandbox.
    pub fn passes(&self, record: &AuditRecord) -> bool {
        self.host.as_ref().is_none_or(|host| host.eq_ignore_ascii_case(&record.host))
            && self.decision.is_none_or(|decision| decision == record.decision)
            && self.secret.as_ref().is_none_or(|secret| record.secrets.contains(secret))
            && self.since.is_none_or(|since| record.time >= since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn write(audit: &Audit, tenant: &str, host: &str) {
        let owner = Owner { tenant: tenant.into(), sandbox: format!("sb-{tenant}") };
        let entry = Entry::new("http", &Host::Name(host.into()), Some(80));
        let entry = entry.with_request("GET", &"/".repeat(5000));
        audit.write(entry.complete(&owner, Ok("*"))).await;
    }

    async fn hosts(audit: &Audit, filter: impl Fn() -> AuditFilter) -> Vec<String> {
        let (mut hosts, mut cursor) = (Vec::new(), None);
        loop {
            let page = audit.list(AuditFilter { cursor, limit: 300, ..filter() }).await.unwrap();
            hosts.extend(page.data.into_iter().map(|it| it.record.host));
            cursor = page.next_cursor.map(|cursor| cursor.parse().unwrap());
            if cursor.is_none() {
                return hosts;
            }
        }
    }

    #[tokio::test]
    async fn a_flood_stays_in_bounds_and_spares_others_records_and_its_own_secrets() {
        let dir = tempfile::tempdir().unwrap();
        let audit = Audit::open(&dir.path().join("audit.db"), 1 << 20).unwrap();
        write(&audit, "quiet", "early").await;
        for (sandbox, secrets) in [("sb-sibling", vec![]), ("sb-loud", vec!["key".into()])] {
            let owner = Owner { tenant: "loud".into(), sandbox: sandbox.into() };
            let entry = Entry { secrets, ..Entry::new("https", &Host::Name(sandbox.into()), None) };
            audit.write(entry.complete(&owner, Ok("*"))).await;
        }
        for number in 0..30_000 {
            write(&audit, "loud", &format!("n{number}")).await;
        }
        let of = |tenant: &str| AuditFilter { tenant: Some(tenant.into()), ..Default::default() };
        assert_eq!(hosts(&audit, || of("quiet")).await, ["early"]);
        let mut kept = hosts(&audit, || of("loud")).await;
        assert_eq!(kept.split_off(kept.len() - 2), ["sb-loud", "sb-sibling"]);
        let newest = (30_000 - kept.len()..30_000).rev().map(|number| format!("n{number}"));
        assert!(kept.len() > 800 && kept.iter().cloned().eq(newest), "{}", kept.len());
        let foreign = || AuditFilter { sandbox: Some("sb-loud".into()), ..of("quiet") };
        assert_eq!(hosts(&audit, foreign).await, [""; 0]);
        let files = std::fs::read_dir(dir.path()).unwrap();
        let bytes: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(bytes < 9 << 20, "{bytes}");
    }

    #[tokio::test]
    async fn a_rare_record_is_found_beyond_one_scan() {
        let dir = tempfile::tempdir().unwrap();
        let audit = Audit::open(&dir.path().join("audit.db"), 1 << 30).unwrap();
        for number in 0..MAX_SCAN + 5 {
            write(&audit, "one", &format!("n{number}")).await;
        }
        let rare = || AuditFilter { host: Some("N2".into()), ..Default::default() };
        assert_eq!(hosts(&audit, rare).await, ["n2"]);
    }
}

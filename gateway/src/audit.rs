//! The audit log: every decision, in SQLite, on a thread of its own.
//!
//! A guest whose records come faster than they are written is slowed, so none is skipped. At its
//! size the log drops the oldest records of the tenant that has the most, so that a tenant cannot
//! flush out another's.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result};
use jiff::Timestamp;
use kindling_client::model::{AuditRecord, Decision, List};
use kindling_snapfs::open_database;
use rusqlite::{Connection, named_params, params};
use tokio::sync::{Mutex, mpsc, oneshot};

use crate::Owner;
use crate::policy::{Destination, Host};
use crate::refusal::Refusal;

const SCHEMA: &str = "
    CREATE TABLE records (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        tenant TEXT NOT NULL,
        sandbox TEXT NOT NULL,
        record_json TEXT NOT NULL
    ) STRICT;
    CREATE INDEX by_tenant ON records (tenant);
    CREATE INDEX by_sandbox ON records (sandbox)";

const QUEUE: usize = 1024;

/// Records that are dropped at a time.
const PRUNE: u32 = 256;

/// A query reads no more records than this for one page, since writes wait meanwhile.
const MAX_SCAN: usize = 10_000;

/// Of any text that a guest chose, in characters.
const MAX_TEXT_LEN: usize = 400;

/// What a record is about.
#[derive(Clone)]
pub struct Entry {
    protocol: &'static str,
    host: String,
    port: Option<u16>,
    /// The method and the path.
    request: Option<(String, String)>,
    pub secrets: Vec<String>,
}

impl Entry {
    pub fn new(protocol: &'static str, host: &Host, port: Option<u16>) -> Self {
        Self { protocol, host: host.to_string(), port, request: None, secrets: Vec::new() }
    }

    pub fn to(protocol: &'static str, to: &Destination) -> Self {
        Self::new(protocol, &to.host, Some(to.port))
    }

    pub fn with_request(self, method: &str, path: &str) -> Self {
        Self { request: Some((cut(method), cut(path))), ..self }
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
            reason: verdict.err().map(|refusal| cut(&refusal.reason)),
            secrets: self.secrets,
            method,
            path,
        }
    }
}

pub fn cut(text: &str) -> String {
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

enum Job {
    Write(AuditRecord),
    Read(AuditFilter, oneshot::Sender<Result<List<AuditRecord>>>),
}

pub struct Audit {
    jobs: mpsc::Sender<Job>,
    /// Queries take turns, so that they cannot fill the queue.
    reader: Mutex<()>,
    allowed: AtomicU64,
    denied: AtomicU64,
}

impl Audit {
    pub(crate) fn open(path: &Path, max_bytes: u64) -> Result<Self> {
        let mut log = Log::open(path, max_bytes)?;
        let (jobs, mut queue) = mpsc::channel(QUEUE);
        std::thread::Builder::new().name("audit".into()).spawn(move || {
            let _ = rustix::process::setpriority_process(None, crate::NICE);
            let mut batch = Vec::new();
            while queue.blocking_recv_many(&mut batch, QUEUE) > 0 {
                log.serve(batch.drain(..));
            }
        })?;
        Ok(Self { jobs, reader: Mutex::new(()), allowed: 0.into(), denied: 0.into() })
    }

    pub(crate) async fn write(&self, record: AuditRecord) {
        let count = if record.decision == Decision::Allowed { &self.allowed } else { &self.denied };
        count.fetch_add(1, Relaxed);
        let _ = self.jobs.send(Job::Write(record)).await;
    }

    /// Newest first, with all that was decided before the call. A page may be short, or empty,
    /// and still have a next one.
    pub async fn list(&self, filter: AuditFilter) -> Result<List<AuditRecord>> {
        let (_turn, (done, page)) = (self.reader.lock().await, oneshot::channel());
        let _ = self.jobs.send(Job::Read(filter, done)).await;
        page.await.context("the audit log has stopped")?
    }

    /// Returns once all that is queued has been written.
    pub async fn flush(&self) {
        let _ = self.list(AuditFilter::default()).await;
    }

    /// How many decisions have allowed, and how many denied, since the start.
    pub fn counts(&self) -> (u64, u64) {
        (self.allowed.load(Relaxed), self.denied.load(Relaxed))
    }
}

struct Log {
    db: Connection,
    max_bytes: u64,
    /// Records by tenant, once the log has been full.
    counts: HashMap<String, i64>,
    is_failing: bool,
}

impl Log {
    fn open(path: &Path, max_bytes: u64) -> Result<Self> {
        let db = open_database(path, &[SCHEMA])?;
        db.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 4194304")?;
        Ok(Self { db, max_bytes, counts: HashMap::new(), is_failing: false })
    }

    fn serve(&mut self, jobs: impl Iterator<Item = Job>) {
        let (mut records, mut reads) = (Vec::new(), Vec::new());
        for job in jobs {
            match job {
                Job::Write(record) => records.push(record),
                Job::Read(filter, done) => reads.push((filter, done)),
            }
        }
        if !records.is_empty() {
            let error = self.write(&records).inspect_err(|_| self.counts.clear()).err();
            if let Some(error) = error.as_ref().filter(|_| !self.is_failing) {
                tracing::error!("audit records are being lost: {error}");
            }
            self.is_failing = error.is_some();
        }
        for (filter, done) in reads.into_iter().filter(|(_, done)| !done.is_closed()) {
            let _ = done.send(self.read(&filter).context("cannot read the audit log"));
        }
    }

    fn write(&mut self, records: &[AuditRecord]) -> Result<()> {
        let db = self.db.transaction()?;
        let used_bytes = || {
            let sql = "SELECT (page_count - freelist_count) * page_size \
                       FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
            db.prepare_cached(sql)?.query_row([], |row| row.get::<_, i64>(0))
        };
        for record in records {
            let values = params![record.tenant, record.sandbox, serde_json::to_string(record)?];
            db.prepare_cached("INSERT INTO records VALUES (NULL, ?, ?, ?)")?.execute(values)?;
            if !self.counts.is_empty() {
                *self.counts.entry(record.tenant.clone()).or_default() += 1;
            }
        }
        while used_bytes()? as u64 > self.max_bytes {
            if self.counts.is_empty() {
                let mut all = db.prepare("SELECT tenant, count(*) FROM records GROUP BY tenant")?;
                let counts = all.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?;
                self.counts = counts.collect::<rusqlite::Result<_>>()?;
            }
            let most = self.counts.iter_mut().filter(|(_, count)| **count > 0);
            let Some((tenant, count)) = most.max_by_key(|(_, count)| **count) else { break };
            let sql = "DELETE FROM records WHERE id IN \
                       (SELECT id FROM records WHERE tenant = ? ORDER BY id LIMIT ?)";
            *count -= db.prepare_cached(sql)?.execute(params![tenant, PRUNE])?.max(1) as i64;
        }
        Ok(db.commit()?)
    }

    fn read(&self, filter: &AuditFilter) -> Result<List<AuditRecord>> {
        let (narrowing, key) = match (&filter.sandbox, &filter.tenant) {
            (Some(sandbox), _) => ("sandbox = :key", Some(sandbox)),
            (None, Some(tenant)) => ("tenant = :key", Some(tenant)),
            (None, None) => (":key IS NULL", None),
        };
        // The tenant is matched here, so that a cursor says nothing of another's records.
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
            let record = serde_json::from_str(row.get_ref(1)?.as_str()?)?;
            data.extend(filter.passes(&record).then_some(record));
            (last, scanned) = (row.get(0)?, scanned + 1);
        }
        Ok(data.into())
    }
}

impl AuditFilter {
    fn passes(&self, record: &AuditRecord) -> bool {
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
        let owner =
            Owner { tenant: tenant.into(), sandbox: format!("sb-{tenant}"), secrets: vec![] };
        let entry = Entry::new("http", &Host::Name(host.into()), Some(80));
        let entry = entry.with_request("GET", &"/".repeat(5000));
        audit.write(entry.complete(&owner, Ok("*"))).await;
    }

    async fn hosts(audit: &Audit, filter: impl Fn() -> AuditFilter) -> Vec<String> {
        let (mut hosts, mut cursor) = (Vec::new(), None);
        loop {
            let page = audit.list(AuditFilter { cursor, limit: 300, ..filter() }).await.unwrap();
            hosts.extend(page.data.into_iter().map(|record| record.host));
            cursor = page.next_cursor.map(|cursor| cursor.parse().unwrap());
            if cursor.is_none() {
                return hosts;
            }
        }
    }

    #[tokio::test]
    async fn a_flood_stays_in_bounds_and_spares_other_tenants() {
        let dir = tempfile::tempdir().unwrap();
        let audit = Audit::open(&dir.path().join("audit.db"), 1 << 20).unwrap();
        write(&audit, "quiet", "early").await;
        for number in 0..30_000 {
            write(&audit, "loud", &format!("n{number}")).await;
        }
        let of = |tenant: &str| AuditFilter { tenant: Some(tenant.into()), ..Default::default() };
        assert_eq!(hosts(&audit, || of("quiet")).await, ["early"]);
        let kept = hosts(&audit, || of("loud")).await;
        let newest = (30_000 - kept.len()..30_000).rev().map(|number| format!("n{number}"));
        assert!(kept.len() > 900 && kept.iter().cloned().eq(newest), "{}", kept.len());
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

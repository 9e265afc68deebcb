//! Records what sandboxes use, and their logs, in `metering.db`.
//!
//! An *observation* says what state a sandbox has been in since the one before it. The time between
//! the two is added to the sandbox's last segment, in the transaction that moves that segment's end.
//! So no time is counted twice, and a daemon that is killed leaves the rest to the next one.
//!
//! One thread reads the VMs' gauges, and another writes. A slow disk therefore delays no teardown.

mod history;
mod tables;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use kindling_metastore::{Segment, SegmentQuery};
use kindling_model::{Pairs, Size, State};
use kindling_snapfs::Database;
use rusqlite::Connection;
use tokio::sync::{mpsc, oneshot};

pub use self::history::{History, Sample};
pub use self::tables::Tables;
use self::tables::{Period, VmReading};
use crate::clock::now;
use crate::journal::SandboxRecord;
use crate::machine::Berth;
use crate::tenants::Caller;
use crate::vm::{Gauges, Instance};

/// An observation that finds the queue full is dropped, and the next one covers its time.
const QUEUE_LEN: usize = 65_536;
const BATCH_LEN: usize = 1024;

/// How many observations are kept for another try while the database cannot be written.
const MAX_UNWRITTEN: usize = 8192;

/// Usage keeps a sandbox's labels, in the order of their keys, as far as they fit in this.
const MAX_METADATA_BYTES: usize = 4096;

/// Why a sandbox is observed.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// Its state or its labels are about to change.
    Change,
    /// It is the regular sample, which also goes into the [`History`].
    Sample,
    /// A report ends about now. Later usage goes into a new segment, so that it cannot alter that report.
    Report,
    /// The time up to now is not this host's to count.
    Skip,
}

pub struct Meter {
    pub history: Arc<History>,
    db: Arc<Database>,
    /// A second connection, so that no write waits for a report.
    reader: Database,
    queue: mpsc::Sender<Box<Job>>,
}

#[expect(clippy::large_enum_variant, reason = "each job is boxed")]
enum Job {
    Observe {
        period: Period,
        vm: Option<HeldVm>,
    },
    /// It is answered once all earlier jobs are written.
    Flush(oneshot::Sender<()>),
}

struct HeldVm {
    gauges: Arc<Gauges>,
    berth: Option<Arc<Berth>>,
    jail: String,
    keeps_console: bool,
}

impl Meter {
    /// This blocks.
    pub fn open(path: &Path) -> Result<Self> {
        let db = Arc::new(Database::start("metering", tables::open(path)?)?);
        let ((queue, jobs), history) = (mpsc::channel(QUEUE_LEN), Arc::<History>::default());
        let (readings, unwritten) = mpsc::channel(QUEUE_LEN);
        let (own_history, own_db) = (history.clone(), db.clone());
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        thread("gauges").spawn(move || read_gauges(jobs, &own_history, &readings))?;
        thread("meter").spawn(move || write(unwritten, &own_db))?;
        Ok(Self { history, db, reader: Database::start("usage", tables::open(path)?)?, queue })
    }

    /// It does not block. Calls for one sandbox must not overlap.
    pub fn observe(
        &self,
        owner: &Caller,
        record: &SandboxRecord,
        state: State,
        vm: Option<&Instance>,
        occasion: Occasion,
    ) {
        let Size { vcpus, memory_mib, disk_mib } = record.details.size;
        let has_disk = state != State::Failed || record.status.disk.is_some();
        let segment = Segment {
            sandbox: record.id.to_string(),
            from_us: record.created_at.as_microsecond(),
            to_us: now().as_microsecond(),
            tenant: record.tenant.to_string(),
            metadata: labels(&record.settings.metadata),
            is_running: state == State::Running,
            memory_mib: vm.map_or(0, |_| memory_mib.into()),
            disk_mib: if has_disk { disk_mib.into() } else { 0 },
            cpu_ms: 0,
            egress_bytes: vm
                .and_then(|it| it.egress.as_ref())
                .filter(|_| occasion != Occasion::Skip)
                .map_or(0, |it| it.take_unmetered_bytes() as i64),
        };
        let vm = vm.map(|vm| HeldVm {
            berth: vm.gauges.berth(),
            gauges: vm.gauges.clone(),
            jail: vm.jail_id.clone(),
            // The console can show a tenant's data, and is not sealed.
            keeps_console: !owner.has_own_key(),
        });
        let period = Period {
            id: record.id,
            segment,
            vcpus,
            vm: None,
            is_counted: occasion != Occasion::Skip,
            is_final: occasion == Occasion::Report,
            is_sample: occasion == Occasion::Sample,
        };
        let _ = self.queue.try_send(Job::Observe { period, vm }.into());
    }

    /// Returns once all earlier observations are written.
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let _ = self.queue.send(Job::Flush(done).into()).await;
        let _ = flushed.await;
    }

    pub async fn with_tables<T: Send + 'static>(
        &self,
        job: impl FnOnce(Tables) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.db.run(|db| in_transaction(db, job)).await
    }

    pub async fn segments(&self, query: SegmentQuery) -> Result<Vec<Segment>> {
        self.reader.run(move |db| Tables(db).segments(&query)).await
    }
}

fn in_transaction<T>(db: &Connection, job: impl FnOnce(Tables) -> Result<T>) -> Result<T> {
    let transaction = db.unchecked_transaction()?;
    let result = job(Tables(&transaction))?;
    Ok(transaction.commit().map(|()| result)?)
}

fn labels(metadata: &Pairs) -> String {
    let mut room = MAX_METADATA_BYTES;
    let fits = |(key, value): &(&String, &String)| {
        let bytes = serde_json::json!([key, value]).to_string().len();
        room.checked_sub(bytes).map(|left| room = left).is_some()
    };
    serde_json::Value::from_iter(
        metadata.iter().filter(fits).map(|(key, value)| (key.clone(), value.clone())),
    )
    .to_string()
}

fn read_gauges(
    mut jobs: mpsc::Receiver<Box<Job>>,
    history: &History,
    readings: &mpsc::Sender<Box<Job>>,
) {
    while let Some(mut job) = jobs.blocking_recv() {
        if let Job::Observe { period, vm } = &mut *job
            && let Some(HeldVm { gauges, berth, jail, keeps_console }) = vm.take()
        {
            let (usage, console) = gauges.read(berth.as_deref());
            if let Some(usage) =
                usage.as_ref().filter(|_| period.is_sample && period.segment.is_running)
            {
                history.add(period.id, &jail, period.segment.to_us, usage);
            }
            period.vm = Some(VmReading {
                cpu_ms: usage.map_or(0, |it| it.cpu_time.as_millis() as i64),
                pooled_cpu_ms: gauges.pooled_cpu_ms() as i64,
                console: if keeps_console { console } else { Default::default() },
                jail,
            });
        }
        let _ = readings.blocking_send(job);
    }
}

fn write(mut jobs: mpsc::Receiver<Box<Job>>, db: &Database) {
    let (mut batch, mut periods, mut is_failing) = (Vec::new(), Vec::new(), false);
    while jobs.blocking_recv_many(&mut batch, BATCH_LEN) > 0 {
        let mut flushes = Vec::new();
        for job in batch.drain(..) {
            match *job {
                Job::Observe { period, .. } => periods.push(period),
                Job::Flush(done) => flushes.push(done),
            }
        }
        let copy = periods.clone();
        let add = |tables: Tables| copy.into_iter().try_for_each(|it| tables.add_period(it));
        let error = kindling_metastore::block_on(db.run(|db| in_transaction(db, add))).err();
        if let Some(error) = error.as_ref().filter(|_| !is_failing) {
            tracing::error!("usage is not being recorded: {error:#}");
        }
        is_failing = error.is_some();
        periods.truncate(if is_failing { MAX_UNWRITTEN } else { 0 });
        periods.iter_mut().flat_map(|it| &mut it.vm).for_each(|it| it.console = Default::default());
        flushes.into_iter().for_each(|done| _ = done.send(()));
    }
}

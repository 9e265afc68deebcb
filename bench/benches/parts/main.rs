//! The parts of the create path, each alone, on the real code. `make bench-parts` runs it.

mod pages;

use std::hint::black_box;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput};
use kindling_bench::lab::{Daemon, Setup, Workspace};
use kindling_client::model::{DEFAULT_TEMPLATE, Source};
use kindling_model::{SandboxId, TenantName};
use kindling_netfast::Slots;
use kindling_pool::{Pool, Refill};
use kindling_runtime::journal::{Change, Journal, SandboxRecord, SqliteJournal, Status};
use kindling_runtime::{Config, VmmSetting};
use kindling_snapfs::pages::PageServer;
use kindling_snapfs::{StateDir, Store, TemplateFile, clone_file};
use kindling_wire::{GuestLink, HostLink, MAX_CHUNK_BYTES, Stream, ToHost};
use tokio::runtime::Runtime;

fn main() {
    if std::env::args().nth(1).as_deref() == Some(PageServer::SUBCOMMAND) {
        let (control, counters) = (std::io::stdin(), std::io::stdout());
        return kindling_snapfs::pages::serve(control.as_fd(), counters.as_fd()).unwrap();
    }
    let state = std::env::var("KINDLING_STATE_DIR").expect("run this through `make bench-parts`");
    let workspace = Workspace::new(&StateDir::new(Path::new(&state)).unwrap()).unwrap();
    let store = Store::open(workspace.copy().unwrap().0.lock().unwrap()).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let criterion = &mut Criterion::default().configure_from_args();
    pool(criterion, &runtime);
    journal(criterion, &runtime, &store);
    reflink(criterion, &store);
    slot(criterion);
    pages::faults_and_prefetch(criterion, &store);
    wire(criterion);
    hit(criterion, &runtime, &workspace);
    criterion.final_summary();
}

/// Sums `iterations` runs of a step that times itself, so that its set-up is excluded.
fn timed(iterations: u64, mut step: impl FnMut() -> Duration) -> Duration {
    (0..iterations).map(|_| step()).sum()
}

fn pool(criterion: &mut Criterion, runtime: &Runtime) {
    // Only lane 0 is filled, so a take from lane 1 is a steal.
    for (name, home) in [("pool/take", 0), ("pool/steal", 1)] {
        criterion.bench_function(name, |bencher| {
            bencher.iter_custom(|count| {
                let (pool, turns) =
                    (Pool::new(2, 2 * count as usize), tokio::sync::Semaphore::new(1));
                runtime.block_on(async {
                    let full = async {
                        while pool.ready() < count as usize {
                            tokio::task::yield_now().await;
                        }
                    };
                    tokio::select! {
                        () = pool.fill(0, &turns, async |_| Refill::Made(0u64)) => {}
                        () = full => {}
                    }
                });
                let began = Instant::now();
                (0..count).for_each(|_| assert!(black_box(pool.take(home)).is_some()));
                began.elapsed()
            });
        });
    }
}

fn journal(criterion: &mut Criterion, runtime: &Runtime, store: &Store) {
    let journal: &dyn Journal = &SqliteJournal::open(&store.state().journal()).unwrap().0;
    let record = SandboxRecord {
        id: SandboxId::from_bytes([1; 8]),
        tenant: TenantName::admin(),
        template: DEFAULT_TEMPLATE.into(),
        is_from_pool: true,
        created_at: jiff::Timestamp::now(),
        parent_id: None,
        secrets: Vec::new(),
        settings: Default::default(),
        details: Default::default(),
        status: Status::new(None),
    };
    let commit = |change| runtime.block_on(journal.commit(vec![change])).unwrap();
    let append = || {
        let began = Instant::now();
        commit(Change::SandboxCreated(record.clone().into()));
        let took = began.elapsed();
        commit(Change::SandboxDeleted(record.id));
        took
    };
    criterion.bench_function("journal/append", |b| b.iter_custom(|count| timed(count, append)));
}

fn reflink(criterion: &mut Criterion, store: &Store) {
    let disk = store.template(DEFAULT_TEMPLATE).unwrap().file(TemplateFile::Disk);
    let copy = store.jails_dir().join("copy");
    let clone = || {
        let began = Instant::now();
        clone_file(&disk, &copy).unwrap();
        let took = began.elapsed();
        std::fs::remove_file(&copy).unwrap();
        took
    };
    criterion.bench_function("store/reflink", |b| b.iter_custom(|count| timed(count, clone)));
}

fn slot(criterion: &mut Criterion) {
    let first = Config::default().first_uid.get();
    let slots = Slots::new(first..first + 1);
    slots.keep_spare(1).unwrap();
    criterion.bench_function("slot/recycle", |bencher| bencher.iter(|| slots.take().unwrap()));
    assert_eq!(slots.counts().free, 1);
}

fn wire(criterion: &mut Criterion) {
    let (mut host, mut guest) = (HostLink::new(1), GuestLink::default());
    host.connected();
    let mut group = criterion.benchmark_group("wire");
    for len in [16, MAX_CHUNK_BYTES] {
        let bytes = (0..len).map(|n| n as u8).collect();
        let message = ToHost::Output { command: 1, stream: Stream::Stdout, bytes };
        group.throughput(Throughput::Bytes(len as u64)).bench_function(
            format!("{len} bytes"),
            |b| {
                b.iter(|| {
                    while let bytes @ [_, ..] = host.outgoing() {
                        let len = bytes.len();
                        guest.feed(bytes);
                        host.wrote(len);
                    }
                    assert!(guest.receive().is_none());
                    guest.send(&message).unwrap();
                    while let bytes @ [_, ..] = guest.outgoing() {
                        let len = bytes.len();
                        host.feed(bytes);
                        guest.wrote(len);
                    }
                    host.receive().unwrap().unwrap()
                });
            },
        );
    }
}

/// Measures a pool hit over HTTP, on a real daemon with a real VM in its pool.
fn hit(criterion: &mut Criterion, runtime: &Runtime, workspace: &Workspace) {
    let (config, setup) = (
        Config { vmm: VmmSetting::Qemu, ..Config::default() },
        Setup { pool: 1, ..Setup::default() },
    );
    let daemon =
        runtime.block_on(Daemon::start(workspace, Path::new("kindling"), &config, setup)).unwrap();
    let create = async || {
        daemon.wait_until_idle().await.unwrap();
        let sample = daemon.workload.once(Instant::now()).await.unwrap();
        assert_eq!(sample.source, Source::Pool);
        sample.create
    };
    let mut group = criterion.benchmark_group("create");
    group
        .sampling_mode(SamplingMode::Flat)
        .sample_size(20)
        .measurement_time(Duration::from_secs(20));
    group.bench_function("pool hit", |b| {
        b.iter_custom(|count| timed(count, || runtime.block_on(create())))
    });
}

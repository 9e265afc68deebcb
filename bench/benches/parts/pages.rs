//! The real page server, with this process in the VMM's place.

use std::fs;
use std::hint::black_box;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use kindling_snapfs::pages::{PageServer, Paging, WorkingSet};
use kindling_snapfs::{Snapshot, Store};
use memmap2::MmapMut;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use userfaultfd::UffdBuilder;

use crate::timed;

const BYTES: usize = 8 << 20;
const PAGE: usize = 4096;

pub fn faults_and_prefetch(criterion: &mut Criterion, store: &Store) {
    let (server, scratch) = (PageServer::new().unwrap(), store.scratch("pages").unwrap());
    let mut group = criterion.benchmark_group("pages");
    group.throughput(Throughput::Bytes(BYTES as u64)).sample_size(20);
    for (name, prefetched) in [("faults", 0), ("prefetch", BYTES)] {
        let folder = scratch.path().join(name);
        fs::create_dir(&folder).unwrap();
        let snapshot = Snapshot::in_folder(&folder);
        fs::write(&snapshot.memory, vec![1; BYTES]).unwrap();
        let log: Vec<_> = (0..prefetched as u64).step_by(PAGE).flat_map(u64::to_le_bytes).collect();
        WorkingSet::from_log(&log).save(&snapshot.working_set).unwrap();
        // As a berth does, a waiting session keeps the working set loaded.
        let _berth = attach(&server, &snapshot);
        group.bench_function(name, |b| {
            b.iter_custom(|n| timed(n, || touch_all(&server, &snapshot)))
        });
    }
    server.stop();
}

/// Returns the VMM's socket, and what keeps its session open: a pipe stands in for its pidfd.
fn attach(server: &PageServer, snapshot: &Snapshot) -> (UnixStream, impl Sized + use<>) {
    let name = format!("kindling-bench-{}", kindling_loadgen::Token::default().text);
    let fifo = snapshot.memory.with_file_name(&name);
    let address = SocketAddr::from_abstract_name(name).unwrap();
    let (listener, (ended, alive)) =
        (UnixListener::bind_addr(&address).unwrap(), std::io::pipe().unwrap());
    let session =
        server.attach(snapshot, &Paging::Prefetch, listener, ended.as_fd(), &fifo).unwrap();
    fs::remove_file(fifo).unwrap();
    (UnixStream::connect_addr(&address).unwrap(), (session, alive))
}

/// The time from the handshake until every page has been read.
fn touch_all(server: &PageServer, snapshot: &Snapshot) -> Duration {
    let mut memory = MmapMut::map_anon(BYTES).unwrap();
    let uffd = UffdBuilder::new().close_on_exec(true).non_blocking(true).create().unwrap();
    uffd.register(memory.as_mut_ptr().cast(), BYTES).unwrap();
    let regions = serde_json::json!([{"base_host_virt_addr": memory.as_ptr() as usize, "size": BYTES, "offset": 0}]);
    let (socket, _session) = attach(server, snapshot);
    let (mut space, fds) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [uffd.as_fd()]);
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&fds));

    let began = Instant::now();
    let text = regions.to_string();
    sendmsg(&socket, &[IoSlice::new(text.as_bytes())], &mut attached, SendFlags::empty()).unwrap();
    // Leave the page server the only copy of the descriptor, so that reads cannot hang if it dies.
    drop(uffd);
    assert!(memory.iter().step_by(PAGE).all(|byte| black_box(*byte) == 1));
    began.elapsed()
}

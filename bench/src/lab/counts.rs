//! Counts what a request makes the host do. Hardware pays for the same events as an emulator, and
//! their counts are steady where times are not.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use kindling_client::model::{Fork, Source};
use kindling_vmm::Kind;

use super::counters::{EventCount, Tracepoints};
use super::daemon::{Daemon, Setup};
use super::{Lab, process};
use crate::report::Report;

const CHILDREN: usize = 4;

/// A new VM has been put under its limits by now, which is no part of the next request.
const SETTLED: Duration = Duration::from_secs(3);

/// Each count that the kernel takes, and its tracepoints.
const EVENTS: [(&str, &[&str]); 2] = [
    ("system_calls", &["raw_syscalls/sys_enter"]),
    (
        "fsyncs",
        &["syscalls/sys_enter_fsync", "syscalls/sys_enter_fdatasync", "syscalls/sys_enter_syncfs"],
    ),
];
const KVM_EVENTS: [(&str, &[&str]); 2] =
    [("vm_exits", &["kvm/kvm_exit"]), ("vm_exits_for_pages", &["kvm/kvm_page_fault"])];

/// Each count that the daemon takes, and its metric.
const METRICS: [(&str, &str); 3] = [
    ("faults_served", "page_faults_total"),
    ("guest_round_trips", "guest_round_trips_total"),
    ("vmm_round_trips", "vmm_requests_total"),
];

struct Counting<'a, 'plan> {
    lab: &'a Lab<'plan>,
    tracepoints: Tracepoints,
    /// By the figure's name.
    readings: BTreeMap<String, Vec<f64>>,
}

pub async fn run(lab: &Lab<'_>, report: &mut Report) -> Result<()> {
    let can_count = |it: Tracepoints| it.count(EVENTS[1].1, &[std::process::id()]).map(|_| it);
    let tracepoints = match Tracepoints::open().and_then(can_count) {
        Ok(tracepoints) => tracepoints,
        Err(error) => {
            report.method.push(format!("Counts: this host does not allow them: {error:#}."));
            return Ok(());
        }
    };
    let daemon = lab.start(Setup { pool: 1, refills_on_request: true, ..Setup::default() }).await?;
    let mut counting = Counting { lab, tracepoints, readings: BTreeMap::new() };
    let rounds = lab.scale(3, 1);
    for round in 1..=rounds {
        (lab.plan.progress)(format!("Counts, round {round} of {rounds}"));
        counting.take_round(&daemon).await?;
    }
    if lab.vmm == Kind::Firecracker {
        let setup = Setup { maps_file: true, refills_on_request: true, ..Setup::default() };
        let mapped = lab.start(setup).await?;
        for _ in 0..rounds {
            lab.wait_for_quiet().await?;
            let miss = async { mapped.workload.hold(Instant::now()).await };
            let (id, _) = counting.count(&mapped, "miss_file", 1, miss).await?;
            mapped.workload.delete(&id).await?;
        }
        lab.stop(mapped);
    }
    counting.readings.iter().for_each(|(name, readings)| report.add_value(name, readings));
    report.method.push(format!(
        "Counts: the median of {rounds}, from a request until its command has printed and ended, \
         with no refill. A child's are those of a fork of {CHILDREN}, divided by {CHILDREN}."
    ));
    lab.stop(daemon);
    Ok(())
}

impl Counting<'_, '_> {
    async fn take_round(&mut self, daemon: &Daemon) -> Result<()> {
        let Daemon { client, workload, .. } = daemon;
        let create = async |source| {
            let (id, sample) = workload.hold(Instant::now()).await?;
            ensure!(sample.source == source, "the sandbox came from {:?}", sample.source);
            Ok(id)
        };
        self.lab.wait_for_quiet().await?;
        let hit = self.count(daemon, "hit", 1, create(Source::Pool)).await?;
        let id = self.count(daemon, "miss", 1, create(Source::Restore)).await?;
        workload.delete(&hit).await?;

        client.suspend(&id).await?;
        self.lab.wait_for_quiet().await?;
        self.count(daemon, "wake", 1, async { workload.run_probe(&id, Instant::now()).await })
            .await?;

        self.lab.wait_for_quiet().await?;
        let fork = async {
            let request = Fork { count: Some(CHILDREN), metadata: None };
            let children = client.fork(&id, &request).await?;
            try_join_all(children.iter().map(|it| workload.run_probe(&it.id, Instant::now())))
                .await?;
            Ok(children)
        };
        let children = self.count(daemon, "fork_child", CHILDREN, fork).await?;
        daemon.delete_all(children.into_iter().map(|it| it.id).chain([id]).collect()).await
    }

    /// Counts the work of the daemon, its page server and its VMMs during `request`, for each of
    /// the sandboxes that it starts.
    async fn count<T>(
        &mut self,
        daemon: &Daemon,
        scenario: &str,
        sandboxes: usize,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::time::sleep(SETTLED).await;
        let processes = [process::children(daemon.pid()), vec![daemon.pid()]].concat();
        let of_kvm = KVM_EVENTS.iter().filter(|_| self.lab.vmm == Kind::Firecracker);
        let start = |(name, events): &(&'static str, &[&str])| {
            anyhow::Ok((*name, self.tracepoints.count(events, &processes)?))
        };
        let mut events: Vec<_> = EVENTS.iter().chain(of_kvm).map(start).collect::<Result<_>>()?;
        let copied_kib = || daemon.vmms().into_iter().map(process::anonymous_kib).sum::<u64>();
        let metric_names = METRICS.map(|(_, metric)| metric);

        let (kib_before, metrics_before) = (copied_kib(), daemon.metrics(metric_names).await?);
        let events_before = read_all(&mut events)?;
        let outcome = request.await?;
        let events_after = read_all(&mut events)?;
        let (kib_after, metrics_after) = (copied_kib(), daemon.metrics(metric_names).await?);

        let names =
            events.iter().map(|it| it.0).chain(METRICS.map(|it| it.0)).chain(["copied_kib"]);
        let before = [&events_before[..], &metrics_before, &[kib_before as f64]].concat();
        let after = [&events_after[..], &metrics_after, &[kib_after as f64]].concat();
        for (name, (before, after)) in names.zip(before.into_iter().zip(after)) {
            let readings = self.readings.entry(format!("counts.{scenario}.{name}")).or_default();
            readings.push((after - before).max(0.0) / sandboxes as f64);
        }
        Ok(outcome)
    }
}

fn read_all(events: &mut [(&str, EventCount)]) -> Result<Vec<f64>> {
    events.iter_mut().map(|(_, count)| Ok(count.read()? as f64)).collect()
}

//! Many requests: the rate that refill sustains, an open loop at half of it, and bursts.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::join_all;
use kindling_loadgen::{Latencies, Load, Pattern, StopAfter, Tally};

use super::baseline::Baseline;
use super::daemon::{Daemon, Setup};
use super::{Lab, POOL};
use crate::report::Report;

const BURST: usize = 4 * POOL;
const MAX_REFILLS: usize = 32;

pub async fn run(
    lab: &Lab<'_>,
    pooled: &Daemon,
    baseline: &Baseline,
    report: &mut Report,
) -> Result<()> {
    (lab.plan.progress)("The sustainable rate".into());
    lab.wait_for_quiet().await?;
    let sustainable =
        sustainable_rate(pooled, Duration::from_secs(lab.scale(15, 4) as u64)).await?;
    report.add_value("sustainable_per_s", &[sustainable]);

    let (rate, count) = (sustainable / 2.0, lab.scale(80, 12) as u64);
    (lab.plan.progress)(format!("An open loop at {rate:.1} a second"));
    lab.wait_for_quiet().await?;
    let mut tally = Tally::default();
    let load = Load { unit: async |due| pooled.workload.once(due).await, progress: &|_| {} };
    load.run(Pattern::Open { rate, poisson: true }, StopAfter::Count(count), &mut tally).await;
    report.add_tally("loaded", &tally);
    report.method.push(format!(
        "Loaded: {count} Poisson arrivals at {rate:.2} a second, half the sustainable rate."
    ));
    bursts(lab, pooled, baseline, report).await?;
    if lab.plan.quick { Ok(()) } else { repeated_burst(lab, report).await }
}

/// Takes each VM when it is ready, and so keeps the pool empty. None is deleted until the end, as
/// teardown would slow the refills.
async fn sustainable_rate(pooled: &Daemon, span: Duration) -> Result<f64> {
    let take_one = async || -> Result<String> {
        pooled.await_ready().await?;
        Ok(pooled.client.create(&pooled.workload.request()).await?.id)
    };
    let (mut drained, mut refilled) = (Vec::new(), Vec::new());
    for _ in 0..=POOL {
        drained.push(take_one().await?);
    }
    let began = Instant::now();
    while began.elapsed() < span && refilled.len() < MAX_REFILLS {
        refilled.push(take_one().await?);
    }
    let rate = refilled.len() as f64 / began.elapsed().as_secs_f64();
    pooled.delete_all([drained, refilled].concat()).await.map(|()| rate)
}

/// Neither Kindling nor the baseline deletes a VM until all VMs of the burst have answered.
async fn bursts(
    lab: &Lab<'_>,
    pooled: &Daemon,
    baseline: &Baseline,
    report: &mut Report,
) -> Result<()> {
    let (mut ours, mut theirs) = (Latencies::default(), Latencies::default());
    let repeats = lab.scale(5, 1);
    for repeat in 1..=repeats {
        (lab.plan.progress)(format!("Bursts of {BURST}, {repeat} of {repeats}"));
        lab.wait_for_quiet().await?;
        let (ids, tally) = burst(BURST, async |due| pooled.workload.hold(due).await).await;
        pooled.delete_all(ids).await?;
        record_if_complete(&mut ours, &tally);
        report.add_errors("burst", &tally);

        lab.wait_for_quiet().await?;
        let (_, tally) = burst(BURST, async |due| baseline.hold(due).await).await;
        record_if_complete(&mut theirs, &tally);
        report.add_errors("baseline_burst", &tally);
    }
    report.add_series("burst", &ours);
    report.add_series("baseline_burst", &theirs);
    report.method.push(format!(
        "Burst: the time until {BURST} sandboxes, asked for at once, have all answered."
    ));
    Ok(())
}

/// The same burst on a pool that may grow, which has seen that burst once.
async fn repeated_burst(lab: &Lab<'_>, report: &mut Report) -> Result<()> {
    (lab.plan.progress)("A burst that repeats".into());
    let daemon = lab.start(Setup { pool: POOL, max_pool: BURST, ..Setup::default() }).await?;
    let (mut times, mut misses) = (Latencies::default(), Vec::new());
    for repeat in 0..=2 {
        lab.wait_for_quiet().await?;
        let (ids, tally) = burst(BURST, async |due| daemon.workload.hold(due).await).await;
        daemon.delete_all(ids).await?;
        report.add_errors("repeated_burst", &tally);
        if repeat > 0 {
            record_if_complete(&mut times, &tally);
            misses.push(tally.misses.create.count() as f64);
        }
    }
    report.add_series("repeated_burst", &times);
    report.add_value("repeated_burst_misses", &misses);
    lab.stop(daemon);
    Ok(())
}

/// Records the burst's duration, unless any of its requests failed.
pub fn record_if_complete(times: &mut Latencies, tally: &Tally) {
    if tally.errors.is_empty() {
        times.record(tally.slowest);
    }
}

pub async fn burst<T>(
    size: usize,
    hold: impl AsyncFn(Instant) -> Result<(T, kindling_loadgen::Sample)>,
) -> (Vec<T>, Tally) {
    let (due, mut held, mut tally) = (Instant::now(), Vec::new(), Tally::default());
    for outcome in join_all((0..size).map(|_| hold(due))).await {
        tally.record(outcome.map(|(vm, sample)| {
            held.push(vm);
            sample
        }));
    }
    (held, tally)
}

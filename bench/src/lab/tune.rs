//! Measures what decides a host's settings, and works them out.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use kindling_client::model::Source;
use kindling_loadgen::Latencies;
use kindling_runtime::MAX_VMS;
use kindling_vmm::Kind;

use super::daemon::Setup;
use super::pressure::{burst, record_if_complete};
use super::scenarios::create;
use super::{Lab, footprint, process};
use crate::report::{Report, number};

/// A setting is advised in place of the default only if its time is below this part of the default's.
const CLEAR_GAIN: f64 = 0.9;

const SAMPLE_POOL: usize = 2;

/// What the host is for.
pub struct Goals {
    pub creates_per_s: f64,
    /// The most creates that come at once.
    pub burst: usize,
    pub may_share_memory: bool,
}

pub struct Advice {
    /// What was measured, and what follows from it, in sentences.
    pub findings: Vec<String>,
    /// `None` on QEMU, which has no choice.
    pub memory: Option<&'static str>,
    pub shards: usize,
    pub restores: usize,
    pub berths: usize,
    pub pool_size: usize,
    pub pool_max_size: usize,
}

struct Backend {
    maps_file: bool,
    miss_ms: f64,
    refill_s: f64,
    private_mib: f64,
}

pub async fn run(lab: &Lab<'_>, goals: Goals) -> Result<Advice> {
    let mut findings = Vec::new();
    let backend = choose_backend(lab, &goals, &mut findings).await?;
    let (shards, restores) = choose_concurrency(lab, backend.maps_file, &mut findings).await?;

    let rate = goals.creates_per_s;
    let most_per_s = shards.div_ceil(2) as f64 / backend.refill_s;
    findings.push(format!("Refills can keep up with {} creates a second.", number(most_per_s)));
    if rate > most_per_s / 2.0 {
        findings
            .push(format!("{rate} a second is over half of that, so expect misses with any pool."));
    }
    let fit = MAX_VMS.min((process::available_mib() / 4.0 / backend.private_mib) as usize);
    let (in_refill, wanted) = (rate * backend.refill_s, pool_size(rate * backend.refill_s));
    if wanted + goals.burst > fit {
        findings.push(format!("Only {fit} idle VMs fit in a quarter of the free memory."));
    }
    let name = if backend.maps_file { "file" } else { "uffd" };
    Ok(Advice {
        memory: (lab.vmm == Kind::Firecracker).then_some(name),
        berths: (in_refill.ceil() as usize).clamp(2, restores.max(2)),
        pool_size: wanted.min(fit),
        pool_max_size: (wanted + goals.burst).min(fit),
        findings,
        shards,
        restores,
    })
}

/// Leaves about one miss in a hundred, if creates are independent and this many refills are under
/// way on average.
fn pool_size(in_refill: f64) -> usize {
    (in_refill + 3.0 * in_refill.sqrt()).ceil() as usize + 1
}

async fn choose_backend(
    lab: &Lab<'_>,
    goals: &Goals,
    findings: &mut Vec<String>,
) -> Result<Backend> {
    let mapped = measure_backend(lab, true, findings).await?;
    if lab.vmm == Kind::Qemu {
        return Ok(mapped);
    }
    let paged = measure_backend(lab, false, findings).await?;
    let is_file_better = mapped.miss_ms < CLEAR_GAIN * paged.miss_ms;
    if is_file_better && !goals.may_share_memory {
        findings.push(
            "memory = \"file\" suits this host better, but its guests share pages, which is a side \
             channel. --share-memory allows it."
                .into(),
        );
    }
    Ok(if is_file_better && goals.may_share_memory { mapped } else { paged })
}

async fn measure_backend(
    lab: &Lab<'_>,
    maps_file: bool,
    findings: &mut Vec<String>,
) -> Result<Backend> {
    let name = if maps_file { "by file" } else { "by userfaultfd" };
    (lab.plan.progress)(format!("Misses and refills {name}"));
    let (daemon, mut misses) =
        (lab.start(Setup { maps_file, ..Setup::default() }).await?, Latencies::default());
    if findings.is_empty() {
        findings.extend(Report::new(daemon.client.status().await?, String::new()).platform());
    }
    for _ in 0..lab.scale(7, 2) {
        lab.wait_for_quiet().await?;
        misses.record(create(&daemon.workload, Source::Restore).await?.first_output);
    }
    daemon.resize(SAMPLE_POOL).await?;
    let [seconds, count] = daemon.metrics(["refill_seconds_sum", "refill_seconds_count"]).await?;
    let private_mib = footprint::private_mib(&daemon).into_iter().fold(1.0, f64::max);
    let (miss_ms, refill_s) = (misses.percentile_ms(50.0), seconds / count);
    findings.push(format!(
        "With memory {name}, a miss takes {} ms to its first output, a refill takes {} ms, and an \
         idle VM holds {} MiB.",
        number(miss_ms),
        number(refill_s * 1e3),
        number(private_mib)
    ));
    lab.stop(daemon);
    Ok(Backend { maps_file, miss_ms, refill_s, private_mib })
}

/// Returns the shards and the limit on restores with which a burst of misses ends soonest.
async fn choose_concurrency(
    lab: &Lab<'_>,
    maps_file: bool,
    findings: &mut Vec<String>,
) -> Result<(usize, usize)> {
    let cores = std::thread::available_parallelism()?.get();
    let size = (4 * cores).min(256);
    let mut candidates = vec![(cores, 2 * cores), (cores, cores), (cores, 4 * cores)];
    candidates.extend((cores > 1).then_some((cores / 2, 2 * cores)));
    let mut results = Vec::new();
    for (shards, restores) in candidates.into_iter().map(|(a, b)| (a.min(1024), b.min(1024))) {
        (lab.plan.progress)(format!("Bursts with {shards} shards and {restores} restores at once"));
        let [some_shards, some_restores] = [shards, restores].map(NonZeroUsize::new);
        let setup = Setup { shards: some_shards, restores: some_restores, ..Setup::default() };
        let (daemon, mut times) =
            (lab.start(Setup { maps_file, ..setup }).await?, Latencies::default());
        for _ in 0..lab.scale(3, 1) {
            lab.wait_for_quiet().await?;
            let (ids, tally) = burst(size, async |due| daemon.workload.hold(due).await).await;
            ensure!(tally.errors.is_empty(), "a burst failed: {:?}", tally.errors);
            record_if_complete(&mut times, &tally);
            daemon.delete_all(ids).await?;
        }
        lab.stop(daemon);
        let ms = times.percentile_ms(50.0);
        findings.push(format!(
            "With shards = {shards} and restores = {restores}, {size} misses at once take {} ms.",
            number(ms)
        ));
        results.push((ms, (shards, restores)));
    }
    clear_winner(&results).context("nothing was measured")
}

/// The first result is the default's, which stays unless another is clearly faster.
fn clear_winner<T: Copy>(results: &[(f64, T)]) -> Option<T> {
    let (default, best) = (results.first()?, results.iter().min_by(|a, b| a.0.total_cmp(&b.0))?);
    Some(if best.0 < CLEAR_GAIN * default.0 { best.1 } else { default.1 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_default_gives_way_only_to_a_clear_gain() {
        assert_eq!(clear_winner(&[(100.0, "default"), (95.0, "close")]), Some("default"));
        assert_eq!(clear_winner(&[(100.0, "default"), (85.0, "a"), (80.0, "b")]), Some("b"));
    }

    #[test]
    fn a_pool_covers_the_refills_under_way_and_their_spread() {
        assert_eq!([0.01, 4.0, 100.0].map(pool_size), [2, 11, 131]);
    }
}

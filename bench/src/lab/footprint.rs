//! What it costs to hold VMs: memory, idle CPU time, and create latency among many sandboxes.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;
use kindling_loadgen::Tally;
use kindling_vmm::Kind;

use super::daemon::{Daemon, Setup};
use super::{Lab, POOL, process};
use crate::report::Report;

const IDLE_POOL: usize = 16;
const FEW: usize = 10;
const MANY: usize = 100;

/// A guest that had written a file at its start would commit its disk's journal by the first time,
/// and write the file back by the second.
const COMMITTED: Duration = Duration::from_secs(7);
pub const WRITTEN: Duration = Duration::from_secs(37);

/// Each silent guest is pinged once in this time.
const PING_INTERVAL: Duration = Duration::from_secs(20);
const QUICK_IDLE_SPAN: Duration = Duration::from_secs(4);

pub async fn run(lab: &Lab<'_>, pooled: &Daemon, report: &mut Report) -> Result<()> {
    (lab.plan.progress)("Memory".into());
    lab.wait_for_quiet().await?;
    let mapped = Setup { pool: POOL, maps_file: true, ..Setup::default() };
    let mapped = if lab.vmm == Kind::Firecracker { Some(lab.start(mapped).await?) } else { None };
    if !lab.plan.quick {
        tokio::time::sleep(WRITTEN).await;
    }
    let (private, page_server) = (private_mib(pooled), process::page_server(pooled.pid()));
    report.add_value("vm_private_mib", &private);
    report.add_value("daemon_mib", &[process::resident_mib(pooled.pid())]);
    report.add_value("page_server_mib", page_server.map(process::resident_mib).as_slice());
    if let Some(mapped) = mapped {
        report.add_value("vm_private_mib_file", &private_mib(&mapped));
        lab.stop(mapped);
    }
    if lab.is_slow {
        return Ok(());
    }
    idle_pool(lab, pooled, report).await?;
    let needed_mib = 1.5 * private.iter().fold(0.0, |a, b| b.max(a)) * MANY as f64;
    if needed_mib > process::available_mib() {
        report
            .method
            .push(format!("No room for {MANY} sandboxes, which need {needed_mib:.0} MiB."));
    } else if !lab.plan.quick {
        // The pooled daemon has held many VMs, and reusing that memory would hide its growth.
        pooled.resize(0).await?;
        let fresh = lab.start(Setup { pool: POOL, ..Setup::default() }).await?;
        creates_among_many(lab, &fresh, report).await?;
    }
    Ok(())
}

/// The private memory of each pooled VM.
pub fn private_mib(daemon: &Daemon) -> Vec<f64> {
    daemon.running_vmms().into_iter().map(process::private_mib).collect()
}

async fn idle_pool(lab: &Lab<'_>, pooled: &Daemon, report: &mut Report) -> Result<()> {
    (lab.plan.progress)(format!("An idle pool of {IDLE_POOL}"));
    pooled.resize(IDLE_POOL).await?;
    let pids = [process::children(pooled.pid()), vec![pooled.pid()]].concat();
    let busy = || pids.iter().copied().map(process::cpu_time).sum::<Duration>();
    let percent_over = async |span| {
        let (began, before) = (Instant::now(), busy());
        tokio::time::sleep(span).await;
        100.0 * busy().saturating_sub(before).div_duration_f64(began.elapsed())
    };
    let (warm_up, idle) =
        if lab.plan.quick { (COMMITTED, QUICK_IDLE_SPAN) } else { (WRITTEN, PING_INTERVAL) };
    report.add_value("new_pool_cpu_percent", &[percent_over(warm_up).await]);
    report.add_value("idle_pool_cpu_percent", &[percent_over(idle).await]);
    pooled.resize(POOL).await
}

/// Measures creates among `FEW` sandboxes before and after `MANY`, so that drift in the host's
/// speed cancels out.
async fn creates_among_many(lab: &Lab<'_>, pooled: &Daemon, report: &mut Report) -> Result<()> {
    let (mut few, mut many) = (Tally::default(), Tally::default());
    let sample = async |live: usize, count: usize, tally: &mut Tally| -> Result<()> {
        (lab.plan.progress)(format!("Hits among {live} sandboxes"));
        tokio::time::sleep(COMMITTED).await;
        for _ in 0..count {
            lab.wait_for_quiet().await?;
            tally.record(pooled.workload.once(Instant::now()).await);
        }
        Ok(())
    };
    populate(pooled, FEW).await?;
    sample(FEW, 20, &mut few).await?;

    (lab.plan.progress)(format!("Creating {MANY} sandboxes"));
    let before = process::resident_mib(pooled.pid());
    let extra_ids = populate(pooled, MANY - FEW).await?;
    let grown_kib = (process::resident_mib(pooled.pid()) - before) * 1024.0;
    report.add_value("daemon_kib_per_sandbox", &[grown_kib / extra_ids.len() as f64]);
    sample(MANY, 40, &mut many).await?;

    pooled.delete_all(extra_ids).await?;
    sample(FEW, 20, &mut few).await?;
    for (live, tally) in [(FEW, few), (MANY, many)] {
        report.add_series(&format!("among_{live}.create"), &tally.hits.create);
        report.add_errors(&format!("among_{live}"), &tally);
    }
    Ok(())
}

async fn populate(daemon: &Daemon, count: usize) -> Result<Vec<String>> {
    let (request, mut ids) = (daemon.workload.request(), Vec::new());
    for _ in 0..count / 5 {
        let made = try_join_all((0..5).map(|_| daemon.client.create(&request))).await?;
        ids.extend(made.into_iter().map(|sandbox| sandbox.id));
    }
    daemon.wait_until_idle().await.map(|()| ids)
}

//! What it costs to hold VMs: memory, idle processor time, and creates among many sandboxes.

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

/// A new guest is not idle yet: five seconds after its claim, it commits its disk's journal.
const COMES_TO_REST: Duration = Duration::from_secs(7);

pub async fn run(lab: &Lab<'_>, pooled: &Daemon, report: &mut Report) -> Result<()> {
    (lab.plan.progress)("Memory".into());
    lab.rest().await?;
    let (private, page_server) = (private_mib(pooled), process::page_server(pooled.pid()));
    report.add_value("vm_private_mib", &private);
    report.add_value("daemon_mib", &[process::resident_mib(pooled.pid())]);
    report.add_value("page_server_mib", page_server.map(process::resident_mib).as_slice());
    if lab.vmm == Kind::Firecracker {
        let mapped = lab.start(Setup { pool: POOL, maps_file: true, ..Setup::default() }).await?;
        report.add_value("vm_private_mib_file", &private_mib(&mapped));
        lab.stop(mapped);
    }
    if lab.is_slow {
        return Ok(());
    }
    idle_pool(lab, pooled, report).await?;
    let needed_mib = 1.5 * private.iter().fold(0.0, |a, b| b.max(a)) * (MANY + FEW) as f64;
    if needed_mib > process::available_mib() {
        report
            .method
            .push(format!("No room for {MANY} sandboxes, which need {needed_mib:.0} MiB."));
    } else if !lab.plan.quick {
        crowds(lab, pooled, report).await?;
    }
    Ok(())
}

/// Of each pooled VM. The daemon's other children, its berths, are smaller.
fn private_mib(daemon: &Daemon) -> Vec<f64> {
    let page_server = process::page_server(daemon.pid());
    let vmms = process::children(daemon.pid()).into_iter().filter(|pid| Some(*pid) != page_server);
    let mut sizes: Vec<_> = vmms.map(process::private_mib).collect();
    sizes.sort_by(|a, b| b.total_cmp(a));
    sizes.truncate(POOL);
    sizes
}

async fn idle_pool(lab: &Lab<'_>, pooled: &Daemon, report: &mut Report) -> Result<()> {
    (lab.plan.progress)(format!("An idle pool of {IDLE_POOL}"));
    pooled.resize(IDLE_POOL).await?;
    tokio::time::sleep(COMES_TO_REST).await;
    let pids = [process::children(pooled.pid()), vec![pooled.pid()]].concat();
    let busy = || pids.iter().copied().map(process::processor_time).sum::<Duration>();
    // A full run spans one round of the pings that check on silent guests.
    let (began, before) = (Instant::now(), busy());
    tokio::time::sleep(Duration::from_secs(lab.scale(20, 4) as u64)).await;
    let share = busy().saturating_sub(before).div_duration_f64(began.elapsed());
    report.add_value("idle_pool_cpu_percent", &[share * 100.0]);
    pooled.resize(POOL).await
}

/// One daemon holds few sandboxes and another many, and they take turns. So this shows what the
/// count costs a daemon, on a host that carries both.
async fn crowds(lab: &Lab<'_>, few: &Daemon, report: &mut Report) -> Result<()> {
    (lab.plan.progress)(format!("Creating {MANY} sandboxes"));
    let many = lab.start(Setup { pool: POOL, ..Setup::default() }).await?;
    populate(few, FEW).await?;
    populate(&many, FEW).await?;
    let before = process::resident_mib(many.pid());
    populate(&many, MANY - FEW).await?;
    let grown_kib = (process::resident_mib(many.pid()) - before) * 1024.0;
    report.add_value("daemon_kib_per_sandbox", &[grown_kib / (MANY - FEW) as f64]);

    (lab.plan.progress)(format!("Hits among {FEW} and among {MANY} sandboxes"));
    let mut sides = [(FEW, few, Tally::default()), (MANY, &*many, Tally::default())];
    for _ in 0..24 {
        for (_, daemon, tally) in &mut sides {
            lab.rest().await?;
            tally.record(daemon.workload.once(Instant::now()).await);
        }
    }
    for (count, _, tally) in sides {
        report.add_series(&format!("among_{count}.create"), &tally.hits.create);
        report.add_errors(&format!("among_{count}"), &tally);
    }
    Ok(())
}

async fn populate(daemon: &Daemon, count: usize) -> Result<()> {
    let request = daemon.workload.request();
    for _ in 0..count / 5 {
        try_join_all((0..5).map(|_| daemon.client.create(&request))).await?;
    }
    daemon.settle().await
}

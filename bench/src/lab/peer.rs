//! Kindling and forkd take turns on one host: single creates, bursts, forks, and idle memory.

use std::time::Instant;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use kindling_client::model::Source;
use kindling_loadgen::{Forkd, Latencies, Server, Tally, Workload};

use super::daemon::{Daemon, Setup};
use super::footprint::WRITTEN;
use super::lifecycle::{CHILDREN, fork_and_probe};
use super::pressure::{burst, record_if_complete};
use super::scenarios::create;
use super::{Lab, POOL, process};
use crate::report::Report;

/// The size of a burst, and the number of idle sandboxes.
const COUNT: usize = 8;

/// One runtime, in one configuration.
struct Side<'a> {
    name: &'static str,
    workload: &'a Workload,
    source: Source,
    /// `None` for forkd.
    daemon: Option<&'a Daemon>,
}

pub async fn run(lab: &Lab<'_>, pooled: &Daemon, report: &mut Report) -> Result<()> {
    let forkd = lab.plan.peer.as_ref().context("this stage needs --forkd")?;
    let (version, workload) = (forkd.version().await?, Workload::on(Server::Forkd(forkd.clone())));
    let paged = lab.start(Setup::default()).await?;
    let mapped = lab.start(Setup { maps_file: true, ..Setup::default() }).await?;
    let cold = Setup { maps_file: true, berths: Some(0), ..Setup::default() };
    let cold = lab.start(cold).await?;
    let ours = [
        ("peer.hit", pooled, Source::Pool),
        ("peer.no_berth_file", &cold, Source::Restore),
        ("peer.miss", &paged, Source::Restore),
        ("peer.miss_file", &mapped, Source::Restore),
    ];
    let [hit, no_berth, miss, miss_file] = ours.map(|(name, daemon, source)| Side {
        name,
        workload: &daemon.workload,
        source,
        daemon: Some(daemon),
    });
    let theirs = Side { name: "forkd", workload: &workload, source: Source::Restore, daemon: None };
    let sides = [hit, no_berth, miss, miss_file, theirs];
    let measure = async {
        single_creates(lab, &sides, report).await?;
        bursts(lab, &sides, report).await?;
        forks(lab, &sides[2..], forkd, report).await?;
        idle_memory(lab, &sides[2..], forkd, report).await
    };
    measure.await.and(workload.clean_up().await)?;
    report.method.push(format!(
        "Peer: forkd {version}, in turns with Kindling with a pool of {POOL}, and with none. A burst \
         is {COUNT} creates, and a fork has {CHILDREN} children. Memory is that of {COUNT} idle \
         sandboxes, each of which has run the command. A miss resumes a berth that has loaded its \
         snapshot, and no_berth_file has nothing prepared but a slot. forkd sends a command's \
         output only at its exit."
    ));
    [paged, mapped, cold].into_iter().for_each(|daemon| lab.stop(daemon));
    Ok(())
}

async fn single_creates(lab: &Lab<'_>, sides: &[Side<'_>], report: &mut Report) -> Result<()> {
    let (rounds, mut tallies) = (lab.scale(21, 2), Vec::new());
    tallies.resize_with(sides.len(), Tally::default);
    for round in 1..=rounds {
        (lab.plan.progress)(format!("Creates beside forkd, round {round} of {rounds}"));
        for (side, tally) in sides.iter().zip(&mut tallies) {
            lab.wait_for_quiet().await?;
            tally.record(create(side.workload, side.source).await);
        }
    }
    for (side, tally) in sides.iter().zip(tallies) {
        report.add_series(&format!("{}.create", side.name), &tally.create());
        report.add_series(&format!("{}.first_output", side.name), &tally.first_output());
        report.add_errors(side.name, &tally);
    }
    Ok(())
}

async fn bursts(lab: &Lab<'_>, sides: &[Side<'_>], report: &mut Report) -> Result<()> {
    let mut times = Vec::new();
    times.resize_with(sides.len(), Latencies::default);
    for _ in 0..lab.scale(3, 1) {
        for (side, times) in sides.iter().zip(&mut times) {
            (lab.plan.progress)(format!("A burst: {}", side.name));
            lab.wait_for_quiet().await?;
            let (ids, tally) = burst(COUNT, async |due| side.workload.hold(due).await).await;
            record_if_complete(times, &tally);
            report.add_errors(&format!("{}.burst", side.name), &tally);
            side.delete(&ids).await?;
        }
    }
    for (side, times) in sides.iter().zip(times) {
        report.add_series(&format!("{}.burst", side.name), &times);
    }
    Ok(())
}

async fn forks(
    lab: &Lab<'_>,
    sides: &[Side<'_>],
    forkd: &Forkd,
    report: &mut Report,
) -> Result<()> {
    let mut times = Vec::new();
    times.resize_with(sides.len(), Latencies::default);
    for _ in 0..lab.scale(3, 1) {
        for (side, times) in sides.iter().zip(&mut times) {
            (lab.plan.progress)(format!("A fork: {}", side.name));
            let (parent, _) = side.workload.hold(Instant::now()).await?;
            lab.wait_for_quiet().await?;
            let began = Instant::now();
            let (children, tag) = match side.daemon {
                Some(daemon) => (fork_and_probe(daemon, &parent, CHILDREN).await?, None),
                None => {
                    let (ids, tag) = forkd.fork(&parent, CHILDREN).await?;
                    try_join_all(ids.iter().map(|id| side.workload.run_probe(id, began))).await?;
                    (ids, Some(tag))
                }
            };
            times.record(began.elapsed());
            side.delete(&[children, vec![parent]].concat()).await?;
            if let Some(tag) = tag {
                forkd.delete_snapshot(&tag).await?;
            }
        }
    }
    for (side, times) in sides.iter().zip(times) {
        report.add_series(&format!("{}.fork", side.name), &times);
    }
    Ok(())
}

async fn idle_memory(
    lab: &Lab<'_>,
    sides: &[Side<'_>],
    forkd: &Forkd,
    report: &mut Report,
) -> Result<()> {
    (lab.plan.progress)("Idle memory beside forkd".into());
    let mut held = Vec::new();
    for side in sides {
        let mut ids = Vec::new();
        for _ in 0..COUNT {
            ids.push(side.workload.hold(Instant::now()).await?.0);
        }
        held.push(ids);
    }
    lab.wait_for_quiet().await?;
    tokio::time::sleep(WRITTEN).await;
    for (side, ids) in sides.iter().zip(held) {
        let of_forkd = || ids.iter().filter_map(|id| forkd.process_id(id)).collect();
        let vmms = side.daemon.map_or_else(of_forkd, Daemon::running_vmms);
        let daemon = vmms.first().copied().and_then(process::parent);
        let daemon = daemon.context("the peer's VMs are not on this host")?;
        let helpers = [Some(daemon), process::page_server(daemon)].into_iter().flatten();
        let each = |read: fn(u32) -> f64| vmms.iter().copied().map(read).collect::<Vec<_>>();
        let name = side.name.replace('.', "_");
        report.add_value(&format!("{name}_private_mib"), &each(process::private_mib));
        report.add_value(&format!("{name}_proportional_mib"), &each(process::proportional_mib));
        report
            .add_value(&format!("{name}_daemon_mib"), &[helpers.map(process::resident_mib).sum()]);
        side.delete(&ids).await?;
    }
    Ok(())
}

impl Side<'_> {
    async fn delete(&self, ids: &[String]) -> Result<()> {
        for id in ids {
            self.workload.delete(id).await?;
        }
        Ok(())
    }
}

//! Measures wakes, forks and checkpoints, each with the reference that its target compares it to.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use kindling_client::model::{CreateCheckpoint, Fork, RunCommand};
use kindling_loadgen::Latencies;

use super::Lab;
use super::daemon::{Daemon, Setup};
use super::scenarios::SELDOM;
use crate::report::Report;

pub const CHILDREN: usize = 8;

/// Writes through the guest's page cache to its disk, so both memory and disk change.
pub const WRITE: &str = "head -c 16M /dev/urandom > /var/tmp/written";

/// Pages that are still being read cannot be evicted.
const READ_AHEAD_TIME: Duration = Duration::from_secs(1);

/// The gateway refuses the name, and that answer is a packet.
const RECEIVE: &str = "getent hosts refused.invalid || true";

fn rounds(lab: &Lab<'_>) -> usize {
    if lab.is_slow { lab.scale(9, 1) } else { lab.scale(15, 2) }
}

pub async fn wakes_and_forks(lab: &Lab<'_>, report: &mut Report) -> Result<()> {
    let rounds = rounds(lab);
    let daemon = lab.start(Setup::default()).await?;
    let (client, workload) = (&daemon.client, &daemon.workload);
    let [mut miss, mut suspend, mut wake, mut cold_wake, mut fork] = <[Latencies; 5]>::default();
    for round in 0..rounds {
        (lab.plan.progress)(format!("Wakes and forks, round {} of {rounds}", round + 1));
        lab.wait_for_quiet().await?;
        let (id, sample) = workload.hold(Instant::now()).await?;
        miss.record(sample.first_output);

        lab.wait_for_quiet().await?;
        let began = Instant::now();
        client.suspend(&id).await?;
        suspend.record(began.elapsed());
        lab.wait_for_quiet().await?;
        wake.record(workload.run_probe(&id, Instant::now()).await?);

        lab.wait_for_quiet().await?;
        let began = Instant::now();
        let children = fork_and_probe(&daemon, &id, CHILDREN).await?;
        fork.record(began.elapsed());
        daemon.delete_all(children).await?;

        if round.is_multiple_of(SELDOM) {
            client.suspend(&id).await?;
            lab.wait_for_quiet().await?;
            tokio::time::sleep(READ_AHEAD_TIME).await;
            daemon.evict_snapshots()?;
            cold_wake.record(workload.run_probe(&id, Instant::now()).await?);
        }
        workload.delete(&id).await?;
    }
    for (name, times) in [
        ("miss_beside_wake.first_output", miss),
        ("suspend", suspend),
        ("wake.first_output", wake),
        ("wake_uncached.first_output", cold_wake),
        ("fork_of_8.first_output", fork),
    ] {
        report.add_series(name, &times);
    }
    report.method.push(format!(
        "Wakes and forks: {rounds} rounds with no pool. A command wakes the sandbox. A fork counts \
         until the last of its {CHILDREN} children has printed."
    ));
    lab.stop(daemon);
    Ok(())
}

/// Returns the children's ids, once each has run the probe.
pub async fn fork_and_probe(daemon: &Daemon, id: &str, count: usize) -> Result<Vec<String>> {
    let children = daemon.client.fork(id, &Fork { count: Some(count), metadata: None }).await?;
    let ids: Vec<_> = children.into_iter().map(|child| child.id).collect();
    try_join_all(ids.iter().map(|id| daemon.workload.run_probe(id, Instant::now()))).await?;
    Ok(ids)
}

pub async fn checkpoints(lab: &Lab<'_>, report: &mut Report) -> Result<()> {
    let rounds = rounds(lab);
    let mut guests = Vec::new();
    for memory_mib in [512, 2048] {
        (lab.plan.progress)(format!("A guest of {memory_mib} MiB"));
        let daemon = lab.start(Setup { memory_mib: Some(memory_mib), ..Setup::default() }).await?;
        let (id, _) = daemon.workload.hold(Instant::now()).await?;
        // A first checkpoint, so that the next one holds only the measured writes.
        pause_for_checkpoint(&daemon, &id).await?;
        guests.push((format!("checkpoint_pause_{memory_mib}"), daemon, id, Latencies::default()));
    }
    for round in 0..rounds {
        (lab.plan.progress)(format!("Checkpoints, round {} of {rounds}", round + 1));
        for (_, daemon, id, times) in &mut guests {
            let written = daemon.client.exec(id, &RunCommand::shell(WRITE)).await?;
            ensure!(written.exit.exit_code == 0, "the guest cannot write: {}", written.stderr);
            lab.wait_for_quiet().await?;
            times.record(pause_for_checkpoint(daemon, id).await?);
        }
    }

    (lab.plan.progress)("Checkpoints after packets".into());
    let ((_, daemon, id, _), mut after_packets) = (&guests[0], Latencies::default());
    for _ in 0..rounds.min(3) {
        daemon.client.exec(id, &RunCommand::shell(format!("{WRITE}; {RECEIVE}"))).await?;
        lab.wait_for_quiet().await?;
        after_packets.record(pause_for_checkpoint(daemon, id).await?);
    }
    report.add_series("checkpoint_pause_after_packets", &after_packets);

    (lab.plan.progress)("Full snapshots".into());
    let ((_, daemon, id, _), mut full) = (&guests[0], Latencies::default());
    for round in 0..=rounds.min(3) {
        daemon.forget_last_snapshots()?;
        lab.wait_for_quiet().await?;
        let paused = pause_for_checkpoint(daemon, id).await?;
        // The first full snapshot also faults in all memory, which would make the diffs look
        // better.
        if round > 0 {
            full.record(paused);
        }
    }
    report.add_series("full_snapshot_pause_512", &full);
    for (name, daemon, _, times) in guests {
        report.add_series(&name, &times);
        lab.stop(daemon);
    }
    report.method.push(format!(
        "Checkpoints: {rounds} rounds, each after the guest wrote a file of 16 MiB. The daemon times \
         the pause. The full snapshot is of the same guest, with all of its memory resident."
    ));
    Ok(())
}

async fn pause_for_checkpoint(daemon: &Daemon, id: &str) -> Result<Duration> {
    let checkpoint = daemon.client.checkpoint(id, &CreateCheckpoint::default()).await?;
    daemon.client.delete_checkpoint(&checkpoint.id).await?;
    Ok(Duration::from_micros(checkpoint.paused_us))
}

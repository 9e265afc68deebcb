//! Measures what goes to a bucket, how soon a sandbox comes back from it, and what that costs the
//! daemon.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kindling_client::model::CreateCheckpoint;
use kindling_loadgen::Latencies;

use super::daemon::{Daemon, POLL, Setup};
use super::lifecycle::WRITE;
use super::storage::run_script;
use super::{Lab, process};
use crate::report::Report;

const MIB: f64 = (1 << 20) as f64;

/// What a guest holds in memory that its command does not touch.
const UNTOUCHED_MIB: u32 = 192;

/// Together with what a guest has anyway, this is over 4 GiB that does not compress.
const FILL: &str =
    "head -c 900M /dev/urandom > /dev/shm/fill && head -c 3200M /dev/urandom > /var/tmp/fill";

const MAX_EVICTION_WAIT: Duration = Duration::from_secs(600);

pub async fn run(lab: &Lab<'_>, report: &mut Report) -> Result<()> {
    let Some(url) = &lab.plan.services.bucket else { return Ok(()) };
    let rounds = if lab.is_slow { lab.scale(5, 1) } else { lab.scale(7, 1) };
    for memory_mib in [512, 2048] {
        (lab.plan.progress)(format!("Uploads of a guest of {memory_mib} MiB"));
        let setup =
            Setup { memory_mib: Some(memory_mib), bucket: Some(url.clone()), ..Setup::default() };
        let daemon = lab.start(setup).await?;
        report.add_value(
            &format!("checkpoint_upload_mib_{memory_mib}"),
            &uploads(&daemon, rounds.min(3)).await?,
        );
        if memory_mib == 512 {
            wakes(lab, &daemon, rounds, report).await?;
        } else if !lab.is_slow && !lab.plan.quick {
            (lab.plan.progress)("Moving a snapshot of 4 GiB".into());
            move_large_snapshot(&daemon, report).await?;
        }
        lab.stop(daemon);
    }
    report.method.push(format!(
        "The bucket: a checkpoint's upload follows another checkpoint, and a write of 16 MiB that \
         does not compress. Wakes have {rounds} rounds; one guest also holds {UNTOUCHED_MIB} MiB of \
         such data, which its command does not touch."
    ));
    Ok(())
}

/// Returns the MiB that each checkpoint uploaded.
async fn uploads(daemon: &Daemon, rounds: usize) -> Result<Vec<f64>> {
    let (client, (id, _)) = (&daemon.client, daemon.workload.hold(Instant::now()).await?);
    let (mut last, mut sizes) =
        (client.checkpoint(&id, &CreateCheckpoint::default()).await?.id, Vec::new());
    for _ in 0..rounds {
        run_script(client, &id, WRITE).await?;
        let [before] = daemon.metrics(["artifact_uploaded_bytes_total"]).await?;
        let next = client.checkpoint(&id, &CreateCheckpoint::default()).await?.id;
        let [after] = daemon.metrics(["artifact_uploaded_bytes_total"]).await?;
        sizes.push((after - before) / MIB);
        client.delete_checkpoint(&std::mem::replace(&mut last, next)).await?;
    }
    client.delete_checkpoint(&last).await?;
    client.delete(&id).await?;
    Ok(sizes)
}

async fn wakes(lab: &Lab<'_>, daemon: &Daemon, rounds: usize, report: &mut Report) -> Result<()> {
    let (client, workload) = (&daemon.client, &daemon.workload);
    let [(small, _), (large, _)] =
        [workload.hold(Instant::now()).await?, workload.hold(Instant::now()).await?];
    run_script(
        client,
        &large,
        &format!("head -c {UNTOUCHED_MIB}M /dev/urandom > /dev/shm/untouched"),
    )
    .await?;
    client.suspend(&small).await?;
    client.suspend(&large).await?;
    let mut kinds = [
        ("wake_local", &small, false),
        ("wake_bucket", &small, true),
        ("wake_bucket_untouched", &large, true),
    ]
    .map(|kind| (kind, Latencies::default()));
    for round in 0..rounds {
        (lab.plan.progress)(format!("Wakes from the bucket, round {} of {rounds}", round + 1));
        for ((_, id, is_evicted), times) in &mut kinds {
            if *is_evicted {
                evict_all(daemon).await?;
            } else {
                workload.run_probe(id, Instant::now()).await?;
                client.suspend(id).await?;
            }
            wait_for_collection(daemon).await?;
            lab.wait_for_quiet().await?;
            times.record(workload.run_probe(id, Instant::now()).await?);
            client.suspend(id).await?;
        }
    }
    for ((name, ..), times) in &kinds {
        report.add_series(&format!("{name}.first_output"), times);
    }
    daemon.delete_all(vec![small.clone(), large.clone()]).await
}

/// Each suspend makes the last snapshot garbage. This waits until the daemon has stopped deleting.
async fn wait_for_collection(daemon: &Daemon) -> Result<()> {
    let mut last = None;
    loop {
        let deleted = daemon.metrics(["artifact_deleted_objects_total"]).await?;
        if last.replace(deleted) == Some(deleted) {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

async fn evict_all(daemon: &Daemon) -> Result<()> {
    let began = Instant::now();
    while daemon.has_local_snapshots() {
        ensure!(began.elapsed() < MAX_EVICTION_WAIT, "a snapshot stays in the store");
        daemon.client.prune_store().await?;
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

async fn move_large_snapshot(daemon: &Daemon, report: &mut Report) -> Result<()> {
    let (client, (id, _)) = (&daemon.client, daemon.workload.hold(Instant::now()).await?);
    run_script(client, &id, FILL).await?;
    let names = ["artifact_uploaded_bytes_total", "artifact_downloaded_bytes_total"];
    let (before, resident) = (daemon.metrics(names).await?, process::resident_mib(daemon.pid()));
    let there_and_back = async {
        client.suspend(&id).await?;
        evict_all(daemon).await?;
        run_script(client, &id, "cksum /dev/shm/fill").await
    };
    let mut peak = resident;
    let watch = async {
        loop {
            peak = peak.max(process::resident_mib(daemon.pid()));
            tokio::time::sleep(POLL).await;
        }
    };
    tokio::select! {
        outcome = there_and_back => outcome?,
        () = watch => {}
    }
    let after = daemon.metrics(names).await?;
    report.add_value("large_snapshot_uploaded_mib", &[(after[0] - before[0]) / MIB]);
    report.add_value("large_snapshot_downloaded_mib", &[(after[1] - before[1]) / MIB]);
    report.add_value("large_snapshot_daemon_growth_mib", &[peak - resident]);
    daemon.workload.delete(&id).await
}

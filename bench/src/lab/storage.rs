//! Measures what volumes and customer keys add to a hit and to a suspend. `bucket.rs` has the rest
//! of this stage.

use std::time::Instant;

use anyhow::{Result, ensure};
use kindling_client::Client;
use kindling_client::model::{
    CreateSandbox, CreateVolume, RunCommand, SetCustomerKey, Source, VolumeMount,
};
use kindling_loadgen::{Latencies, Tally, Workload};

use super::daemon::Setup;
use super::lifecycle::WRITE;
use super::{Lab, Postgres, scenarios};
use crate::report::Report;

/// What needs a service that is absent is not measured.
#[derive(Default)]
pub struct Services {
    pub bucket: Option<String>,
    pub vault: Option<SetCustomerKey>,
    pub postgres: Option<Postgres>,
}

pub async fn hits(lab: &Lab<'_>, report: &mut Report) -> Result<()> {
    let daemon = lab.start(Setup { pool: 2, ..Setup::default() }).await?;
    let plain = daemon.tenant("plain", None).await?;
    plain
        .create_volume(&CreateVolume { name: "work".into(), size_mib: Some(1024), from: None })
        .await?;
    let mut with_volume = Workload::new(plain.clone());
    with_volume.volumes =
        Some(vec![VolumeMount { name: "work".into(), path: "/data".into(), read_only: false }]);
    let mut kinds = vec![
        ("hit_plain", Workload::new(plain), Tally::default()),
        ("hit_volume", with_volume, Tally::default()),
    ];
    if let Some(key) = &lab.plan.services.vault {
        kinds.push((
            "hit_customer_key",
            Workload::new(daemon.tenant("sealed", Some(key)).await?),
            Tally::default(),
        ));
    }
    let rounds = if lab.is_slow { lab.scale(15, 1) } else { lab.scale(36, 2) };
    for round in 0..rounds {
        (lab.plan.progress)(format!("Hits with volumes and keys, round {} of {rounds}", round + 1));
        for (_, workload, tally) in &mut kinds {
            lab.wait_for_quiet().await?;
            tally.record(scenarios::create(workload, Source::Pool).await);
        }
    }
    for (name, _, tally) in kinds {
        report.add_times(name, &tally.hits);
        report.add_errors(name, &tally);
    }
    report.method.push(format!("Hits with volumes and keys: {rounds} rounds. The volume has 1 GiB, and is mounted for writing."));
    lab.stop(daemon);
    Ok(())
}

pub async fn suspends(lab: &Lab<'_>, report: &mut Report) -> Result<()> {
    let Services { bucket, vault: Some(key), .. } = &lab.plan.services else { return Ok(()) };
    let rounds = if lab.is_slow { lab.scale(5, 1) } else { lab.scale(9, 1) };
    for bucket in [None].into_iter().chain(bucket.clone().map(Some)) {
        let place = if bucket.is_some() { "bucket" } else { "local" };
        let (daemon, mut kinds) =
            (lab.start(Setup { bucket, ..Setup::default() }).await?, Vec::new());
        for (name, key) in [("plain", None), ("sealed", Some(key))] {
            let client = daemon.tenant(name, key).await?;
            let id = client.create(&CreateSandbox::default()).await?.id;
            // The first one also uploads the template.
            client.suspend(&id).await?;
            kinds.push((format!("suspend_{place}_{name}"), client, id, Latencies::default()));
        }
        for round in 0..rounds {
            (lab.plan.progress)(format!("Suspends, {place}, round {} of {rounds}", round + 1));
            for (_, client, id, times) in &mut kinds {
                run_script(client, id, WRITE).await?;
                lab.wait_for_quiet().await?;
                let began = Instant::now();
                client.suspend(id).await?;
                times.record(began.elapsed());
            }
        }
        for (name, client, id, times) in kinds {
            report.add_series(&name, &times);
            client.delete(&id).await?;
        }
        lab.stop(daemon);
    }
    report.method.push(format!("Suspends with and without a key: {rounds} rounds, each after the guest wrote a file of 16 MiB."));
    Ok(())
}

pub async fn run_script(client: &Client, id: &str, script: &str) -> Result<()> {
    let result = client.exec(id, &RunCommand::shell(script)).await?;
    ensure!(result.exit.exit_code == 0, "{script:?} failed in the guest: {}", result.stderr);
    Ok(())
}

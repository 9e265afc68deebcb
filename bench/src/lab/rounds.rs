//! Single requests, one at a time. Each round samples every scenario and reference measurement.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kindling_client::Client;
use kindling_client::model::RunCommand;
use kindling_loadgen::Latencies;
use tokio::time::sleep;

use super::baseline::Baseline;
use super::daemon::Daemon;
use super::scenarios::{self, REPEATS, SELDOM};
use super::{Lab, PAUSE, POOL, bare};
use crate::report::Report;

/// Times a spawn of the floor's command from inside the guest. The first sample is discarded.
const TIME_A_SPAWN: &str = "import os, sys, time
for _ in range(3):
    time.sleep(float(sys.argv[1]))
    began = time.perf_counter()
    out, into = os.pipe()
    pid = os.posix_spawn('/bin/echo', ['echo', 'token'], {'LANG': 'C.UTF-8'},
                         file_actions=[(os.POSIX_SPAWN_DUP2, into, 1)])
    os.read(out, 99)
    took = time.perf_counter() - began
    os.waitpid(pid, 0)
    print(took)";

#[derive(Default)]
struct References {
    healthz: Latencies,
    bare_http: Latencies,
    floor: Latencies,
    guest_spawn: Latencies,
    baseline_alone: Latencies,
}

pub async fn run(
    lab: &Lab<'_>,
    pooled: &Daemon,
    baseline: &Baseline,
    report: &mut Report,
) -> Result<()> {
    let (mut scenarios, daemons) = scenarios::all(lab, pooled).await?;
    let ((bare, _server), mut references) = (bare::start(lab.plan.program)?, References::default());
    let (running, _) = pooled.workload.hold(Instant::now()).await?;
    let rounds = if lab.is_slow { lab.scale(21, 2) } else { lab.scale(36, 9) };
    let mut take_round = async |round: usize| -> Result<()> {
        (lab.plan.progress)(format!("Single requests, round {} of {rounds}", round + 1));
        lab.wait_for_quiet().await?;
        references.sample(pooled, &bare, &running).await?;
        if round.is_multiple_of(SELDOM) {
            time_spawns(pooled, &running, &mut references.guest_spawn).await?;
        }
        if !lab.is_slow {
            lab.wait_for_quiet().await?;
            references.baseline_alone.record(baseline.create_alone().await?);
        }
        for scenario in &mut scenarios {
            scenario.sample(lab, baseline, round).await?;
        }
        Ok(())
    };
    // What was measured before an error is still reported.
    let mut outcome = Ok(());
    for round in 0..rounds {
        outcome = take_round(round).await;
        if outcome.is_err() {
            break;
        }
    }

    report.method.push(format!(
        "Single requests: {rounds} rounds, a pool of {POOL}, each request after {} ms of quiet, \
         except those of hit_no_pause. The guests of `base` have /usr/bin in their page cache.",
        PAUSE.as_millis()
    ));
    let References { healthz, bare_http, floor, guest_spawn, baseline_alone } = &references;
    for (name, times) in [
        ("healthz", healthz),
        ("bare_http", bare_http),
        ("floor", floor),
        ("guest_spawn", guest_spawn),
        ("baseline_alone.create", baseline_alone),
    ] {
        report.add_series(name, times);
    }
    scenarios.iter().for_each(|scenario| scenario.add_to(report));
    outcome?;
    for scenario in &scenarios {
        scenario.clean_up().await?;
    }
    daemons.into_iter().for_each(|daemon| lab.stop(daemon));
    pooled.workload.delete(&running).await
}

impl References {
    async fn sample(&mut self, pooled: &Daemon, bare: &Client, running: &str) -> Result<()> {
        for _ in 0..REPEATS {
            self.floor.record(pooled.workload.run_probe(running, Instant::now()).await?);
            for (client, times) in
                [(&pooled.client, &mut self.healthz), (bare, &mut self.bare_http)]
            {
                // As for a hit, the request before the pause leaves a connection open.
                client.health().await?;
                sleep(PAUSE).await;
                let sent = Instant::now();
                client.health().await?;
                times.record(sent.elapsed());
            }
            sleep(PAUSE).await;
        }
        Ok(())
    }
}

async fn time_spawns(pooled: &Daemon, running: &str, times: &mut Latencies) -> Result<()> {
    let command =
        RunCommand::argv(["python3", "-c", TIME_A_SPAWN, &PAUSE.as_secs_f64().to_string()]);
    let result = pooled.client.exec(running, &command).await?;
    ensure!(result.exit.exit_code == 0, "cannot time a spawn in the guest: {:?}", result.stderr);
    for line in result.stdout.lines().skip(1) {
        let seconds = line.parse().context("the guest's time is not a number")?;
        times.record(Duration::try_from_secs_f64(seconds)?);
    }
    Ok(())
}

//! Single requests, one at a time. Each round samples every scenario and reference measurement.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kindling_client::Client;
use kindling_client::model::{Network, RunCommand, Source};
use kindling_loadgen::{Latencies, Probe, Sample, Server, Tally, Workload};
use kindling_vmm::Kind;
use tokio::time::sleep;

use super::baseline::Baseline;
use super::daemon::{Daemon, Setup};
use super::{Lab, PAUSE, POOL, bare, gateway};
use crate::report::Report;

/// Hits and the cheap reference measurements are sampled this many times in a round.
const REPEATS: usize = 2;

/// The Python scenarios are slow and have no target, so they run once in this many rounds.
const PYTHON_EVERY: usize = 3;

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

struct Scenario {
    name: &'static str,
    /// `None` for the baseline.
    workload: Option<Workload>,
    source: Source,
    every: usize,
    repeats: usize,
    tally: Tally,
}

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
    let (mut scenarios, daemons) = scenarios(lab, pooled).await?;
    let ((bare, _server), mut references) = (bare::start(lab.plan.program)?, References::default());
    let (running, _) = pooled.workload.hold(Instant::now()).await?;
    let rounds = if lab.is_slow { lab.scale(21, 2) } else { lab.scale(36, 9) };
    let mut take_round = async |round: usize| -> Result<()> {
        (lab.plan.progress)(format!("Single requests, round {} of {rounds}", round + 1));
        lab.wait_for_quiet().await?;
        references.sample(pooled, &bare, &running).await?;
        if round.is_multiple_of(PYTHON_EVERY) {
            time_spawns(pooled, &running, &mut references.guest_spawn).await?;
        }
        if !lab.is_slow {
            lab.wait_for_quiet().await?;
            references.baseline_alone.record(baseline.create_alone().await?);
        }
        for scenario in scenarios.iter_mut().filter(|scenario| round.is_multiple_of(scenario.every))
        {
            for _ in 0..scenario.repeats {
                lab.wait_for_quiet().await?;
                let outcome = scenario.sample(baseline).await;
                scenario.tally.record(outcome);
            }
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
    daemons.into_iter().for_each(|daemon| lab.stop(daemon));

    report.method.push(format!(
        "Single requests: {rounds} rounds, a pool of {POOL}, each request after {} ms of quiet.",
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
    for Scenario { name, source, tally, .. } in &scenarios {
        report.add_times(name, if *source == Source::Pool { &tally.hits } else { &tally.misses });
        report.add_errors(name, tally);
    }
    outcome?;
    pooled.workload.delete(&running).await
}

async fn scenarios(lab: &Lab<'_>, pooled: &Daemon) -> Result<(Vec<Scenario>, Vec<Rc<Daemon>>)> {
    let new = |name, workload, source, every| Scenario {
        name,
        workload,
        source,
        every,
        repeats: 1,
        tally: Tally::default(),
    };
    let hit = |name, workload| Scenario {
        repeats: REPEATS,
        ..new(name, Some(workload), Source::Pool, 1)
    };
    let mut all = vec![
        hit("hit", pooled.workload.clone()),
        hit("hit_policy", with_policy(pooled).await?),
        hit("hit_e2b", Workload::on(Server::E2b(pooled.e2b.clone()))),
    ];
    let mut others = vec![("miss", Setup::default())];
    if lab.vmm == Kind::Firecracker {
        others.push(("miss_file", Setup { maps_file: true, ..Setup::default() }));
        others.push(("miss_no_prefetch", Setup { skips_prefetch: true, ..Setup::default() }));
        others.push(("hit_file", Setup { pool: 2, maps_file: true, ..Setup::default() }));
    }
    let mut daemons = Vec::new();
    for (name, setup) in others {
        let source = if setup.pool > 0 { Source::Pool } else { Source::Restore };
        let daemon = lab.start(setup).await?;
        all.push(new(name, Some(daemon.workload.clone()), source, 1));
        daemons.push(daemon);
    }
    all.push(new("baseline", None, Source::Restore, 1));

    let warmed = Setup { pool: 1, warm_up: Some("python3 -c pass"), ..Setup::default() };
    let warmed = lab.start(warmed).await?;
    for (name, daemon) in [("python", pooled), ("python_warmed", &warmed)] {
        let mut workload = daemon.workload.clone();
        let argv = ["python3", "-c", "import sys; print(sys.argv[1], flush=True)"];
        workload.probe = Probe::Argv(argv.map(Into::into).into());
        all.push(new(name, Some(workload), Source::Pool, PYTHON_EVERY));
    }
    daemons.push(warmed);
    Ok((all, daemons))
}

/// A workload whose creates have ten rules and two secrets, as a coding agent's might.
async fn with_policy(daemon: &Daemon) -> Result<Workload> {
    let (mut workload, secrets) = (daemon.workload.clone(), ["git", "model"]);
    for name in secrets {
        daemon
            .client
            .put_secret(name, &gateway::secret_for(&format!("{name}.example.com")))
            .await?;
    }
    let sites = ["git", "model", "docs", "*.packages", "*.files", "*.mirror", "search"];
    let allow = sites
        .iter()
        .map(|site| format!("{site}.example.com"))
        .chain(["db.example.com:5432".into()]);
    let deny = ["upload.files.example.com", "203.0.113.0/24"].map(Into::into).into();
    workload.base.network = Some(Network { allow: allow.collect(), deny, passthrough: Vec::new() });
    workload.base.secrets = Some(secrets.map(Into::into).into());
    Ok(workload)
}

impl Scenario {
    async fn sample(&self, baseline: &Baseline) -> Result<Sample> {
        let sample = match &self.workload {
            Some(workload) => workload.once(Instant::now()).await?,
            None => baseline.hold(Instant::now()).await?.1,
        };
        ensure!(sample.source == self.source, "the sandbox came from {:?}", sample.source);
        Ok(sample)
    }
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

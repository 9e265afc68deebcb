//! `kindling bench`: the lab, a load on any server, and a comparison of two reports.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kindling_bench::Targets;
use kindling_bench::lab::{Lab, Plan, Postgres, Services, Stage};
use kindling_bench::report::{Outcome, Report, compare};
use kindling_client::model::{DEFAULT_TEMPLATE, SecretValue, SetCustomerKey, Template, VaultKey};
use kindling_loadgen::{
    E2b, Forkd, Load, Pattern, Probe, Ramp, Server, StopAfter, Tally, Workload,
};
use kindling_snapfs::StateDir;

use crate::bench_args::{BenchAction, BenchArgs, LabArgs, LoadArgs};
use crate::progress::StatusLine;
use crate::signals::Stop;
use crate::{AGENT, config, remote, require_root};

const INTERRUPTED: u8 = 130;

/// The server gets this long to refill between two steps of a ramp.
const RAMP_PAUSE: Duration = Duration::from_secs(5);

/// Returns the exit status.
pub async fn run(state: &StateDir, args: BenchArgs) -> Result<u8> {
    match args.action {
        None => lab(state, args.lab).await,
        Some(BenchAction::Load(args)) => load(state, args).await,
        Some(BenchAction::Compare { a, b }) => {
            writeln!(io::stdout(), "{}", compare(&Report::load(&a)?, &Report::load(&b)?))?;
            Ok(0)
        }
    }
}

async fn lab(state: &StateDir, args: LabArgs) -> Result<u8> {
    let targets = args.targets.as_deref().map(read_targets).transpose()?.unwrap_or_default();
    let config = config::load(&args.host)?;
    let peer = args.forkd.as_deref().map(forkd_at).transpose()?;
    ensure!(peer.is_some() || !args.only.contains(&Stage::Peer), "the stage peer needs --forkd");
    let postgres = args.postgres.as_deref().map(postgres_at).transpose()?;
    ensure!(
        postgres.is_some() || !args.only.contains(&Stage::Fleet),
        "the stage fleet needs --postgres and --bucket"
    );
    let services = Services {
        bucket: args.bucket.clone(),
        vault: args.vault.clone().map(vault_at).transpose()?,
        postgres,
    };
    require_root("bench")?;
    if let Some(peer) = &peer {
        peer.version().await.context("cannot use forkd")?;
    }
    make_folder(&args.out)?;
    let (status_line, mut stop, quick) = (StatusLine::new(), Stop::listen()?, args.quick);
    let progress = &|text| status_line.show(text);
    let (program, command) = (&std::env::current_exe()?, command_line());
    let (only, agent, is_partial) = (args.only.clone(), AGENT, !args.only.is_empty());
    let lab = Lab::new(Plan {
        state,
        config,
        quick,
        only,
        peer,
        services,
        program,
        agent,
        command,
        progress,
    })?;
    let result = stop.run_until_stopped(lab.run()).await;
    status_line.show("Cleaning up".into());
    lab.close().await;
    drop(status_line);

    let mut report = result?;
    report.verdicts = targets.judge(&report);
    if is_partial {
        report.verdicts.retain(|verdict| verdict.outcome != Outcome::NotMeasured);
    }
    let text = if args.summary { report.main_figures() } else { report.to_string() };
    publish(&report, &text, Some(&args.out))?;
    // Only a quick run may leave a target unmeasured.
    let fails = |outcome| outcome == Outcome::Missed || (!quick && outcome == Outcome::NotMeasured);
    let missed = report.verdicts.iter().any(|verdict| fails(verdict.outcome));
    Ok((!report.errors.is_empty() || (args.check && missed)).into())
}

fn vault_at(url: String) -> Result<SetCustomerKey> {
    let token = SecretValue(std::env::var("VAULT_TOKEN").context("--vault needs VAULT_TOKEN")?);
    let vault = VaultKey { url, mount: None, key: "kindling-bench".into(), token };
    Ok(SetCustomerKey { vault: Some(vault), ..SetCustomerKey::default() })
}

fn postgres_at(url: &str) -> Result<Postgres> {
    Postgres::new(url, std::env::var("PGPASSWORD").ok()).context("cannot use --postgres")
}

fn read_targets(path: &Path) -> Result<Targets> {
    let targets = std::fs::read(path).map_err(Into::into).and_then(|bytes| Targets::parse(&bytes));
    targets.with_context(|| format!("cannot use the targets {}", path.display()))
}

/// Connects to a Kindling server. Also returns a report that describes the server.
async fn native(
    state: &StateDir,
    args: &LoadArgs,
    mix: &[(String, u32)],
) -> Result<(Server, Report)> {
    let client = remote::connect(state, args.url.clone())?;
    let templates = client.templates().await;
    // Only the admin key may list pools.
    let pools = client.pools().await.unwrap_or_default();
    let mut report = Report::new(client.status().await?, command_line());
    for (name, weight) in mix {
        let is_absent = |all: &Vec<Template>| all.iter().all(|template| template.name != *name);
        ensure!(!templates.as_ref().is_ok_and(is_absent), "the server has no template {name:?}");
        let pool = pools.iter().find(|pool| pool.template == *name);
        let pool = pool.map(|pool| format!(", a pool of {}", pool.size)).unwrap_or_default();
        report.method.push(format!("Template {name:?}: weight {weight}{pool}."));
    }
    Ok((Server::Native(client), report))
}

/// Connects to an E2B server. No setting has a default, so load goes only to a server that the user
/// named.
fn e2b(mix: &[(String, u32)]) -> Result<(Server, Report)> {
    let setting = |name| {
        let value = std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        value.with_context(|| format!("--e2b needs {name}"))
    };
    let server =
        E2b::new(&setting("E2B_API_URL")?, &setting("E2B_SANDBOX_URL")?, &setting("E2B_API_KEY")?)?;
    Ok((Server::E2b(server), report_on_other_server(mix)))
}

fn forkd_at(url: &str) -> Result<Forkd> {
    let token = std::env::var("FORKD_TOKEN").ok().filter(|token| !token.trim().is_empty());
    Forkd::new(url, token.as_deref())
}

async fn forkd(url: &str, mix: &[(String, u32)]) -> Result<(Server, Report)> {
    let (server, mut report) = (forkd_at(url)?, report_on_other_server(mix));
    let version = server.version().await.context("cannot use forkd")?;
    report.method.push(format!("The server is forkd {version:?}."));
    Ok((Server::Forkd(server), report))
}

fn report_on_other_server(mix: &[(String, u32)]) -> Report {
    let mut report = Report::of_unknown_host(command_line());
    let describe = |(name, weight): &(String, u32)| format!("Template {name:?}: weight {weight}.");
    report.method.extend(mix.iter().map(describe));
    report
}

async fn load(state: &StateDir, args: LoadArgs) -> Result<u8> {
    let given = Some(args.template.clone()).filter(|mix| !mix.is_empty());
    let mix = given.unwrap_or_else(|| vec![(DEFAULT_TEMPLATE.into(), 1)]);
    let (server, mut report) = match &args.forkd {
        Some(url) => forkd(url, &mix).await?,
        None if args.e2b => e2b(&mix)?,
        None => native(state, &args, &mix).await?,
    };
    let mut workload = Workload::on(server);
    (workload.templates, workload.probe) =
        (mix, args.command.clone().map_or(Probe::Echo, Probe::Shell));
    args.out.as_deref().map(make_folder).transpose()?;

    let (status_line, mut stop, mut tally) = (StatusLine::new(), Stop::listen()?, Tally::default());
    let finished = stop
        .run_until_stopped(drive(&workload, &args, &status_line, &mut tally, &mut report))
        .await
        .is_ok();
    status_line.show("Deleting what is left".into());
    if let Err(error) = stop.run_until_stopped(workload.clean_up()).await {
        tally.record(Err(error.context("cannot clean up")));
    }
    drop(status_line);
    if !finished {
        report.method.push("Interrupted: requests that were under way are left out.".into());
    }
    report.add_tally("load", &tally);
    publish(&report, &report.to_string(), args.out.as_deref())?;
    // A ramp overloads the server on purpose, so errors in its steps do not fail the run.
    let found_a_rate = report.figures.contains_key("highest_rate_per_s");
    let failed = !tally.errors.is_empty() || (args.ramp_p90_ms.is_some() && !found_a_rate);
    Ok(if finished { failed.into() } else { INTERRUPTED })
}

/// A ramp adds each of its steps to `report`. Any other load leaves its outcomes in `tally`.
async fn drive(
    workload: &Workload,
    args: &LoadArgs,
    status_line: &StatusLine,
    tally: &mut Tally,
    report: &mut Report,
) -> Result<()> {
    let progress = &|tally: &Tally| {
        status_line.tick(|| format!("{} done, {} errors", tally.count(), tally.error_count()))
    };
    let load = Load { unit: async |due| workload.once(due).await, progress };
    let (pause, poisson) = (Duration::from_millis(args.pause_ms.into()), args.poisson);
    let time = |seconds: u32| StopAfter::Time(Duration::from_secs(seconds.into()));
    let stop_after = args.count.map(StopAfter::Count).or(args.duration_s.map(time));
    let Some(p90_ms) = args.ramp_p90_ms else {
        let (pattern, method) = match (args.rate, args.burst) {
            (Some(rate), _) => {
                let kind = if poisson { "Poisson" } else { "even" };
                (
                    Pattern::Open { rate, poisson },
                    format!("An open loop: {kind} arrivals at {rate} a second."),
                )
            }
            (_, Some(size)) => (
                Pattern::Burst { size: size.into(), pause },
                format!("Bursts of {size}, {pause:?} apart."),
            ),
            _ => (Pattern::Sequential { pause }, format!("One at a time, {pause:?} apart.")),
        };
        report.method.push(method);
        load.run(
            pattern,
            stop_after.unwrap_or(StopAfter::Count(args.burst.map_or(100, Into::into))),
            tally,
        )
        .await;
        return Ok(());
    };
    let mut ramp = Ramp::new(args.rate.unwrap_or(1.0));
    while let Some(rate) = ramp.next_rate() {
        status_line.show(format!("Trying {rate:.2} a second"));
        load.run(Pattern::Open { rate, poisson }, stop_after.unwrap_or(time(20)), tally).await;
        let verdict = if ramp.record(rate, tally, p90_ms) { "holds" } else { "does not hold" };
        let p90 = tally.first_output().percentile_ms(90.0);
        report
            .method
            .push(format!("{rate:.2} a second {verdict} {p90_ms} ms: its p90 is {p90:.1}."));
        report.add_tally(&format!("at_{rate:.2}"), &std::mem::take(tally));
        report.add_value("highest_rate_per_s", ramp.best.as_slice());
        tokio::time::sleep(RAMP_PAUSE).await;
    }
    Ok(())
}

/// Checks the output directory first, so that a long run's report is not lost.
fn make_folder(folder: &Path) -> Result<()> {
    let made = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    ensure!(made.is_ok(), "cannot write to {}: {}", folder.display(), made.unwrap_err());
    Ok(())
}

fn publish(report: &Report, text: &str, folder: Option<&Path>) -> Result<()> {
    let saved = folder.map(|folder| report.save(folder).map(|()| folder)).transpose();
    writeln!(io::stdout(), "{text}")?;
    if let Some(folder) = saved? {
        eprintln!("The report is {}.", folder.join("report.html").display());
    }
    Ok(())
}

/// This program's command line without `--out`, which does not affect the results.
fn command_line() -> String {
    let mut words: Vec<_> =
        std::env::args_os().skip(1).map(|word| word.display().to_string()).collect();
    if let Some(at) = words.iter().position(|word| word == "--out") {
        words.drain(at..at + 2);
    }
    format!("kindling {}", words.join(" "))
}

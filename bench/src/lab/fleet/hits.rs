//! A hit through a real control and a real node, in turns with a hit on one host, a bare commit and a
//! bare HTTP request.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kindling_client::model::Source;
use kindling_loadgen::{Latencies, Tally};
use kindling_metastore::Metastore;

use super::Control;
use super::database::Database;
use super::simulated::Model;
use crate::lab::daemon::{Daemon, POLL, Setup};
use crate::lab::{Lab, POOL, bare, scenarios};
use crate::report::Report;

/// A fleet's create may take one host's time, and this many times a bare commit and a bare hop.
const ALLOWANCE: f64 = 1.5;

const UPLOAD_TIMEOUT: Duration = Duration::from_secs(600);

/// Returns what the real node has stored, for the simulated ones to imitate.
pub async fn run(
    lab: &Lab<'_>,
    one_host: &Daemon,
    database: &Database,
    report: &mut Report,
) -> Result<Model> {
    (lab.plan.progress)("Starting a control and a node".into());
    let bucket = Some(lab.plan.services.bucket.clone().context("it needs a bucket")?);
    let control = Some(Rc::new(Control::start(lab.plan.program, database.url()).await?));
    let pool = lab.scale(POOL, 1);
    let node = lab.start(Setup { pool, bucket, control, ..Setup::default() }).await?;
    // A fleet's first node uploads its template, which would slow down the first rounds.
    let began = Instant::now();
    while !lab.plan.quick && !has_template(database).await? {
        ensure!(began.elapsed() < UPLOAD_TIMEOUT, "the node does not upload its template");
        tokio::time::sleep(10 * POLL).await;
    }

    database.sql.batch_execute("CREATE TABLE bare_commits (round bigint)").await?;
    let insert = database.sql.prepare("INSERT INTO bare_commits VALUES ($1)").await?;
    let (bare, _server) = bare::start(lab.plan.program)?;
    let (mut commits, mut hops) = <(Latencies, Latencies)>::default();
    let mut kinds = [("hit_one_host", one_host), ("hit_fleet", &*node)]
        .map(|(name, daemon)| (name, daemon, Tally::default()));
    let rounds = lab.scale(48, 2);
    for round in 0..rounds {
        (lab.plan.progress)(format!("Hits through a control, round {} of {rounds}", round + 1));
        for (_, daemon, tally) in &mut kinds {
            lab.wait_for_quiet().await?;
            tally.record(scenarios::create(&daemon.workload, Source::Pool).await);
        }
        // Neither is always the one that follows the other's refill.
        kinds.reverse();
        bare.health().await?;
        lab.wait_for_quiet().await?;
        let sent = Instant::now();
        bare.health().await?;
        hops.record(sent.elapsed());
        lab.wait_for_quiet().await?;
        let sent = Instant::now();
        database.sql.execute(&insert, &[&(round as i64)]).await?;
        commits.record(sent.elapsed());
    }
    for (name, _, tally) in &kinds {
        report.add_times(name, &tally.hits);
        report.add_errors(name, tally);
    }
    report.add_series("bare_commit", &commits);
    report.add_series("bare_hop", &hops);
    if let Some(own) = report.figures.get("hit_one_host.create.p50") {
        let added = ALLOWANCE * (commits.percentile_ms(50.0) + hops.percentile_ms(50.0));
        report.add_value("fleet_create_allowed_ms", &[own.value + added]);
    }
    report.method.push(format!(
        "Hits through a real control and a real node: {rounds} rounds, with a pool of {pool}."
    ));

    let (id, _) = node.workload.hold(Instant::now()).await?;
    let model = Model::read(&Metastore::open(&database.url(), 1)?, &id).await?;
    node.workload.delete(&id).await?;
    lab.stop(node);
    Ok(model)
}

async fn has_template(database: &Database) -> Result<bool> {
    Ok(database.number("SELECT count(*) FROM settings WHERE manifest IS NOT NULL").await? > 0)
}

//! Measures a fleet: what a control and PostgreSQL add to a hit, with one real node; and how a real
//! control and PostgreSQL scale, with simulated nodes.

mod control;
mod database;
mod hits;
mod pgbench;
mod scale;
mod simulated;
mod throughput;

use std::sync::Arc;

use anyhow::{Context, Result};

pub use self::control::Control;
pub use self::database::Postgres;
use self::simulated::SimulatedFleet;
use super::daemon::Daemon;
use super::{Lab, POOL, Stage};
use crate::report::Report;

/// The lab makes these databases, and drops them at its end.
const DATABASES: [&str; 3] = ["kindling_bench", "kindling_bench_small", "kindling_bench_large"];

pub async fn run(lab: &Lab<'_>, one_host: &Daemon, report: &mut Report) -> Result<()> {
    let postgres = lab.plan.services.postgres.as_ref().context("it needs PostgreSQL")?;
    report.method.push(postgres.describe().await?);
    let outcome = measure(lab, postgres, one_host, report).await;
    for name in DATABASES {
        if let Err(error) = postgres.drop_database(name).await {
            return outcome.and(Err(error));
        }
    }
    outcome
}

async fn measure(
    lab: &Lab<'_>,
    postgres: &Postgres,
    one_host: &Daemon,
    report: &mut Report,
) -> Result<()> {
    kindling_runtime::raise_file_limit()?;
    let [real, small, large] = DATABASES;
    let model = hits::run(lab, one_host, &postgres.create_database(real).await?, report).await?;
    // Its pooled VMs would use a little of the CPU.
    one_host.resize(0).await?;

    let (nodes, model) = (lab.scale(200, 8), Arc::new(model));
    let start = async |name, records| {
        let database = postgres.create_database(name).await?;
        SimulatedFleet::start(lab, database, model.clone(), (nodes, records)).await
    };
    let large = start(large, lab.scale(1_000_000, 2_000)).await?;
    let small = start(small, lab.scale(1_000, 200)).await?;
    report.method.push(format!(
        "Each figure whose name begins with `simulated` has {nodes} simulated nodes behind a real \
         control. They have no VMs and no journal, and run in the lab's own process."
    ));
    scale::run(lab, [&small, &large], report).await?;
    drop(small);
    throughput::run(lab, &large, report).await?;
    drop(large);
    if lab.includes(Stage::Peer) || lab.includes(Stage::Memory) {
        one_host.resize(POOL).await?;
    }
    Ok(())
}

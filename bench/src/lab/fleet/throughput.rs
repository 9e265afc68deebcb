//! Creates a second through one control, in turns with pgbench doing the same write.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use kindling_loadgen::Latencies;

use super::pgbench;
use super::simulated::SimulatedFleet;
use crate::lab::{Lab, process};
use crate::report::Report;

/// Whose CPU time is measured. The lab is the client and all simulated nodes.
const PARTS: [&str; 3] = ["control", "lab", "postgres"];

#[derive(Default)]
struct Readings {
    values: BTreeMap<String, Vec<f64>>,
    creates: Latencies,
    errors: BTreeMap<String, u64>,
}

pub async fn run(lab: &Lab<'_>, fleet: &SimulatedFleet, report: &mut Report) -> Result<()> {
    let (rounds, clients) = (lab.scale(5, 1), lab.scale(64, 4));
    let (length, mut readings) = (Duration::from_secs(lab.scale(6, 1) as u64), Readings::default());
    for round in 0..rounds {
        (lab.plan.progress)(format!("Creates a second, round {} of {rounds}", round + 1));
        let turn = fleet.take_turn().await?;
        // Each node opens more connections to PostgreSQL, and the control more to each node.
        if round == 0 {
            create_for(fleet, clients, length, &mut Readings::default()).await;
        }
        readings.idle(fleet, length / 4).await?;
        readings.creates(fleet, clients, length).await?;
        drop(turn);
        fleet.wait_until_quiet().await?;
        readings.pgbench(fleet, clients, length).await?;
    }
    readings.values.iter().for_each(|(name, values)| report.add_value(name, values));
    report.add_series("simulated_loaded.create", &readings.creates);
    report.errors.extend(readings.errors);
    let connections = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()";
    report.add_value("simulated_connections", &[fleet.database.number(connections).await? as f64]);
    report.add_value("simulated_background_failures", &[fleet.background_failures() as f64]);
    report.method.push(format!(
        "Creates a second, on simulated_large, and pgbench on the same table: {rounds} rounds of \
         {} s each, with {clients} clients. The nodes are silent while pgbench runs.",
        length.as_secs()
    ));
    Ok(())
}

impl Readings {
    fn add(&mut self, name: &str, value: f64) {
        self.values.entry(name.into()).or_default().push(value);
    }

    async fn idle(&mut self, fleet: &SimulatedFleet, length: Duration) -> Result<()> {
        let (before, began) = (cpu_times(fleet).await?, Instant::now());
        tokio::time::sleep(length).await;
        for (part, used) in cpu_since(fleet, before).await? {
            let percent = 100.0 * used.div_duration_f64(began.elapsed());
            self.add(&format!("simulated_idle_cpu_percent_{part}"), percent);
        }
        Ok(())
    }

    async fn creates(
        &mut self,
        fleet: &SimulatedFleet,
        clients: usize,
        length: Duration,
    ) -> Result<()> {
        let (rows, statements) = (fleet.count_records().await?, fleet.statement_counts());
        let (before, began) = (cpu_times(fleet).await?, Instant::now());
        let count = create_for(fleet, clients, length, self).await;
        self.add("simulated_creates_per_s", count as f64 / began.elapsed().as_secs_f64());
        for (part, used) in cpu_since(fleet, before).await? {
            self.add(&format!("simulated_create_cpu_us_{part}"), micros_each(used, count));
        }
        for ((kind, before), (_, after)) in statements.into_iter().zip(fleet.statement_counts()) {
            let each = (after - before) as f64 / count.max(1) as f64;
            self.add(&format!("simulated_{kind}_per_create"), each);
        }
        ensure!(fleet.count_records().await? >= rows + count, "a create has left no record");
        Ok(())
    }

    async fn pgbench(
        &mut self,
        fleet: &SimulatedFleet,
        clients: usize,
        length: Duration,
    ) -> Result<()> {
        let (rows, before) = (fleet.count_records().await?, cpu_times(fleet).await?);
        let (count, per_s) = pgbench::run(fleet, clients, length).await?;
        self.add("pgbench_writes_per_s", per_s);
        if let Some(used) = cpu_since(fleet, before).await?.remove("postgres") {
            self.add("pgbench_write_cpu_us_postgres", micros_each(used, count));
        }
        ensure!(
            fleet.count_records().await? >= rows + count,
            "pgbench has written too few records"
        );
        Ok(())
    }
}

/// Each client sends its next create once it has a reply. Returns how many have succeeded.
async fn create_for(
    fleet: &SimulatedFleet,
    clients: usize,
    length: Duration,
    readings: &mut Readings,
) -> u64 {
    let (began, before) = (Instant::now(), readings.creates.count());
    let client = async |_| {
        let mut outcomes = Vec::new();
        while began.elapsed() < length {
            let sent = Instant::now();
            outcomes
                .push(fleet.control.client.create(&fleet.request).await.map(|_| sent.elapsed()));
        }
        outcomes
    };
    for outcome in join_all((0..clients).map(client)).await.into_iter().flatten() {
        match outcome {
            Ok(time) => readings.creates.record(time),
            Err(error) => *readings.errors.entry(format!("simulated: {error}")).or_default() += 1,
        }
    }
    readings.creates.count() - before
}

async fn cpu_times(fleet: &SimulatedFleet) -> Result<[Option<Duration>; 3]> {
    let [control, lab] = [fleet.control.pid(), std::process::id()].map(process::cpu_time);
    Ok([Some(control), Some(lab), fleet.database.cpu_time().await?])
}

async fn cpu_since(
    fleet: &SimulatedFleet,
    before: [Option<Duration>; 3],
) -> Result<BTreeMap<&'static str, Duration>> {
    let parts = PARTS.into_iter().zip(before).zip(cpu_times(fleet).await?);
    Ok(parts.filter_map(|((part, old), new)| Some((part, new?.saturating_sub(old?)))).collect())
}

fn micros_each(time: Duration, count: u64) -> f64 {
    time.as_secs_f64() * 1e6 / count.max(1) as f64
}

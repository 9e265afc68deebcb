//! Single requests to two simulated fleets that differ only in how many records they have.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kindling_client::model::{List, Sandbox};
use kindling_loadgen::Latencies;

use super::simulated::{LABEL, Seeded, SimulatedFleet};
use crate::lab::{Lab, PAUSE};
use crate::report::Report;

/// The API's default.
const PAGE: usize = 100;

#[derive(Clone, Copy)]
enum Request {
    Create,
    /// Of a sandbox that the control has never been asked for, so that it must ask PostgreSQL.
    Get,
    /// Of the same sandbox, whose node the control now knows.
    GetAgain,
    /// A page that begins anywhere.
    List,
    /// The one sandbox that has some metadata.
    ListByLabel,
}

const REQUESTS: [(&str, Request); 5] = [
    ("create", Request::Create),
    ("get", Request::Get),
    ("get_again", Request::GetAgain),
    ("list", Request::List),
    ("list_by_label", Request::ListByLabel),
];

pub async fn run(lab: &Lab<'_>, fleets: [&SimulatedFleet; 2], report: &mut Report) -> Result<()> {
    let (rounds, repeats) = (lab.scale(8, 1), lab.scale(8, 1));
    let mut sides = [("simulated_small", fleets[0]), ("simulated_large", fleets[1])]
        .map(|(name, fleet)| (name, fleet, fleet.unasked()));
    let mut times = BTreeMap::<String, Latencies>::new();
    for round in 0..rounds {
        (lab.plan.progress)(format!("Simulated fleets, round {} of {rounds}", round + 1));
        for (name, fleet, unasked) in &mut sides {
            let _turn = fleet.take_turn().await?;
            if round == 0 {
                warm_up(fleet).await?;
            }
            for _ in 0..repeats {
                let sandbox = unasked.next().context("every sandbox has been asked for")?;
                for (request_name, request) in REQUESTS {
                    tokio::time::sleep(PAUSE).await;
                    let sent = Instant::now();
                    let created = send(fleet, request, sandbox).await?;
                    times
                        .entry(format!("{name}.{request_name}"))
                        .or_default()
                        .record(sent.elapsed());
                    if let Some(id) = created {
                        fleet.control.client.delete(&id).await?;
                    }
                }
            }
        }
        sides.reverse();
    }
    times.iter().for_each(|(name, times)| report.add_series(name, times));
    let size = fleets[1].database.number("SELECT pg_total_relation_size('records')").await?;
    let [small, large] = fleets.map(|fleet| fleet.seeded.len());
    report.add_value("simulated_bytes_per_record", &[size as f64 / large as f64]);
    report.method.push(format!(
        "simulated_small has {small} sandbox records, and simulated_large {large}. They take turns \
         for {rounds} rounds, each with {repeats} of every request."
    ));
    Ok(())
}

/// A node's connections prepare each statement at its first use, which is rare in a fleet that is in
/// use.
async fn warm_up(fleet: &SimulatedFleet) -> Result<()> {
    for sandbox in fleet.seeded.iter().cycle().take(3 * fleet.node_count()) {
        for request in [Request::Create, Request::List, Request::ListByLabel] {
            if let Some(id) = send(fleet, request, sandbox).await? {
                fleet.control.client.delete(&id).await?;
            }
        }
    }
    Ok(())
}

/// Checks the reply. Returns the id of a sandbox that it has created.
async fn send(fleet: &SimulatedFleet, request: Request, about: &Seeded) -> Result<Option<String>> {
    let (client, id) = (&fleet.control.client, about.id.to_string());
    let list = async |query: String| {
        let reply = client.send("GET", &format!("/v1/sandboxes?{query}"), &[], "").await?;
        anyhow::Ok(reply.success().await?.json::<List<Sandbox>>().await?.data)
    };
    match request {
        Request::Create => return Ok(Some(client.create(&fleet.request).await?.id)),
        Request::Get | Request::GetAgain => {
            ensure!(client.sandbox(&id).await?.id == id, "a get has returned another sandbox");
        }
        Request::List => {
            let at = fastrand::usize(..fleet.seeded.len() - PAGE);
            let page = list(format!("limit={PAGE}&cursor={}", fleet.seeded[at].cursor())).await?;
            let wanted = fleet.seeded[at + 1..=at + PAGE].iter().map(|it| it.id.to_string());
            ensure!(page.into_iter().map(|it| it.id).eq(wanted), "a page has the wrong sandboxes");
        }
        Request::ListByLabel => {
            let page = list(format!("metadata.{LABEL}={id}")).await?;
            ensure!(page.len() == 1 && page[0].id == id, "a label has found the wrong sandboxes");
        }
    }
    Ok(None)
}

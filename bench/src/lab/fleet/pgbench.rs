//! Has pgbench run the statement with which a node stores a create: one record and its tenant's usage,
//! in each commit.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use kindling_metastore::{NodeUsage, Record, WRITE_OPTIONS, WRITE_STATEMENT};
use kindling_snapfs::run_tool;
use serde_json::json;

use super::simulated::{NODE_PREFIX, SimulatedFleet};

/// Each stands in the JSON for a value that differs between writes. pgbench has no text functions, so
/// the statement puts those in.
const ID: &str = "ffffffffffffffff";
const NODE: &str = "@node";
const TIME: &str = "@time";
const NUMBER: i64 = i64::MAX;

/// Returns how many writes it has made, and how many a second. Each client writes as one of the
/// nodes, which must be silent meanwhile.
pub async fn run(fleet: &SimulatedFleet, clients: usize, length: Duration) -> Result<(u64, f64)> {
    // pgbench numbers its writes from 1. The nodes' own numbers are far higher.
    let reset = "UPDATE nodes SET last_write = 0; UPDATE usage SET written = 0";
    fleet.database.sql.batch_execute(reset).await?;
    let record = fleet.row_of_create(format!("sb-{ID}").parse()?);
    let record = Record { node: NODE.into(), cursor: format!("{TIME}-{}", record.id), ..record };
    let usage =
        NodeUsage { tenant: record.tenant.clone(), written: NUMBER, usage: Default::default() };
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, script())?;

    let mut command = Command::new("pgbench");
    command.args(["--no-vacuum", "--protocol=prepared", "--file"]).arg(file.path());
    command.args([format!("--client={clients}"), format!("--time={}", length.as_secs())]);
    command.arg(format!("--jobs={}", clients.min(std::thread::available_parallelism()?.get())));
    let (records, usage) =
        (format!("records={}", json!([record])), format!("usage={}", json!([usage])));
    for variable in [&records, &usage, "number=0", "session=1", "no_ids={}", "no_replies=[]"] {
        command.args(["--define", variable]);
    }
    command.arg(fleet.database.url_without_password()).env("LC_ALL", "C");
    command.env("PGOPTIONS", WRITE_OPTIONS);
    let output = tokio::task::spawn_blocking(move || run_tool(&mut command)).await??;
    let output = String::from_utf8_lossy(&output);
    let number = |label: &str| {
        let word = output.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
        word.and_then(|it| it.parse::<f64>().ok()).with_context(|| format!("pgbench says {output}"))
    };
    Ok((number("actually processed: ")? as u64, number("tps = ")?))
}

fn script() -> String {
    let node = format!("('{NODE_PREFIX}' || :client_id::text)");
    let mut records = ":records::text".to_owned();
    for (mark, value) in [
        (ID, "to_hex(:id::bigint)"),
        (NODE, &node),
        (TIME, "lpad((extract(epoch FROM now()) * 1000000)::bigint::text, 18, '0')"),
    ] {
        records = format!("replace({records}, '{mark}', {value})");
    }
    let values = [
        &node,
        ":session::bigint",
        ":number::bigint",
        &format!("{records}::json"),
        ":no_ids::text[]",
        ":no_ids",
        &format!("replace(:usage::text, '{NUMBER}', :number::text)::json"),
        ":no_replies::json",
    ];
    let fill = |sql: String, (at, value): (usize, &str)| sql.replace(&format!("${at}"), value);
    let statement = (1..).zip(values).fold(WRITE_STATEMENT.clone(), fill);
    format!("\\set number :number + 1\n\\set id random({}, {NUMBER})\n{statement};\n", 1u64 << 60)
}

//! `kindling usage`: what sandboxes cost the host now, or what they have used over time.

use std::collections::BTreeMap;

use anyhow::Result;
use kindling_client::model::{MeteredUsage, SandboxUsage};
use kindling_client::{Client, Error};
use kindling_model::SandboxId;

use super::show::{json_or_text, table};
use crate::lifecycle_args::UsageArgs;

pub async fn run(client: &Client, args: UsageArgs) -> Result<String> {
    let UsageArgs { ids, from, to, group_by, tenant, metadata, csv, json } = args;
    let given = [("from", from), ("to", to), ("tenant", tenant)]
        .into_iter()
        .filter_map(|(name, value)| Some((name.into(), value?)));
    let labels = metadata.into_iter().map(|(key, value)| (format!("metadata.{key}"), value));
    let parameters: Vec<_> = given
        .chain(labels)
        .chain(group_by.into_iter().map(|field| ("group_by".into(), field)))
        .collect();
    if parameters.is_empty() && !csv {
        return current(client, ids, json).await;
    }
    let mut rows = client.metered_usage(&parameters).await?;
    let ids: Vec<_> = ids.iter().map(|id| SandboxId::to_native_form(id)).collect();
    rows.retain(|row| ids.is_empty() || row.sandbox_id.as_ref().is_some_and(|id| ids.contains(id)));
    match csv {
        true => Ok(kindling_model::usage_csv(&rows).trim_end_matches('\n').into()),
        false => Ok(json_or_text(json, &rows[..], show_metered)?),
    }
}

fn show_metered(rows: &[MeteredUsage]) -> String {
    let rows = rows.iter().map(|row| {
        [
            row.sandbox_id.clone().unwrap_or("-".into()),
            row.tenant.clone().unwrap_or("-".into()),
            format!("{:.1}", row.running_s),
            format!("{:.2}", row.cpu_s),
            format!("{:.0}", row.memory_mib_s),
            format!("{:.0}", row.disk_mib_s),
            row.egress_bytes.to_string(),
            row.metadata
                .iter()
                .map(|(key, value)| format!("{key}={value}"))
                .collect::<Vec<_>>()
                .join(", "),
        ]
    });
    table(
        [
            "ID",
            "TENANT",
            "RUNNING S",
            "CPU S",
            "MEMORY MIB S",
            "DISK MIB S",
            "EGRESS BYTES",
            "METADATA",
        ],
        rows,
    )
}

async fn current(client: &Client, mut ids: Vec<String>, json: bool) -> Result<String> {
    let wants_all = ids.is_empty();
    if wants_all {
        ids = client.sandboxes(&[]).await?.into_iter().map(|sandbox| sandbox.id).collect();
    }
    let mut all = BTreeMap::new();
    for id in ids {
        match client.usage(&id).await {
            Err(Error::Refused { status: 404, .. }) if wants_all => {}
            usage => drop(all.insert(id, usage?)),
        }
    }
    let row = |(id, usage): (&String, &SandboxUsage)| {
        [
            id.clone(),
            format!("{:.2}", usage.cpu_ms as f64 / 1000.0),
            // It includes the VMM's own memory, so it can be more than the guest's.
            (usage.memory_bytes >> 20).to_string(),
            usage.memory_mib.to_string(),
            format!("{} of {}", usage.disk_bytes >> 20, usage.disk_mib),
        ]
    };
    Ok(json_or_text(json, &all, |all| {
        table(["ID", "CPU S", "RESIDENT MIB", "GUEST MEMORY MIB", "DISK MIB"], all.iter().map(row))
    })?)
}

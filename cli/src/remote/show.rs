//! Replies as text for a terminal.

use kindling_client::model::{PlacedSandbox, PoolDetails, Status};
use serde::Serialize;

pub fn json_or_text<T: Serialize + ?Sized>(
    json: bool,
    value: &T,
    as_text: impl Fn(&T) -> String,
) -> serde_json::Result<String> {
    if json { serde_json::to_string_pretty(value) } else { Ok(as_text(value)) }
}

pub fn sandboxes(sandboxes: &[PlacedSandbox]) -> String {
    let rows = sandboxes.iter().map(|PlacedSandbox { sandbox, node, .. }| {
        let labels = sandbox.metadata.iter().map(|(key, value)| format!("{key}={value}"));
        [
            sandbox.id.clone(),
            format!("{:?}", sandbox.state).to_lowercase(),
            sandbox.tenant.clone(),
            sandbox.template.clone(),
            format!("{:.0}", sandbox.created_at),
            sandbox.expires_at.map_or("-".into(), |time| format!("{time:.0}")),
            node.iter()
                .map(|id| format!("on {id}"))
                .chain(labels)
                .chain(sandbox.failure.clone())
                .collect::<Vec<_>>()
                .join(", "),
        ]
    });
    table(["ID", "STATE", "TENANT", "TEMPLATE", "CREATED", "EXPIRES", "NOTES"], rows)
}

pub fn pools(pools: &[PoolDetails]) -> String {
    let rows = pools.iter().map(|pool| {
        let [size, ready, berths] =
            [pool.size, pool.ready, pool.berths_ready].map(|n| n.to_string());
        let [min, max] = [pool.min_size, pool.max_size].map(|n| n.unwrap_or(pool.size).to_string());
        [
            pool.template.clone(),
            size,
            ready,
            berths,
            min,
            max,
            pool.error.clone().unwrap_or_default(),
        ]
    });
    table(["TEMPLATE", "SIZE", "READY", "BERTHS", "MIN", "MAX", "ERROR"], rows)
}

pub fn status(status: &Status) -> String {
    let Status { vmm, vmm_version, accelerator, capacity, slots, .. } = status;
    let (used_mib, most_mib) = (capacity.memory_mib, capacity.max_memory_mib);
    let (count, most, waiting) = (capacity.sandboxes, capacity.max_sandboxes, capacity.waiting);
    let drained = if status.drained { "; the host is drained" } else { "" };
    let rows = [
        ("vmm", format!("{vmm} {vmm_version} on {accelerator}, because {}", status.vmm_reason)),
        ("cpu", format!("{}, {} shards", status.cpu, status.shards)),
        ("sandboxes", format!("{count} of {most}, {waiting} waiting{drained}")),
        ("memory", format!("{used_mib} of {most_mib} MiB, by {}", status.memory_backend)),
        ("store", format!("{} MiB free", capacity.store_free_mib)),
        ("slots", format!("{} in use, {} free", slots.in_use, slots.free)),
    ];
    table(["kindling", &status.version], rows.into_iter().map(|(name, text)| [name.into(), text]))
}

/// Control characters are shown escaped, so a label cannot forge a row or drive the terminal.
pub fn escape_controls(text: &str) -> String {
    let show = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    text.chars().map(show).collect()
}

pub fn table<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = rows.map(|row| row.map(|cell| escape_controls(&cell)));
    let rows: Vec<_> = [head.map(Into::into)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..N - 1).filter_map(width).collect();
    let line = |row: &[String; N]| {
        let padded = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        (padded.collect::<String>() + &row[N - 1]).trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_stays_on_its_line() {
        let rows = [["one".to_owned(), "a\nb\x1b[2J".to_owned()]];
        assert_eq!(table(["A", "B"], rows.into_iter()), "A    B\none  a\\nb\\u{1b}[2J");
    }
}

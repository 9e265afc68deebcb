//! `kindling store`. Growing it needs no daemon, since a full store may keep one from starting.

use std::io::{self, Write};

use anyhow::Result;
use kindling_client::model::StoreDetails;
use kindling_snapfs::StateDir;

use crate::lifecycle_args::StoreAction;
use crate::remote::connect;
use crate::remote::show::{json_or_text, table};
use crate::require_root;

pub async fn run(state: &StateDir, action: Option<StoreAction>, json: bool) -> Result<()> {
    let text = match action.unwrap_or(StoreAction::Df) {
        StoreAction::Df => json_or_text(json, &connect(state, None)?.store_details().await?, show)?,
        StoreAction::Prune => {
            json_or_text(json, &connect(state, None)?.prune_store().await?, |it| {
                let (freed, count, free) = (it.freed_mib, it.checkpoints, it.free_mib);
                format!(
                    "Freed {freed} MiB, and {free} are free. Rolling checkpoints deleted: {count}."
                )
            })?
        }
        StoreAction::Grow { gib } => {
            require_root("store grow")?;
            state.grow(u64::from(gib) << 30)?;
            let free_mib = state.free_bytes()? >> 20;
            let sizes =
                serde_json::json!({"size_mib": state.size_bytes()? >> 20, "free_mib": free_mib});
            json_or_text(json, &sizes, |_| {
                format!("The store has {gib} GiB, and {free_mib} MiB are free.")
            })?
        }
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn show(usage: &StoreDetails) -> String {
    let rows = [
        ("size", Some(usage.size_mib)),
        ("free", Some(usage.free_mib)),
        ("free under its image", usage.free_under_image_mib),
        ("reserve", Some(usage.reserve_mib)),
        ("templates", Some(usage.templates_mib)),
        ("build cache", Some(usage.build_cache_mib)),
        ("live sandboxes", Some(usage.sandboxes_mib)),
        ("suspended sandboxes", Some(usage.suspended_mib)),
        ("checkpoints", Some(usage.checkpoints_mib)),
        ("volumes", usage.volumes_mib),
        ("artifacts", usage.artifacts_mib),
    ];
    let rows = rows.into_iter().filter_map(|(name, mib)| Some([name.into(), mib?.to_string()]));
    table(["STORE", "MIB"], rows) + "\nA block that files share counts for each of them."
}

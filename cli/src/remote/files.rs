//! `kindling file`. It returns what to print.

use std::io::{self, Write};

use anyhow::Result;
use kindling_client::model::{FileInfo, FileKind};
use kindling_client::{Client, Place};

use super::show::{json_or_text, table};
use crate::workspace_args::FileAction;

pub async fn run(
    client: &Client,
    action: FileAction,
    user: Option<&str>,
    json: bool,
) -> Result<String> {
    let place = |sandbox, path| Place { sandbox, path, user };
    match &action {
        FileAction::Ls { id, path } => {
            return Ok(json_or_text(json, &client.list_files(place(id, path)).await?[..], show)?);
        }
        FileAction::Stat { id, path } => {
            let found = client.stat(place(id, path), false).await?;
            return Ok(json_or_text(json, &found, |found| show(std::slice::from_ref(found)))?);
        }
        FileAction::Mkdir { id, path } => drop(client.make_folder(place(id, path)).await?),
        FileAction::Mv { id, from, to } => drop(client.move_file(place(id, from), to).await?),
        FileAction::Rm { id, path, recursive } => {
            client.remove_file(place(id, path), *recursive).await?
        }
        FileAction::Watch { id, path, recursive } => {
            let mut changes = client.watch(place(id, path), *recursive).await?;
            while let Some(change) = changes.next().await? {
                let plain =
                    format!("{} {:?}", format!("{:?}", change.kind).to_lowercase(), change.path);
                writeln!(
                    io::stdout(),
                    "{}",
                    if json { serde_json::to_string(&change)? } else { plain }
                )?;
            }
        }
    }
    Ok(String::new())
}

fn show(files: &[FileInfo]) -> String {
    let rows = files.iter().map(|it| {
        let name = match (it.kind, &it.target) {
            (FileKind::Directory, _) => format!("{}/", it.name),
            (_, Some(target)) => format!("{} -> {target}", it.name),
            _ => it.name.clone(),
        };
        [
            it.mode.clone(),
            format!("{}:{}", it.uid, it.gid),
            it.size_bytes.to_string(),
            format!("{:.0}", it.modified_at),
            name,
        ]
    });
    table(["MODE", "OWNER", "BYTES", "MODIFIED", "NAME"], rows)
}

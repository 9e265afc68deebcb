//! The commands that pause, suspend, fork and checkpoint. Each returns its output and exit status.

use std::io::{self, Write};

use anyhow::Result;
use kindling_client::Client;
use kindling_client::model::{
    Checkpoint, CreateCheckpoint, Drained, Fork, LifeEvent, Rollback, State, UpdateSandbox, Wake,
};

use super::show::{escape_controls, json_or_text, table};
use super::{each, usage};
use crate::lifecycle_args::{CheckpointAction, Lifecycle};

pub async fn run(client: &Client, command: Lifecycle) -> Result<(String, u8)> {
    let status = match command {
        Lifecycle::Pause { ids } => each(&ids, async |id| client.pause(id).await).await,
        Lifecycle::Suspend { ids } => each(&ids, async |id| client.suspend(id).await).await,
        Lifecycle::Wake { ids, disk_only } => {
            each(&ids, async |id| wake(client, id, disk_only).await).await
        }
        Lifecycle::Fork { id, count, metadata, json } => {
            let request =
                Fork { count: Some(count), metadata: Some(metadata.into_iter().collect()) };
            let children = client.fork(&id, &request).await?;
            let ids: Vec<_> = children.iter().map(|child| &*child.id).collect();
            return Ok((json_or_text(json, &children, |_| ids.join("\n"))?, 0));
        }
        Lifecycle::Checkpoint { action, json } => return checkpoint(client, action, json).await,
        Lifecycle::Update { id, ttl_s, timers, metadata } => {
            let request = UpdateSandbox {
                ttl_s: ttl_s.map(|seconds| Some(seconds).filter(|seconds| *seconds > 0)),
                idle_timeout_s: timers.idle_timeout_s.map(Some),
                checkpoint_every_s: timers.checkpoint_every_s.map(Some),
                metadata: (!metadata.is_empty()).then(|| Some(metadata.into_iter().collect())),
            };
            client.update(&id, &request).await.map(|_| 0)?
        }
        Lifecycle::Usage(args) => return Ok((usage::run(client, args).await?, 0)),
        Lifecycle::Events { id, json } => {
            let mut events = client.life_events(id.as_deref()).await?;
            while let Some(event) = events.next().await? {
                let line = if json { serde_json::to_string(&event)? } else { show_event(event)? };
                writeln!(io::stdout(), "{line}")?;
            }
            0
        }
        Lifecycle::Drain { undo: true } => client.end_drain().await.map(|()| 0)?,
        Lifecycle::Drain { undo: false } => {
            return Ok(report_drain(&client.drain().await?, "Suspended"));
        }
    };
    Ok((String::new(), status))
}

/// Prints the failures, and returns a summary and the exit status.
pub fn report_drain(drained: &Drained, done: &str) -> (String, u8) {
    for (id, reason) in &drained.failures {
        eprintln!("kindling: {id} is left: {}", escape_controls(reason));
    }
    let (count, left) = (drained.suspended, drained.failures.len());
    (format!("{done}: {count}. Left: {left}."), u8::from(left > 0))
}

async fn wake(client: &Client, id: &str, disk_only: bool) -> kindling_client::Result<()> {
    let had_failed = client.sandbox(id).await?.state == State::Failed;
    let woken = client.wake(id, &Wake { disk_only: Some(disk_only) }).await?;
    if let Some(checkpoint) = woken.checkpoint.filter(|_| had_failed) {
        eprintln!("{id} had failed, and is back at its last checkpoint, {checkpoint}.");
    }
    Ok(())
}

async fn checkpoint(
    client: &Client,
    action: Option<CheckpointAction>,
    json: bool,
) -> Result<(String, u8)> {
    let text = match action.unwrap_or(CheckpointAction::Ls { id: None }) {
        CheckpointAction::Create { id, ttl_s, metadata } => {
            let request =
                CreateCheckpoint { ttl_s, metadata: Some(metadata.into_iter().collect()) };
            json_or_text(json, &client.checkpoint(&id, &request).await?, |new| new.id.clone())?
        }
        CheckpointAction::Ls { id } => {
            json_or_text(json, &client.checkpoints(id.as_deref()).await?[..], show_checkpoints)?
        }
        CheckpointAction::Rollback { id, checkpoint, disk_only } => {
            let request = Rollback { checkpoint, disk_only: Some(disk_only) };
            json_or_text(json, &client.roll_back(&id, &request).await?, |_| String::new())?
        }
        CheckpointAction::Rm { checkpoints } => {
            let status = each(&checkpoints, async |id| client.delete_checkpoint(id).await).await;
            return Ok((String::new(), status));
        }
    };
    Ok((text, 0))
}

fn show_checkpoints(all: &[Checkpoint]) -> String {
    let rows = all.iter().map(|it| {
        let labels = it.metadata.iter().map(|(key, value)| format!("{key}={value}"));
        [
            it.id.clone(),
            it.sandbox_id.clone(),
            it.template.clone(),
            format!("{:.0}", it.created_at),
            it.expires_at.map_or("-".into(), |time| format!("{time:.0}")),
            labels.chain(it.rolling.then(|| "rolling".into())).collect::<Vec<_>>().join(", "),
        ]
    });
    table(["ID", "SANDBOX", "TEMPLATE", "CREATED", "EXPIRES", "NOTES"], rows)
}

fn show_event(event: LifeEvent) -> Result<String> {
    let kind = serde_json::to_value(event.kind)?.as_str().unwrap_or_default().to_owned();
    let words = [format!("{:.3}", event.at), event.sandbox_id, kind].into_iter();
    Ok(escape_controls(
        &words.chain(event.checkpoint).chain(event.message).collect::<Vec<_>>().join(" "),
    ))
}

pub async fn logs(client: &Client, id: &str, json: bool) -> Result<String> {
    let lines = client.logs(id).await?;
    let texts = lines
        .iter()
        .map(|it| escape_controls(&format!("{:.3} {:9} {}", it.at, it.source, it.message)));
    Ok(json_or_text(json, &lines, |_| texts.clone().collect::<Vec<_>>().join("\n"))?)
}

//! Single timed requests.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kindling_client::Client;
use kindling_client::model::{CreateSandbox, Event, RunCommand, Source};

/// So that a run which is cut short leaves nothing for long.
const TTL_S: u64 = 600;

pub struct Created {
    pub source: Source,
    pub create: Duration,
    pub first_output: Duration,
}

pub async fn health(client: &Client) -> Result<Duration> {
    let sent = Instant::now();
    client.health().await?;
    Ok(sent.elapsed())
}

/// Creates a sandbox, has it print a token, and deletes it.
pub async fn create(client: &Client) -> Result<Created> {
    let sent = Instant::now();
    let sandbox =
        client.create(&CreateSandbox { ttl_s: Some(TTL_S), ..Default::default() }).await?;
    let create = sent.elapsed();
    let first_output = echo(client, &sandbox.id, sent).await;
    client.delete(&sandbox.id).await?;
    Ok(Created { source: sandbox.source, create, first_output: first_output? })
}

/// Has a sandbox print a token, and returns the time from `since` until that was read.
pub async fn echo(client: &Client, id: &str, since: Instant) -> Result<Duration> {
    let token = format!("{:016x}", fastrand::u64(..));
    let mut events = client.stream(id, &RunCommand::argv(["/bin/echo", &token])).await?;
    let (mut output, mut time) = (Vec::new(), None);
    while let Some(event) = events.next().await? {
        match event {
            Event::Stdout(bytes) => output.extend(bytes),
            Event::Exit(exit) => ensure!(exit.exit_code == 0, "echo ended with {exit:?}"),
            Event::Start(_) | Event::Stderr(_) => {}
        }
        if output.starts_with(token.as_bytes()) {
            time.get_or_insert_with(|| since.elapsed());
        }
    }
    time.context("the sandbox did not print its token")
}

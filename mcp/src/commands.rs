//! The tools for commands. A call returns before its client's deadline, whether or not its command has
//! ended. The comments on fields are what a model reads.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kindling_client::model::{Event, Exit, RunCommand};
use kindling_client::{Client, Events};
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use crate::clip::Clip;

/// Most clients give a call a minute.
const DEFAULT_WAIT_S: u64 = 25;
const MAX_WAIT_S: u64 = 600;
const MIN_START_WAIT: Duration = Duration::from_secs(45);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    sandbox_id: String,
    /// A bash script. Each call gets a new shell, so `cd` and `export` do not carry over.
    command: String,
    /// The working directory.
    cwd: Option<String>,
    /// Environment variables for this command.
    env: Option<BTreeMap<String, String>>,
    /// The account to run as.
    user: Option<String>,
    /// Text for the command's standard input.
    stdin: Option<String>,
    /// Kill the command after this many seconds. By default it may run for ever.
    timeout_s: Option<u64>,
    /// How many seconds this call waits for the command, 25 by default. Use 0 to start a server.
    wait_s: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    sandbox_id: String,
    command_id: String,
    /// The `cursor` of the last result, to get only what is new. By default the output starts over.
    cursor: Option<u64>,
    /// How many seconds this call waits for the command, 25 by default.
    wait_s: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Kill {
    sandbox_id: String,
    command_id: String,
    /// By default KILL, which also ends all that the command has started.
    signal: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Output {
    command_id: String,
    /// Whether the command has yet to end.
    running: bool,
    exit_code: Option<u8>,
    stdout: String,
    stderr: String,
    /// Whether a part of the output is left out.
    truncated: bool,
    /// Pass it to read_output.
    cursor: u64,
    #[serde(skip_serializing_if = "Vec::is_empty", default)]
    notes: Vec<String>,
}

pub async fn run(client: &Client, request: Run) -> Result<Output> {
    let Run { sandbox_id, command, cwd, env, user, stdin, timeout_s, wait_s } = request;
    let (deadline, timeout_ms) = (deadline(wait_s)?, timeout_s.map(|it| it.saturating_mul(1000)));
    let request = RunCommand { cwd, env, user, stdin, timeout_ms, ..RunCommand::shell(command) };
    let start = async move {
        let mut events = client.stream(&sandbox_id, &request).await?;
        let Some(Event::Start(start)) = events.next().await? else {
            bail!("the command did not start");
        };
        Ok((start.id, events))
    };
    let (id, events) = timeout_at(start_deadline(deadline), start).await.context(
        "the sandbox has not answered yet, and may still be waking; the command may have started",
    )??;
    Ok(collect(id, events, 0, deadline).await)
}

pub async fn read(
    client: &Client,
    Read { sandbox_id, command_id, cursor, wait_s }: Read,
) -> Result<Output> {
    let (deadline, cursor) = (deadline(wait_s)?, cursor.unwrap_or(0));
    let attach =
        timeout_at(start_deadline(deadline), client.attach(&sandbox_id, &command_id, cursor));
    let events = attach.await.context("the sandbox may still be waking; call again")??;
    Ok(collect(command_id, events, cursor, deadline).await)
}

pub async fn kill(
    client: &Client,
    Kill { sandbox_id, command_id, signal }: Kill,
) -> Result<String> {
    let signal = signal.as_deref().unwrap_or("KILL");
    client.signal(&sandbox_id, &command_id, signal).await?;
    Ok(format!("Sent {signal} to {command_id}."))
}

fn deadline(wait_s: Option<u64>) -> Result<Instant> {
    let seconds = wait_s.unwrap_or(DEFAULT_WAIT_S);
    ensure!(
        seconds <= MAX_WAIT_S,
        "wait_s must be at most {MAX_WAIT_S}; call read_output to wait longer"
    );
    // Output that is there already takes a moment to arrive.
    Ok(Instant::now() + Duration::from_secs(seconds).max(Duration::from_millis(250)))
}

/// Even a call that is not to wait for its command must wait for its sandbox to wake.
fn start_deadline(deadline: Instant) -> Instant {
    deadline.max(Instant::now() + MIN_START_WAIT)
}

async fn collect(command_id: String, mut events: Events, cursor: u64, deadline: Instant) -> Output {
    let (mut stdout, mut stderr, mut is_lost, mut notes) =
        (Clip::default(), Clip::default(), false, Vec::new());
    let (mut running, mut exit) = (true, None);
    while running
        && Instant::now() < deadline
        && let Ok(event) = timeout_at(deadline, events.next()).await
    {
        match event {
            Ok(Some(Event::Stdout(bytes))) => stdout.push(&bytes),
            Ok(Some(Event::Stderr(bytes))) => stderr.push(&bytes),
            Ok(Some(Event::Lost(_))) => is_lost = true,
            Ok(Some(Event::Exit(own))) => (running, exit) = (false, Some(own)),
            Ok(Some(Event::Start(_)) | None) => {}
            Err(error) => {
                running = !matches!(&error, kindling_client::Error::SandboxLost(it) if it.code != "interrupted");
                notes.push(format!("The output broke off: {error}."));
                break;
            }
        }
    }
    let is_cut = stdout.is_cut() || stderr.is_cut();
    notes.extend(exit.as_ref().and_then(Exit::cause).map(|cause| format!("The command {cause}.")));
    for (applies, note) in [
        (
            running,
            "The command is still running. Call read_output with its command_id and the cursor.",
        ),
        (
            is_cut,
            "The middle of the output was cut. To see it all, redirect it to a file, and search or read that.",
        ),
        (
            is_lost,
            "Earlier output is missing, since only the latest is kept while no call reads it.",
        ),
    ] {
        notes.extend(applies.then(|| note.into()));
    }
    Output {
        exit_code: exit.map(|it| it.exit_code),
        stdout: stdout.text(),
        stderr: stderr.text(),
        truncated: is_cut || is_lost,
        cursor: cursor.max(events.last_id()),
        command_id,
        running,
        notes,
    }
}

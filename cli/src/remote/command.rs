//! `run`, `exec`, `shell` and `command`: a command's streams become this program's, byte for byte.

use std::future::pending;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use kindling_client::model::{CommandInfo, Event, Pty, RunCommand, Start};
use kindling_client::{Client, Error, Events};
use tokio::signal::unix::{SignalKind, signal};

use super::show::table;
use super::{pieces, terminal};
use crate::args::CommandArgs;
use crate::signals::Stop;

/// The status with which a shell exits when it cannot find a program.
const NOT_STARTED: u8 = 127;

const HANGUP_TIMEOUT: Duration = Duration::from_secs(5);

/// What is connected to the remote command's input.
#[derive(Clone, Copy, PartialEq)]
pub enum InputSource {
    Nothing,
    Stdin,
    Terminal,
}

impl InputSource {
    pub fn new(stdin: bool, tty: bool) -> Self {
        match (stdin, tty) {
            (_, true) => Self::Terminal,
            (true, _) => Self::Stdin,
            _ => Self::Nothing,
        }
    }
}

pub fn describe(args: CommandArgs, env: Vec<(String, String)>) -> (RunCommand, InputSource) {
    let command = RunCommand {
        cwd: args.cwd,
        env: Some(env.into_iter().collect()),
        user: args.user,
        timeout_ms: args.timeout_ms,
        interactive: args.stdin.then_some(true),
        pty: args.tty.then(pty),
        ..RunCommand::argv(args.argv)
    };
    (command, InputSource::new(args.stdin, args.tty))
}

/// An interactive shell. Not a login shell, since `/etc/profile` would replace the image's `PATH`.
pub fn shell(user: Option<String>, cwd: Option<String>) -> RunCommand {
    RunCommand { user, cwd, pty: Some(pty()), ..RunCommand::shell(r#"exec "$0""#) }
}

fn pty() -> Pty {
    terminal::size().map_or(Pty::Wanted(true), Pty::Sized)
}

/// Returns the command's exit status.
pub async fn relay(
    client: &Client,
    started: kindling_client::Result<Events>,
    feed: InputSource,
) -> Result<u8> {
    let mut events = match started {
        Err(Error::Refused { status: 422, problem }) => {
            eprintln!("kindling: {}", problem.message);
            return Ok(NOT_STARTED);
        }
        started => started?,
    };
    if feed == InputSource::Nothing {
        return print(&mut events).await;
    }
    let Some(Event::Start(start)) = events.next().await? else {
        anyhow::bail!("the command did not start")
    };
    let (mut stop, is_terminal) = (Stop::listen()?, feed == InputSource::Terminal);
    let _raw = is_terminal.then(terminal::Raw::begin);
    tokio::select! {
        status = print(&mut events) => return status,
        error = send_input(client, &start) => return error,
        error = send_sizes(client, &start), if is_terminal => return error,
        () = stop.requested() => {}
    }
    // Without a hang-up, the command would wait for input forever.
    let _ =
        tokio::time::timeout(HANGUP_TIMEOUT, client.signal(&start.sandbox, &start.id, "HUP")).await;
    Ok(128 + 1)
}

/// Returns the exit status.
pub async fn print(events: &mut Events) -> Result<u8> {
    loop {
        match events.next().await?.context("the command did not end")? {
            Event::Start(_) => {}
            Event::Stdout(bytes) => {
                io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?
            }
            Event::Stderr(bytes) => io::stderr().write_all(&bytes)?,
            Event::Lost(_) => {
                eprintln!("kindling: some output is no longer kept, and is missing here")
            }
            Event::Exit(exit) => {
                if exit.timed_out {
                    eprintln!("kindling: the command timed out");
                } else if exit.out_of_memory {
                    eprintln!("kindling: the sandbox ran out of memory");
                }
                return Ok(exit.exit_code);
            }
        }
    }
}

/// Forwards standard input, and returns only with an error. It is not an error if the command has
/// ended or closed its input.
async fn send_input(client: &Client, Start { sandbox, id, .. }: &Start) -> Result<u8> {
    let mut input = pieces::from_stdin();
    loop {
        let piece = input.recv().await.transpose().context("cannot read standard input")?;
        match client
            .send_input(sandbox, id, piece.as_deref().unwrap_or_default(), piece.is_none())
            .await
        {
            Ok(()) if piece.is_some() => {}
            Ok(()) | Err(Error::Refused { status: 404 | 409, .. }) => return pending().await,
            Err(error) => return Err(error.into()),
        }
    }
}

async fn send_sizes(client: &Client, Start { sandbox, id, .. }: &Start) -> Result<u8> {
    let mut changes = signal(SignalKind::window_change())?;
    loop {
        if let Some(size) = terminal::size() {
            let _ = client.resize(sandbox, id, size).await;
        }
        changes.recv().await;
    }
}

pub fn show(commands: &[CommandInfo]) -> String {
    let rows = commands.iter().map(|it| {
        let state = match (it.running, it.exit) {
            (true, _) => "running".into(),
            (_, Some(exit)) => format!("exited {}", exit.exit_code),
            _ => "lost".into(),
        };
        [
            it.id.clone(),
            it.pid.to_string(),
            state,
            format!("{:.0}", it.started_at),
            it.command.chars().take(80).collect(),
        ]
    });
    table(["ID", "PID", "STATE", "STARTED", "COMMAND"], rows)
}

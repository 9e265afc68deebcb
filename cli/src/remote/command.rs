//! `run`, `exec`, `shell` and `command`: a command's streams become this program's, byte for byte.

use std::future::pending;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use kindling_client::model::{CommandInfo, Event, Exit, Pty, RunCommand, Start};
use kindling_client::{Client, Error, Events};
use tokio::signal::unix::{SignalKind, signal};

use super::follower::{self, Follower};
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

/// A caller such as rsync hands over streams that do not block.
pub fn make_streams_blocking() {
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        let _ = rustix::io::ioctl_fionbio(stream, false);
    }
}

/// Returns the command's exit status.
pub async fn relay(
    client: &Client,
    started: kindling_client::Result<Events>,
    feed: InputSource,
) -> Result<u8> {
    make_streams_blocking();
    let events = match started {
        Err(Error::Refused { status: 422, problem }) => {
            eprintln!("kindling: {}", problem.message);
            return Ok(NOT_STARTED);
        }
        started => started?,
    };
    let mut follower = Follower::new(client, events).await?;
    let (start, print) = (follower.start.clone(), print_all(async || Ok(follower.next().await?)));
    if feed == InputSource::Nothing {
        return print.await;
    }
    let (mut stop, is_terminal) = (Stop::listen()?, feed == InputSource::Terminal);
    let _raw = is_terminal.then(terminal::Raw::begin);
    tokio::select! {
        status = print => return status,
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
    print_all(async || events.next().await?.context("the command did not end")).await
}

async fn print_all(mut next: impl AsyncFnMut() -> Result<Event>) -> Result<u8> {
    loop {
        match next().await? {
            Event::Start(_) => {}
            Event::Stdout(bytes) => {
                io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?
            }
            Event::Stderr(bytes) => io::stderr().write_all(&bytes)?,
            Event::Lost(_) => {
                eprintln!("kindling: some output is no longer kept, and is missing here")
            }
            Event::Exit(exit) => {
                exit.cause().inspect(|cause| eprintln!("kindling: the command {cause}"));
                return Ok(exit.exit_code);
            }
        }
    }
}

/// Forwards standard input, and returns only with an error. It is not an error if the command has
/// ended or closed its input.
async fn send_input(client: &Client, start: &Start) -> Result<u8> {
    let mut input = pieces::from_stdin();
    loop {
        let piece = input.recv().await.transpose().context("cannot read standard input")?;
        let is_open = follower::send_input(
            client,
            start,
            piece.as_deref().unwrap_or_default(),
            piece.is_none(),
        )
        .await?;
        if !is_open || piece.is_none() {
            return pending().await;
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
            (_, Some(Exit { timed_out: true, .. })) => "timed out".into(),
            (_, Some(Exit { out_of_memory: true, .. })) => "out of memory".into(),
            (_, Some(Exit { signal: Some(number), .. })) => format!("signal {number}"),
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

//! One session of an SSH connection: a command, a shell, or SFTP.

use anyhow::Result;
use kindling_client::model::{Event, Pairs, Pty, RunCommand, Start, TerminalSize};
use russh::server::Msg;
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf};
use tokio::io::AsyncWriteExt;

use super::Guest;
use super::sftp::Sftp;
use crate::remote::command;
use crate::remote::follower::{self, Follower};

pub const SFTP: &str = "sftp";

/// The number of the extended data that is standard error.
const STDERR: u32 = 1;

/// As OpenSSH's own errors have.
const FAILURE: u8 = 255;

/// In base64, this fits in the smallest usual `limits.body_bytes`.
const MAX_INPUT_BYTES: usize = 240 << 10;

pub async fn run(guest: Guest, mut channel: Channel<Msg>) {
    let (mut env, mut pty) = (Pairs::new(), None);
    let command = loop {
        match channel.wait().await {
            Some(ChannelMsg::RequestPty { term, col_width, row_height, .. }) => {
                pty = Some(size(col_width, row_height).map_or(Pty::Wanted(true), Pty::Sized));
                env.extend(Some(("TERM".into(), term)).filter(|(_, term)| !term.is_empty()));
            }
            // Clients send their locale unasked, and the guest seldom has it.
            Some(ChannelMsg::SetEnv { variable_name: name, variable_value: value, .. })
                if name != "LANG" && !name.starts_with("LC_") =>
            {
                drop(env.insert(name, value))
            }
            Some(ChannelMsg::RequestShell { .. }) => break command::shell(None, None),
            Some(ChannelMsg::Exec { command, .. }) => {
                break RunCommand::shell(String::from_utf8_lossy(&command));
            }
            Some(ChannelMsg::RequestSubsystem { name, .. }) if name == SFTP => {
                return serve_sftp(guest, channel).await;
            }
            Some(ChannelMsg::Close) | None => return,
            Some(_) => {}
        }
    };
    let command = RunCommand {
        env: Some(env),
        user: guest.user.clone(),
        interactive: Some(true),
        pty,
        ..command
    };
    let (input, output) = channel.split();
    let status = match relay(&guest, &command, input, &output).await {
        Ok(status) => status,
        Err(error) => {
            let _ = output.extended_data_bytes(STDERR, format!("kindling: {error:#}\r\n")).await;
            FAILURE
        }
    };
    finish(&output, status).await;
}

/// The library's own end of a stream sends no exit status, which scp takes for a failure.
async fn serve_sftp(guest: Guest, channel: Channel<Msg>) {
    let ((mut input, output), (server, own)) =
        (channel.split(), tokio::io::duplex(MAX_INPUT_BYTES));
    russh_sftp::server::run(server, Sftp::new(guest)).await;
    let (mut replies, mut requests) = tokio::io::split(own);
    let (mut from_client, mut to_client) =
        (std::pin::pin!(input.make_reader()), std::pin::pin!(output.make_writer()));
    let receive = async {
        tokio::io::copy(&mut from_client, &mut requests).await?;
        requests.shutdown().await
    };
    let _ = tokio::try_join!(receive, tokio::io::copy(&mut replies, &mut to_client));
    finish(&output, 0).await;
}

async fn finish(output: &ChannelWriteHalf<Msg>, status: u8) {
    let _ = output.exit_status(status.into()).await;
    let _ = output.eof().await;
    let _ = output.close().await;
}

async fn relay(
    guest: &Guest,
    command: &RunCommand,
    input: ChannelReadHalf,
    output: &ChannelWriteHalf<Msg>,
) -> Result<u8> {
    let mut follower =
        Follower::new(&guest.client, guest.client.stream(&guest.id, command).await?).await?;
    let start = follower.start.clone();
    let outcome = tokio::select! {
        status = send_output(&mut follower, output) => status.map(Some),
        closed = receive_input(guest, &start, input) => closed.map(|()| None),
    };
    if !matches!(outcome, Ok(Some(_))) {
        // Without a hang-up, the command could wait for input for ever.
        let _ = guest.client.signal(&start.sandbox, &start.id, "HUP").await;
    }
    Ok(outcome?.unwrap_or(FAILURE))
}

/// Returns the exit status.
async fn send_output(follower: &mut Follower, output: &ChannelWriteHalf<Msg>) -> Result<u8> {
    loop {
        match follower.next().await? {
            Event::Stdout(bytes) => output.data_bytes(bytes).await?,
            Event::Stderr(bytes) => output.extended_data_bytes(STDERR, bytes).await?,
            Event::Lost(_) => anyhow::bail!("some of the output is lost"),
            Event::Exit(exit) => return Ok(exit.exit_code),
            Event::Start(_) => {}
        }
    }
}

/// Returns when the client closes the channel.
async fn receive_input(
    Guest { client, .. }: &Guest,
    start: &Start,
    mut input: ChannelReadHalf,
) -> Result<()> {
    let mut is_open = true;
    loop {
        match input.wait().await {
            Some(ChannelMsg::Data { data }) => {
                for bytes in data.chunks(MAX_INPUT_BYTES) {
                    is_open = is_open && follower::send_input(client, start, bytes, false).await?;
                }
            }
            Some(ChannelMsg::Eof) => drop(follower::send_input(client, start, &[], true).await?),
            Some(ChannelMsg::WindowChange { col_width, row_height, .. })
                if let Some(size) = size(col_width, row_height) =>
            {
                let _ = client.resize(&start.sandbox, &start.id, size).await;
            }
            Some(ChannelMsg::Signal { signal }) => {
                drop(client.signal(&start.sandbox, &start.id, &format!("{signal:?}")).await)
            }
            Some(ChannelMsg::Close) | None => return Ok(()),
            Some(_) => {}
        }
    }
}

fn size(cols: u32, rows: u32) -> Option<TerminalSize> {
    Some(TerminalSize { cols: cols.try_into().ok()?, rows: rows.try_into().ok()? })
        .filter(|it| it.cols > 0 && it.rows > 0)
}

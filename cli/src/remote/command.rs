//! `run` and `exec`: a command's output becomes this program's, byte for byte.

use std::io::{self, Write};

use anyhow::{Context, Result};
use kindling_client::model::{Event, RunCommand};
use kindling_client::{Error, Events};

use crate::args::CommandArgs;

/// As a shell exits when it cannot find a program.
const NOT_STARTED: u8 = 127;

pub fn describe(args: CommandArgs, env: Vec<(String, String)>) -> Result<RunCommand> {
    let stdin = args.stdin.then(|| io::read_to_string(io::stdin())).transpose();
    Ok(RunCommand {
        cwd: args.cwd,
        env: Some(env.into_iter().collect()),
        user: args.user,
        stdin: stdin.context("cannot read standard input as text")?,
        timeout_ms: args.timeout_ms,
        ..RunCommand::argv(args.argv)
    })
}

/// Returns the command's exit status.
pub async fn relay(started: kindling_client::Result<Events>) -> Result<u8> {
    let mut events = match started {
        Err(Error::Refused { status: 422, problem }) => {
            eprintln!("kindling: {}", problem.message);
            return Ok(NOT_STARTED);
        }
        started => started?,
    };
    loop {
        match events.next().await?.context("the command did not end")? {
            Event::Start(_) => {}
            Event::Stdout(bytes) => {
                io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?
            }
            Event::Stderr(bytes) => io::stderr().write_all(&bytes)?,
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

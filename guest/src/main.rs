//! The agent: PID 1 in every guest. One thread prepares the system, then serves the host.
//!
//! It needs nothing from the root file system, so any Linux image can be one.

mod account;
mod agent;
mod boot;
mod cgroup;
mod channel;
mod claim;
mod command;
mod input;
mod launch;
mod network;
mod sys;
mod terminal;
mod tools;
mod transcript;
mod trust;

use std::process::ExitCode;

fn main() -> anyhow::Result<ExitCode> {
    if std::env::args_os().next().is_some_and(|name| name == tools::NAME) {
        return Ok(tools::main());
    }
    anyhow::ensure!(std::process::id() == 1, "the agent runs only as PID 1 of a Kindling guest");
    boot::prepare()?;
    // An error goes to the console. The kernel then panics, and the host reports both.
    agent::Agent::new()?.run().map(|()| ExitCode::SUCCESS)
}

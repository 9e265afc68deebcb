//! The agent: PID 1 in every guest. One thread prepares the system, then serves the host.
//!
//! The agent needs nothing from the root file system, so any Linux image can serve as the root.

mod account;
mod agent;
mod bare_channel;
mod boot;
mod cgroup;
mod channel;
mod claim;
mod command;
mod devices;
mod disks;
mod free_blocks;
mod freezer;
mod input;
mod launch;
mod modules;
mod name_files;
mod network;
mod profile;
mod sys;
mod system;
mod terminal;
mod tools;
mod transcript;
mod trust;
mod volumes;

use std::process::ExitCode;

fn main() -> anyhow::Result<ExitCode> {
    match std::env::args_os().next() {
        Some(name) if name == tools::NAME => return Ok(tools::main()),
        Some(name) if name == modules::LOADER => return modules::main(),
        _ => {}
    }
    anyhow::ensure!(std::process::id() == 1, "the agent runs only as PID 1 of a Kindling guest");
    if std::path::Path::new(kindling_wire::bare_channel::FOLDER).exists() {
        bare_channel::serve()?;
    }
    let authority = boot::prepare()?;
    let agent = agent::Agent::new()?;
    // The thread must inherit the agent's blocked signals, so it starts second.
    if let Some(Err(error)) = authority.map(trust::watch_for_java) {
        eprintln!("a JDK with a trust store of its own will not trust the gateway: {error:#}");
    }
    // An error goes to the console. The kernel then panics, and the host reports both.
    agent.run().map(|()| ExitCode::SUCCESS)
}

//! The `kindling` program: the daemon, its set-up, and a client for it.

#![forbid(unsafe_code)]

mod args;
mod backup;
mod bench;
mod bench_args;
mod config;
mod control;
mod daemon;
mod doctor;
mod egress_args;
mod fleet_args;
mod key;
mod lifecycle_args;
mod log;
mod member;
mod node;
mod progress;
mod remote;
mod serve;
mod setup;
mod shared_args;
mod signals;
mod storage_args;
mod store;
mod template_args;
mod tune;
mod workspace_args;

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{CommandFactory, Parser};
use kindling_snapfs::StateDir;

use crate::args::{Cli, Command, Remote};

/// The program that is PID 1 in every guest.
const AGENT: &[u8] = include_bytes!(env!("KINDLING_AGENT"));

fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| without_variables(error).exit());
    // These exit with their command's status, so their own failure uses a status that is rare.
    let runs_a_command = matches!(&cli.command, Command::Remote(it) if matches!(**it, Remote::Run { .. } | Remote::Exec { .. } | Remote::Shell { .. } | Remote::Ssh(_)));
    match run(cli) {
        Ok(status) => ExitCode::from(status),
        Err(error) if is_broken_pipe(&error) => ExitCode::from(128 + 13),
        Err(error) => {
            let _ = writeln!(io::stderr(), "kindling: {error:#}");
            ExitCode::from(if runs_a_command { 125 } else { 1 })
        }
    }
}

/// An error's usage line would show `--state-dir` as required when a variable has set it.
fn without_variables(error: clap::Error) -> clap::Error {
    let command = Cli::command().mut_arg("state_dir", |flag| flag.env(None));
    command.try_get_matches().err().filter(clap::Error::use_stderr).unwrap_or(error)
}

fn run(cli: Cli) -> Result<u8> {
    let state = StateDir::new(&cli.state_dir)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match cli.command {
        Command::Setup(args) => runtime.block_on(setup::run(&state, *args)).map(|()| 0),
        Command::Doctor(args) => {
            runtime.block_on(doctor::run(&state, &config::load(&args.host)?, args.role))
        }
        Command::Serve(args) => runtime.block_on(serve::run(&state, args)).map(|()| 0),
        Command::Control(args) => runtime.block_on(control::run(args)).map(|()| 0),
        Command::Node(args) => runtime.block_on(node::run(&state, args)).map(|()| 0),
        Command::Bench(args) => runtime.block_on(bench::run(&state, *args)),
        Command::Remote(command) => {
            let outcome = runtime.block_on(remote::run(&state, *command));
            // A read of standard input cannot be cancelled.
            runtime.shutdown_background();
            outcome
        }
        Command::Store { action, json } => {
            runtime.block_on(store::run(&state, action, json)).map(|()| 0)
        }
        Command::Backup(args) => runtime.block_on(backup::create(&state, args)).map(|()| 0),
        Command::Restore(args) => backup::restore(&state, args).map(|()| 0),
        Command::Tune(args) => runtime.block_on(tune::run(&state, args)).map(|()| 0),
        Command::UnpackLayer { root, max_bytes } => {
            Ok(kindling_builder::unpack_standard_input(&root, max_bytes))
        }
        Command::BareServer => {
            let listener = io::stdin().as_fd().try_clone_to_owned()?;
            runtime.block_on(kindling_bench::lab::bare::serve(listener)).map(|()| 0)
        }
        Command::PageServer => {
            // The priority may be inherited from a low-priority worker, and guests wait on this
            // process.
            let _ = rustix::process::setpriority_process(None, 0);
            let _ = rustix::thread::set_name(c"kindling-pages");
            kindling_snapfs::pages::serve(io::stdin().as_fd(), io::stdout().as_fd()).map(|()| 0)
        }
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe)
}

fn cannot_listen(address: &str) -> String {
    format!("cannot listen on {address} (--listen picks another address)")
}

fn require_root(command: &str) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "`kindling {command}` needs root; try sudo");
    Ok(())
}

//! A sandbox's commands: starting them, and finding them again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use jiff::Timestamp;
use kindling_client::model::{self, CommandInfo, RunCommand, SendSignal, TerminalSize};
use kindling_wire::{Exit, Program};
use parking_lot::Mutex;

use crate::log::{Log, MAX_SHARED_BYTES, Reader};
use crate::vm::{Command, Control, Output};
use crate::{Caller, Error, Result, Runtime, request};

/// How many are remembered, running or not. No more than half as many can run.
const MAX_REMEMBERED: usize = 256;
const MAX_SUMMARY_LEN: usize = 1024;

/// A command that runs, or ran.
pub struct Process {
    pub start: model::Start,
    pub log: Arc<Log>,
    pub control: Arc<Control>,
    summary: String,
    started_at: Timestamp,
}

#[derive(Default)]
pub struct History {
    /// The oldest is first.
    all: Mutex<VecDeque<Arc<Process>>>,
    /// The bytes in all their logs.
    tally: Arc<AtomicUsize>,
}

impl Runtime {
    /// Refuses a command that no sandbox could run.
    pub fn check_command(&self, request: &RunCommand) -> Result<()> {
        request::spawn(request.clone(), &self.config().limits).map(drop)
    }

    /// The reader gets all of the output.
    pub async fn spawn(
        &self,
        caller: &Caller,
        id: &str,
        request: RunCommand,
    ) -> Result<(Arc<Process>, Reader)> {
        let entry = self.entry(caller, id)?;
        let (mut spawn, mode) = request::spawn(request, &self.config().limits)?;
        let live = entry.running()?;
        let placeholders = live.instance.egress.iter().flat_map(|egress| egress.placeholders());
        let defaults = &live.supply.recipe.defaults;
        let beneath = defaults.env.iter().cloned().chain(placeholders);
        spawn.env.splice(..0, beneath.filter(|(name, _)| !live.variables.contains(name)));
        spawn.cwd = spawn.cwd.map(|cwd| live.locate(&cwd)).or_else(|| defaults.workdir.clone());
        spawn.user = spawn.user.or_else(|| defaults.user.clone());
        let (summary, started_at) = (summarize(&spawn.program), crate::now());
        // A task of its own, so that a command whose client has left is on the list all the same.
        let (started, outcome) = tokio::sync::oneshot::channel();
        let command = live.instance.start_command(spawn, mode)?;
        tokio::spawn(async move {
            let command = match command.await {
                Ok(command) => command,
                Err(error) => return drop(started.send(Err(error))),
            };
            let (sandbox, log) =
                (entry.id().into(), Arc::new(Log::new(entry.history.tally.clone())));
            let start = model::Start { id: command.id(), pid: command.pid(), sandbox };
            let control = command.control.clone();
            let process =
                Arc::new(Process { start, log: log.clone(), control, summary, started_at });
            entry.history.add(process.clone());
            drop((entry, started.send(Ok((process, log.reader(0))))));
            log.end(record(command, &log).await);
        });
        outcome.await.map_err(|_| Error::SandboxLost("the daemon stopped".into()))?
    }

    /// Oldest first.
    pub fn commands(&self, caller: &Caller, id: &str) -> Result<Vec<CommandInfo>> {
        Ok(self.entry(caller, id)?.history.all.lock().iter().map(|it| it.describe()).collect())
    }

    pub fn command(&self, caller: &Caller, id: &str, command: &str) -> Result<Arc<Process>> {
        let entry = self.entry(caller, id)?;
        let found = entry.history.all.lock().iter().find(|it| it.start.id == command).cloned();
        found.ok_or_else(|| Error::NotFound(format!("the sandbox has no command {command:?}")))
    }
}

async fn record(mut command: Command, log: &Log) -> Result<Exit> {
    loop {
        log.room().await;
        match command.next().await? {
            Output::Bytes(stream, bytes) => log.write(stream, bytes),
            Output::Exit(exit) => return Ok(exit),
        }
    }
}

fn summarize(program: &Program) -> String {
    let words = match program {
        Program::Argv(words) => &words[..],
        Program::Shell(script) => std::slice::from_ref(script),
        Program::Tool => &[],
    };
    words
        .iter()
        .flat_map(|word| " ".chars().chain(word.chars()))
        .skip(1)
        .take(MAX_SUMMARY_LEN)
        .collect()
}

impl History {
    /// Ended commands give up their output, oldest first, to leave half the room to running ones.
    fn add(&self, process: Arc<Process>) {
        let mut all = self.all.lock();
        if all.len() >= MAX_REMEMBERED
            && let Some(at) = all.iter().position(|old| old.log.outcome().is_some())
        {
            all.remove(at);
        }
        let is_crowded = |_: &_| self.tally.load(Relaxed) > MAX_SHARED_BYTES / 2;
        all.iter().take_while(is_crowded).for_each(|old| old.log.shed());
        all.push_back(process);
    }
}

impl Process {
    pub fn describe(&self) -> CommandInfo {
        let outcome = self.log.outcome();
        CommandInfo {
            id: self.start.id.clone(),
            pid: self.start.pid,
            command: self.summary.clone(),
            running: outcome.is_none(),
            started_at: self.started_at,
            exit: outcome.and_then(Result::ok).map(describe_exit),
        }
    }

    pub async fn signal(&self, request: &SendSignal) -> Result<()> {
        self.control.signal(request::signal(&request.signal)?)?;
        self.control.settle().await
    }

    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.control.resize(request::size(size)?)?;
        self.control.settle().await
    }
}

pub fn describe_exit(Exit { code, signal, timed_out, out_of_memory }: Exit) -> model::Exit {
    model::Exit { exit_code: code, signal, timed_out, out_of_memory }
}

//! The commands that a VM runs, or ran.
//!
//! The agent records them too. When the daemon connects to a guest that has run commands before, it
//! asks for the list. It fetches a command's output only when a client wants it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use kindling_model::{self as model, CommandInfo, SandboxId, SendSignal, TerminalSize};
use kindling_wire::{Exit, MAX_REMEMBERED, MAX_SHARED_BYTES};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::error::Result;
use crate::log::Log;
use crate::request;
use crate::vm::{Command, Control, Instance, Output, Update};

/// A command that runs, or ran.
pub struct Process {
    pub start: model::Start,
    pub log: Arc<Log>,
    pub control: Arc<Control>,
    summary: String,
    started_at: Timestamp,
    /// Set only for a recalled command: one that the daemon learnt of from the guest's list.
    backlog: Option<Backlog>,
}

/// Output that is in the guest, and not yet in the log.
#[derive(Default)]
struct Backlog {
    asked: OnceLock<()>,
    fetched: CancellationToken,
    exit: OnceLock<Exit>,
}

#[derive(Default)]
pub struct History {
    /// The oldest is first.
    all: Mutex<VecDeque<Arc<Process>>>,
    /// The bytes in all their logs.
    total_bytes: Arc<AtomicUsize>,
    /// Cancelled once the guest has listed its earlier commands.
    recalled: Option<CancellationToken>,
}

impl History {
    pub fn empty() -> Arc<Self> {
        Arc::default()
    }

    pub fn recall(instance: &Instance) -> Arc<Self> {
        let (done, sandbox) = (CancellationToken::new(), instance.id);
        let history = Arc::new(Self { recalled: Some(done.clone()), ..Self::default() });
        let (this, answer) = (history.clone(), instance.recall());
        tokio::spawn(async move {
            for (about, command) in answer.await.into_iter().rev() {
                let time = Timestamp::from_microsecond(about.started_at_us as i64);
                let mut process =
                    this.process(sandbox, &command, about.summary, time.unwrap_or_default());
                let exit = about.exit.map(OnceLock::from).unwrap_or_default();
                process.backlog = Some(Backlog { exit, ..Backlog::default() });
                let process = Arc::new(process);
                this.all.lock().push_front(process.clone());
                tokio::spawn(async move { process.follow(command).await });
            }
            done.cancel();
        });
        history
    }

    /// Oldest first.
    pub async fn all(&self) -> Vec<Arc<Process>> {
        if let Some(recalled) = &self.recalled {
            recalled.cancelled().await;
        }
        self.all.lock().iter().cloned().collect()
    }

    /// Finished commands' output is discarded, oldest first, to leave half of the limit for running
    /// ones.
    pub fn add(
        &self,
        sandbox: SandboxId,
        command: &Command,
        summary: String,
        started_at: Timestamp,
    ) -> Arc<Process> {
        let process = Arc::new(self.process(sandbox, command, summary, started_at));
        let mut all = self.all.lock();
        if all.len() >= MAX_REMEMBERED
            && let Some(at) = all.iter().position(|old| old.outcome().is_some())
            && let Some(old) = all.remove(at)
            && old.backlog.as_ref().is_some_and(|it| it.asked.get().is_none())
        {
            old.control.detach();
        }
        let is_crowded = |_: &_| self.total_bytes.load(Relaxed) > MAX_SHARED_BYTES / 2;
        all.iter().take_while(is_crowded).for_each(|old| old.log.discard_output());
        all.push_back(process.clone());
        process
    }

    fn process(
        &self,
        sandbox: SandboxId,
        command: &Command,
        summary: String,
        started_at: Timestamp,
    ) -> Process {
        let start =
            model::Start { id: command.id(), pid: command.pid(), sandbox: sandbox.to_string() };
        let (log, control) = (Log::new(self.total_bytes.clone()).into(), command.control.clone());
        Process { start, log, control, summary, started_at, backlog: None }
    }
}

impl Process {
    /// Copies the command's output to the log until it exits.
    pub(crate) async fn follow(&self, mut command: Command) {
        // The chunks of the backlog that are still to come.
        let mut chunks_left = None;
        let end = loop {
            self.log.room().await;
            match command.next_update().await {
                Ok(Update::Output(Output::Bytes(stream, bytes))) => {
                    self.log.write(stream, bytes);
                    chunks_left = chunks_left.map(|count: u32| count.saturating_sub(1));
                }
                Ok(Update::Output(Output::Exit(exit))) => break Ok(exit),
                Ok(Update::Ended(exit)) => self.backlog.iter().for_each(|it| _ = it.exit.set(exit)),
                Ok(Update::Replaying { skipped, count }) => {
                    self.log.skip(skipped.into());
                    chunks_left = Some(count);
                }
                Err(error) => break Err(error),
            }
            if chunks_left.take_if(|count| *count == 0).is_some() {
                self.backlog.iter().for_each(|it| it.fetched.cancel());
            }
        };
        self.log.end(end);
        self.backlog.iter().for_each(|it| it.fetched.cancel());
    }

    /// Returns once the log has all the output that the guest kept.
    pub async fn fetch_output(&self) {
        if let Some(backlog) = &self.backlog {
            backlog.asked.get_or_init(|| self.control.replay());
            backlog.fetched.cancelled().await;
        }
    }

    pub fn is_recalled(&self) -> bool {
        self.backlog.is_some()
    }

    fn outcome(&self) -> Option<Result<Exit>> {
        let told = self.backlog.as_ref().and_then(|it| it.exit.get().copied());
        told.map(Ok).or_else(|| self.log.outcome())
    }

    pub fn describe(&self) -> CommandInfo {
        let outcome = self.outcome();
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
        self.control.round_trip().await
    }

    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.control.resize(request::terminal_size(size)?)?;
        self.control.round_trip().await
    }
}

pub fn describe_exit(Exit { code, signal, timed_out, out_of_memory }: Exit) -> model::Exit {
    model::Exit { exit_code: code, signal, timed_out, out_of_memory }
}

//! The protocol state for one agent. It does no I/O, and trusts nothing that the guest sends.
//!
//! The guest can make the daemon buffer at most one window of output for each command, and one of
//! input.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kindling_keys::random;
use kindling_wire::disks::{Disk, FreeBlocks, Mount};
use kindling_wire::{
    HostLink, MAX_REMEMBERED, Mode, Program, Recalled, Spawn, ToGuest, ToHost, WINDOW_BYTES,
    chunk_cost,
};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::{Semaphore, oneshot};

use super::{Output, Update};
use crate::error::{Error, Result};

const MAX_REASON_LEN: usize = 1024;

pub enum Request {
    Tell(ToGuest),
    Ping(oneshot::Sender<()>),
    Recall(oneshot::Sender<RecalledCommands>),
    MeasureMemory(oneshot::Sender<u64>),
    /// Gets the reason if a mount fails.
    Mount(Vec<Mount>, oneshot::Sender<Option<String>>),
    BeginTrim {
        disk: Disk,
        max_used_bytes: u64,
        answer: oneshot::Sender<FreeBlocks>,
    },
    Spawn {
        command: u64,
        spawn: Spawn,
        mode: Mode,
        route: Route,
    },
    /// Input for a command. A request without bytes closes the input.
    Input {
        command: u64,
        bytes: Option<Vec<u8>>,
    },
    Credit {
        command: u64,
        bytes: u32,
    },
    Detach {
        command: u64,
    },
}

/// The receiver completes once the guest has answered, and fails if the VM ends first.
pub fn ping(requests: &UnboundedSender<Request>) -> oneshot::Receiver<()> {
    let (pong, answered) = oneshot::channel();
    let _ = requests.send(Request::Ping(pong));
    answered
}

/// The commands that a guest had before this session, oldest first.
pub type RecalledCommands = Vec<(Recalled, RouteEnd)>;

/// Where a command's updates are delivered.
pub struct Route {
    started: Option<oneshot::Sender<Result<u32>>>,
    output: UnboundedSender<Update>,
    window: u32,
    room: Arc<Semaphore>,
    /// Bytes of input that were sent, and that the guest has not acknowledged yet.
    sent: u32,
    is_tool: bool,
    /// How many more `Ended` and `Replaying` messages are allowed, since the window does not limit
    /// them.
    notices: u8,
}

pub struct RouteEnd {
    pub output: UnboundedReceiver<Update>,
    pub room: Arc<Semaphore>,
}

impl Route {
    /// `started` is `None` for a recalled command, since nobody waits for it to start.
    pub fn new(started: Option<oneshot::Sender<Result<u32>>>) -> (Self, RouteEnd) {
        let (output, received) = mpsc::unbounded_channel();
        let (window, room) = (WINDOW_BYTES, Arc::new(Semaphore::new(WINDOW_BYTES as usize)));
        let notices = if started.is_some() { 0 } else { 2 };
        let end = RouteEnd { output: received, room: room.clone() };
        (Self { started, output, window, room, sent: 0, is_tool: false, notices }, end)
    }

    fn notify(&mut self, news: Update) {
        if let Some(left) = self.notices.checked_sub(1) {
            self.notices = left;
            let _ = self.output.send(news);
        }
    }

    fn refuse(mut self, error: Error) {
        if let Some(started) = self.started.take() {
            let _ = started.send(Err(error));
        }
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        self.room.close();
    }
}

/// A protocol violation, which fails the sandbox.
#[derive(Debug, thiserror::Error)]
pub enum Violation {
    #[error("the agent broke the protocol: {0}")]
    Protocol(#[from] kindling_wire::Error),
    #[error("the agent broke the protocol: it sent output that it had no room for")]
    Overrun,
    #[error("the agent broke the protocol: it gave back room that it never had")]
    FalseRoom,
    #[error("the agent failed: {0}")]
    Fault(String),
}

pub struct Session<'a> {
    pub link: HostLink,
    heard: &'a AtomicBool,
    routes: HashMap<u64, Route>,
    pings: HashMap<u64, oneshot::Sender<()>>,
    free_memory: Option<oneshot::Sender<u64>>,
    mounted: Option<oneshot::Sender<Option<String>>>,
    free_blocks: Option<oneshot::Sender<FreeBlocks>>,
    /// Input waits here for room in the link, so that other messages need not queue behind it.
    inputs: VecDeque<(u64, Option<Vec<u8>>)>,
    /// The recall in progress: its token, and the commands so far. A pong with that token ends it.
    recall: Option<(u64, RecalledCommands, oneshot::Sender<RecalledCommands>)>,
    /// Spawns that wait while the guest's processes are frozen, since a spawn would thaw them.
    deferred: Option<Vec<Request>>,
}

impl<'a> Session<'a> {
    /// `heard` is set whenever a message arrives.
    pub fn new(heard: &'a AtomicBool) -> Self {
        let link = HostLink::new(u64::from_ne_bytes(random()));
        let (routes, pings, inputs, free_memory, mounted, free_blocks, recall, deferred) =
            Default::default();
        Self {
            link,
            heard,
            routes,
            pings,
            inputs,
            free_memory,
            mounted,
            free_blocks,
            recall,
            deferred,
        }
    }

    pub fn handle(&mut self, request: Request) -> std::result::Result<(), Violation> {
        if let (Some(deferred), Request::Spawn { .. }) = (&mut self.deferred, &request) {
            deferred.push(request);
            return Ok(());
        }
        let message = match request {
            Request::Tell(ToGuest::Freeze) => {
                self.deferred.get_or_insert_default();
                ToGuest::Freeze
            }
            Request::Tell(claim @ ToGuest::Claim(_)) => {
                self.link.send(&claim)?;
                return self
                    .deferred
                    .take()
                    .into_iter()
                    .flatten()
                    .try_for_each(|it| self.handle(it));
            }
            Request::Tell(message) => message,
            Request::Ping(pong) => {
                let token = fastrand::u64(1..);
                self.pings.retain(|_, waiter| !waiter.is_closed());
                self.pings.insert(token, pong);
                ToGuest::Ping(token)
            }
            Request::MeasureMemory(answer) => {
                self.free_memory = Some(answer);
                ToGuest::MeasureMemory
            }
            Request::Mount(mounts, answer) => {
                self.mounted = Some(answer);
                ToGuest::Mount(mounts)
            }
            Request::BeginTrim { disk, max_used_bytes, answer } => {
                self.free_blocks = Some(answer);
                ToGuest::BeginTrim { disk, max_used_bytes }
            }
            Request::Recall(answer) => {
                let token = fastrand::u64(1..);
                self.recall = Some((token, Vec::new(), answer));
                self.link.send(&ToGuest::Recall(token))?;
                ToGuest::Ping(token)
            }
            Request::Spawn { route, .. } if !self.link.has_room() => {
                route.refuse(Error::Busy("the sandbox has yet to read earlier commands".into()));
                return Ok(());
            }
            Request::Spawn { command, spawn, mode, mut route } => {
                route.is_tool = spawn.program == Program::Tool;
                self.routes.insert(command, route);
                match mode == Mode::default() {
                    true => ToGuest::Spawn { command, spawn },
                    false => ToGuest::Start { command, spawn, mode },
                }
            }
            Request::Input { command, bytes } => {
                self.inputs.extend(self.routes.contains_key(&command).then_some((command, bytes)));
                return self.send_inputs();
            }
            Request::Credit { command, bytes } => {
                let Some(route) = self.routes.get_mut(&command) else { return Ok(()) };
                route.window += bytes;
                ToGuest::Credit { command, bytes }
            }
            Request::Detach { command } => {
                if let Some(deferred) = &mut self.deferred {
                    deferred.retain(
                        |it| !matches!(it, Request::Spawn { command: own, .. } if *own == command),
                    );
                }
                let Some(route) = self.close(command) else { return Ok(()) };
                if route.is_tool {
                    self.link.send(&ToGuest::Kill { command })?;
                }
                ToGuest::Detach { command }
            }
        };
        Ok(self.link.send(&message)?)
    }

    /// Handles all messages that the link has received.
    pub fn receive(&mut self) -> std::result::Result<(), Violation> {
        while let Some(message) = self.link.receive()? {
            self.heard.store(true, Relaxed);
            self.dispatch(message)?;
        }
        self.send_inputs()
    }

    fn send_inputs(&mut self) -> std::result::Result<(), Violation> {
        while self.link.wants_input()
            && let Some((command, bytes)) = self.inputs.pop_front()
        {
            let cost = chunk_cost(bytes.as_ref().map_or(0, Vec::len));
            self.routes.entry(command).and_modify(|route| route.sent += cost);
            self.link.send(&match bytes {
                Some(bytes) => ToGuest::Input { command, bytes },
                None => ToGuest::CloseInput { command },
            })?;
        }
        Ok(())
    }

    fn close(&mut self, command: u64) -> Option<Route> {
        let route = self.routes.remove(&command)?;
        self.inputs.retain(|(own, _)| *own != command);
        Some(route)
    }

    fn note_recalled(&mut self, token: u64, mut recalled: Recalled) {
        if let Some((own, commands, _)) = &mut self.recall
            && *own == token
            && commands.len() < MAX_REMEMBERED
            && !self.routes.contains_key(&recalled.command)
        {
            let (route, end) = Route::new(None);
            if recalled.exit.is_some() {
                route.room.close();
            }
            recalled.summary = Program::Shell(recalled.summary).summary();
            self.routes.insert(recalled.command, route);
            commands.push((recalled, end));
        }
    }

    /// An update for an unknown command is dropped, since its reader may have just left.
    fn dispatch(&mut self, message: ToHost) -> std::result::Result<(), Violation> {
        match message {
            ToHost::Fault(reason) => return Err(Violation::Fault(escape_controls(&reason))),
            ToHost::Pong(token) => {
                if let Some(pong) = self.pings.remove(&token) {
                    let _ = pong.send(());
                }
                if let Some((_, commands, answer)) = self.recall.take_if(|it| it.0 == token) {
                    let _ = answer.send(commands);
                }
            }
            ToHost::FreeMemory(bytes) => _ = self.free_memory.take().map(|it| it.send(bytes)),
            ToHost::Mounted(failure) => {
                _ = self.mounted.take().map(|it| it.send(failure.as_deref().map(escape_controls)))
            }
            ToHost::FreeBlocks(blocks) => _ = self.free_blocks.take().map(|it| it.send(blocks)),
            ToHost::Recalled(token, recalled) => self.note_recalled(token, recalled),
            ToHost::Ended { command, exit } => {
                if let Some(route) = self.routes.get_mut(&command) {
                    route.room.close();
                    route.notify(Update::Ended(exit));
                }
            }
            ToHost::Replaying { command, skipped, count } => {
                if let Some(route) = self.routes.get_mut(&command) {
                    route.notify(Update::Replaying { skipped, count });
                }
            }
            ToHost::Started { command, pid } => {
                if let Some(started) = self.routes.get_mut(&command).and_then(|r| r.started.take())
                {
                    let _ = started.send(Ok(pid));
                }
            }
            ToHost::NotStarted { command, reason } => {
                if let Some(route) = self.close(command) {
                    route.refuse(Error::NotStarted(escape_controls(&reason)));
                }
            }
            ToHost::Output { command, stream, bytes } => {
                if let Some(route) = self.routes.get_mut(&command) {
                    let left = route.window.checked_sub(chunk_cost(bytes.len()));
                    route.window = left.ok_or(Violation::Overrun)?;
                    let _ = route.output.send(Update::Output(Output::Bytes(stream, bytes)));
                }
            }
            ToHost::Room { command, bytes } => {
                if let Some(route) = self.routes.get_mut(&command) {
                    route.sent = route.sent.checked_sub(bytes).ok_or(Violation::FalseRoom)?;
                    route.room.add_permits(bytes as usize);
                }
            }
            ToHost::Exit { command, exit } => {
                if let Some(route) = self.close(command) {
                    let _ = route.output.send(Update::Output(Output::Exit(exit)));
                }
            }
        }
        Ok(())
    }
}

/// Escapes control characters, so that a guest's text is safe in a log or a terminal.
pub fn escape_controls(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_REASON_LEN).collect()
}

#[cfg(test)]
mod tests {
    use kindling_wire::{Claim, Stream};

    use super::*;

    #[test]
    fn output_beyond_the_window_fails_the_guest() {
        let heard = AtomicBool::new(false);
        let mut session = Session::new(&heard);
        let (route, end) = Route::new(Some(oneshot::channel().0));
        let spawn = Spawn::new(Program::Shell("yes".into()));
        session.handle(Request::Spawn { command: 1, spawn, mode: Mode::default(), route }).unwrap();
        let room = session.dispatch(ToHost::Room { command: 1, bytes: 1 });
        assert!(matches!(room, Err(Violation::FalseRoom)));
        let empty = ToHost::Output { command: 1, stream: Stream::Stdout, bytes: Vec::new() };
        let violation = (0..100_000).find_map(|_| session.dispatch(empty.clone()).err());
        assert!(matches!(violation, Some(Violation::Overrun)));
        assert_eq!(end.output.len() as u32, WINDOW_BYTES / chunk_cost(0));
    }

    #[test]
    fn a_guest_cannot_report_unlimited_earlier_commands() {
        let (heard, (answer, mut commands)) = (AtomicBool::new(false), oneshot::channel());
        let mut session = Session::new(&heard);
        session.handle(Request::Recall(answer)).unwrap();
        let (token, mode) = (session.recall.as_ref().unwrap().0, Mode::default());
        for command in 0..1000 {
            let summary = "x".repeat(5000);
            let recalled =
                Recalled { command, pid: 2, summary, started_at_us: 0, mode, exit: None };
            session.dispatch(ToHost::Recalled(token, recalled)).unwrap();
            session.dispatch(ToHost::Replaying { command: 0, skipped: 0, count: 0 }).unwrap();
        }
        session.dispatch(ToHost::Pong(token)).unwrap();
        let commands = commands.try_recv().unwrap();
        assert_eq!(
            (commands.len(), commands[0].0.summary.len(), commands[0].1.output.len()),
            (256, 1024, 2)
        );
    }

    #[test]
    fn a_spawn_waits_for_the_claim_that_thaws_the_guest() {
        let heard = AtomicBool::new(false);
        let mut session = Session::new(&heard);
        session.handle(Request::Tell(ToGuest::Freeze)).unwrap();
        for command in [1, 2] {
            let (spawn, route) = (Spawn::new(Program::Tool), Route::new(None).0);
            session
                .handle(Request::Spawn { command, spawn, mode: Mode::default(), route })
                .unwrap();
        }
        session.handle(Request::Detach { command: 1 }).unwrap();
        assert!(session.routes.is_empty());
        let (hostname, machine_id, env, entropy) = Default::default();
        let claim = Claim { unix_time_ns: 0, entropy, hostname, machine_id, env };
        session.handle(Request::Tell(ToGuest::Claim(claim))).unwrap();
        assert!(session.routes.keys().eq([&2]));
    }
}

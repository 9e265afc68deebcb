//! The conversation with one agent. It does no I/O, and believes nothing that the guest says.
//!
//! The guest can make the daemon hold no more than one window of output for each command, and
//! one of input.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kindling_gateway::random;
use kindling_wire::{HostLink, Mode, Program, Spawn, ToGuest, ToHost, WINDOW_BYTES, chunk_cost};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{Semaphore, oneshot};

use super::Output;
use crate::{Error, Result};

const MAX_REASON_LEN: usize = 1024;

pub enum Request {
    Tell(ToGuest),
    Ping(oneshot::Sender<()>),
    Spawn {
        command: u64,
        spawn: Spawn,
        mode: Mode,
        route: Route,
    },
    /// No bytes close it.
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

/// Where a command's news goes.
pub struct Route {
    started: Option<oneshot::Sender<Result<u32>>>,
    output: UnboundedSender<Output>,
    window: u32,
    room: Arc<Semaphore>,
    /// Input that has been sent, and whose room the guest has yet to give back.
    sent: u32,
    is_tool: bool,
}

impl Route {
    pub fn new(
        started: oneshot::Sender<Result<u32>>,
        output: UnboundedSender<Output>,
        room: Arc<Semaphore>,
    ) -> Self {
        Self { started: Some(started), output, window: WINDOW_BYTES, room, sent: 0, is_tool: false }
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

/// Why a guest cannot go on as a sandbox.
#[derive(Debug, thiserror::Error)]
pub enum Breach {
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
    /// Input waits here for room in the link, so that other messages need not queue behind it.
    inputs: VecDeque<(u64, Option<Vec<u8>>)>,
}

impl<'a> Session<'a> {
    /// `heard` is set whenever a message arrives.
    pub fn new(heard: &'a AtomicBool) -> Self {
        let link = HostLink::new(u64::from_ne_bytes(random()));
        Self { link, heard, routes: HashMap::new(), pings: HashMap::new(), inputs: VecDeque::new() }
    }

    pub fn handle(&mut self, request: Request) -> std::result::Result<(), Breach> {
        let message = match request {
            Request::Tell(message) => message,
            Request::Ping(pong) => {
                let token = fastrand::u64(1..);
                self.pings.retain(|_, waiter| !waiter.is_closed());
                self.pings.insert(token, pong);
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
                let Some(route) = self.close(command) else { return Ok(()) };
                if route.is_tool {
                    self.link.send(&ToGuest::Kill { command })?;
                }
                ToGuest::Detach { command }
            }
        };
        Ok(self.link.send(&message)?)
    }

    /// Acts on all that has been fed to the link.
    pub fn receive(&mut self) -> std::result::Result<(), Breach> {
        while let Some(message) = self.link.receive()? {
            self.heard.store(true, Relaxed);
            self.dispatch(message)?;
        }
        self.send_inputs()
    }

    fn send_inputs(&mut self) -> std::result::Result<(), Breach> {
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

    /// News of an unknown command is dropped: its reader may just have left.
    fn dispatch(&mut self, message: ToHost) -> std::result::Result<(), Breach> {
        match message {
            ToHost::Fault(reason) => return Err(Breach::Fault(tame(&reason))),
            ToHost::Pong(token) => {
                if let Some(pong) = self.pings.remove(&token) {
                    let _ = pong.send(());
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
                    route.refuse(Error::NotStarted(tame(&reason)));
                }
            }
            ToHost::Output { command, stream, bytes } => {
                if let Some(route) = self.routes.get_mut(&command) {
                    let left = route.window.checked_sub(chunk_cost(bytes.len()));
                    route.window = left.ok_or(Breach::Overrun)?;
                    let _ = route.output.send(Output::Bytes(stream, bytes));
                }
            }
            ToHost::Room { command, bytes } => {
                if let Some(route) = self.routes.get_mut(&command) {
                    route.sent = route.sent.checked_sub(bytes).ok_or(Breach::FalseRoom)?;
                    route.room.add_permits(bytes as usize);
                }
            }
            ToHost::Exit { command, exit } => {
                if let Some(route) = self.close(command) {
                    let _ = route.output.send(Output::Exit(exit));
                }
            }
        }
        Ok(())
    }
}

/// Makes a guest's words fit for a log or a terminal.
pub fn tame(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_REASON_LEN).collect()
}

#[cfg(test)]
mod tests {
    use kindling_wire::Stream;

    use super::*;

    #[test]
    fn output_beyond_the_window_fails_the_guest() {
        let heard = AtomicBool::new(false);
        let mut session = Session::new(&heard);
        let (output, received) = tokio::sync::mpsc::unbounded_channel();
        let route = Route::new(oneshot::channel().0, output, Semaphore::new(0).into());
        let spawn = Spawn::new(Program::Shell("yes".into()));
        session.handle(Request::Spawn { command: 1, spawn, mode: Mode::default(), route }).unwrap();
        let room = session.dispatch(ToHost::Room { command: 1, bytes: 1 });
        assert!(matches!(room, Err(Breach::FalseRoom)));
        let empty = ToHost::Output { command: 1, stream: Stream::Stdout, bytes: Vec::new() };
        let breach = (0..100_000).find_map(|_| session.dispatch(empty.clone()).err());
        assert!(matches!(breach, Some(Breach::Overrun)));
        assert_eq!(received.len() as u32, WINDOW_BYTES / chunk_cost(0));
    }
}

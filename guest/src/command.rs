//! One running command: its input, its output under flow control, and its end.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use kindling_wire::{
    Exit, GuestLink, Mode, Program, Recalled, Size, Spawn, Stream, ToHost, WINDOW_BYTES, chunk_cost,
};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitStatus, kill_process_group};

use crate::cgroup::Cgroup;
use crate::input::Input;
use crate::launch::Process;
use crate::terminal;
use crate::transcript::Transcript;

/// An upper bound on a terminal's buffered output, whose exact size cannot be queried.
const MAX_TERMINAL_BYTES: usize = 256 * 1024;

/// The agent's end of an output pipe.
struct Pipe {
    fd: OwnedFd,
    /// Events are edge-triggered, so this stays set until a read finds nothing.
    readable: bool,
    /// After the process has ended: how much of what it wrote is still in the pipe.
    unread_bytes: usize,
}

enum Phase {
    Running {
        deadline: Option<Instant>,
        timed_out: bool,
    },
    /// The process has ended, and its exit is reported once its output has been sent.
    Draining(Exit),
    /// The exit has been reported. Any later output from background children is discarded.
    Reported(Exit),
}

/// How much of a command's output the host has received.
#[derive(Clone, Copy, PartialEq)]
enum HostProgress {
    Current,
    /// A new host knows of the command, but has received none of its output.
    Recalled,
    /// The index of the transcript's next chunk to send.
    Replaying(usize),
}

pub struct Command {
    pub id: u64,
    pub pid: u32,
    cgroup: Option<Cgroup>,
    phase: Phase,
    /// `None` once the process has ended.
    pub input: Option<Input>,
    terminal: Option<OwnedFd>,
    mode: Mode,
    is_tool: bool,
    pipes: [Option<Pipe>; 2],
    /// How much output may be sent. `None` once nobody reads it.
    window: Option<u32>,
    /// `None` for a tool, and for a detached command.
    transcript: Option<Transcript>,
    host: HostProgress,
}

impl Command {
    pub fn new(id: u64, process: Process, cgroup: Cgroup, spawn: Spawn, mode: Mode) -> Self {
        let pipe = |fd| Pipe { fd, readable: false, unread_bytes: 0 };
        let deadline =
            spawn.timeout_ms.and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms)));
        let mut input = Input::new(process.stdin, spawn.stdin);
        if !mode.is_interactive && mode.terminal.is_none() {
            input.close(false);
        }
        Self {
            id,
            pid: process.pid,
            cgroup: Some(cgroup),
            phase: Phase::Running { deadline, timed_out: false },
            input: Some(input),
            terminal: process.terminal,
            mode,
            is_tool: spawn.program == Program::Tool,
            pipes: [Some(pipe(process.stdout)), process.stderr.map(pipe)],
            window: Some(WINDOW_BYTES),
            transcript: (spawn.program != Program::Tool).then(|| Transcript::new(&spawn.program)),
            host: HostProgress::Current,
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running { .. })
    }

    pub fn is_finished(&self) -> bool {
        self.exit().is_some() && self.transcript.is_none() && self.pipes.iter().all(Option::is_none)
    }

    pub fn exit(&self) -> Option<Exit> {
        if let Phase::Reported(exit) = self.phase { Some(exit) } else { None }
    }

    pub fn is_remembered(&self) -> bool {
        self.transcript.is_some()
    }

    /// The transcript, for trimming. `None` during a replay, when it must not change.
    pub fn transcript(&mut self) -> Option<&mut Transcript> {
        self.transcript.as_mut().filter(|_| !matches!(self.host, HostProgress::Replaying(_)))
    }

    /// Describes the command to a new host. A tool is killed, and any other command keeps running.
    pub fn recall(&mut self) -> Option<Recalled> {
        if self.is_tool {
            self.kill();
        }
        (self.window, self.host) = (None, HostProgress::Recalled);
        self.input.iter_mut().for_each(Input::reset_credit);
        let is_interactive = self.input.as_ref().is_some_and(Input::is_open);
        self.transcript.as_ref().map(|transcript| Recalled {
            command: self.id,
            pid: self.pid,
            summary: transcript.summary.clone(),
            started_at_us: transcript.started_at_us,
            mode: Mode { is_interactive, ..self.mode },
            exit: self.exit(),
        })
    }

    pub fn replay(&mut self) -> Option<ToHost> {
        let (skipped, count) = self.transcript.as_ref()?.chunk_counts();
        (self.window, self.host) = (Some(WINDOW_BYTES), HostProgress::Replaying(0));
        Some(ToHost::Replaying { command: self.id, skipped: skipped as u32, count: count as u32 })
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Phase::Running { deadline, .. } = self.phase { deadline } else { None }
    }

    pub fn time_out(&mut self) {
        self.phase = Phase::Running { deadline: None, timed_out: true };
        self.kill();
    }

    pub fn kill(&mut self) {
        // The process may have left its cgroup, but as a session leader it cannot leave its group.
        self.signal(Signal::KILL.as_raw() as u8);
        // A tool has no children, and a cgroup that was killed cannot be used again.
        if !self.is_tool {
            self.cgroup.iter_mut().for_each(Cgroup::kill);
        }
    }

    pub fn signal(&self, signal: u8) {
        let pid = Pid::from_raw(self.pid as i32).filter(|_| self.is_running());
        if let Some((pid, signal)) = pid.zip(Signal::from_named_raw(signal.into())) {
            let _ = kill_process_group(pid, signal);
        }
    }

    pub fn resize(&self, size: Size) {
        let _ = self.terminal.as_ref().map(|terminal| terminal::resize(terminal, size));
    }

    pub fn close_input(&mut self) {
        self.input.iter_mut().for_each(|input| input.close(self.terminal.is_some()));
    }

    pub fn grant(&mut self, bytes: u32) {
        self.window = self.window.map(|window| window.saturating_add(bytes));
    }

    /// Discards the command's output from here on, since no host will read it.
    pub fn detach(&mut self) {
        (self.window, self.transcript, self.host) = (None, None, HostProgress::Current);
    }

    pub fn mark_readable(&mut self, index: usize) {
        self.pipes[index].iter_mut().for_each(|pipe| pipe.readable = true);
    }

    /// Records that the process has ended, and returns its cgroup.
    pub fn ended(&mut self, status: WaitStatus) -> Option<Cgroup> {
        let signal = status.terminating_signal().map(|signal| signal as u8);
        let code = signal.map_or(status.exit_status().unwrap_or(0) as u8, |signal| 128 + signal);
        let timed_out = matches!(self.phase, Phase::Running { timed_out: true, .. }) && code != 0;
        let out_of_memory = code != 0 && self.cgroup.iter().any(Cgroup::ran_out_of_memory);
        self.phase = Phase::Draining(Exit { code, signal, timed_out, out_of_memory });
        if self.mode.ends_leftovers {
            self.cgroup.iter_mut().for_each(Cgroup::kill);
        }
        self.input = None;
        let is_terminal = self.terminal.take().is_some();
        for pipe in self.pipes.iter_mut().flatten() {
            let held = || rustix::io::ioctl_fionread(&pipe.fd).unwrap_or(0) as usize;
            pipe.unread_bytes = if is_terminal { MAX_TERMINAL_BYTES } else { held() };
            pipe.readable = true;
        }
        self.cgroup.take()
    }

    /// Moves at most one chunk from each pipe, so that no command starves another. Returns whether
    /// there may be more to move.
    pub fn pump(&mut self, link: &mut GuestLink, buffer: &mut [u8]) -> bool {
        if let Some(bytes) = self.input.as_mut().and_then(Input::take_credit) {
            let _ = link.send(&ToHost::Room { command: self.id, bytes });
        }
        if let HostProgress::Replaying(index) = self.host {
            return self.pump_transcript(index, link);
        }
        let moved = self.pump_pipe(Stream::Stdout, link, buffer)
            | self.pump_pipe(Stream::Stderr, link, buffer);
        if let Phase::Draining(exit) = self.phase
            && self.pipes.iter().flatten().all(|pipe| pipe.unread_bytes == 0)
        {
            let _ = link.send(&match self.host {
                HostProgress::Recalled => ToHost::Ended { command: self.id, exit },
                _ => ToHost::Exit { command: self.id, exit },
            });
            (self.phase, self.window) = (Phase::Reported(exit), None);
            return self.pump(link, buffer);
        }
        moved
    }

    fn pump_transcript(&mut self, index: usize, link: &mut GuestLink) -> bool {
        let Some((stream, bytes)) = self.transcript.as_ref().and_then(|it| it.chunk(index)) else {
            self.host = HostProgress::Current;
            if let Some(exit) = self.exit() {
                let _ = link.send(&ToHost::Exit { command: self.id, exit });
                self.window = None;
            }
            return true;
        };
        let Some(left) = self.window.and_then(|it| it.checked_sub(chunk_cost(bytes.len()))) else {
            return false;
        };
        let _ =
            link.send(&ToHost::Output { command: self.id, stream: *stream, bytes: bytes.clone() });
        (self.window, self.host) = (Some(left), HostProgress::Replaying(index + 1));
        true
    }

    fn pump_pipe(&mut self, stream: Stream, link: &mut GuestLink, buffer: &mut [u8]) -> bool {
        let slot = &mut self.pipes[stream as usize];
        let Some(pipe) = slot.as_mut().filter(|pipe| pipe.readable) else { return false };
        let mut room = self.window.map_or(buffer.len(), |window| {
            buffer.len().min(window.saturating_sub(chunk_cost(0)) as usize)
        });
        if matches!(self.phase, Phase::Draining(_)) {
            room = room.min(pipe.unread_bytes);
        }
        if room == 0 {
            return false;
        }
        match rustix::io::read(&pipe.fd, &mut buffer[..room]) {
            Err(Errno::AGAIN) => (pipe.readable, pipe.unread_bytes) = (false, 0),
            Ok(0) | Err(_) => *slot = None,
            Ok(len) => {
                pipe.unread_bytes = pipe.unread_bytes.saturating_sub(len);
                if let Some(transcript) = &mut self.transcript
                    && !matches!(self.phase, Phase::Reported(_))
                {
                    transcript.add(stream, &buffer[..len]);
                }
                if let Some(window) = &mut self.window {
                    *window -= chunk_cost(len);
                    let bytes = buffer[..len].to_vec();
                    let _ = link.send(&ToHost::Output { command: self.id, stream, bytes });
                }
                return true;
            }
        }
        false
    }
}

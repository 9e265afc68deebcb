//! The event loop: messages from the host, output from commands, and ended children.

use std::collections::BTreeMap;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kindling_wire::disks::{Disk, FreeBlocks};
use kindling_wire::{
    GuestLink, MAX_CHUNK_BYTES, MAX_REMEMBERED, MAX_SHARED_BYTES, Mode, Spawn, ToGuest, ToHost,
};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::process::WaitOptions;

use crate::cgroup::Cgroups;
use crate::channel::{Channel, LISTENER_TOKEN, STREAM_TOKEN};
use crate::claim::Identity;
use crate::command::Command;
use crate::disks::Frozen;
use crate::freezer::Freezer;
use crate::input::Input;
use crate::volumes::Volumes;
use crate::{free_blocks, launch, sys};

const CHILD_TOKEN: u64 = 2;

/// A command's epoll tokens are its key, a multiple of this, plus 0 for stdout, 1 for stderr or 2
/// for stdin.
const TOKENS_PER_COMMAND: u64 = 4;

/// The longest single wait; `epoll` takes no more than 24 days.
const MAX_WAIT: Duration = Duration::from_secs(3600);

/// The longest reason that is sent to the host, in characters.
const MAX_REASON_LEN: usize = 1000;

pub struct Agent {
    epoll: OwnedFd,
    child_signals: OwnedFd,
    null: File,
    channel: Channel,
    link: GuestLink,
    identity: Identity,
    cgroups: Cgroups,
    freezer: Freezer,
    volumes: Volumes,
    /// While the host frees a disk's blocks: that disk, and the messages that wait for its thaw.
    trim: Option<(Frozen, Vec<ToGuest>)>,
    commands: BTreeMap<u64, Command>,
    last_key: u64,
    buffer: Vec<u8>,
}

impl Agent {
    pub fn new() -> Result<Self> {
        sys::raise_priority()?;
        sys::keep_freed_memory();
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let child_signals = sys::child_signals()?;
        epoll::add(&epoll, &child_signals, EventData::new_u64(CHILD_TOKEN), EventFlags::IN)?;
        Ok(Self {
            cgroups: Cgroups::new().context("cannot set up cgroups")?,
            freezer: Freezer::default(),
            volumes: Volumes::default(),
            trim: None,
            identity: Identity::new()?,
            null: File::open("/dev/null")?,
            channel: Channel::open(epoll.as_fd())?,
            link: GuestLink::default(),
            commands: BTreeMap::new(),
            last_key: 0,
            buffer: vec![0; MAX_CHUNK_BYTES],
            child_signals,
            epoll,
        })
    }

    pub fn run(mut self) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); 64];
        let mut busy = false;
        loop {
            let wait = if busy { Some(Duration::ZERO) } else { self.time_to_next_deadline() };
            let wait = wait.map(TryInto::try_into).transpose()?;
            let events = match epoll::wait(&self.epoll, &mut space, wait.as_ref()) {
                Err(Errno::INTR) => continue,
                result => result?.0,
            };
            let mut reaped = false;
            for event in events {
                match event.data.u64() {
                    LISTENER_TOKEN => self.channel.accept(self.epoll.as_fd(), &mut self.link),
                    STREAM_TOKEN if { event.flags } == EventFlags::OUT => {}
                    STREAM_TOKEN => self.read_messages(),
                    CHILD_TOKEN => reaped = self.reap(),
                    token => self.pipe_is_ready(token),
                }
            }
            busy = self.pump_commands();
            self.channel.flush(&mut self.link);
            if reaped {
                self.cgroups.recycle_retired();
            }
        }
    }

    fn read_messages(&mut self) {
        while self.channel.read(&mut self.link, &mut self.buffer) {
            while let Some(message) = self.link.receive() {
                self.receive(message);
            }
        }
    }

    /// Any message could make the agent write to a frozen disk, and so keep it from thawing that.
    fn receive(&mut self, message: ToGuest) {
        if matches!(message, ToGuest::EndTrim | ToGuest::Recall(_))
            && let Some((frozen, waiting)) = self.trim.take()
        {
            drop(frozen);
            // A trim that waits is one that the host has given up.
            let waiting = waiting.into_iter().filter(|it| !matches!(it, ToGuest::BeginTrim { .. }));
            waiting.for_each(|message| self.receive(message));
        }
        if let Some((_, waiting)) = &mut self.trim {
            waiting.push(message);
        } else if let Some(reply) = self.handle(message) {
            let _ = self.link.send(&reply);
        }
    }

    fn handle(&mut self, message: ToGuest) -> Option<ToHost> {
        match message {
            ToGuest::Claim(claim) => {
                self.volumes.thaw();
                let applied = self.identity.apply(claim);
                self.freezer.thaw();
                return applied.err().map(|error| ToHost::Fault(reason(&error)));
            }
            ToGuest::Ping(token) => return Some(ToHost::Pong(token)),
            ToGuest::Spawn { command, spawn } => {
                return self.handle(ToGuest::Start { command, spawn, mode: Mode::default() });
            }
            ToGuest::Start { command, spawn, mode } => {
                return Some(match self.spawn(command, spawn, mode) {
                    Ok(pid) => ToHost::Started { command, pid },
                    Err(error) => ToHost::NotStarted { command, reason: reason(&error) },
                });
            }
            ToGuest::Input { command, bytes } => self.find(command)?.input.as_mut()?.add(bytes),
            ToGuest::CloseInput { command } => self.find(command)?.close_input(),
            ToGuest::Signal { command, signal } => self.find(command)?.signal(signal),
            ToGuest::Resize { command, size } => self.find(command)?.resize(size),
            ToGuest::Credit { command, bytes } => self.find(command)?.grant(bytes),
            ToGuest::Detach { command } => self.find(command)?.detach(),
            ToGuest::Kill { command } => self.find(command)?.kill(),
            ToGuest::Recall(token) => {
                for recalled in self.commands.values_mut().filter_map(Command::recall) {
                    let _ = self.link.send(&ToHost::Recalled(token, recalled));
                }
            }
            ToGuest::Replay { command } => {
                let unknown = || ToHost::NotStarted { command, reason: "it is forgotten".into() };
                return Some(self.find(command).and_then(Command::replay).unwrap_or_else(unknown));
            }
            ToGuest::Forget => self.commands.values_mut().for_each(Command::detach),
            ToGuest::Freeze => {
                self.freezer.freeze();
                self.volumes.freeze();
            }
            ToGuest::Mount(mounts) => {
                let mounted = mounts.iter().try_for_each(|mount| self.volumes.mount(mount));
                return Some(ToHost::Mounted(mounted.err().map(|error| reason(&error))));
            }
            ToGuest::BeginTrim { disk, max_used_bytes } => {
                let blocks = self.begin_trim(disk, max_used_bytes);
                return Some(ToHost::FreeBlocks(blocks.unwrap_or_default()));
            }
            ToGuest::EndTrim => {}
            ToGuest::MeasureMemory => {
                let info = rustix::system::sysinfo();
                return Some(ToHost::FreeMemory(info.freeram * u64::from(info.mem_unit)));
            }
            ToGuest::Sync => rustix::fs::sync(),
        }
        None
    }

    fn begin_trim(&mut self, disk: Disk, max_used_bytes: u64) -> Option<FreeBlocks> {
        let root = match disk {
            Disk::Root => &File::open("/").ok()?,
            Disk::Volume(drive) => self.volumes.root_of(drive)?,
        };
        let (blocks, frozen) = free_blocks::list(root, max_used_bytes).ok()?;
        self.trim = frozen.map(|frozen| (frozen, Vec::new()));
        Some(blocks)
    }

    fn find(&mut self, id: u64) -> Option<&mut Command> {
        self.commands.values_mut().find(|command| command.id == id)
    }

    fn spawn(&mut self, id: u64, spawn: Spawn, mode: Mode) -> Result<u32> {
        // The agent waits for the child to start its program, which a frozen child never does.
        self.volumes.thaw();
        self.freezer.thaw();
        let cgroup = self.cgroups.take().context("cannot make a cgroup")?;
        let (env, null) = (&self.identity.env, self.null.as_fd());
        let process = match launch::start(&spawn, mode, env, cgroup.fd(), null) {
            Ok(process) => process,
            Err(error) => {
                self.cgroups.retire(cgroup);
                return Err(error);
            }
        };
        self.last_key += TOKENS_PER_COMMAND;
        let watched = [
            (Some(&process.stdout), EventFlags::IN),
            (process.stderr.as_ref(), EventFlags::IN),
            (process.stdin.as_ref(), EventFlags::OUT),
        ];
        for (token, (fd, flags)) in (self.last_key..).zip(watched) {
            let data = EventData::new_u64(token);
            fd.map_or(Ok(()), |fd| epoll::add(&self.epoll, fd, data, flags | EventFlags::ET))?;
        }
        let pid = process.pid;
        self.commands.insert(self.last_key, Command::new(id, process, cgroup, spawn, mode));
        if self.commands.values().filter(|it| it.is_remembered()).count() > MAX_REMEMBERED {
            let has_ended = |it: &&mut Command| it.is_remembered() && it.exit().is_some();
            self.commands.values_mut().find(has_ended).into_iter().for_each(Command::detach);
        }
        Ok(pid)
    }

    fn pipe_is_ready(&mut self, token: u64) {
        let index = token % TOKENS_PER_COMMAND;
        match self.commands.get_mut(&(token - index)) {
            Some(command) if index == 2 => command.input.iter_mut().for_each(Input::write),
            Some(command) => command.mark_readable(index as usize),
            None => {}
        }
    }

    /// Collects every ended child, orphans too. Returns whether one of them was a command.
    fn reap(&mut self) -> bool {
        let _ = rustix::io::read(&self.child_signals, &mut self.buffer);
        let mut reaped = false;
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let pid = pid.as_raw_pid() as u32;
            let command = self.commands.values_mut().find(|c| c.pid == pid && c.is_running());
            if let Some(cgroup) = command.and_then(|command| command.ended(status)) {
                self.cgroups.retire(cgroup);
                reaped = true;
            }
        }
        reaped
    }

    fn pump_commands(&mut self) -> bool {
        let mut busy = false;
        self.commands.retain(|_, command| {
            if command.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
                command.time_out();
            }
            busy |= command.pump(&mut self.link, &mut self.buffer);
            !command.is_finished()
        });
        if busy {
            self.trim_transcripts();
        }
        busy
    }

    /// Enforces the limit on stored output, discarding from the oldest commands first.
    fn trim_transcripts(&mut self) {
        let all = self.commands.values_mut().filter_map(Command::transcript);
        let excess = all.map(|it| it.bytes()).sum::<usize>().saturating_sub(MAX_SHARED_BYTES);
        let all = self.commands.values_mut().filter_map(Command::transcript);
        all.fold(excess, |excess, transcript| transcript.discard_oldest(excess));
    }

    fn time_to_next_deadline(&self) -> Option<Duration> {
        let deadline = self.commands.values().filter_map(Command::deadline).min()?;
        Some(deadline.saturating_duration_since(Instant::now()).min(MAX_WAIT))
    }
}

/// Formats an error and shortens it, since it may quote a request too long for one message.
fn reason(error: &anyhow::Error) -> String {
    let text: Vec<char> = format!("{error:#}").chars().collect();
    if text.len() <= MAX_REASON_LEN {
        return text.into_iter().collect();
    }
    let (head, tail) = (&text[..MAX_REASON_LEN / 2], &text[text.len() - MAX_REASON_LEN / 2..]);
    head.iter().chain(&['…']).chain(tail).collect()
}

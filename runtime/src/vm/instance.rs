//! The handle on a running VM, and the task behind it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, SystemTime};

use kindling_gateway::{Egress, random};
use kindling_wire::tool::{self, Tool};
use kindling_wire::{Claim, Mode, Program, Spawn, ToGuest};
use tokio::net::UnixStream;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::MissedTickBehavior;
use tokio_util::sync::CancellationToken;

use super::session::{Request, Session};
use super::{Command, ToolRun, connection};
use crate::workshop::Berth;
use crate::{Error, Result, Workshop};

/// A silent agent is pinged this many times before it is given up.
const PINGS: u32 = 6;

/// What may run at once: commands; and transfers, watches and connections together.
const MAX_COMMANDS: usize = 128;
const MAX_TOOLS: usize = 256;

/// Whether a VM has ended, and why. The first reason given stands.
#[derive(Default)]
pub struct Life {
    reason: OnceLock<String>,
    ended: CancellationToken,
}

impl Life {
    pub fn end(&self, reason: impl Into<String>) {
        self.reason.get_or_init(|| reason.into());
        self.ended.cancel();
    }

    pub fn reason(&self) -> Option<&str> {
        self.reason.get().map(String::as_str)
    }

    pub async fn ended(&self) -> &str {
        self.ended.cancelled().await;
        self.reason().unwrap_or_default()
    }

    pub(super) fn error(&self) -> Error {
        Error::SandboxLost(self.reason().unwrap_or("its task ended").into())
    }
}

/// Dropping it ends the VM.
pub struct Instance {
    /// The id of the sandbox that this VM will be, and its hostname.
    pub id: String,
    pub life: Arc<Life>,
    /// A VM on a slot of the lab's own making has none.
    pub egress: Option<Egress>,
    machine_id: String,
    /// The task holds the VM, so that a failed sandbox keeps nothing.
    berth: Weak<Berth>,
    /// Bounded by the two below: each sends one spawn, and keeps to its windows.
    requests: UnboundedSender<Request>,
    commands: Arc<Semaphore>,
    tools: Arc<Semaphore>,
}

impl Instance {
    /// Starts the berth's VM on this shard, and returns once its agent has applied a claim.
    pub async fn start(
        workshop: &Arc<Workshop>,
        berth: Arc<Berth>,
        patience: Duration,
    ) -> Result<Self> {
        let instance = Self::launch(workshop, berth, patience).await?;
        instance.await_agent().await.map(|()| instance)
    }

    /// The first half of a start: the guest runs, and its claim is queued.
    pub async fn launch(
        workshop: &Arc<Workshop>,
        berth: Arc<Berth>,
        patience: Duration,
    ) -> Result<Self> {
        let stream = berth.vm.start().await?;
        let (requests, queue) = mpsc::unbounded_channel();
        let instance = Self {
            id: format!("sb-{}", hex::encode(random::<8>())),
            machine_id: hex::encode(random::<16>()),
            life: Arc::default(),
            egress: berth.vm.take_ports().map(|ports| workshop.gateway.attach(ports)),
            berth: Arc::downgrade(&berth),
            commands: Arc::new(Semaphore::new(MAX_COMMANDS)),
            tools: Arc::new(Semaphore::new(MAX_TOOLS)),
            requests: requests.clone(),
        };
        let (workshop, life) = (workshop.clone(), instance.life.clone());
        let owner =
            Owner { workshop, berth, life, egress: instance.egress.clone(), requests, patience };
        tokio::spawn(owner.run(stream, queue));
        instance.claim(Vec::new());
        Ok(instance)
    }

    /// The second half.
    pub async fn await_agent(&self) -> Result<()> {
        self.ping().await.map_err(|error| match error {
            Error::SandboxLost(why) => Error::Host(format!("the VM did not start: {why}")),
            error => error,
        })
    }

    /// It asks the kernel too, as the VM's task may not have run since the VM died.
    pub fn is_alive(&self) -> bool {
        self.life.reason().is_none() && self.berth.upgrade().is_some_and(|it| !it.vm.is_lost())
    }

    /// Queues a claim. The agent applies it before any later message, so nobody need wait.
    pub fn claim(&self, env: Vec<(String, String)>) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.tell(ToGuest::Claim(Claim {
            unix_time_ns: now.as_nanos() as u64,
            entropy: random(),
            hostname: self.id.clone(),
            machine_id: self.machine_id.clone(),
            env,
        }));
    }

    pub fn tell(&self, message: ToGuest) {
        let _ = self.requests.send(Request::Tell(message));
    }

    /// Returns once all earlier messages have taken effect.
    pub async fn ping(&self) -> Result<()> {
        let (pong, answered) = oneshot::channel();
        let _ = self.requests.send(Request::Ping(pong));
        answered.await.map_err(|_| self.life.error())
    }

    /// Returns once the program has started.
    pub async fn spawn(&self, spawn: Spawn) -> Result<Command> {
        self.start_command(spawn, Mode::default())?.await
    }

    pub(crate) fn start_command(
        &self,
        spawn: Spawn,
        mode: Mode,
    ) -> Result<impl Future<Output = Result<Command>> + use<>> {
        let permit = self.commands.clone().try_acquire_owned().map_err(|_| {
            Error::Busy(format!("the sandbox runs {MAX_COMMANDS} commands, which is the limit"))
        })?;
        Ok(Command::start((spawn, mode), self.requests.clone(), self.life.clone(), permit))
    }

    pub(crate) async fn tool(&self, tool: &Tool, user: Option<String>) -> Result<ToolRun> {
        let permit = self.tools.clone().try_acquire_owned().map_err(|_| {
            Error::Busy(format!(
                "the sandbox has {MAX_TOOLS} transfers, watches and connections, which is the limit"
            ))
        })?;
        let spawn = Spawn { stdin: tool::encode(tool), user, ..Spawn::new(Program::Tool) };
        let mode = Mode { is_interactive: true, ..Mode::default() };
        let start = Command::start((spawn, mode), self.requests.clone(), self.life.clone(), permit);
        start.await.map(ToolRun::new)
    }

    /// The guest runs no more once this returns. It is torn down in the background.
    pub fn stop(&self, reason: &str) {
        self.life.end(reason);
        self.egress.iter().for_each(Egress::close);
        if let Some(berth) = self.berth.upgrade() {
            berth.vm.freeze();
        }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.life.end("it was discarded");
    }
}

struct Owner {
    workshop: Arc<Workshop>,
    berth: Arc<Berth>,
    life: Arc<Life>,
    egress: Option<Egress>,
    requests: UnboundedSender<Request>,
    patience: Duration,
}

impl Owner {
    async fn run(self, stream: Option<UnixStream>, mut queue: UnboundedReceiver<Request>) {
        let (vm, heard) = (&self.berth.vm, AtomicBool::new(false));
        // These outlive `end`, so whoever finds them closed finds the reason too.
        let mut session = Session::new(&heard);
        let failure = tokio::select! {
            biased;
            _ = self.life.ended() => None,
            error = connection::serve(vm.dialer(), stream, &mut session, &mut queue) => Some(error),
            reason = vm.lost() => Some(reason),
            () = self.silence(&heard) => Some(format!(
                "the agent gave no answer for {} s{}", self.patience.as_secs(), vm.last_words()
            )),
            () = self.workshop.closing.cancelled() => None,
        };
        if let Some(failure) = failure {
            self.life.end(failure);
            self.workshop.casualty.store(true, Relaxed);
        }
        self.life.end("the daemon stopped");
        self.egress.iter().for_each(Egress::close);
        vm.freeze();
    }

    /// Counts ticks rather than time, so a host that was suspended does not fail its guests.
    async fn silence(&self, heard: &AtomicBool) {
        let mut ticks = tokio::time::interval(self.patience / PINGS);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.tick().await;
        let mut unanswered = 0;
        while unanswered < PINGS {
            ticks.tick().await;
            unanswered = if heard.swap(false, Relaxed) { 0 } else { unanswered + 1 };
            if unanswered > 0 {
                let _ = self.requests.send(Request::Tell(ToGuest::Ping(0)));
            }
        }
    }
}

//! The handle on a running VM.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use kindling_gateway::Egress;
use kindling_keys::random;
use kindling_wire::tool::{self, Tool};
use kindling_wire::{Claim, Mode, Program, Recalled, Spawn, ToGuest, path};
use sha2::{Digest, Sha256};
use tokio::net::UnixStream;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::connection::Line;
use super::owner::Owner;
use super::session::Request;
use super::{Command, Life, ToolRun};
use crate::workshop::Berth;
use crate::{Error, Result, Workshop};

/// What may run at once: commands; and transfers, watches and connections together.
const MAX_COMMANDS: usize = 128;
const MAX_TOOLS: usize = 256;

pub fn new_sandbox_id() -> String {
    format!("sb-{}", hex::encode(random::<8>()))
}

/// Dropping it ends the VM, unless that is kept.
pub struct Instance {
    /// The id of the sandbox that this VM will be, and its hostname.
    pub id: String,
    pub life: Arc<Life>,
    /// A VM on a slot of the lab's own making has none.
    pub egress: Option<Egress>,
    pub jail_id: String,
    /// Cancelled once the VM has been torn down.
    pub gone: CancellationToken,
    machine_id: String,
    line: Arc<Line>,
    patience: Duration,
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
        let instance = Self::attach(workshop, berth, new_sandbox_id(), stream, patience);
        instance.claim(Vec::new());
        Ok(instance)
    }

    /// The second half.
    pub async fn await_agent(&self) -> Result<()> {
        self.await_answer().await.map_err(Error::at_start)
    }

    /// For a VM that has just started. Its task runs on this shard.
    pub(crate) fn attach(
        workshop: &Arc<Workshop>,
        berth: Arc<Berth>,
        id: String,
        stream: Option<UnixStream>,
        patience: Duration,
    ) -> Self {
        Self::own(workshop, berth, id, (stream, false), patience)
    }

    /// For a VM of an earlier daemon. It counts as paused until [`Self::settle`].
    pub(crate) fn adopt(workshop: &Arc<Workshop>, berth: Arc<Berth>, id: String) -> Self {
        Self::own(workshop, berth, id, (None, true), workshop.agent_timeout())
    }

    fn own(
        workshop: &Arc<Workshop>,
        berth: Arc<Berth>,
        id: String,
        (stream, is_paused): (Option<UnixStream>, bool),
        patience: Duration,
    ) -> Self {
        let (requests, queue) = mpsc::unbounded_channel();
        let instance = Self {
            machine_id: hex::encode(&Sha256::digest(&id)[..16]),
            life: Arc::default(),
            egress: berth.vm.take_ports().map(|ports| workshop.gateway.attach(ports)),
            jail_id: berth.vm.jail_id().into(),
            gone: berth.gone.clone(),
            line: Arc::new(Line { is_paused: watch::Sender::new(is_paused), ..Line::default() }),
            berth: Arc::downgrade(&berth),
            commands: Arc::new(Semaphore::new(MAX_COMMANDS)),
            tools: Arc::new(Semaphore::new(MAX_TOOLS)),
            requests: requests.clone(),
            id,
            patience,
        };
        let (workshop, life, line) =
            (workshop.clone(), instance.life.clone(), instance.line.clone());
        let egress = instance.egress.clone();
        let owner = Owner { workshop, berth, life, line, egress, requests, patience };
        tokio::spawn(owner.run(stream, queue));
        instance
    }

    /// A ping that a guest cannot hold up for ever by talking of other things.
    pub(crate) async fn await_answer(&self) -> Result<()> {
        let late = |_| Error::Guest("the agent talks, but does not answer".into());
        timeout(2 * self.patience, self.ping()).await.map_err(late)?
    }

    /// An agent from before escapes would take one for a name's own characters.
    pub(crate) async fn check_path(&self, path: &str) -> Result<()> {
        if !path::has_escapes(path) {
            return Ok(());
        }
        while self.line.guest_version.load(Relaxed) == 0 {
            self.await_answer().await?;
        }
        if self.line.guest_version.load(Relaxed) < path::FIRST_VERSION {
            return Err(Error::Conflict(
                "this sandbox's agent is too old for file names that are not UTF-8; use a command, \
                 or a new sandbox"
                    .into(),
            ));
        }
        Ok(())
    }

    /// Returns whether the guest synced its disk in time. It is not to be cancelled.
    pub(crate) async fn sync_disk(&self, most: Duration) -> Result<bool> {
        self.line.is_syncing.store(true, Relaxed);
        self.tell(ToGuest::Sync);
        let answer = timeout(most, self.ping()).await;
        self.line.is_syncing.store(false, Relaxed);
        answer.map_or(Ok(false), |answer| answer.map(|()| true))
    }

    pub(crate) fn berth(&self) -> Result<Arc<Berth>> {
        self.berth.upgrade().filter(|_| !self.life.has_ended()).ok_or_else(|| self.life.error())
    }

    /// From here on the VM outlives the daemon, unless it fails or is stopped.
    pub(crate) fn keep(&self) -> Result<()> {
        let berth = self.berth()?;
        let was_kept = berth.vm.is_kept();
        berth.vm.keep(true);
        // Its task may have let go of it just now.
        self.berth()
            .map(drop)
            .inspect_err(|_| berth.vm.keep(was_kept && self.life.failure().is_none()))
    }

    /// A VM that does not obey has failed, as nobody knows what state it is in.
    pub(crate) async fn set_paused(&self, is_paused: bool) -> Result<()> {
        let berth = self.berth()?;
        if *self.line.is_paused.borrow() == is_paused {
            return Ok(());
        }
        self.obey(is_paused, berth.vm.set_paused(is_paused)).await
    }

    /// Brings an adopted VM to a known state.
    pub(crate) async fn settle(&self, is_paused: bool) -> Result<()> {
        self.obey(is_paused, self.berth()?.vm.settle(is_paused)).await
    }

    async fn obey(
        &self,
        is_paused: bool,
        order: impl Future<Output = anyhow::Result<()>>,
    ) -> Result<()> {
        match self.while_alive(order).await {
            Ok(()) => _ = self.line.is_paused.send_replace(is_paused),
            Err(_) if self.life.has_ended() => {}
            Err(error) => self.stop(Error::SandboxLost(error.to_string())),
        }
        self.berth().map(drop)
    }

    /// A stopped VMM would never finish the step.
    pub(crate) async fn while_alive<T>(
        &self,
        step: impl Future<Output = anyhow::Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            () = self.life.ended() => Err(self.life.error()),
            result = step => Ok(result?),
        }
    }

    /// An attempt at a snapshot drops Firecracker's vsock connections.
    pub(crate) fn note_snapshot(&self) {
        if self.berth().is_ok_and(|berth| berth.vm.snapshots_cut_streams()) {
            self.line.cut.notify_one();
        }
    }

    /// It is queued at once. The future gives the commands that the guest had, oldest first.
    pub(crate) fn recall(&self) -> impl Future<Output = Vec<(Recalled, Command)>> + use<> {
        let (answer, past) = oneshot::channel();
        let _ = self.requests.send(Request::Recall(answer));
        let (requests, life, permits) =
            (self.requests.clone(), self.life.clone(), self.commands.clone());
        async move {
            let revive = |(about, end): (Recalled, _)| {
                let permit =
                    permits.clone().try_acquire_owned().ok().filter(|_| about.exit.is_none());
                let known = (about.command, about.pid, about.mode);
                (about, Command::new(known, end, requests.clone(), life.clone(), permit))
            };
            past.await.unwrap_or_default().into_iter().map(revive).collect()
        }
    }

    /// It asks the kernel too, as the VM's task may not have run since the VM died.
    pub fn is_alive(&self) -> bool {
        self.berth().is_ok_and(|it| !it.vm.is_lost())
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
        self.tool_within(Duration::ZERO, tool, user).await
    }

    /// It waits that long for room.
    pub(crate) async fn tool_within(
        &self,
        patience: Duration,
        tool: &Tool,
        user: Option<String>,
    ) -> Result<ToolRun> {
        for path in tool.paths() {
            self.check_path(path).await?;
        }
        let permit = match self.tools.clone().try_acquire_owned() {
            Err(_) if !patience.is_zero() => timeout(patience, self.tools.clone().acquire_owned())
                .await
                .ok()
                .and_then(|it| it.ok()),
            permit => permit.ok(),
        };
        let permit = permit.ok_or_else(|| {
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
    pub fn stop(&self, reason: Error) {
        // Its task may drop the VM as soon as its life has ended.
        let berth = self.berth.upgrade().inspect(|berth| berth.vm.keep(false));
        self.life.end(reason);
        self.egress.iter().for_each(Egress::close);
        if let Some(berth) = berth {
            berth.vm.freeze();
        }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.life.end(Error::SandboxLost("it was discarded".into()));
    }
}

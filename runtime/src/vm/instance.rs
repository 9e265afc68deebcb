//! The handle on a running VM.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use kindling_gateway::Egress;
use kindling_model::SandboxId;
use kindling_wire::disks::{Disk, Mount};
use kindling_wire::tool::{self, Tool};
use kindling_wire::{FREEZE_VERSION, Mode, Program, Recalled, Spawn, ToGuest, path};
use tokio::net::UnixStream;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::claim::Claims;
use super::connection::{ConnectionState, Excuse};
use super::gauges::Gauges;
use super::session::{self, Request};
use super::supervisor::Supervisor;
use super::trim::Trimmer;
use super::{Command, Liveness, ToolRun};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::ids::new_sandbox_id;
use crate::machine::{Berth, DiskState, RescuedDisks};

/// Concurrency limits: one for commands, and one for transfers, watches and connections together.
const MAX_COMMANDS: usize = 128;
const MAX_TOOLS: usize = 256;

/// How long a snapshot waits for the agent to freeze the guest's processes.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it ends the VM, unless [`Self::keep`] was called.
pub struct Instance {
    /// The id of the sandbox that this VM will be, and its hostname.
    pub id: SandboxId,
    pub liveness: Arc<Liveness>,
    /// `None` for a VM on a network slot that the benchmark lab made itself.
    pub egress: Option<Egress>,
    pub jail_id: String,
    /// Cancelled once the VM has been torn down.
    pub gone: CancellationToken,
    pub(crate) rescued: Arc<RescuedDisks>,
    pub(crate) gauges: Arc<Gauges>,
    host: Arc<Host>,
    claims: Arc<Claims>,
    connection: Arc<ConnectionState>,
    disk_state: watch::Receiver<DiskState>,
    agent_timeout: Duration,
    /// Weak, so that a failed sandbox holds no resources. The supervisor task owns the VM.
    berth: Weak<Berth>,
    /// Bounded in effect by `commands` and `tools`: each sends one spawn, and is flow-controlled.
    requests: UnboundedSender<Request>,
    commands: Arc<Semaphore>,
    tools: Arc<Semaphore>,
}

impl Instance {
    /// Starts the berth's VM on this shard, and returns once its agent has applied a claim.
    pub async fn start(
        host: &Arc<Host>,
        berth: Arc<Berth>,
        agent_timeout: Duration,
    ) -> Result<Self> {
        let instance = Self::launch(host, berth, agent_timeout).await?;
        instance.await_agent().await.map(|()| instance)
    }

    /// The first half of [`Self::start`]: runs the guest, and queues its claim.
    pub async fn launch(
        host: &Arc<Host>,
        berth: Arc<Berth>,
        agent_timeout: Duration,
    ) -> Result<Self> {
        let stream = berth.vm.start().await?;
        let instance = Self::attach(host, berth, new_sandbox_id(), stream, agent_timeout);
        instance.claim(Vec::new());
        Ok(instance)
    }

    /// The second half of [`Self::start`]: waits for the agent to answer.
    pub async fn await_agent(&self) -> Result<()> {
        self.await_answer().await.map_err(Error::at_start)
    }

    /// Wraps a VM that has just started, and spawns its supervisor on this shard.
    pub(crate) fn attach(
        host: &Arc<Host>,
        berth: Arc<Berth>,
        id: SandboxId,
        stream: Option<UnixStream>,
        agent_timeout: Duration,
    ) -> Self {
        Self::own(host, berth, id, (stream, false), agent_timeout)
    }

    /// Takes over a VM from an earlier daemon. It counts as paused until [`Self::force_pause_state`].
    pub(crate) fn adopt(host: &Arc<Host>, berth: Arc<Berth>, id: SandboxId) -> Self {
        Self::own(host, berth, id, (None, true), host.agent_timeout())
    }

    fn own(
        host: &Arc<Host>,
        berth: Arc<Berth>,
        id: SandboxId,
        (stream, is_paused): (Option<UnixStream>, bool),
        agent_timeout: Duration,
    ) -> Self {
        host.store_guard.add(&berth);
        let (requests, queue) = mpsc::unbounded_channel();
        let instance = Self {
            claims: Claims::new(id, requests.clone()),
            liveness: Arc::default(),
            egress: berth.vm.take_ports().map(|ports| host.gateway.attach(ports)),
            jail_id: berth.vm.jail_id().into(),
            gone: berth.gone.clone(),
            rescued: berth.rescued.clone(),
            gauges: Gauges::new(Arc::downgrade(&berth)).into(),
            host: host.clone(),
            connection: Arc::new(ConnectionState {
                is_paused: watch::Sender::new(is_paused),
                ..ConnectionState::default()
            }),
            disk_state: berth.disk_state.subscribe(),
            berth: Arc::downgrade(&berth),
            commands: Arc::new(Semaphore::new(MAX_COMMANDS)),
            tools: Arc::new(Semaphore::new(MAX_TOOLS)),
            requests: requests.clone(),
            id,
            agent_timeout,
        };
        let (host, liveness, connection) =
            (host.clone(), instance.liveness.clone(), instance.connection.clone());
        let (egress, gauges) = (instance.egress.clone(), instance.gauges.clone());
        let supervisor = Supervisor {
            host,
            berth,
            liveness,
            connection,
            egress,
            gauges,
            requests,
            agent_timeout,
        };
        tokio::spawn(supervisor.run(stream, queue));
        instance
    }

    /// A ping with a timeout, so that a guest cannot stall it for ever by sending other messages.
    pub(crate) async fn await_answer(&self) -> Result<()> {
        let late = |_| Error::Guest("the agent did not answer a ping in time".into());
        timeout(2 * self.agent_timeout, self.ping()).await.map_err(late)?
    }

    /// Rejects a path with escaped bytes if the agent is too old, and would read the escapes
    /// literally.
    pub(crate) async fn check_path(&self, path: &str) -> Result<()> {
        if !path::has_escapes(path) {
            return Ok(());
        }
        self.require_agent(
            path::FIRST_VERSION,
            "file names that are not UTF-8; use a command, or a new sandbox",
        )
        .await
    }

    /// Fails unless the agent speaks this version of the protocol.
    pub(crate) async fn require_agent(&self, version: u32, feature: &str) -> Result<()> {
        while self.connection.guest_version.load(Relaxed) == 0 {
            self.await_answer().await?;
        }
        match self.connection.guest_version.load(Relaxed) < version {
            true => Err(Error::Conflict(format!("this sandbox's agent is too old for {feature}"))),
            false => Ok(()),
        }
    }

    /// Returns whether the guest synced its disk in time.
    pub(crate) async fn sync_disk(&self, most: Duration) -> Result<bool> {
        let _excuse = self.excuse_silence();
        self.send(ToGuest::Sync);
        let answer = timeout(most, self.ping()).await;
        answer.map_or(Ok(false), |answer| answer.map(|()| true))
    }

    pub(crate) fn excuse_silence(&self) -> Excuse {
        Excuse::new(&self.connection)
    }

    /// The drives must have their files. Later commands see the mounts.
    pub(crate) async fn mount(&self, mounts: Vec<Mount>) -> Result<()> {
        let (_excuse, (answer, outcome)) = (self.excuse_silence(), oneshot::channel());
        let _ = self.requests.send(Request::Mount(mounts, answer));
        let late = |_| Error::Guest("the agent did not mount the volumes in time".into());
        let failure = timeout(4 * self.agent_timeout, outcome).await.map_err(late)?;
        failure
            .map_err(|_| self.liveness.error())?
            .map_or(Ok(()), |why| Err(Error::NotStarted(why)))
    }

    /// Frees in the store what the guest has deleted from a volume, if it answers in time.
    pub(crate) async fn trim(&self, disk: Disk) -> Result<()> {
        let (workers, berth) = (self.host.workers.clone(), self.berth()?);
        let trimmer = Trimmer {
            workers,
            berth,
            connection: self.connection.clone(),
            requests: self.requests.clone(),
        };
        timeout(self.agent_timeout, trimmer.trim(disk, u64::MAX))
            .await
            .map_or(Ok(()), |done| Ok(done.map(drop)?))
    }

    /// Freezes the guest's processes until its next claim, if its agent can. A snapshot follows
    /// whatever the outcome.
    pub(crate) async fn freeze_processes(&self) {
        if self.connection.guest_version.load(Relaxed) >= FREEZE_VERSION {
            self.send(ToGuest::Freeze);
            // A VM that waits for room in the store cannot answer, and gets more time.
            while timeout(FREEZE_TIMEOUT, self.ping()).await.is_err() && self.check_room().is_err()
            {
            }
        }
    }

    /// Fails while the VM is stopped because the store is full.
    pub(crate) fn check_room(&self) -> Result<()> {
        if *self.disk_state.borrow() == DiskState::WaitingForRoom { Err(no_room()) } else { Ok(()) }
    }

    /// Returns when the VM is next stopped because the store is full.
    pub(crate) async fn next_wait_for_room(&self) -> Error {
        let mut states = self.disk_state.clone();
        let _ = states.wait_for(|state| *state == DiskState::Usable).await;
        if states.wait_for(|state| *state == DiskState::WaitingForRoom).await.is_err() {
            std::future::pending().await
        }
        no_room()
    }

    pub(crate) fn berth(&self) -> Result<Arc<Berth>> {
        self.berth
            .upgrade()
            .filter(|_| !self.liveness.has_ended())
            .ok_or_else(|| self.liveness.error())
    }

    /// Makes the VM outlive the daemon, unless it fails or is stopped.
    pub(crate) fn keep(&self) -> Result<()> {
        let berth = self.berth()?;
        let was_kept = berth.vm.is_kept();
        berth.vm.keep(true);
        // The supervisor may have just dropped the VM.
        self.berth()
            .map(drop)
            .inspect_err(|_| berth.vm.keep(was_kept && self.liveness.failure().is_none()))
    }

    /// If the VMM cannot pause or resume the VM, the VM fails, since its state is then unknown.
    pub(crate) async fn set_paused(&self, is_paused: bool) -> Result<()> {
        let berth = self.berth()?;
        if *self.connection.is_paused.borrow() == is_paused {
            return Ok(());
        }
        self.apply_pause_state(is_paused, berth.vm.set_paused(is_paused)).await
    }

    pub(crate) fn is_paused(&self) -> bool {
        *self.connection.is_paused.borrow()
    }

    /// Brings an adopted VM to a known state.
    pub(crate) async fn force_pause_state(&self, is_paused: bool) -> Result<()> {
        self.apply_pause_state(is_paused, self.berth()?.vm.force_pause_state(is_paused)).await
    }

    async fn apply_pause_state(
        &self,
        is_paused: bool,
        order: impl Future<Output = anyhow::Result<()>>,
    ) -> Result<()> {
        match self.while_alive(order).await {
            Ok(()) => _ = self.connection.is_paused.send_replace(is_paused),
            Err(_) if self.liveness.has_ended() => {}
            Err(error) => {
                self.berth()?.rescue_disks_if_kept(&self.host.store);
                self.gauges.note_failure();
                self.stop(Error::SandboxLost(error.to_string()));
            }
        }
        self.berth().map(drop)
    }

    /// Runs a step, but gives up if the VM ends, since a stopped VMM would never finish it.
    pub(crate) async fn while_alive<T>(
        &self,
        step: impl Future<Output = anyhow::Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            () = self.liveness.ended() => Err(self.liveness.error()),
            result = step => Ok(result?),
        }
    }

    /// An attempt at a snapshot drops Firecracker's vsock connections.
    pub(crate) fn note_snapshot(&self) {
        if self.berth().is_ok_and(|berth| berth.vm.snapshot_breaks_stream()) {
            self.connection.cut.notify_one();
        }
    }

    /// Asks the guest for its earlier commands, oldest first. The request is queued at once.
    pub(crate) fn recall(&self) -> impl Future<Output = Vec<(Recalled, Command)>> + use<> {
        let (answer, past) = oneshot::channel();
        let _ = self.requests.send(Request::Recall(answer));
        let (requests, liveness, permits) =
            (self.requests.clone(), self.liveness.clone(), self.commands.clone());
        async move {
            let rebuild = |(about, end): (Recalled, _)| {
                let permit =
                    permits.clone().try_acquire_owned().ok().filter(|_| about.exit.is_none());
                let known = (about.command, about.pid, about.mode);
                (about, Command::new(known, end, requests.clone(), liveness.clone(), permit))
            };
            past.await.unwrap_or_default().into_iter().map(rebuild).collect()
        }
    }

    /// Also asks the kernel, since the supervisor may not have run since the VM died.
    pub fn is_alive(&self) -> bool {
        self.berth().is_ok_and(|it| !it.vm.is_lost())
    }

    /// Queues a claim. The agent applies it before any later message, so nobody need wait.
    pub fn claim(&self, env: Vec<(String, String)>) {
        self.claims.claim(env);
    }

    /// For a VM that is about to join a pool. Returns once the guest has applied a new claim.
    pub(crate) async fn keep_claim_current(&self) -> Result<()> {
        let (gauges, workers) = (self.gauges.clone(), self.host.workers.clone());
        self.claims.start_renewals(move || {
            let (gauges, workers) = (gauges.clone(), workers.clone());
            let note = move || {
                gauges.note_pooled();
                Ok(())
            };
            tokio::spawn(async move { workers.call(note).await });
        });
        self.await_answer().await
    }

    pub fn send(&self, message: ToGuest) {
        let _ = self.requests.send(Request::Tell(message));
    }

    /// Returns once all earlier messages have taken effect.
    pub async fn ping(&self) -> Result<()> {
        session::ping(&self.requests).await.map_err(|_| self.liveness.error())
    }

    /// Returns once the program has started.
    pub async fn spawn(&self, spawn: Spawn) -> Result<Command> {
        self.start_command(spawn, Mode::default())?.await
    }

    pub fn start_command(
        &self,
        spawn: Spawn,
        mode: Mode,
    ) -> Result<impl Future<Output = Result<Command>> + use<>> {
        let permit = self.commands.clone().try_acquire_owned().map_err(|_| {
            Error::Busy(format!("the sandbox runs {MAX_COMMANDS} commands, which is the limit"))
        })?;
        self.connection.has_new_work.store(true, Relaxed);
        Ok(Command::start((spawn, mode), self.requests.clone(), self.liveness.clone(), permit))
    }

    pub async fn tool(&self, tool: &Tool, user: Option<String>) -> Result<ToolRun> {
        self.tool_within(Duration::ZERO, tool, user).await
    }

    /// Starts a tool, waiting up to the given time for a free slot.
    pub(crate) async fn tool_within(
        &self,
        queue_timeout: Duration,
        tool: &Tool,
        user: Option<String>,
    ) -> Result<ToolRun> {
        for path in tool.paths() {
            self.check_path(path).await?;
        }
        let permit = match self.tools.clone().try_acquire_owned() {
            Err(_) if !queue_timeout.is_zero() => {
                timeout(queue_timeout, self.tools.clone().acquire_owned())
                    .await
                    .ok()
                    .and_then(|it| it.ok())
            }
            permit => permit.ok(),
        };
        let permit = permit.ok_or_else(|| {
            Error::Busy(format!(
                "the sandbox has {MAX_TOOLS} transfers, watches and connections, which is the limit"
            ))
        })?;
        self.connection.has_new_work.store(true, Relaxed);
        let spawn = Spawn { stdin: tool::encode(tool), user, ..Spawn::new(Program::Tool) };
        let mode = Mode { is_interactive: true, ..Mode::default() };
        let start =
            Command::start((spawn, mode), self.requests.clone(), self.liveness.clone(), permit);
        start.await.map(ToolRun::new)
    }

    /// The guest has stopped running when this returns. The VM is torn down in the background.
    pub fn stop(&self, reason: Error) {
        // Take the berth first, since the supervisor may drop the VM as soon as it is marked as
        // ended.
        let berth = self.berth.upgrade().inspect(|berth| berth.vm.keep(false));
        self.liveness.end(reason);
        self.egress.iter().for_each(Egress::close);
        if let Some(berth) = berth {
            berth.vm.stop_for_teardown();
        }
    }
}

fn no_room() -> Error {
    let message =
        "the store is full, and the sandbox waits until it has room; see `kindling store`";
    Error::StoreFull(message.into())
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.liveness.end(Error::SandboxLost("it was discarded".into()));
    }
}

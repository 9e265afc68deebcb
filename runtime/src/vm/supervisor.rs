//! The task that owns a VM: it talks to the agent, and notices when the VM is lost.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use kindling_gateway::Egress;
use kindling_vmm::{Kind, Priority};
use kindling_wire::ToGuest;
use tokio::net::UnixStream;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::{MissedTickBehavior, timeout};

use super::Liveness;
use super::connection::{self, ConnectionState};
use super::gauges::Gauges;
use super::reclaim::Reclaimer;
use super::session::{Request, Session};
use super::trim::Trimmer;
use crate::error::Error;
use crate::host::Host;
use crate::machine::{Berth, DiskState};

/// A silent agent is pinged this many times before the VM is failed.
const PINGS: u32 = 6;

/// Moving a thread between cgroups stalls every fork on the host for a moment, so limits wait until
/// the create that started the VM is over.
const LIMITS_DELAY: Duration = Duration::from_secs(2);

pub struct Supervisor {
    pub host: Arc<Host>,
    pub berth: Arc<Berth>,
    pub liveness: Arc<Liveness>,
    pub connection: Arc<ConnectionState>,
    pub egress: Option<Egress>,
    pub gauges: Arc<Gauges>,
    pub requests: UnboundedSender<Request>,
    pub agent_timeout: Duration,
}

impl Supervisor {
    pub async fn run(self, stream: Option<UnixStream>, mut queue: UnboundedReceiver<Request>) {
        let (vm, heard) = (&self.berth.vm, AtomicBool::new(false));
        // These outlive `end`, so the failure's reason is set before anyone sees them closed.
        let mut session = Session::new(&heard);
        let talk =
            connection::serve(vm.dialer(), &self.connection, stream, &mut session, &mut queue);
        let failure = tokio::select! {
            biased;
            () = self.liveness.ended() => None,
            error = talk => Some(Error::SandboxLost(error)),
            reason = vm.lost() => Some(Error::SandboxLost(reason)),
            error = self.follow_disk_state() => Some(error),
            () = self.wait_until_unresponsive(&heard) => Some(Error::SandboxLost(format!(
                "the agent gave no answer for {} s{}", self.agent_timeout.as_secs(), vm.console_summary()
            ))),
            () = self.host.closing.cancelled() => None,
            never = self.limit_firecracker() => never,
            never = self.trim_disks() => never,
        };
        if let Some(failure) = failure {
            self.berth.rescue_disks_if_kept(&self.host.store);
            self.gauges.note_failure();
            self.liveness.end(failure);
            self.host.has_failed_vm.store(true, Relaxed);
            vm.keep(false);
        }
        self.liveness.end(Error::stopping());
        self.egress.iter().for_each(Egress::close);
        if !vm.is_kept() {
            vm.stop_for_teardown();
        }
    }

    /// Returns only if a full store fails the VM. A sandbox that is not disposable waits for free
    /// space instead, unless it has lost a write. Builds and pooled VMs are not worth the wait.
    async fn follow_disk_state(&self) -> Error {
        let (vm, mut states) = (&self.berth.vm, self.berth.disk_state.subscribe());
        let mut was_waiting = false;
        loop {
            let state = *states.borrow_and_update();
            let consequence = match state {
                DiskState::WriteLost => Some("a write to the VM's disk failed"),
                DiskState::WaitingForRoom => (!vm.is_kept()).then_some("the VM cannot write"),
                DiskState::Usable => None,
            };
            if let Some(consequence) = consequence {
                let message = format!("the store is full, so {consequence}; see `kindling store`");
                return Error::StoreFull(message);
            }
            if was_waiting && state == DiskState::Usable {
                self.retry_write().await;
            }
            was_waiting = state == DiskState::WaitingForRoom;
            let _ = states.changed().await;
        }
    }

    /// Returns whether the guest was silent because one of its writes had found the store full.
    async fn retry_write(&self) -> bool {
        let is_paused = *self.connection.is_paused.borrow();
        !is_paused
            && timeout(self.agent_timeout / PINGS / 2, self.berth.vm.retry_write()).await
                == Ok(true)
    }

    /// Limits the VM's timer thread and disk, and takes back its free memory. It never returns.
    async fn limit_firecracker<T>(&self) -> T {
        if self.host.choice.kind == Kind::Firecracker {
            tokio::time::sleep(self.host.config.after_first_command(LIMITS_DELAY)).await;
            let berth = self.berth.clone();
            let confine = move || berth.vm.confine_timer_thread();
            if let Err(error) = self.host.workers.run(Priority::Background, confine).await {
                tracing::warn!("KVM's timer thread stays outside its VM's cgroup: {error:#}");
            }
            if let Err(error) = self.berth.vm.limit_disk().await {
                tracing::warn!("a VM's disk keeps the limits of its snapshot: {error:#}");
            }
            let Self { host, berth, connection, requests, .. } = self;
            if let Err(error) = (Reclaimer { host, berth, connection, requests }).run().await {
                tracing::warn!("a guest keeps the memory that it frees: {error:#}");
            }
        }
        std::future::pending().await
    }

    /// It never returns.
    async fn trim_disks<T>(&self) -> T {
        let (workers, berth) = (self.host.workers.clone(), self.berth.clone());
        let trimmer = Trimmer {
            workers,
            berth,
            connection: self.connection.clone(),
            requests: self.requests.clone(),
        };
        if let Err(error) = trimmer.run().await {
            tracing::warn!("what a guest deletes keeps its room in the store: {error:#}");
        }
        std::future::pending().await
    }

    /// Returns when the agent stops answering. Counts ticks rather than time, so that suspending
    /// the host does not fail its guests.
    async fn wait_until_unresponsive(&self, heard: &AtomicBool) {
        let mut ticks = tokio::time::interval(self.agent_timeout / PINGS);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.tick().await;
        let mut unanswered = 0;
        while unanswered < PINGS {
            ticks.tick().await;
            let is_paused = *self.connection.is_paused.borrow();
            let is_excused = heard.swap(false, Relaxed)
                || is_paused
                || self.connection.excuses.load(Relaxed) > 0
                || self.berth.vm.was_held_within(self.agent_timeout / PINGS)
                || (unanswered > 0 && self.retry_write().await);
            unanswered = if is_excused { 0 } else { unanswered + 1 };
            if unanswered > 0 {
                let _ = self.requests.send(Request::Tell(ToGuest::Ping(0)));
            }
        }
    }
}

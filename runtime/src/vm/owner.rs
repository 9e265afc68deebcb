//! The task that owns a VM: it talks to the agent, and notices when the VM is lost.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use kindling_gateway::Egress;
use kindling_vmm::{Kind, Priority};
use kindling_wire::ToGuest;
use tokio::net::UnixStream;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::MissedTickBehavior;

use super::Life;
use super::connection::{self, Line};
use super::session::{Request, Session};
use crate::workshop::Berth;
use crate::{Error, Workshop};

/// A silent agent is pinged this many times before it is given up.
const PINGS: u32 = 6;

const TIMER_THREAD_DELAY: Duration = Duration::from_secs(2);

pub struct Owner {
    pub workshop: Arc<Workshop>,
    pub berth: Arc<Berth>,
    pub life: Arc<Life>,
    pub line: Arc<Line>,
    pub egress: Option<Egress>,
    pub requests: UnboundedSender<Request>,
    pub patience: Duration,
}

impl Owner {
    pub async fn run(self, stream: Option<UnixStream>, mut queue: UnboundedReceiver<Request>) {
        let (vm, heard) = (&self.berth.vm, AtomicBool::new(false));
        // These outlive `end`, so whoever finds them closed finds the reason too.
        let mut session = Session::new(&heard);
        let talk = connection::serve(vm.dialer(), &self.line, stream, &mut session, &mut queue);
        let failure = tokio::select! {
            biased;
            () = self.life.ended() => None,
            error = talk => Some(error),
            reason = vm.lost() => Some(reason),
            () = self.silence(&heard) => Some(format!(
                "the agent gave no answer for {} s{}", self.patience.as_secs(), vm.console_summary()
            )),
            () = self.workshop.closing.cancelled() => None,
            never = self.confine_timer_thread() => never,
        };
        if let Some(failure) = failure {
            self.life.end(Error::SandboxLost(failure));
            self.workshop.casualty.store(true, Relaxed);
            vm.keep(false);
        }
        self.life.end(Error::stopping());
        self.egress.iter().for_each(Egress::close);
        if !vm.is_kept() {
            vm.freeze();
        }
    }

    /// Moving a thread between cgroups stalls every fork on the host for a moment, so it waits
    /// until the create that started this VM is over. It never returns.
    async fn confine_timer_thread<T>(&self) -> T {
        if self.workshop.choice.kind == Kind::Firecracker {
            tokio::time::sleep(TIMER_THREAD_DELAY).await;
            let berth = self.berth.clone();
            let confine = move || berth.vm.confine_timer_thread();
            if let Err(error) = self.workshop.workers.run(Priority::Background, confine).await {
                tracing::warn!("KVM's timer thread stays outside its VM's cgroup: {error:#}");
            }
        }
        std::future::pending().await
    }

    /// Counts ticks rather than time, so a host that was suspended does not fail its guests.
    async fn silence(&self, heard: &AtomicBool) {
        let mut ticks = tokio::time::interval(self.patience / PINGS);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.tick().await;
        let mut unanswered = 0;
        while unanswered < PINGS {
            ticks.tick().await;
            let is_excused = heard.swap(false, Relaxed)
                || *self.line.is_paused.borrow()
                || self.line.is_syncing.load(Relaxed);
            unanswered = if is_excused { 0 } else { unanswered + 1 };
            if unanswered > 0 {
                let _ = self.requests.send(Request::Tell(ToGuest::Ping(0)));
            }
        }
    }
}

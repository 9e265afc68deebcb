//! A run of the lab. It works on reflinked copies of a state folder, and so changes nothing there.
//!
//! Each configuration gets a daemon of its own, so that they can take turns within one run, and a
//! change in the host's speed falls on all of them alike.

pub mod bare;
mod baseline;
mod daemon;
mod footprint;
mod gateway;
mod lifecycle;
mod pressure;
mod process;
mod rounds;
mod transfers;
mod workspace;

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use kindling_runtime::{Config, Host};
use kindling_snapfs::StateDir;
use kindling_vmm::{Choice, Kind};
pub use workspace::Workspace;

use self::baseline::Baseline;
pub use self::daemon::{Daemon, Setup};
use crate::report::Report;

/// The size of the pool that hits come from.
const POOL: usize = 4;

/// Every timed request follows this much quiet, since a processor or a guest that has just run
/// answers sooner.
const PAUSE: Duration = Duration::from_millis(150);

pub struct Plan<'a> {
    pub state: &'a StateDir,
    pub config: Config,
    pub quick: bool,
    /// The `kindling` program, and the agent inside it.
    pub program: &'a Path,
    pub agent: &'static [u8],
    pub command: String,
    /// Hears what is being measured.
    pub progress: &'a dyn Fn(String),
}

pub struct Lab<'a> {
    plan: Plan<'a>,
    vmm: Kind,
    /// Whether guests are emulated twice over, so that each takes seconds to start.
    is_slow: bool,
    daemons: RefCell<Vec<Rc<Daemon>>>,
    host: RefCell<Option<std::sync::Arc<Host>>>,
    workspace: Workspace,
}

impl<'a> Lab<'a> {
    pub fn new(plan: Plan<'a>) -> Result<Self> {
        let choice = Choice::new(plan.config.vmm.kind());
        Ok(Self {
            vmm: choice.kind,
            is_slow: choice.accelerator() == "kvm-emulated",
            workspace: Workspace::new(plan.state)?,
            daemons: RefCell::default(),
            host: RefCell::default(),
            plan,
        })
    }

    /// It may be dropped at any point. [`Self::close`] must follow in any case.
    pub async fn run(&self) -> Result<Report> {
        (self.plan.progress)("Starting the private daemons".into());
        let baseline = Baseline::new(self).await?;
        let pooled = self.start(Setup { pool: POOL, ..Setup::default() }).await?;
        let mut report = Report::new(pooled.client.status().await?, self.plan.command.clone());
        let stages = async {
            rounds::run(self, &pooled, &baseline, &mut report).await?;
            lifecycle::run(self, &mut report).await?;
            // With one emulated processor under everything, load measures only that processor.
            if !self.is_slow {
                gateway::run(self, &mut report).await?;
                transfers::run(self, &mut report).await?;
                pressure::run(self, &pooled, &baseline, &mut report).await?;
            }
            footprint::run(self, &pooled, &mut report).await
        };
        if let Err(error) = stages.await {
            report.errors.insert(format!("the lab stopped early: {error:#}"), 1);
        }
        Ok(report)
    }

    /// Ends the daemons and their VMs, and removes the copies.
    pub async fn close(self) {
        self.daemons.take();
        if let Some(host) = self.host.take() {
            host.close().await;
        }
    }

    async fn start(&self, setup: Setup) -> Result<Rc<Daemon>> {
        let daemon = Rc::new(
            Daemon::start(&self.workspace, self.plan.program, &self.plan.config, setup).await?,
        );
        self.daemons.borrow_mut().push(daemon.clone());
        daemon.settle().await.map(|()| daemon)
    }

    fn stop(&self, daemon: Rc<Daemon>) {
        self.daemons.borrow_mut().retain(|other| !Rc::ptr_eq(other, &daemon));
    }

    /// Waits until no daemon has work left, and then for the pause.
    async fn rest(&self) -> Result<()> {
        let (daemons, host) = (self.daemons.borrow().clone(), self.host.borrow().clone());
        for daemon in daemons {
            daemon.settle().await?;
        }
        while host.as_ref().is_some_and(|host| kindling_runtime::lab::vms(host) > 0) {
            tokio::time::sleep(daemon::POLL).await;
        }
        tokio::time::sleep(PAUSE).await;
        Ok(())
    }

    /// One count for a full run, and another for a quick one.
    fn scale(&self, full: usize, quick: usize) -> usize {
        if self.plan.quick { quick } else { full }
    }
}

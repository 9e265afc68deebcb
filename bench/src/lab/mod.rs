//! A run of the lab. It works on reflinked copies of a state folder, and leaves the original
//! unchanged.
//!
//! Each configuration gets its own daemon, so that measurements can be interleaved within one run,
//! and a change in the host's speed affects all of them alike.

pub mod bare;
mod baseline;
mod bucket;
mod counters;
mod counts;
mod daemon;
mod fleet;
mod footprint;
mod gateway;
mod lifecycle;
mod peer;
mod pressure;
mod process;
mod rounds;
mod scenarios;
mod stage;
mod storage;
mod transfers;
mod tune;
mod wide_fork;
mod workspace;

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use kindling_loadgen::Forkd;
use kindling_runtime::{Config, Host};
use kindling_snapfs::StateDir;
use kindling_vmm::{Kind, VmmChoice};
pub use workspace::Workspace;

use self::baseline::Baseline;
pub use self::daemon::{Daemon, Setup};
pub use self::fleet::Postgres;
pub use self::stage::Stage;
pub use self::storage::Services;
pub use self::tune::{Advice, Goals};
use crate::report::Report;

/// The size of the pool that hits come from.
const POOL: usize = 4;

/// The idle time before every timed request, since a CPU or a guest that has just run answers
/// sooner.
const PAUSE: Duration = Duration::from_millis(150);

pub struct Plan<'a> {
    pub state: &'a StateDir,
    pub config: Config,
    pub quick: bool,
    /// The stages to run. If there are none, it runs all that suit the host.
    pub only: Vec<Stage>,
    /// A server to take turns with, which has a snapshot with the tag `base`.
    pub peer: Option<Forkd>,
    pub services: Services,
    /// The `kindling` program, and the agent inside it.
    pub program: &'a Path,
    pub agent: &'static [u8],
    pub command: String,
    /// Called with a description of each measurement.
    pub progress: &'a dyn Fn(String),
}

pub struct Lab<'a> {
    plan: Plan<'a>,
    vmm: Kind,
    /// Whether guests run under nested emulation, where each takes seconds to start.
    is_slow: bool,
    daemons: RefCell<Vec<Rc<Daemon>>>,
    host: RefCell<Option<std::sync::Arc<Host>>>,
    workspace: Workspace,
}

impl<'a> Lab<'a> {
    pub fn new(plan: Plan<'a>) -> Result<Self> {
        let choice = VmmChoice::new(plan.config.vmm.kind());
        Ok(Self {
            vmm: choice.kind,
            is_slow: choice.accelerator() == "kvm-emulated",
            workspace: Workspace::new(plan.state)?,
            daemons: RefCell::default(),
            host: RefCell::default(),
            plan,
        })
    }

    /// May be cancelled at any point. [`Self::close`] must be called afterwards in any case.
    pub async fn run(&self) -> Result<Report> {
        (self.plan.progress)("Starting the private daemons".into());
        let baseline = Baseline::new(self).await?;
        let pooled = self.start(Setup { pool: POOL, ..Setup::default() }).await?;
        let mut report = Report::new(pooled.client.status().await?, self.plan.command.clone());
        let stages = async {
            for stage in Stage::ALL.into_iter().filter(|stage| self.includes(*stage)) {
                let report = &mut report;
                match stage {
                    Stage::Single => rounds::run(self, &pooled, &baseline, report).await?,
                    Stage::Counts => counts::run(self, report).await?,
                    Stage::Wakes => lifecycle::wakes_and_forks(self, report).await?,
                    Stage::Checkpoints => lifecycle::checkpoints(self, report).await?,
                    Stage::WideFork => wide_fork::run(self, report).await?,
                    Stage::Gateway => gateway::run(self, report).await?,
                    Stage::Files => transfers::run(self, &baseline, report).await?,
                    Stage::Load => pressure::run(self, &pooled, &baseline, report).await?,
                    Stage::Storage => {
                        storage::hits(self, report).await?;
                        storage::suspends(self, report).await?;
                        bucket::run(self, report).await?;
                    }
                    Stage::Fleet => fleet::run(self, &pooled, report).await?,
                    Stage::Peer => peer::run(self, &pooled, report).await?,
                    Stage::Memory => footprint::run(self, &pooled, report).await?,
                }
            }
            anyhow::Ok(())
        };
        if let Err(error) = stages.await {
            report.errors.insert(format!("the lab stopped early: {error:#}"), 1);
        }
        Ok(report)
    }

    /// Measures what decides the settings. It may be cancelled, like [`Self::run`].
    pub async fn tune(&self, goals: Goals) -> Result<Advice> {
        (self.plan.progress)("Starting the private daemons".into());
        Baseline::new(self).await?;
        tune::run(self, goals).await
    }

    fn includes(&self, stage: Stage) -> bool {
        if !self.plan.only.is_empty() {
            return self.plan.only.contains(&stage);
        }
        match stage {
            // With everything on one emulated CPU, a load test would measure only that CPU.
            Stage::Gateway | Stage::Files | Stage::Load => !self.is_slow,
            // QEMU has no diff snapshots.
            Stage::Checkpoints => self.vmm == Kind::Firecracker,
            Stage::Counts | Stage::WideFork => !self.plan.quick,
            Stage::Storage => {
                self.plan.services.bucket.is_some() || self.plan.services.vault.is_some()
            }
            Stage::Fleet => self.plan.services.postgres.is_some(),
            Stage::Peer => self.plan.peer.is_some(),
            Stage::Single | Stage::Wakes | Stage::Memory => true,
        }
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
        daemon.wait_until_idle().await.map(|()| daemon)
    }

    fn stop(&self, daemon: Rc<Daemon>) {
        self.daemons.borrow_mut().retain(|other| !Rc::ptr_eq(other, &daemon));
    }

    /// Waits until every daemon is idle, and then for [`PAUSE`].
    async fn wait_for_quiet(&self) -> Result<()> {
        let (daemons, host) = (self.daemons.borrow().clone(), self.host.borrow().clone());
        for daemon in daemons {
            daemon.wait_until_idle().await?;
        }
        while host.as_ref().is_some_and(|host| kindling_runtime::lab::vms(host) > 0) {
            tokio::time::sleep(daemon::POLL).await;
        }
        tokio::time::sleep(PAUSE).await;
        Ok(())
    }

    /// Chooses between the counts for a full run and a quick one.
    fn scale(&self, full: usize, quick: usize) -> usize {
        if self.plan.quick { quick } else { full }
    }
}

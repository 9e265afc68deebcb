//! The queue of template builds. A build outlives its client, and not the daemon.
//!
//! Each runs on a thread of its own, where it may block. `job.rs` is its path, top to bottom.

mod download;
mod guest;
mod inputs;
mod job;
mod mounts;
mod order;
mod progress;
mod source;
mod stages;
mod steps;
mod upload;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use kindling_keys::random;
use kindling_model::{self as model, BUILD_NEEDS_CONTEXT, BuildSpec, BuildState};
use kindling_vmm::Priority;
use kindling_wire::{Exit, Stream};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use self::job::Job;
pub use self::order::check_template_name;
use crate::log::Log;
use crate::{Caller, Error, Limits, Result, Runtime, template};

/// For each tenant: builds that have not ended, those that are remembered, and uploads under way.
const MAX_PENDING: usize = 16;
const MAX_REMEMBERED: usize = 32;
const MAX_UPLOADS: usize = 4;

const MAX_ERROR_LEN: usize = 2000;

pub struct Builds {
    /// The oldest is first.
    all: Mutex<VecDeque<Arc<Build>>>,
    /// By template. Whoever changes one holds its lane.
    lanes: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
    turns: Semaphore,
    uploads: Mutex<HashMap<String, Arc<Semaphore>>>,
}

pub struct Build {
    pub log: Arc<Log>,
    id: String,
    key: String,
    tenant: String,
    created_at: Timestamp,
    /// It is set when the build begins.
    deadline: OnceLock<Instant>,
    error: Mutex<Option<String>>,
    cancelled: CancellationToken,
}

impl Builds {
    pub fn new(limits: &Limits) -> Self {
        let (all, lanes, uploads) = Default::default();
        Self { all, lanes, uploads, turns: Semaphore::new(limits.builds) }
    }

    pub fn lane(&self, key: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut lanes = self.lanes.lock();
        lanes.retain(|_, lane| Arc::strong_count(lane) > 1);
        lanes.entry(key.into()).or_default().clone()
    }

    fn add(&self, build: Arc<Build>) -> Result<()> {
        let mut all = self.all.lock();
        let own = || all.iter().filter(|other| other.tenant == build.tenant);
        if own().filter(|other| !other.has_ended()).count() >= MAX_PENDING {
            return Err(Error::Busy(format!(
                "{MAX_PENDING} builds are waiting, which is the limit"
            )));
        }
        if own().count() >= MAX_REMEMBERED {
            let oldest = all.iter().position(|old| old.tenant == build.tenant && old.has_ended());
            oldest.and_then(|at| all.remove(at));
        }
        all.push_back(build);
        Ok(())
    }
}

impl Runtime {
    /// Returns once the build is queued.
    pub async fn build(
        self: &Arc<Self>,
        caller: &Caller,
        request: BuildSpec,
    ) -> Result<model::Build> {
        self.build_from_parts(caller, request, Vec::new()).await
    }

    /// `parts` are uploads that stand in for a context, as its folders `0`, `1` and so on.
    pub async fn build_from_parts(
        self: &Arc<Self>,
        caller: &Caller,
        request: BuildSpec,
        parts: Vec<String>,
    ) -> Result<model::Build> {
        let (this, who) = (self.clone(), caller.clone());
        let check = move || Ok(Some(order::check(&this, &who, request, &parts)?));
        let order = self.workshop.workers.run(Priority::Normal, check).await?.take();
        let order = order.expect("it is taken once");
        let build = Arc::new(Build {
            id: format!("build-{}", hex::encode(random::<8>())),
            key: order.key.clone(),
            tenant: caller.tenant().into(),
            created_at: crate::now(),
            log: Arc::default(),
            deadline: OnceLock::new(),
            error: Mutex::default(),
            cancelled: self.workshop.closing.child_token(),
        });
        self.builds.add(build.clone())?;
        let job =
            Job { runtime: self.clone(), caller: caller.clone(), build: build.clone(), order };
        let (this, queued) = (self.clone(), build.describe(caller));
        tokio::spawn(async move {
            let run = this.in_turn(&build.key, &build.cancelled, async move || job.run().await);
            build.end(run.await);
        });
        Ok(queued)
    }

    /// Oldest first.
    pub fn builds(&self, caller: &Caller) -> Vec<model::Build> {
        let all = self.builds.all.lock();
        all.iter().filter(|it| caller.sees(&it.tenant)).map(|it| it.describe(caller)).collect()
    }

    pub fn find_build(&self, caller: &Caller, id: &str) -> Result<Arc<Build>> {
        let all = self.builds.all.lock();
        let found = all.iter().find(|it| it.id == id && caller.sees(&it.tenant)).cloned();
        found.ok_or_else(|| Error::NotFound(format!("there is no build {id:?}")))
    }

    /// Makes the snapshot of a template again, while the daemon serves the others.
    pub(crate) async fn refresh(self: Arc<Self>, key: String) {
        let (this, name) = (self.clone(), key.clone());
        let work = async move || {
            let store = &this.workshop.store;
            // It may have been deleted or rebuilt meanwhile.
            let Some(old) = store
                .template(&name)
                .filter(|_| this.supply(&this.tenants.admin(), &name).is_err())
            else {
                return Ok(());
            };
            match template::load(&this.workshop, &name).await {
                Ok(loaded) => this.install(&name, loaded),
                Err(error) => {
                    let message = format!("{name} must be built again: {error:#}");
                    this.list(&name, &old, Err(Error::Conflict(message))).and(Err(error))
                }
            }
        };
        if let Err(error) = self.in_turn(&key, &self.workshop.closing, work).await {
            tracing::warn!(template = key, "cannot make its snapshot again: {error:#}");
        }
    }

    /// Waits for the template's lane and for a turn, and does the work on a thread of its own.
    async fn in_turn(
        &self,
        key: &str,
        cancelled: &CancellationToken,
        work: impl AsyncFnOnce() -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let stopped = || anyhow::anyhow!("it was cancelled");
        let wait = async {
            let lane = self.builds.lane(key).lock_owned().await;
            // A tenant runs one build at a time, so that it cannot hold every turn.
            let tenant = key.find('@').map(|at| self.builds.lane(&key[at..]).lock_owned());
            (lane, OptionFuture::from(tenant).await, self.builds.turns.acquire().await)
        };
        let _turn = cancelled.run_until_cancelled(wait).await.ok_or_else(stopped)?;
        let cancelled = cancelled.clone();
        let work = async move || cancelled.run_until_cancelled(work()).await.ok_or_else(stopped)?;
        self.workshop.workers.build(work).await
    }
}

impl Build {
    pub fn describe(&self, caller: &Caller) -> model::Build {
        let (has_ended, error) = (self.has_ended(), self.error.lock().clone());
        let state = match (has_ended, &error) {
            (_, Some(_)) => BuildState::Failed,
            (true, None) => BuildState::Succeeded,
            _ if self.deadline.get().is_some() => BuildState::Building,
            _ => BuildState::Queued,
        };
        let short = self.key.split('@').next().filter(|_| !caller.is_admin());
        let (id, template, tenant) =
            (self.id.clone(), short.unwrap_or(&self.key).into(), self.tenant.clone());
        model::Build { id, template, tenant, state, error, created_at: self.created_at }
    }

    /// Returns once it has ended.
    pub async fn cancel(&self) {
        self.cancelled.cancel();
        let mut reader = self.log.reader(u64::MAX);
        while !matches!(reader.next().await, (_, crate::Record::End(_))) {}
    }

    fn has_ended(&self) -> bool {
        self.log.outcome().is_some()
    }

    /// One line of the log.
    fn say(&self, text: impl AsRef<str>) {
        self.log.write(Stream::Stdout, format!("{}\n", crate::vm::tame(text.as_ref())).into());
    }

    fn end(&self, result: anyhow::Result<()>) {
        let code = match &result {
            Err(error) if error.is::<inputs::NoContext>() => BUILD_NEEDS_CONTEXT,
            result => result.is_err().into(),
        };
        if let Err(error) = result {
            let error = format!("{error:#}").replace(char::is_control, " ");
            let error: String = error.chars().take(MAX_ERROR_LEN).collect();
            self.log.write(Stream::Stderr, format!("The build failed: {error}\n").into());
            *self.error.lock() = Some(error);
        }
        self.log.end(Ok(Exit { code, signal: None, timed_out: false, out_of_memory: false }));
    }
}

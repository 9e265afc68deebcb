//! Template builds. A build goes on if its client disconnects. It fails if the daemon stops, and its
//! record and log are still there after the restart.
//!
//! Each build runs on a thread of its own, where it may block. `job.rs` is its path, top to bottom.

#![forbid(unsafe_code)]

mod build;
mod cache;
mod context;
mod download;
mod guest;
mod host_unpack;
mod inputs;
mod job;
mod mounts;
mod progress;
mod records;
mod request;
mod shared;
mod source;
mod stages;
mod steps;
mod upload;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use kindling_keys::random;
use kindling_model::{self as model, BuildId, BuildSpec, Upload};
use kindling_runtime::catalog::Catalog;
use kindling_runtime::{Caller, Error, Host, Result, Runtime};
use kindling_vmm::Priority;
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

pub use self::build::Build;
use self::build::{BuildRecord, Outcome};
use self::context::BuildContext;
use self::records::Records;
use self::shared::SharedBuilds;
use self::upload::Uploads;

pub use crate::host_unpack::{UNPACK_SUBCOMMAND, unpack_standard_input};

/// For each tenant: builds that have not ended, and all builds that are remembered.
const MAX_PENDING: usize = 16;
const MAX_REMEMBERED: usize = 32;

/// E2B's clients start a build for each task at once, so they have a longer queue.
const MAX_PENDING_OF_E2B: usize = 128;

/// The most uploads that one tenant's builds may hold open.
const MAX_OPEN_FILES: usize = 2048;

/// How often a build of E2B's API looks whether there is room for its VM.
const ROOM_CHECK: Duration = Duration::from_secs(1);

const SHARE_RETRY: Duration = Duration::from_secs(1);

const DAEMON_STOPPED: &str = "the daemon stopped before the build was finished";

pub struct Builder {
    /// Sorted oldest first.
    builds: Mutex<VecDeque<Arc<Build>>>,
    records: Records,
    /// Set in a fleet.
    shared: Option<SharedBuilds>,
    uploads: Uploads,
    tasks: TaskTracker,
    host: Arc<Host>,
    catalog: Arc<Catalog>,
    admin: Caller,
}

/// What E2B's API adds to a build's request.
#[derive(Default)]
pub struct Extras {
    /// Uploads that take the place of a context, as its folders `0`, `1` and so on.
    pub context_parts: Vec<String>,
    /// Another id by which the build can be found.
    pub alias: Option<String>,
    /// It is noted with the template. A build that has one waits for room, where another would fail.
    pub fingerprint: Option<String>,
}

impl Builder {
    /// Loads the builds of earlier daemons. This blocks.
    pub async fn open(runtime: &Runtime) -> anyhow::Result<Arc<Self>> {
        let (records, builds) = Records::open(&runtime.host.store.state().builds())?;
        for unfinished in builds.iter().filter(|build| !build.has_ended()) {
            unfinished.end(Outcome::failure(DAEMON_STOPPED, 1));
        }
        let shared = runtime
            .node
            .as_ref()
            .map(|node| SharedBuilds { session: node.session().clone(), most: MAX_REMEMBERED });
        if let Some(shared) = &shared {
            shared.catch_up(&builds).await?;
        }
        Ok(Arc::new(Self {
            shared,
            builds: Mutex::new(builds.into_iter().map(Arc::new).collect()),
            records,
            uploads: Uploads::default(),
            tasks: TaskTracker::new(),
            host: runtime.host.clone(),
            catalog: runtime.catalog.clone(),
            admin: runtime.tenants.admin(),
        }))
    }

    /// Returns once the build is queued and recorded.
    pub async fn start(
        self: &Arc<Self>,
        caller: &Caller,
        spec: BuildSpec,
        Extras { context_parts, alias, fingerprint }: Extras,
    ) -> Result<model::Build> {
        caller.check_key()?;
        let (this, owner, open_files) = (self.clone(), caller.clone(), context_parts.len());
        let check = move || {
            Ok(Some(request::check(&this.host, &this.catalog, &owner, spec, &context_parts)?))
        };
        let request = self.host.workers.run(Priority::Normal, check).await?.take();
        let request = request.expect("it is taken once");
        let record = BuildRecord {
            id: BuildId::from_bytes(random()),
            template: request.key.clone(),
            tenant: caller.tenant().clone(),
            created_at: kindling_runtime::now(),
            alias,
        };
        let mut build = Build::new(record, self.host.closing.child_token());
        build.open_files = open_files;
        let build = Arc::new(build);
        let (forgotten, queued) = (self.add(build.clone())?, build.describe(caller));
        let context = BuildContext {
            host: self.host.clone(),
            catalog: self.catalog.clone(),
            admin: self.admin.clone(),
            caller: caller.clone(),
            build: build.clone(),
            request,
            fingerprint,
            size: Default::default(),
        };
        let (this, (recorded, outcome)) = (self.clone(), tokio::sync::oneshot::channel());
        self.tasks.spawn(async move {
            let inserted =
                this.records.insert(build.record.clone(), forgotten).await.map_err(Error::from);
            let inserted = inserted.and(this.share(&build, false).await);
            let _ = recorded.send(inserted.clone());
            let result =
                async { inserted.map(|()| this.run_when_there_is_room(context.into()))?.await }
                    .await;
            build.end(
                result.map_or_else(|error| job::describe_failure(&error), |()| Outcome::SUCCESS),
            );
            if let Err(error) = this.records.finish(build.clone()).await {
                tracing::warn!(build = %build.record.id, "its outcome is not recorded: {error:#}");
            }
            while this.share(&build, true).await.is_err() && !build.is_interrupted() {
                tokio::time::sleep(SHARE_RETRY).await;
            }
        });
        outcome.await.map_err(|_| Error::Interrupted(DAEMON_STOPPED.into()))?.map(|()| queued)
    }

    /// Oldest first.
    pub async fn list(&self, caller: &Caller) -> Result<Vec<model::Build>> {
        let own = self.builds.lock().clone();
        let Some(shared) = &self.shared else {
            let visible = own.iter().filter(|it| caller.sees(&it.record.tenant));
            return Ok(visible.map(|it| it.describe(caller)).collect());
        };
        // This node's own copy may be newer.
        let newest = |it: &Build| {
            own.iter()
                .find(|own| own.record.id == it.record.id)
                .map_or(it, |own| own)
                .describe(caller)
        };
        Ok(shared.list(caller).await?.iter().map(newest).collect())
    }

    pub async fn find(&self, caller: &Caller, id: BuildId) -> Result<Arc<Build>> {
        Ok(self.find_named(caller, &id.to_string()).await?.ok_or_else(|| id.unknown())?)
    }

    /// By its id or its alias.
    pub async fn find_named(&self, caller: &Caller, name: &str) -> Result<Option<Arc<Build>>> {
        match (self.find_own(caller, name), &self.shared) {
            (None, Some(shared)) => shared.find(caller, name).await,
            (own, _) => Ok(own),
        }
    }

    /// Like [`Self::find_named`], among the builds of this host alone.
    pub fn find_own(&self, caller: &Caller, name: &str) -> Option<Arc<Build>> {
        let is_it = |it: &BuildRecord| {
            it.alias.as_deref() == Some(name) || name.parse().ok() == Some(it.id)
        };
        self.builds
            .lock()
            .iter()
            .rfind(|it| caller.sees(&it.record.tenant) && is_it(&it.record))
            .cloned()
    }

    /// Stores an archive in the tenant's cache, for a build that follows.
    pub async fn upload(
        &self,
        caller: &Caller,
        pieces: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Upload> {
        caller.check_key()?;
        caller.unless_key_revoked(self.uploads.receive(&self.host, caller.tenant(), pieces)).await?
    }

    /// An upload that is found counts as used, so that the cache keeps it for the build that follows.
    pub async fn has_upload(&self, caller: &Caller, id: &str) -> Result<bool> {
        let cache = self.host.store.cache(caller.tenant().as_str());
        let digest = kindling_image::Digest::try_from(id.to_owned())?;
        self.host.workers.call(move || Ok(cache.open(digest.hex()).is_some())).await
    }

    /// Gives one of the caller's templates a second name.
    pub async fn copy_template(&self, caller: &Caller, from: &str, to: &str) -> Result<()> {
        let to = caller.template_key(to.parse()?);
        request::check_count(&self.host, &self.catalog, caller, &to)?;
        self.catalog.copy(caller, from, to).await
    }

    /// Cancels a tenant's builds on this host, and forgets them.
    pub async fn delete_tenant(&self, owner: &Caller) -> Result<()> {
        let own: Vec<_> = self
            .builds
            .lock()
            .iter()
            .filter(|it| it.record.tenant == *owner.tenant())
            .cloned()
            .collect();
        futures_util::future::join_all(own.iter().map(|build| build.cancel())).await;
        self.builds.lock().retain(|it| it.record.tenant != *owner.tenant());
        Ok(self.records.delete_tenant(owner.tenant().to_string()).await?)
    }

    /// Cancels the builds under way, and waits until their outcomes are recorded.
    pub async fn stop(&self) {
        self.builds.lock().iter().for_each(|build| build.interrupt());
        self.tasks.close();
        self.tasks.wait().await;
    }

    async fn share(&self, build: &Build, has_begun: bool) -> Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        shared.put(build, has_begun).await
    }

    /// Returns the id of the old build that was evicted to make room, if any.
    fn add(&self, build: Arc<Build>) -> Result<Option<BuildId>> {
        let mut all = self.builds.lock();
        let is_own = |other: &&Arc<Build>| other.record.tenant == build.record.tenant;
        let pending = all.iter().filter(is_own).filter(|other| !other.has_ended());
        let (count, open_files) =
            pending.fold((0, build.open_files), |sum, it| (sum.0 + 1, sum.1 + it.open_files));
        let (most, refusal): (_, fn(_) -> _) = match build.record.alias {
            Some(_) => (MAX_PENDING_OF_E2B, Error::QuotaFull),
            None => (MAX_PENDING, Error::Busy),
        };
        if count >= most || open_files > MAX_OPEN_FILES {
            return Err(refusal(format!("{count} builds are waiting, which is the limit")));
        }
        let is_full = all.iter().filter(is_own).count() >= MAX_REMEMBERED;
        let oldest = all.iter().position(|old| is_full && is_own(&old) && old.has_ended());
        let forgotten = oldest.and_then(|at| all.remove(at)).map(|old| old.record.id);
        all.push_back(build);
        Ok(forgotten)
    }

    /// While it waits for room it has no turn, so it holds up no other build.
    async fn run_when_there_is_room(&self, context: Arc<BuildContext>) -> anyhow::Result<()> {
        let BuildContext { build, caller, .. } = &*context;
        loop {
            let outcome = self.run(context.clone()).await;
            let cause = outcome
                .as_ref()
                .err()
                .and_then(|error| error.downcast_ref())
                .filter(|_| context.fingerprint.is_some());
            let (Some(Error::QuotaFull(why) | Error::HostFull(why)), Some(deadline)) =
                (cause, build.deadline.get())
            else {
                return outcome;
            };
            build.log_line(format!("Waiting, since {why}"));
            let reserve = || {
                self.catalog
                    .sizes
                    .reserve_vm(caller, context.size.get().copied().unwrap_or_default())
            };
            let room = async {
                tokio::time::sleep(ROOM_CHECK).await;
                while matches!(
                    caller.within_quota(reserve).await,
                    Err(Error::QuotaFull(_) | Error::HostFull(_))
                ) {
                    tokio::time::sleep(ROOM_CHECK).await;
                }
            };
            // After a cancellation, the next turn gives the error.
            if tokio::time::timeout_at(
                (*deadline).into(),
                build.cancelled.run_until_cancelled(room),
            )
            .await
            .is_err()
            {
                return outcome;
            }
        }
    }

    /// Waits for the build's turn, and runs it on a thread of its own.
    async fn run(&self, context: Arc<BuildContext>) -> anyhow::Result<()> {
        let build = context.build.clone();
        let stopped = |build: &Build| {
            anyhow::anyhow!(if build.is_interrupted() {
                DAEMON_STOPPED
            } else {
                "it was cancelled"
            })
        };
        let turn =
            build.cancelled.run_until_cancelled(self.catalog.build_turn(&build.record.template));
        let _turn = turn.await.ok_or_else(|| stopped(&build))?;
        // If this fails, other nodes only list it as queued for longer.
        let _ = self.share(&build, true).await;
        let work = async move || {
            let build = &context.build;
            let job = async { context.caller.unless_key_revoked(job::run(&context)).await? };
            let outcome = build.cancelled.run_until_cancelled(job).await;
            // A step that blocks notices the cancellation itself, and fails in its own words.
            let is_own_outcome =
                |it: &anyhow::Result<()>| it.is_ok() || !build.cancelled.is_cancelled();
            outcome.filter(is_own_outcome).ok_or_else(|| stopped(build))?
        };
        self.host.workers.build(work).await
    }
}

//! A sandbox's VM, with what lasts exactly as long as the VM does.

use std::future::pending;
use std::sync::Arc;

use async_trait::async_trait;
use kindling_gateway::{Owner, Policy};
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::history::History;
use crate::journal::{Env, SandboxRecord, Variables};
use crate::lifecycle::{Problem, Snapshot, Vm};
use crate::snapshot::{Base, VmSpec};
use crate::tenants::Caller;
use crate::vm::Instance;

pub struct SandboxVm {
    pub(crate) instance: Instance,
    pub(crate) spec: Arc<VmSpec>,
    pub(crate) owner: Caller,
    /// The create's `env`, which overrides the template's variables and the secrets' placeholders.
    env: Env,
    pub(crate) history: Arc<History>,
    /// The snapshots that its files derive from, if it needs them: so that its next snapshot
    /// uploads only what has changed, or because its memory is still being downloaded.
    pub(super) bases: Mutex<Vec<Base>>,
}

impl SandboxVm {
    /// For a guest from a template.
    pub(super) fn new(instance: Instance, spec: Arc<VmSpec>, owner: Caller, env: Env) -> Arc<Self> {
        Arc::new(Self {
            history: History::empty(),
            bases: Mutex::default(),
            instance,
            spec,
            owner,
            env,
        })
    }

    /// For a guest that has been a sandbox before, and so may have commands.
    pub(super) fn with_history(
        instance: Instance,
        spec: Arc<VmSpec>,
        (owner, env): (Caller, Env),
        bases: Vec<Base>,
    ) -> Arc<Self> {
        if let Some(partial) = bases.first().and_then(|base| base.from.partial()) {
            // The guest stands still for as long as a page that it needs does not arrive.
            let (excuse, finished) = (instance.excuse_silence(), partial.finished.clone());
            tokio::spawn(async move { (finished.cancelled().await, drop(excuse)) });
        }
        Arc::new(Self {
            history: History::recall(&instance),
            bases: bases.into(),
            instance,
            spec,
            owner,
            env,
        })
    }

    /// Fails if they are sealed, and the key is not available.
    pub(crate) fn env(&self) -> Result<Variables> {
        self.env.open(&self.owner)
    }

    pub(crate) fn has_sealed_env(&self) -> bool {
        matches!(self.env, Env::Sealed(_))
    }

    /// Keeps its bases, and its disks if it has failed and that is not recorded yet.
    pub(crate) fn leave_to_next_daemon(&self) {
        self.instance.rescued.claim();
        self.bases.lock().iter().for_each(|base| base.from.set_kept(true));
    }

    /// A relative path starts at the template's `WORKDIR`. With none, or after `~`, it is left
    /// relative, and the agent resolves it in the user's home.
    pub(crate) fn resolve_path(&self, path: &str) -> String {
        if path == "~" || path.starts_with("~/") {
            return path.replacen('~', ".", 1);
        }
        match self.spec.recipe.defaults.workdir.as_ref().filter(|_| !path.starts_with('/')) {
            Some(directory) => format!("{}/{path}", directory.trim_end_matches('/')),
            None => path.into(),
        }
    }
}

#[async_trait]
impl Vm for SandboxVm {
    fn jail_id(&self) -> &str {
        &self.instance.jail_id
    }

    fn keep(&self) -> Result<()> {
        self.instance.keep()
    }

    fn stop(&self, reason: Error) {
        self.instance.stop(reason);
        drop(std::mem::take(&mut *self.bases.lock()));
    }

    async fn gone(&self) {
        self.instance.gone.cancelled().await;
    }

    fn failure(&self) -> Option<&str> {
        self.instance.liveness.failure()
    }

    async fn next_problem(&self) -> Problem {
        tokio::select! {
            () = self.instance.liveness.ended() => {}
            error = self.instance.next_wait_for_room() => return Problem::WaitsForRoom(error),
        }
        if self.failure().is_some() { Problem::Failed } else { pending().await }
    }

    fn check_room(&self) -> Result<()> {
        self.instance.check_room()
    }

    async fn set_paused(&self, is_paused: bool) -> Result<()> {
        // A resume must not be refused: it also undoes the pause of an operation that has failed.
        if is_paused {
            self.check_room()?;
        }
        self.instance.set_paused(is_paused).await
    }

    async fn force_pause_state(&self, is_paused: bool) -> Result<()> {
        self.instance.force_pause_state(is_paused).await
    }

    fn claim(&self) {
        self.instance.claim(self.env().unwrap_or_default());
    }

    /// The guest may be slow to read the first claim, so the second one sets its clock again.
    async fn claim_after_resume(&self) -> Result<()> {
        self.claim();
        self.instance.await_answer().await.map(|()| self.claim())
    }

    fn open_network(&self, record: &SandboxRecord, policy: Policy) {
        let (tenant, sandbox) = (record.tenant.to_string(), record.id.to_string());
        if let Some(egress) = &self.instance.egress {
            egress.claim(Owner { tenant, sandbox }, &record.secrets, policy);
        }
    }
}

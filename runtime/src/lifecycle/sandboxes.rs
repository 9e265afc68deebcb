//! Showing and listing sandboxes, and changing their settings. None of it wakes a sandbox.

use std::sync::Arc;

use kindling_model::{
    LifeEventKind as Kind, List, Network, Sandbox, SandboxId, Size, State, TenantName,
    UpdateSandbox,
};

use super::checkpoints::Checkpoints;
use super::directory::Directory;
use super::entry::Entry;
use super::vms::{Vm, Vms, open_network};
use crate::age_index::{Page, cursor};
use crate::config::Config;
use crate::error::Result;
use crate::events::Events;
use crate::journal::{Change, Journal, MountRecord, RunTimeout, SandboxRecord, TimeoutChange};
use crate::meter::Occasion;
use crate::request;
use crate::tenants::Caller;

pub struct Sandboxes<V: Vms> {
    pub(super) directory: Arc<Directory<V>>,
    pub(super) checkpoints: Arc<Checkpoints<V>>,
    pub(super) vms: Arc<V>,
    pub(super) journal: Arc<dyn Journal>,
    pub(super) events: Arc<Events>,
    pub(super) config: Arc<Config>,
}

#[derive(Default)]
pub struct SandboxFilter {
    pub state: Option<State>,
    pub tenant: Option<TenantName>,
    /// Keys and values that the metadata must have.
    pub metadata: Vec<(String, String)>,
}

/// A sandbox, with what the native API does not show of it.
pub struct SandboxDetails {
    pub id: SandboxId,
    pub sandbox: Sandbox,
    pub run_timeout: Option<RunTimeout>,
    pub size: Size,
    /// Empty while its tenant's key is not available.
    pub env: Vec<(String, String)>,
    pub volumes: Vec<MountRecord>,
    /// The cursor of the page that follows it.
    pub cursor: String,
    /// Set only in a listing of a fleet.
    pub node: Option<String>,
}

impl SandboxDetails {
    pub(crate) fn new(record: SandboxRecord, sandbox: Sandbox, owner: &Caller) -> Self {
        let SandboxRecord { id, created_at, details, .. } = record;
        Self {
            run_timeout: details.run_timeout,
            size: details.size,
            env: details.env.open(owner).unwrap_or_default(),
            volumes: details.volumes,
            cursor: cursor(created_at, id),
            node: None,
            id,
            sandbox,
        }
    }
}

impl<V: Vms> Sandboxes<V> {
    pub fn get(&self, caller: &Caller, id: SandboxId) -> Result<Sandbox> {
        Ok(self.describe(&*self.directory.find(caller, id)?))
    }

    pub fn details(&self, caller: &Caller, id: SandboxId) -> Result<SandboxDetails> {
        Ok(self.describe_fully(&*self.directory.find(caller, id)?))
    }

    pub(crate) fn list(
        &self,
        caller: &Caller,
        filter: &SandboxFilter,
        page: &Page,
    ) -> List<SandboxDetails> {
        self.directory.page(page, |it| filter.passes(caller, it).then(|| self.describe_fully(it)))
    }

    /// Those of all tenants.
    pub fn ids(&self) -> Vec<SandboxId> {
        self.directory.all().iter().map(|entry| entry.id).collect()
    }

    pub(super) fn describe(&self, entry: &Entry<V>) -> Sandbox {
        let (phase, sandbox) = {
            let current = entry.current.lock();
            (current.phase.current(), current.record.describe())
        };
        let failure = phase.stored().failure().map(String::from);
        let failure = failure.map(|reason| self.checkpoints.explain_failure(entry, reason));
        Sandbox { state: phase.state(), failure, ..sandbox }
    }

    fn describe_fully(&self, entry: &Entry<V>) -> SandboxDetails {
        SandboxDetails::new(entry.record(), self.describe(entry), &entry.owner)
    }

    pub async fn update(
        &self,
        caller: &Caller,
        id: SandboxId,
        to: UpdateSandbox,
    ) -> Result<Sandbox> {
        let entry = self.directory.find(caller, id)?;
        let _active = entry.activity.enter();
        if to.metadata.is_some() {
            entry.observe(&self.vms, Occasion::Change);
        }
        let commit = {
            let settings = &mut entry.current.lock().record.settings;
            entry.check_exists()?;
            *settings = request::update(settings.clone(), to, &self.config)?;
            let commit = self.journal.commit(vec![Change::SettingsChanged(id, settings.clone())]);
            self.events.publish(entry.event(Kind::Updated));
            commit
        };
        entry.changed.send_replace(());
        commit.await?;
        self.sync_if_restorable(&entry).await.map(|()| self.describe(&entry))
    }

    /// The policy takes effect before it is committed, so that a full disk cannot keep a sandbox from
    /// being cut off. It is synced before this returns, so a power cut cannot undo it.
    pub async fn set_network(
        &self,
        caller: &Caller,
        id: SandboxId,
        network: Network,
    ) -> Result<()> {
        let entry = self.directory.find(caller, id)?;
        let policy = request::policy(&network, &self.config.limits)?;
        let commit = {
            // With the lock, racing requests take effect in the order in which they are committed.
            let mut current = entry.current.lock();
            current.record.settings.network = network.into();
            if let Some(vm) = current.phase.vm() {
                vm.open_network(&current.record, policy);
            }
            self.journal.commit(vec![Change::SettingsChanged(id, current.record.settings.clone())])
        };
        // A VM that is being restored has the old policy until its operation is over.
        let applied = entry.turn().await.map(drop);
        commit.await?;
        self.journal.sync().await?;
        applied
    }

    /// Replaces the names of the tenant's and the installation's secrets that it has. Like a policy, they
    /// take effect first, and are synced before this returns.
    pub async fn set_secrets(
        &self,
        caller: &Caller,
        id: SandboxId,
        names: Vec<String>,
    ) -> Result<Vec<String>> {
        let (entry, names) =
            (self.directory.find(caller, id)?, request::secret_names(names, &self.config.limits)?);
        // One that has been revoked may stay in the list.
        let old = entry.record().secrets;
        self.vms.check_secrets(
            &entry.owner,
            &Vec::from_iter(names.iter().filter(|it| !old.contains(it)).cloned()),
        )?;
        let commit = {
            let mut current = entry.current.lock();
            current.record.secrets = names.clone();
            current.phase.vm().inspect(|vm| open_network(&***vm, &current.record));
            self.events.publish(entry.event(Kind::Updated));
            self.journal.commit(vec![Change::SecretsChanged(id, names.clone())])
        };
        let applied = entry.turn().await.map(drop);
        commit.await?;
        self.journal.sync().await?;
        applied.map(|()| names)
    }

    pub async fn change_timeout(
        &self,
        caller: &Caller,
        id: SandboxId,
        change: TimeoutChange,
    ) -> Result<()> {
        let entry = self.directory.find(caller, id)?;
        self.edit_timeout(&entry, |timeout| change.apply(timeout)).await?;
        self.sync_if_restorable(&entry).await
    }

    pub(super) async fn edit_timeout(
        &self,
        entry: &Entry<V>,
        edit: impl FnOnce(&mut Option<RunTimeout>),
    ) -> Result<()> {
        let commit = {
            let details = &mut entry.current.lock().record.details;
            edit(&mut details.run_timeout);
            if details.run_timeout.is_none() {
                return Ok(());
            }
            self.journal.commit(vec![Change::DetailsChanged(entry.id, details.clone())])
        };
        entry.changed.send_replace(());
        commit.await
    }

    pub(super) async fn sync_if_restorable(&self, entry: &Entry<V>) -> Result<()> {
        if entry.is_restorable() { self.journal.sync().await } else { Ok(()) }
    }
}

impl SandboxFilter {
    fn passes<V: Vms>(&self, caller: &Caller, entry: &Entry<V>) -> bool {
        let has = |(key, value): &(_, _)| {
            entry.current.lock().record.settings.metadata.get(key) == Some(value)
        };
        caller.sees(entry.owner.tenant())
            && self.tenant.as_ref().is_none_or(|it| it == entry.owner.tenant())
            && self.state.is_none_or(|state| state == entry.state())
            && self.metadata.iter().all(has)
    }
}

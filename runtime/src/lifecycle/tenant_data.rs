//! What a change of a tenant's own key does to its sandboxes.

use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::checkpoints::Checkpoints;
use super::directory::Directory;
use super::entry::Entry;
use super::states::{Requester, States};
use super::vms::Vms;
use super::volume_saver::VolumeSaver;
use crate::capacity::Capacity;
use crate::error::{Error, Result};
use crate::journal::{Change, CheckpointRecord, Journal};
use crate::tenants::Caller;

pub struct TenantData<V: Vms> {
    pub(super) directory: Arc<Directory<V>>,
    pub(super) checkpoints: Arc<Checkpoints<V>>,
    pub(super) states: Arc<States<V>>,
    pub(super) volumes: Arc<VolumeSaver<V>>,
    pub(super) capacity: Arc<Capacity>,
    pub(super) journal: Arc<dyn Journal>,
}

impl<V: Vms> TenantData<V> {
    /// Seals each `env` that the journal has in the clear.
    pub async fn seal_records(&self, owner: &Caller) -> Result<()> {
        let mut commits = Vec::new();
        for entry in self.entries_of(owner) {
            let details = &mut entry.current.lock().record.details;
            if let Some(sealed) = details.env.sealed(owner)? {
                details.env = sealed;
                commits.push(
                    self.journal.commit(vec![Change::DetailsChanged(entry.id, details.clone())]),
                );
            }
        }
        let checkpoints = self.checkpoints.index.all();
        for record in
            checkpoints.iter().map(|it| &it.record).filter(|it| it.tenant == *owner.tenant())
        {
            if let Some(env) = record.env.sealed(owner)? {
                let sealed = CheckpointRecord { env, ..record.clone() };
                commits.push(self.journal.commit(vec![Change::CheckpointChanged(sealed.into())]));
            }
        }
        futures_util::future::try_join_all(commits).await.map(drop)
    }

    /// Suspends each of the tenant's sandboxes. One that cannot be suspended is paused, and this
    /// then fails.
    pub async fn suspend_all(&self, owner: &Caller) -> Result<()> {
        let suspends: Vec<_> = self.entries_of(owner).map(|entry| self.suspend(entry)).collect();
        let outcomes = stream::iter(suspends).buffer_unordered(self.capacity.max_restores);
        let failures = outcomes.filter_map(async |outcome| {
            outcome.err().filter(|it| !matches!(it, Error::NotFound(_)))
        });
        failures.collect::<Vec<_>>().await.pop().map_or(Ok(()), Err)
    }

    async fn suspend(&self, entry: Arc<Entry<V>>) -> Result<()> {
        let turn = entry.turn().await?;
        if entry.phase().vm().is_none() {
            return self.volumes.save(&turn, true).await;
        }
        self.states.pause_now(&turn).await?;
        entry.owner.data_key()?;
        self.states.suspend_in(turn, Requester::Host).await.map(drop)
    }

    fn entries_of(&self, owner: &Caller) -> impl Iterator<Item = Arc<Entry<V>>> {
        self.directory.all().into_iter().filter(|entry| entry.owner.tenant() == owner.tenant())
    }
}

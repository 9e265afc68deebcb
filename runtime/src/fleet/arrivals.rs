//! Takes over the records that other nodes, or the controls, have given to this node. Their snapshots
//! stay in the bucket until they are needed.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use kindling_artifacts::split_name;
use kindling_metastore::{Record, Session};
use kindling_model::SnapshotId;

use super::holdings::Held;
use super::items::Item;
use super::mirror::Mirror;
use super::settings::Settings;
use super::unit_locks::UnitLocks;
use crate::error::{Error, Result};
use crate::journal::StoredState;
use crate::lifecycle::Transfers;
use crate::microvms::MicroVms;
use crate::snapshot::{SnapshotHandle, SnapshotStore};
use crate::tenants::{Caller, Tenants};
use crate::volume_store::VolumeStore;

const AT_ONCE: usize = 4;
const NODE_LOST: &str = "its node was lost";

pub struct Arrivals {
    pub session: Arc<Session>,
    pub mirror: Arc<Mirror>,
    pub locks: Arc<UnitLocks>,
    pub settings: Arc<Settings>,
    pub transfers: Arc<Transfers<MicroVms>>,
    pub volumes: Arc<VolumeStore>,
    pub snapshots: Arc<SnapshotStore>,
    pub tenants: Arc<Tenants>,
}

impl Arrivals {
    /// One that fails does not keep the others from being tried.
    pub async fn take_over_all(self: &Arc<Self>) -> Result<()> {
        let units = self.session.store.pending_units(&self.session.node).await?;
        let outcomes =
            stream::iter(units).map(|unit| self.take_over(unit)).buffer_unordered(AT_ONCE);
        outcomes.fold(Ok(()), async |all, one| all.and(one)).await
    }

    /// Does nothing unless the unit has pending records on this node. It goes on if it is dropped.
    pub fn take_over(self: &Arc<Self>, unit: String) -> impl Future<Output = Result<()>> + use<> {
        let this = self.clone();
        async { tokio::spawn(async move { this.take_over_now(unit).await }).await? }
    }

    async fn take_over_now(&self, unit: String) -> Result<()> {
        let _lock = self.locks.for_move(&unit).await?;
        let mut rows = self.session.store.units(&[unit]).await?;
        rows.retain(|row| {
            let holdings = self.mirror.holdings.lock();
            let is_known = holdings.held.contains_key(&row.id)
                || holdings.arriving.contains(&row.id)
                || holdings.unwritten.deleted.contains_key(&row.id);
            row.node == self.session.node && row.is_pending && !is_known
        });
        let items: Vec<_> = rows.iter().map(Item::of).collect::<Result<_>>()?;
        let Some(first) = items.first() else { return Ok(()) };
        // Its tenant, or its secrets, may be new.
        self.settings.pull().await?;
        let (owner, mut snapshots) = (self.tenants.owner(first.tenant()), Vec::new());
        for manifest in rows.iter().flat_map(|row| &row.manifests) {
            match self.borrow(manifest, &owner).await {
                // The rest of the unit can still be used, and all of it deleted.
                Err(Error::Unusable(why)) => tracing::error!("{why}"),
                snapshot => snapshots.push(snapshot?),
            }
        }
        {
            let mut holdings = self.mirror.holdings.lock();
            for (Record { id, epoch, platform, .. }, item) in rows.iter().zip(items.clone()) {
                holdings.arriving.insert(id.clone());
                holdings
                    .held
                    .insert(id.clone(), Held { item, epoch: *epoch, platform: platform.clone() });
            }
        }
        let outcome = self.admit(&owner, items, &snapshots).await;
        {
            let mut holdings = self.mirror.holdings.lock();
            for Record { id, .. } in &rows {
                holdings.arriving.remove(id);
                match outcome {
                    Ok(()) => drop(holdings.unwritten.changed.insert(id.clone())),
                    Err(_) => drop(holdings.take(id)),
                }
            }
        }
        outcome?;
        crate::journal::Journal::sync(&*self.mirror).await
    }

    async fn admit(
        &self,
        owner: &Caller,
        items: Vec<Item>,
        snapshots: &[Arc<SnapshotHandle>],
    ) -> Result<()> {
        let find = |id: SnapshotId| snapshots.iter().find(|it| it.artifact() == id.to_string());
        let (mut sandbox, mut checkpoints) = (None, Vec::new());
        for item in items {
            match item {
                Item::Volume(record) => {
                    let snapshot = self.snapshots.handle(record.snapshot, owner);
                    self.volumes.adopt(record, snapshot).await?;
                }
                Item::Checkpoint(record) => checkpoints.push(*record),
                Item::Sandbox(mut record) => {
                    // A failed sandbox's disk is uploaded in the background.
                    record.status.disk = record.status.disk.filter(|id| find(*id).is_some());
                    if record.status.state.snapshot().is_some_and(|id| find(id).is_none()) {
                        record.status.state =
                            StoredState::Failed("its snapshot is not in the bucket".into());
                    }
                    sandbox = Some(*record);
                }
            }
        }
        self.transfers.admit(owner, sandbox, checkpoints, NODE_LOST.into()).await
    }

    /// A snapshot by its manifest's name. Unless it is kept, this node forgets it after its last use.
    pub async fn borrow(&self, manifest: &str, owner: &Caller) -> Result<Arc<SnapshotHandle>> {
        let (snapshots, manifest, owner) =
            (self.snapshots.clone(), manifest.to_owned(), owner.clone());
        let import = move || {
            let ((name, digest), repository) =
                (split_name(&manifest)?, &snapshots.artifacts.repository);
            // A copy that this node has let go of may be about to be deleted.
            let handle = snapshots.handle_after_deletions(name.parse()?, &owner);
            if !repository.has(name) {
                repository.import(name, digest)?;
            }
            Ok(handle)
        };
        self.snapshots.workers.call(import).await
    }
}

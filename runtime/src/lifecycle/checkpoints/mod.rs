//! Checkpoints: taking, listing and deleting them, and choosing the one that a failed sandbox goes
//! back to.

mod delete;
mod index;
pub(super) mod rolling;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kindling_model::{
    self as model, CreateCheckpoint, LifeEventKind as Kind, List, SandboxId, Size, SnapshotId,
    TenantName, Usage,
};
use parking_lot::Mutex;

pub(super) use self::index::Checkpoint;
use self::index::CheckpointIndex;
use super::directory::Directory;
use super::entry::{Entry, Turn};
use super::operations::Operations;
use super::phase::Phase;
use super::vms::{Snapshot, Vms};
use crate::age_index::Page;
use crate::clock::now;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::journal::{
    Change, CheckpointRecord, EventRecord, Journal, MountRecord, Status, private_mib,
};
use crate::replies::{IdempotencyKey, Replies, ReplySlot};
use crate::request::{self, CheckpointSpec};
use crate::tenants::{Caller, QuotaReservation, disk_usage};

pub struct Checkpoints<V: Vms> {
    pub(crate) index: CheckpointIndex<V>,
    /// Checkpoints that have been freed, but whose deletion could not be committed.
    pub(super) unrecorded: Mutex<BTreeMap<SnapshotId, TenantName>>,
    pub(super) directory: Arc<Directory<V>>,
    pub(super) vms: Arc<V>,
    pub(super) journal: Arc<dyn Journal>,
    pub(super) events: Arc<Events>,
    pub(super) replies: Arc<Replies>,
    pub(super) operations: Arc<Operations>,
    pub(super) config: Arc<Config>,
}

#[derive(Default)]
pub struct CheckpointFilter {
    /// The sandbox that they were taken of, which may have been deleted.
    pub sandbox: Option<SandboxId>,
    /// A key and a value that their metadata must have.
    pub metadata: Option<(String, String)>,
}

/// What a checkpoint counts for in its tenant's quota.
pub(crate) fn usage(size: Size, volumes: &[MountRecord]) -> Usage {
    disk_usage(u64::from(size.disk_mib) + u64::from(size.memory_mib) + private_mib(volumes))
}

fn usage_of_next<V: Vms>(entry: &Entry<V>) -> Usage {
    usage(entry.size, &entry.current.lock().record.details.private_volumes())
}

/// Which of its checkpoints, oldest first, a wake takes a failed sandbox back to: its newest, or the
/// one that it has been rolled back to since that was taken.
pub(crate) fn recovery_point(status: &Status, all: &[&CheckpointRecord]) -> Option<usize> {
    let origin = all.iter().position(|it| Some(it.id) == status.checkpoint);
    let is_abandoned = Some(all.last()?.created_at) < status.rolled_back_at;
    Some(origin.filter(|_| is_abandoned).unwrap_or(all.len() - 1))
}

/// Adds to the reason for a failure what a wake would do about it.
pub(crate) fn explain_failure(
    mut reason: String,
    has_disk: bool,
    point: Option<&CheckpointRecord>,
) -> String {
    if has_disk {
        reason += "; a wake with disk_only boots it from its disk";
    }
    let Some(CheckpointRecord { id, created_at, .. }) = point else { return reason };
    format!("{reason}; a wake takes it back to its last checkpoint, {id} of {created_at:.0}")
}

impl<V: Vms> Checkpoints<V> {
    /// The sandbox stays in the state that it is in.
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        id: SandboxId,
        request: CreateCheckpoint,
        key: Option<IdempotencyKey>,
    ) -> Result<model::Checkpoint> {
        let (this, owner) = (self.clone(), caller.clone());
        let create = move |slot| async move {
            let entry = this.directory.find(&owner, id)?;
            let spec = request::checkpoint(request, &this.config.limits)?;
            let (_active, turn) = (entry.activity.enter(), entry.turn().await?);
            entry.owner.check_key_not_revoked()?;
            this.check_count(&entry.owner).await?;
            let reserve = || entry.owner.reserve(usage_of_next(&entry));
            let (quota, operations) =
                (entry.owner.within_quota(reserve).await?, this.operations.clone());
            let take = async move { this.take(turn, quota, Some(spec), slot).await };
            operations.run("checkpoint", id, take).await
        };
        self.replies.once(caller, key, create).await
    }

    pub fn list(
        &self,
        caller: &Caller,
        filter: &CheckpointFilter,
        page: &Page,
    ) -> List<model::Checkpoint> {
        self.index.page(page, |record| {
            let has = |(key, value): &(_, _)| record.metadata.get(key) == Some(value);
            let is_wanted = caller.sees(&record.tenant)
                && filter.sandbox.is_none_or(|id| id == record.sandbox_id)
                && filter.metadata.iter().all(has);
            is_wanted.then(|| record.describe())
        })
    }

    /// Another tenant's checkpoint gives the same error as one that does not exist.
    pub(super) fn find(&self, caller: &Caller, id: SnapshotId) -> Result<Arc<Checkpoint<V>>> {
        let found = self.index.get(id).filter(|it| caller.sees(&it.record.tenant));
        Ok(found.ok_or_else(|| id.unknown())?)
    }

    async fn check_count(&self, owner: &Caller) -> Result<()> {
        let (tenant, most) = (owner.tenant(), self.config.limits.checkpoints);
        let counts = |it: &Arc<Checkpoint<V>>| it.record.tenant == *tenant && !it.record.is_rolling;
        let elsewhere = owner.count_elsewhere(kindling_metastore::Kind::Checkpoint).await?;
        if self.index.all().into_iter().filter(counts).count() + elsewhere >= most {
            return Err(Error::Limit(format!(
                "the tenant {tenant} has {most} checkpoints, which is limits.checkpoints"
            )));
        }
        Ok(())
    }

    /// With no `spec` it is a rolling checkpoint.
    async fn take(
        &self,
        turn: Turn<V>,
        quota: QuotaReservation,
        spec: Option<CheckpointSpec>,
        slot: ReplySlot,
    ) -> Result<model::Checkpoint> {
        let (entry, sandbox) = (turn.entry.clone(), turn.entry.record());
        let (snapshot, paused) = match entry.phase() {
            Phase::Suspended(snapshot) => (snapshot.copy().await?, Duration::ZERO),
            _ => self.snapshot(&turn).await?,
        };
        let (created_at, is_rolling, spec) = (now(), spec.is_none(), spec.unwrap_or_default());
        // The sandbox's next operation need not wait for the sync.
        drop(turn);
        snapshot.clone().sync().await?;

        let record = CheckpointRecord {
            id: snapshot.id(),
            sandbox_id: entry.id,
            tenant: sandbox.tenant,
            template: sandbox.template,
            metadata: spec.metadata,
            expires_at: request::expiry(created_at, spec.ttl),
            paused_us: paused.as_micros() as u64,
            volumes: sandbox.details.private_volumes(),
            env: sandbox.details.env,
            size: entry.size,
            is_rolling,
            created_at,
        };
        let (id, reply) = (record.id, record.describe());
        let changes =
            [Some(Change::CheckpointCreated(record.clone().into())), slot.save(|| &reply)];
        snapshot.set_kept(true);
        entry.note_restorable();
        let committed = self.journal.commit(changes.into_iter().flatten().collect()).await;
        committed.inspect_err(|_| snapshot.set_kept(false))?;
        let synced = self.journal.sync().await;

        // With this lock, either a delete of the sandbox finds the checkpoint, or this sees the delete.
        let _current = entry.current.lock();
        if let Err(error) =
            synced.and_then(|()| if is_rolling { entry.check_exists() } else { Ok(()) })
        {
            slot.forget().into_iter().for_each(|change| self.journal.queue(change));
            self.journal.queue(Change::CheckpointDeleted(id));
            snapshot.set_kept(false);
            return Err(error);
        }
        let owner = entry.owner.clone();
        self.index.insert(Checkpoint { record, owner, snapshot, quota: Some(quota).into() }.into());
        self.events
            .publish(EventRecord { checkpoint: Some(id), ..entry.event(Kind::Checkpointed) });
        Ok(reply)
    }

    /// The sandbox's memory and disk as they are now, and how long its guest was stopped for that.
    pub(super) async fn snapshot(&self, turn: &Turn<V>) -> Result<(Arc<V::Snapshot>, Duration)> {
        let taken = match turn.entry.phase() {
            Phase::Running(vm) => self.vms.snapshot(&vm, true).await,
            Phase::Paused(vm) => self.vms.snapshot(&vm, false).await,
            Phase::Suspended(snapshot) => Ok((snapshot, Duration::ZERO)),
            Phase::Failed(reason, _) => Err(self.failure_error(&turn.entry, reason)),
        };
        turn.entry.check_exists().and(taken)
    }

    pub(super) fn recovery_point(&self, entry: &Entry<V>) -> Option<Arc<Checkpoint<V>>> {
        let (all, status) = (self.index.of(entry.id), entry.current.lock().record.status.clone());
        let records: Vec<_> = all.iter().map(|it| &it.record).collect();
        Some(all[recovery_point(&status, &records)?].clone())
    }

    pub(super) fn explain_failure(&self, entry: &Entry<V>, reason: String) -> String {
        let point = self.recovery_point(entry).filter(|_| !entry.deleted.is_cancelled());
        explain_failure(reason, entry.disk().is_some(), point.as_ref().map(|it| &it.record))
    }

    /// The error for a request to a failed sandbox.
    pub(super) fn failure_error(&self, entry: &Entry<V>, reason: String) -> Error {
        let lost = || Error::SandboxLost(self.explain_failure(entry, reason));
        entry.check_exists().err().unwrap_or_else(lost)
    }

    /// For a checkpoint that an earlier daemon took.
    pub(super) fn adopt(&self, record: CheckpointRecord, owner: &Caller) {
        let (quota, snapshot) = (
            owner.charge(usage(record.size, &record.volumes)),
            self.vms.stored_snapshot(record.id, owner),
        );
        self.index.insert(
            Checkpoint { record, owner: owner.clone(), snapshot, quota: Some(quota).into() }.into(),
        );
    }
}

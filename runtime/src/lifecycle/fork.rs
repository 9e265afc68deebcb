//! Fork: one snapshot of the parent, and then all of its children or none.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use kindling_model::{Fork, Sandbox, SandboxId};

use super::checkpoints::Checkpoints;
use super::directory::Directory;
use super::entry::{Reservations, Turn};
use super::operations::Operations;
use super::registrar::{PendingSandbox, Registrar};
use super::vms::{RestoreKind, Vms};
use crate::capacity::Capacity;
use crate::clock::now;
use crate::config::Config;
use crate::error::Result;
use crate::ids::new_sandbox_id;
use crate::journal::{Details, RunTimeout, SandboxRecord, Settings, Status};
use crate::replies::{IdempotencyKey, Replies, ReplySlot};
use crate::request;
use crate::tenants::Caller;
use crate::volume_claims::VolumeClaims;

pub struct Forker<V: Vms> {
    pub(super) directory: Arc<Directory<V>>,
    pub(super) registrar: Arc<Registrar<V>>,
    pub(super) checkpoints: Arc<Checkpoints<V>>,
    pub(super) vms: Arc<V>,
    pub(super) capacity: Arc<Capacity>,
    pub(super) replies: Arc<Replies>,
    pub(super) operations: Arc<Operations>,
    pub(super) config: Arc<Config>,
}

/// A child that has been admitted, and has no VM yet.
type Child = (SandboxRecord, Reservations, VolumeClaims);

impl<V: Vms> Forker<V> {
    /// The parent stays in the state that it is in, and the children run. They get `timeout`, or else
    /// one as long as the parent's.
    pub async fn fork(
        self: &Arc<Self>,
        caller: &Caller,
        id: SandboxId,
        request: Fork,
        timeout: Option<RunTimeout>,
        key: Option<IdempotencyKey>,
    ) -> Result<Vec<Sandbox>> {
        let (this, owner) = (self.clone(), caller.clone());
        let fork = move |slot| async move {
            let entry = this.directory.find(&owner, id)?;
            // Checked before the wait too, so that no oversized request stays in memory.
            request::fork(request.clone(), &entry.record().settings, &this.config.limits)?;
            let (_active, turn) = (entry.activity.enter(), entry.turn().await?);
            let children = this.admit_children(&turn, request, timeout)?;
            this.operations
                .run("fork", id, this.clone().fork_or_clean_up(turn, children, slot))
                .await
        };
        self.replies.once(caller, key, fork).await
    }

    fn admit_children(
        &self,
        Turn { entry, .. }: &Turn<V>,
        request: Fork,
        timeout: Option<RunTimeout>,
    ) -> Result<Vec<Child>> {
        let parent = entry.record();
        let (count, metadata) = request::fork(request, &parent.settings, &self.config.limits)?;
        let volumes = parent.details.private_volumes();
        let run_timeout = timeout.or(parent.details.run_timeout);
        let model = SandboxRecord {
            is_from_pool: false,
            parent_id: Some(parent.id),
            settings: Settings { metadata, ..parent.settings },
            details: Details { is_disposable: false, run_timeout, volumes, ..parent.details },
            status: Status::new(None),
            ..parent
        };
        let admit = |_| {
            let record = SandboxRecord { id: new_sandbox_id(), created_at: now(), ..model.clone() };
            let reservations = self.registrar.admit(&entry.owner, entry.size, count)?;
            Ok((
                record,
                reservations,
                VolumeClaims::for_copies(&entry.owner, &model.details.volumes)?,
            ))
        };
        (0..count).map(admit).collect()
    }

    async fn fork_or_clean_up(
        self: Arc<Self>,
        turn: Turn<V>,
        children: Vec<Child>,
        slot: ReplySlot,
    ) -> Result<Vec<Sandbox>> {
        let ids: Vec<_> = children.iter().map(|(record, ..)| record.id).collect();
        let outcome = self.run_steps(turn, children, &ids, &slot).await;
        if outcome.is_err() {
            for id in ids {
                let _ = self.vms.delete_secrets(id).await;
            }
        }
        outcome
    }

    async fn run_steps(
        &self,
        turn: Turn<V>,
        children: Vec<Child>,
        ids: &[SandboxId],
        slot: &ReplySlot,
    ) -> Result<Vec<Sandbox>> {
        let parent = turn.entry.clone();
        // A delete of the parent deletes its secrets. It also fails the snapshot, so if that
        // succeeds, the copies were complete.
        self.vms.copy_secrets(&parent.record(), ids).await?;
        let (snapshot, _) = self.checkpoints.snapshot(&turn).await?;
        drop(turn);

        let kind = if children.len() > 1 { RestoreKind::Shared } else { RestoreKind::Single };
        let from =
            self.vms.inspect(&snapshot, kind, &parent.record().template, parent.size).await?;
        let restores: Vec<_> = children.into_iter().map(|it| self.restore(&from, it)).collect();
        let mut children: Vec<_> = stream::iter(restores)
            .buffer_unordered(self.capacity.max_restores)
            .try_collect()
            .await?;
        children.sort_by_key(|child| ids.iter().position(|id| *id == child.record.id));
        self.registrar.commit_to_journal(&mut children, slot).await?;
        Ok(children.into_iter().map(|it| self.registrar.publish(&parent.owner, it)).collect())
    }

    async fn restore(&self, from: &V::Restorable, child: Child) -> Result<PendingSandbox<V>> {
        let (record, reservations, volumes) = child;
        let vm = self.vms.restore(from, &record, None).await?;
        Ok(PendingSandbox { record, vm, reservations, volumes })
    }
}

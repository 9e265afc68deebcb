//! Fork: one snapshot of the parent, and then all of its children or none. In a fleet, those that
//! do not fit beside their parent start on other nodes.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use kindling_model::{Fork, Sandbox, SandboxId};

use super::checkpoints::Checkpoints;
use super::directory::Directory;
use super::entry::{Reservations, Turn};
use super::operations::Operations;
use super::other_nodes::OtherNodesSlot;
use super::registrar::{PendingSandbox, Registrar};
use super::vms::{RestoreKind, Vms};
use crate::capacity::Capacity;
use crate::clock::now;
use crate::config::Config;
use crate::error::{Error, Result};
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
    pub(super) other_nodes: OtherNodesSlot<V>,
}

/// A child that has been admitted, and has no VM yet.
type Child = (SandboxRecord, Reservations, VolumeClaims);

#[derive(Default)]
struct Children {
    here: Vec<Child>,
    elsewhere: Vec<SandboxRecord>,
}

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
            let records = this.describe_children(&turn, request, timeout)?;
            let children =
                entry.owner.within_quota(|| this.admit(&entry.owner, records, true)).await?;
            this.operations
                .run("fork", id, this.clone().fork_or_clean_up(turn, children, slot))
                .await
        };
        self.replies.once(caller, key, fork).await
    }

    /// Starts children of a sandbox that another node has forked.
    pub(crate) async fn start_for_other_node(
        &self,
        owner: &Caller,
        snapshot: &Arc<V::Snapshot>,
        records: Vec<SandboxRecord>,
    ) -> Result<Vec<Sandbox>> {
        let Children { here, .. } =
            owner.within_quota(|| self.admit(owner, records, false)).await?;
        self.start(owner, snapshot, here, &ReplySlot::default(), &[]).await
    }

    fn describe_children(
        &self,
        Turn { entry, .. }: &Turn<V>,
        request: Fork,
        timeout: Option<RunTimeout>,
    ) -> Result<Vec<SandboxRecord>> {
        let parent = entry.record();
        let (count, metadata) = request::fork(request, &parent.settings, &self.config.limits)?;
        let volumes = parent.details.private_volumes();
        let run_timeout = timeout.or(parent.details.run_timeout);
        let run_timeout = run_timeout.map(|it| RunTimeout { boots_at_next_wake: false, ..it });
        let model = SandboxRecord {
            is_from_pool: false,
            parent_id: Some(parent.id),
            settings: Settings { metadata, ..parent.settings },
            details: Details { is_disposable: false, run_timeout, volumes, ..parent.details },
            status: Status::new(None),
            ..parent
        };
        let child = |_| SandboxRecord { id: new_sandbox_id(), created_at: now(), ..model.clone() };
        Ok((0..count).map(child).collect())
    }

    fn admit(
        &self,
        owner: &Caller,
        records: Vec<SandboxRecord>,
        may_spill: bool,
    ) -> Result<Children> {
        let (mut children, may_spill) =
            (Children::default(), may_spill && self.other_nodes.get().is_some());
        for record in records {
            match self.registrar.admit(owner, record.details.size, children.here.len() + 1) {
                Err(Error::HostFull(_) | Error::HostTooSmall(_)) if may_spill => {
                    children.elsewhere.push(record)
                }
                reservations => {
                    let volumes = VolumeClaims::for_copies(owner, &record.details.volumes);
                    children.here.push((record, reservations?, volumes?));
                }
            }
        }
        Ok(children)
    }

    async fn fork_or_clean_up(
        self: Arc<Self>,
        turn: Turn<V>,
        children: Children,
        slot: ReplySlot,
    ) -> Result<Vec<Sandbox>> {
        let records = children.here.iter().map(|(record, ..)| record).chain(&children.elsewhere);
        let ids: Vec<_> = records.map(|record| record.id).collect();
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
        Children { here, elsewhere }: Children,
        ids: &[SandboxId],
        slot: &ReplySlot,
    ) -> Result<Vec<Sandbox>> {
        let parent = turn.entry.clone();
        // A delete of the parent deletes its secrets. It also fails the snapshot, so if that
        // succeeds, the copies were complete.
        self.vms.copy_secrets(&parent.record(), ids).await?;
        let (snapshot, _) = self.checkpoints.snapshot(&turn).await?;
        drop(turn);
        let Some(other_nodes) = self.other_nodes.get().filter(|_| !elsewhere.is_empty()) else {
            return self.start(&parent.owner, &snapshot, here, slot, &[]).await;
        };
        let others = other_nodes.start_children(&snapshot, elsewhere).await?;
        let outcome = self.start(&parent.owner, &snapshot, here, slot, &others).await;
        if outcome.is_err() {
            other_nodes.delete_children(&others).await;
        }
        outcome.map(|own| [own, others].concat())
    }

    async fn start(
        &self,
        owner: &Caller,
        snapshot: &Arc<V::Snapshot>,
        children: Vec<Child>,
        slot: &ReplySlot,
        others: &[Sandbox],
    ) -> Result<Vec<Sandbox>> {
        let (ids, mut started): (Vec<_>, _) =
            (children.iter().map(|it| it.0.id).collect(), Vec::new());
        if let Some((first, ..)) = children.first() {
            let kind = if children.len() > 1 { RestoreKind::Shared } else { RestoreKind::Single };
            let from =
                self.vms.inspect(snapshot, kind, &first.template, first.details.size).await?;
            let restores: Vec<_> = children.into_iter().map(|it| self.restore(&from, it)).collect();
            let restores = stream::iter(restores).buffer_unordered(self.capacity.max_restores);
            started = restores.try_collect().await?;
        }
        started.sort_by_key(|child: &PendingSandbox<V>| {
            ids.iter().position(|id| *id == child.record.id)
        });
        self.registrar.commit_to_journal(&mut started, slot, others).await?;
        Ok(started.into_iter().map(|it| self.registrar.publish(owner, it)).collect())
    }

    async fn restore(&self, from: &V::Restorable, child: Child) -> Result<PendingSandbox<V>> {
        let (record, reservations, volumes) = child;
        let vm = self.vms.restore(from, &record, None).await?;
        Ok(PendingSandbox { record, vm, reservations, volumes })
    }
}

//! Making, listing and deleting checkpoints.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kindling_model::{self as model, CreateCheckpoint, LifeEventKind as Kind, List};

use super::Phase;
use super::entry::{Entry, Turn};
use super::shelf::Checkpoint;
use crate::journal::{Change, Details, Record};
use crate::snapshot::Saved;
use crate::tenants::Share;
use crate::{Caller, Error, Result, Runtime, request};

impl Runtime {
    /// The sandbox stays in the state that it is in.
    pub async fn checkpoint(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        request: CreateCheckpoint,
    ) -> Result<model::Checkpoint> {
        let entry = self.entry(caller, id)?;
        let wish = request::checkpoint(request, &self.config().limits)?;
        let (_presence, turn) = (entry.activity.enter(), entry.turn().await?);
        let (tenant, most) = (entry.owner.tenant(), self.config().limits.checkpoints);
        if self.shelf.matching(|it| it.tenant == tenant && !it.rolling).len() >= most {
            return Err(Error::Limit(format!(
                "the tenant {tenant} has {most} checkpoints, which is limits.checkpoints"
            )));
        }
        let (share, this) = (disk_for_checkpoint(&entry)?, self.clone());
        self.operate(
            "checkpoint",
            async move { this.checkpoint_now(turn, share, Some(wish)).await },
        )
        .await
    }

    /// One sandbox's, which may be gone, or all. Oldest first.
    pub fn checkpoints(
        &self,
        caller: &Caller,
        sandbox: Option<&str>,
        cursor: Option<String>,
        limit: usize,
    ) -> List<model::Checkpoint> {
        let is_wanted = |it: &model::Checkpoint| {
            caller.sees(&it.tenant) && sandbox.is_none_or(|id| id == it.sandbox_id)
        };
        self.shelf.page(is_wanted, cursor, limit)
    }

    /// Oldest first.
    pub fn checkpoints_where(
        &self,
        caller: &Caller,
        wanted: impl Fn(&model::Checkpoint) -> bool,
    ) -> Vec<model::Checkpoint> {
        self.shelf.page(|it| caller.sees(&it.tenant) && wanted(it), None, usize::MAX).data
    }

    /// Sandboxes that started from it go on. Like a sandbox's delete, it works on a full disk.
    pub async fn delete_checkpoint(&self, caller: &Caller, id: &str) -> Result<()> {
        self.discard_checkpoint(&*self.shelf.find(caller, id)?);
        self.sync_journal().await.or(Ok(()))
    }

    /// With no `wish` it is a rolling one.
    pub(super) async fn checkpoint_now(
        &self,
        turn: Turn,
        share: Share,
        wish: Option<request::Wish>,
    ) -> Result<model::Checkpoint> {
        let (entry, record) = (turn.entry.clone(), turn.entry.record());
        let (saved, paused) = match entry.phase() {
            Phase::Suspended(saved) => (saved.copy().await?, Duration::ZERO),
            _ => self.snapshot_of(&turn).await?,
        };
        let created_at = crate::now();
        // Its requests need not wait for the disk.
        drop(turn);
        saved.sync().await?;

        let (rolling, wish) = (wish.is_none(), wish.unwrap_or_default());
        let about = model::Checkpoint {
            id: saved.id.clone(),
            sandbox_id: entry.id.clone(),
            tenant: record.sandbox.tenant,
            template: record.sandbox.template,
            metadata: wish.metadata,
            expires_at: wish.ttl.and_then(|ttl| created_at.checked_add(ttl).ok()),
            paused_us: paused.as_micros() as u64,
            rolling,
            created_at,
        };
        let details =
            Details { env: record.details.env, size: record.details.size, ..Details::default() };
        saved.set_journalled(true);
        let recorded = self
            .workshop
            .journal
            .record(Change::Checkpointed(about.clone().into(), details.clone()));
        let checkpoint =
            Checkpoint { about: about.clone(), details, saved, share: Some(share).into() };
        let outcome = async { recorded.await.and(self.sync_journal().await) }.await;

        // Either a delete of the sandbox finds a rolling one on the shelf, or this sees the delete.
        let _now = entry.now.lock();
        if let Err(error) =
            outcome.and_then(|()| if rolling { entry.check_exists() } else { Ok(()) })
        {
            self.unrecord(&checkpoint);
            return Err(error);
        }
        self.shelf.add(checkpoint.into());
        self.events.tell(&entry, Kind::Checkpointed, None, Some(about.id.clone()), None);
        Ok(about)
    }

    /// The sandbox's memory and disk as they are now, and how long its guest stood still for that.
    pub(super) async fn snapshot_of(&self, turn: &Turn) -> Result<(Arc<Saved>, Duration)> {
        let taken = match turn.entry.phase() {
            Phase::Running(live) => self.take_snapshot(&live, true).await,
            Phase::Paused(live) => self.take_snapshot(&live, false).await,
            Phase::Suspended(saved) => Ok((saved, Duration::ZERO)),
            Phase::Failed(reason, _) => Err(self.lost(&turn.entry, reason)),
        };
        turn.entry.check_exists().and(taken)
    }

    /// The one that loses least: its newest, or the one that it has since been rolled back to.
    pub(crate) fn last_checkpoint(&self, entry: &Entry) -> Option<Arc<Checkpoint>> {
        let (all, Record { sandbox, details }) = (self.shelf.of(&entry.id), entry.record());
        let newest = all.last()?;
        let origin = all.iter().find(|it| Some(&it.about.id) == sandbox.checkpoint.as_ref());
        let is_abandoned = Some(newest.about.created_at) < details.rewound_at;
        Some(origin.filter(|_| is_abandoned).unwrap_or(newest).clone())
    }

    pub(crate) fn discard_checkpoint(&self, checkpoint: &Checkpoint) {
        if self.shelf.remove(&checkpoint.about) {
            self.unrecord(checkpoint);
            self.events.tell_of_deleted(&checkpoint.about);
        }
    }

    fn unrecord(&self, Checkpoint { about, saved, share, .. }: &Checkpoint) {
        self.workshop.journal.note(Change::CheckpointDeleted { id: about.id.clone() });
        saved.set_journalled(false);
        share.lock().take();
    }

    pub(crate) fn expire_checkpoints(&self) {
        let now = Timestamp::now();
        for checkpoint in self.shelf.matching(|it| it.expires_at.is_some_and(|end| end <= now)) {
            self.discard_checkpoint(&checkpoint);
        }
    }
}

pub fn disk_for_checkpoint(entry: &Entry) -> Result<Share> {
    let size = entry.now.lock().record.details.size;
    entry.owner.take(size.saved())
}

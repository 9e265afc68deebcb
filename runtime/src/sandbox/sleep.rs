//! Pause, suspend, wake and rollback.

use std::sync::Arc;

use kindling_model::{LifeEventKind as Kind, Rollback, Sandbox, Usage};

use super::entry::{Entry, Turn};
use super::{Live, Phase, Presence};
use crate::snapshot::Saved;
use crate::{Caller, Error, Lease, Result, Runtime};

/// A request's way into a sandbox that runs.
pub struct Visit {
    pub live: Arc<Live>,
    pub presence: Presence,
}

impl Runtime {
    /// One that is suspended stays so.
    pub async fn pause(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<Sandbox> {
        let (turn, this) = (self.entry(caller, id)?.turn().await?, self.clone());
        self.operate("pause", async move { this.reply(&turn, this.pause_now(&turn).await) }).await
    }

    pub async fn suspend(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<Sandbox> {
        self.suspend_in(self.entry(caller, id)?.turn().await?).await
    }

    /// One that has failed goes back to its last checkpoint.
    pub async fn wake(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        disk_only: bool,
    ) -> Result<Sandbox> {
        let entry = self.entry(caller, id)?;
        let _presence = entry.activity.enter();
        self.reply(&self.wake_in(entry.turn().await?, disk_only).await?, Ok(()))
    }

    pub async fn roll_back(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        to: Rollback,
    ) -> Result<Sandbox> {
        let entry = self.entry(caller, id)?;
        let (_presence, turn, this) = (entry.activity.enter(), entry.turn().await?, self.clone());
        let checkpoint = self.shelf.find(caller, &to.checkpoint)?;
        if checkpoint.about.sandbox_id != id {
            return Err(Error::Conflict(format!(
                "{} is another sandbox's checkpoint; create a sandbox from it instead",
                to.checkpoint
            )));
        }
        self.operate("rollback", async move {
            let disk_only = to.disk_only == Some(true);
            let restart = this.restart(&turn, &checkpoint.saved, Kind::RolledBack, true, disk_only);
            this.reply(&turn, restart.await)
        })
        .await
    }

    /// Wakes the sandbox if it sleeps. A failed one is not taken back unasked.
    pub(crate) async fn visit(self: &Arc<Self>, entry: &Arc<Entry>) -> Result<Visit> {
        let presence = entry.activity.enter();
        let mut turn = entry.turn().await?;
        loop {
            match entry.phase() {
                Phase::Running(live) => return Ok(Visit { live, presence }),
                Phase::Failed(reason, _) => return Err(self.lost(entry, reason)),
                _ => turn = self.wake_in(turn, false).await?,
            }
        }
    }

    pub(super) fn suspend_in(
        self: &Arc<Self>,
        turn: Turn,
    ) -> impl Future<Output = Result<Sandbox>> + use<> {
        let this = self.clone();
        self.operate("suspend", async move { this.reply(&turn, this.suspend_now(&turn).await) })
    }

    /// Gives the turn back, so that nothing comes between a wake and the request that it is for.
    fn wake_in(
        self: &Arc<Self>,
        turn: Turn,
        disk_only: bool,
    ) -> impl Future<Output = Result<Turn>> + use<> {
        let this = self.clone();
        self.operate("wake", async move {
            let outcome = this.wake_now(&turn, disk_only).await;
            turn.entry.check_exists().and(outcome).map(|()| turn)
        })
    }

    async fn pause_now(&self, turn: &Turn) -> Result<()> {
        match turn.entry.phase() {
            Phase::Running(live) => {
                live.instance.set_paused(true).await?;
                let moved = self.transition(turn, Phase::Paused(live.clone()), Kind::Paused, None);
                run_on_after_error(&live, moved.await).await
            }
            Phase::Paused(_) | Phase::Suspended(_) => Ok(()),
            Phase::Failed(reason, _) => Err(self.lost(&turn.entry, reason)),
        }
    }

    async fn suspend_now(&self, turn: &Turn) -> Result<()> {
        let (live, was_running) = match turn.entry.phase() {
            Phase::Running(live) => (live, true),
            Phase::Paused(live) => (live, false),
            Phase::Suspended(_) => return Ok(()),
            Phase::Failed(reason, _) => return Err(self.lost(&turn.entry, reason)),
        };
        let suspend = async {
            let (saved, _) = self.take_snapshot(&live, false).await?;
            saved.sync().await?;
            let begin = |lease: &mut Option<Lease>| {
                lease.iter_mut().for_each(|lease| lease.rested_at = crate::now());
            };
            self.change_lease(&turn.entry, begin).await?;
            self.transition(turn, Phase::Suspended(saved), Kind::Suspended, None).await
        };
        match suspend.await {
            Ok(()) => {
                live.instance.gone.cancelled().await;
                Ok(())
            }
            failed if was_running => run_on_after_error(&live, failed).await,
            failed => failed,
        }
    }

    async fn wake_now(&self, turn: &Turn, disk_only: bool) -> Result<()> {
        match turn.entry.phase() {
            Phase::Running(_) => Ok(()),
            Phase::Paused(live) => {
                self.renew_lease(&turn.entry).await?;
                self.transition(turn, Phase::Running(live.clone()), Kind::Woken, None).await?;
                live.instance.set_paused(false).await?;
                live.catch_up().await
            }
            Phase::Suspended(saved) => {
                self.restart(turn, &saved, Kind::Woken, false, disk_only).await
            }
            Phase::Failed(reason, _) => {
                let last = self.last_checkpoint(&turn.entry).ok_or(Error::SandboxLost(reason))?;
                self.restart(turn, &last.saved, Kind::Woken, true, disk_only).await
            }
        }
    }

    /// Gives the sandbox a new VM. One that it has is kept, paused, until the new one has answered.
    async fn restart(
        &self,
        turn: &Turn,
        saved: &Arc<Saved>,
        kind: Kind,
        is_checkpoint: bool,
        disk_only: bool,
    ) -> Result<()> {
        self.check_open()?;
        let from = self.inspect(saved, disk_only).await?;
        self.note_failure(turn).await;
        let (entry, checkpoint) = (&turn.entry, is_checkpoint.then(|| saved.id.clone()));
        let (last, record) = (entry.phase(), entry.record());
        let Some(old) = last.live() else {
            let (size, has_share) = (record.details.size, entry.now.lock().share.is_some());
            let share = (!has_share).then(|| entry.owner.take(size.at_rest())).transpose()?;
            let memory = Usage { memory_mib: size.memory_mib.into(), ..Usage::default() };
            let ticket = self.admission.admit(entry.owner.take(memory)?, size.memory_mib)?;
            let live = entry.unless_deleted(self.revive(&from, &record, false)).await??;
            *live.ticket.lock() = Some(ticket);
            self.check_open()?;
            self.renew_lease(entry).await?;
            self.transition(turn, Phase::Running(live), kind, checkpoint).await?;
            let mut now = entry.now.lock();
            now.share = now.share.take().or(share);
            return Ok(());
        };
        let replace = async {
            old.instance.set_paused(true).await?;
            let old_berth = old.instance.berth()?;
            let live = entry.unless_deleted(self.revive(&from, &record, true)).await??;
            let berth = live.instance.berth()?;
            if matches!(last, Phase::Paused(_)) {
                self.renew_lease(entry).await?;
            }
            self.transition(turn, Phase::Running(live), kind, checkpoint).await?;
            *berth.memory.lock() = old_berth.memory.lock().take();
            Ok(())
        };
        match (&last, replace.await) {
            (Phase::Running(_), outcome) => run_on_after_error(old, outcome).await,
            (_, outcome) => outcome,
        }
    }

    /// An operation that a delete overtook is as one that came behind it.
    fn reply(&self, turn: &Turn, outcome: Result<()>) -> Result<Sandbox> {
        turn.entry.check_exists().and(outcome).map(|()| self.describe(&turn.entry))
    }

    pub(super) fn lost(&self, entry: &Entry, reason: String) -> Error {
        entry
            .check_exists()
            .err()
            .unwrap_or_else(|| Error::SandboxLost(self.explain_failure(entry, reason)))
    }
}

async fn run_on_after_error(live: &Arc<Live>, outcome: Result<()>) -> Result<()> {
    if outcome.is_err() && live.instance.set_paused(false).await.is_ok() {
        tokio::spawn(live.clone().catch_up());
    }
    outcome
}

//! The task beside each sandbox: it notes a failure, and acts on expiry, its lease, idleness and
//! the period of rolling checkpoints.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kindling_model::{LifeEventKind as Kind, State};
use tokio::sync::watch::Receiver;
use tokio::time::{Instant, timeout};

use super::Phase;
use super::entry::{Entry, Turn};
use crate::{Error, Runtime};

/// The wall clock decides expiry, and it may be set meanwhile, so it is read this often.
const CLOCK_CHECK: Duration = Duration::from_secs(60);

/// How soon a suspend that nobody asked for is tried again.
const RETRY: Duration = Duration::from_secs(60);

impl Runtime {
    pub(super) async fn watch_over(self: Arc<Self>, entry: Arc<Entry>) {
        let watch = async {
            tokio::join!(
                self.watch_vm(&entry),
                self.expire(&entry),
                self.end_lease(&entry),
                self.suspend_when_idle(&entry),
                self.checkpoint_in_time(&entry),
            )
        };
        tokio::select! {
            biased;
            () = entry.deleted.cancelled() => {}
            () = self.stopping.cancelled() => {}
            _ = watch => {}
        }
    }

    async fn watch_vm(self: &Arc<Self>, entry: &Arc<Entry>) {
        let mut changes = entry.changed.subscribe();
        loop {
            let failure = async {
                let Some(live) = entry.live() else { return pending().await };
                live.instance.life.ended().await;
                if live.instance.life.failure().is_none() {
                    pending().await
                }
            };
            tokio::select! {
                _ = changes.changed() => continue,
                () = failure => {}
            }
            let (Ok(turn), this) = (entry.turn().await, self.clone()) else { return };
            let _ = tokio::spawn(async move { this.note_failure(&turn).await }).await;
        }
    }

    /// Moves the sandbox to `Failed`, if its VM has.
    pub(super) async fn note_failure(&self, turn: &Turn) {
        let (entry, phase) = (&turn.entry, turn.entry.phase());
        if let (Phase::Failed(reason, _), Some(_)) = (&phase, entry.live()) {
            self.workshop.metrics.note_failure("sandbox");
            tracing::warn!(sandbox = entry.id, "failed: {reason}");
            let _ = self.transition(turn, phase, Kind::Failed, None).await;
        }
    }

    async fn expire(self: &Arc<Self>, entry: &Entry) {
        let mut changes = entry.changed.subscribe();
        loop {
            let expires_at = entry.now.lock().record.sandbox.expires_at;
            let left =
                expires_at.map(|end| Duration::try_from(end.duration_since(Timestamp::now())));
            let Ok(left) = left.transpose() else { return drop(self.remove(&entry.id)) };
            wait(&mut changes, left.map(|left| left.min(CLOCK_CHECK))).await;
        }
    }

    async fn end_lease(self: &Arc<Self>, entry: &Arc<Entry>) {
        let mut changes = entry.changed.subscribe();
        // Also whether the sandbox is to be suspended then.
        let left = || {
            let now = entry.now.lock();
            let (lease, phase) = (now.record.details.lease.as_ref()?, now.phase.current());
            // They would go with it, and they are kept for just such a failure.
            if phase.state() == State::Failed && !self.rolling(&entry.id).is_empty() {
                return None;
            }
            let left = lease.ends_at(phase.state())?.duration_since(Timestamp::now());
            Some((left.try_into().unwrap_or_default(), lease.suspends && phase.live().is_some()))
        };
        loop {
            let time: Option<Duration> = left().map(|(time, _)| time);
            if time != Some(Duration::ZERO) {
                wait(&mut changes, time.map(|time| time.min(CLOCK_CHECK))).await;
                continue;
            }
            // A suspend or a wake that is under way decides which limit holds.
            let Ok(turn) = entry.turn().await else { return };
            match left() {
                Some((Duration::ZERO, true)) => self.suspend_unasked(turn, &mut changes).await,
                Some((Duration::ZERO, false)) => return drop(self.remove(&entry.id)),
                _ => {}
            }
        }
    }

    async fn suspend_unasked(self: &Arc<Self>, turn: Turn, changes: &mut Receiver<()>) {
        let entry = turn.entry.clone();
        if let Err(error) = self.suspend_in(turn).await {
            self.warn(&entry, "cannot be suspended", &error);
            changes.mark_unchanged();
            wait(changes, Some(RETRY)).await;
        }
    }

    async fn suspend_when_idle(self: &Arc<Self>, entry: &Arc<Entry>) {
        let mut changes = entry.changed.subscribe();
        let left = || {
            let has_vm = entry.phase().live().is_some();
            let most = Duration::from_secs(entry.now.lock().record.sandbox.idle_timeout_s);
            (has_vm && !most.is_zero()).then(|| most.saturating_sub(entry.activity.idle_for()))
        };
        loop {
            if left() != Some(Duration::ZERO) {
                wait(&mut changes, left()).await;
                continue;
            }
            let Ok(turn) = entry.turn().await else { return };
            if left() == Some(Duration::ZERO) {
                self.suspend_unasked(turn, &mut changes).await;
            }
        }
    }

    async fn checkpoint_in_time(self: &Arc<Self>, entry: &Arc<Entry>) {
        let mut changes = entry.changed.subscribe();
        let period = || {
            let every_s = entry.now.lock().record.sandbox.checkpoint_every_s;
            every_s.filter(|_| entry.state() == State::Running).map(Duration::from_secs)
        };
        // Time that it has run since the last one. Neither naps nor restarts put the next one off.
        let born = entry.now.lock().record.sandbox.created_at;
        let last = self.shelf.of(&entry.id).pop().map_or(born, |it| it.about.created_at);
        let age = Timestamp::now().duration_since(last).try_into().ok();
        let mut ran: Duration = period().and(age).unwrap_or_default();
        loop {
            let Some(every) = period() else {
                wait(&mut changes, None).await;
                continue;
            };
            if ran < every {
                let began = Instant::now();
                wait(&mut changes, Some(every - ran)).await;
                ran += began.elapsed();
                continue;
            }
            let (Ok(turn), this) = (entry.turn().await, self.clone()) else { return };
            if period().is_some() {
                ran = Duration::ZERO;
                let roll = async move { this.roll_checkpoints(turn, every).await };
                if let Err(error) = self.operate("checkpoint", roll).await {
                    self.warn(entry, "has no new checkpoint", &error);
                }
            }
        }
    }

    fn warn(&self, entry: &Entry, what: &str, error: &Error) {
        tracing::warn!(sandbox = entry.id, "it {what}: {error}");
        self.events.tell(entry, Kind::Warning, None, None, Some(format!("it {what}: {error}")));
    }
}

/// Until the sandbox changes, or the time is up.
async fn wait(changes: &mut Receiver<()>, most: Option<Duration>) {
    match most {
        Some(most) => drop(timeout(most, changes.changed()).await),
        None => drop(changes.changed().await),
    }
}

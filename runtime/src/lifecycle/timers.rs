//! The task that each sandbox has. It records the VM's failure, and acts when the sandbox expires,
//! times out, is idle, or is due for a rolling checkpoint.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use jiff::Timestamp;
use kindling_model::State;
use tokio::sync::watch::Receiver;
use tokio::time::sleep;

use super::checkpoints::{Checkpoints, rolling};
use super::delete::Deleter;
use super::entry::{Entry, Turn, wait_for_change};
use super::operations::Operations;
use super::state_machine::StateMachine;
use super::states::{Requester, States};
use super::vms::{Problem, Vm, Vms};
use super::volume_saver::VolumeSaver;
use crate::clock::now;
use crate::config::Config;
use crate::events::Events;

/// Deadlines go by the wall clock. That can be set at any time, so it is read this often.
const CLOCK_CHECK: Duration = Duration::from_secs(60);

/// How soon a timer tries again after a suspend has failed.
const RETRY: Duration = Duration::from_secs(60);

/// How often a timeout that is due checks whether the store has room again.
const ROOM_CHECK: Duration = Duration::from_secs(1);

const SYNC_DELAY: Duration = Duration::from_secs(1);

pub struct Timers<V: Vms> {
    pub(super) states: Arc<States<V>>,
    pub(super) deleter: Arc<Deleter<V>>,
    pub(super) checkpoints: Arc<Checkpoints<V>>,
    pub(super) machine: Arc<StateMachine<V>>,
    pub(super) volumes: Arc<VolumeSaver<V>>,
    /// Set when the journal has a record that is due to be synced.
    pub(super) needs_sync: AtomicBool,
    pub(super) events: Arc<Events>,
    pub(super) config: Arc<Config>,
    pub(super) operations: Arc<Operations>,
}

impl<V: Vms> Timers<V> {
    /// Returns when the sandbox is deleted or the daemon stops.
    pub async fn run(self: Arc<Self>, entry: Arc<Entry<V>>) {
        let all = async {
            tokio::join!(
                self.watch_vm(&entry),
                self.make_durable(&entry),
                self.expire(&entry),
                self.time_out(&entry),
                self.suspend_when_idle(&entry),
                rolling::run_timer(&self.checkpoints, &entry),
            )
        };
        tokio::select! {
            biased;
            () = entry.deleted.cancelled() => {}
            () = self.operations.stopping.cancelled() => {}
            _ = all => {}
        }
    }

    async fn watch_vm(&self, entry: &Arc<Entry<V>>) {
        let mut changes = entry.changed.subscribe();
        loop {
            let problem = async {
                let Some(vm) = entry.vm() else { return pending().await };
                vm.next_problem().await
            };
            let problem = tokio::select! {
                biased;
                _ = changes.changed() => continue,
                problem = problem => problem,
            };
            if let Problem::WaitsForRoom(error) = problem {
                self.events.publish(entry.warning(error.to_string()));
                continue;
            }
            let (Ok(turn), machine) = (entry.turn_even_if_store_full().await, self.machine.clone())
            else {
                return;
            };
            // A transition must not be cancelled, as this task is by a delete.
            let _ = self
                .operations
                .spawn(async move {
                    machine.record_failure(&turn).await;
                    Ok(())
                })
                .await;
            if entry.writes_volumes() {
                // Whoever next needs the volumes tries again.
                let _ = self.volumes.save_latest(entry.id).await;
            }
        }
    }

    /// Syncs what a create or a wake has left unsynced, once the first command has had its chance.
    /// A sandbox that lives no longer than that costs no sync.
    async fn make_durable(&self, entry: &Arc<Entry<V>>) {
        let mut changes = entry.changed.subscribe();
        sleep(self.config.after_first_command(SYNC_DELAY)).await;
        if entry.current.lock().record.details.is_kept() {
            entry.note_restorable();
            self.needs_sync.store(true, Relaxed);
        }
        loop {
            if entry.vm().is_none() || entry.disk().is_none() {
                wait_for_change(&mut changes, None).await;
                continue;
            }
            sleep(self.config.after_first_command(SYNC_DELAY)).await;
            let (Ok(turn), machine) = (entry.turn_even_if_store_full().await, self.machine.clone())
            else {
                return;
            };
            if self
                .operations
                .spawn(async move { machine.release_old_disk(&turn).await })
                .await
                .is_err()
            {
                sleep(RETRY).await;
            }
        }
    }

    async fn expire(&self, entry: &Entry<V>) {
        let mut changes = entry.changed.subscribe();
        loop {
            let left = entry.current.lock().record.settings.expires_at.map(time_until);
            if left == Some(Duration::ZERO) {
                let _ = entry.delete_reason.set("its ttl_s is over");
                return self.deleter.remove_or_retry(entry.id);
            }
            wait_for_change(&mut changes, left.map(|left| left.min(CLOCK_CHECK))).await;
        }
    }

    async fn time_out(&self, entry: &Arc<Entry<V>>) {
        let mut changes = entry.changed.subscribe();
        loop {
            let left = self.time_to_timeout(entry).map(|(left, _)| left);
            if left != Some(Duration::ZERO) {
                wait_for_change(&mut changes, left.map(|left| left.min(CLOCK_CHECK))).await;
                continue;
            }
            // A suspend or a wake that is under way changes which deadline applies.
            match (entry.turn().await, self.time_to_timeout(entry)) {
                // A full store does not delay the delete, which may be what frees room.
                (_, Some((Duration::ZERO, false))) => {
                    let _ = entry.delete_reason.set("its timeout is over");
                    return self.deleter.remove_or_retry(entry.id);
                }
                (Ok(turn), Some((Duration::ZERO, true))) => {
                    let drops_memory =
                        entry.record().details.run_timeout.is_some_and(|it| it.drops_memory);
                    let requester = if drops_memory {
                        Requester::ClientWithoutMemory
                    } else {
                        Requester::Client
                    };
                    self.suspend(turn, requester, &mut changes).await
                }
                (Ok(_), _) => {}
                (Err(_), _) => wait_for_change(&mut changes, Some(ROOM_CHECK)).await,
            }
        }
    }

    /// Also returns whether the sandbox is then to be suspended, and not deleted.
    fn time_to_timeout(&self, entry: &Entry<V>) -> Option<(Duration, bool)> {
        let current = entry.current.lock();
        let (timeout, phase) =
            (current.record.details.run_timeout.as_ref()?, current.phase.current());
        // A delete would take its rolling checkpoints, which are kept for just such a failure.
        if phase.state() == State::Failed && !self.checkpoints.index.rolling_of(entry.id).is_empty()
        {
            return None;
        }
        Some((time_until(timeout.due_at(phase.state())?), timeout.suspends && phase.vm().is_some()))
    }

    async fn suspend_when_idle(&self, entry: &Arc<Entry<V>>) {
        let mut changes = entry.changed.subscribe();
        let left = || {
            let has_vm = entry.phase().vm().is_some();
            let most = Duration::from_secs(entry.current.lock().record.settings.idle_timeout_s);
            (has_vm && !most.is_zero()).then(|| most.saturating_sub(entry.activity.idle_for()))
        };
        loop {
            if left() != Some(Duration::ZERO) {
                wait_for_change(&mut changes, left()).await;
                continue;
            }
            let Ok(turn) = entry.turn_even_if_store_full().await else { return };
            if left() == Some(Duration::ZERO) {
                self.suspend(turn, Requester::Host, &mut changes).await;
            }
        }
    }

    async fn suspend(&self, turn: Turn<V>, requester: Requester, changes: &mut Receiver<()>) {
        let entry = turn.entry.clone();
        if let Err(error) = self.states.suspend_in(turn, requester).await {
            self.events.publish(entry.warning(format!("it cannot be suspended: {error}")));
            changes.mark_unchanged();
            wait_for_change(changes, Some(RETRY)).await;
        }
    }
}

fn time_until(deadline: Timestamp) -> Duration {
    deadline.duration_since(now()).try_into().unwrap_or_default()
}

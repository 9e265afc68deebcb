//! What the simulation's client has been promised, and the checks that those promises hold.

use std::collections::{BTreeMap, BTreeSet};

use kindling_model::{SandboxId, SnapshotId, State};

use super::daemon::Daemon;

#[derive(Default)]
pub struct Expectations {
    pub sandboxes: BTreeMap<SandboxId, Expected>,
    /// Those whose create was acknowledged, and whose delete was never asked for.
    pub checkpoints: BTreeMap<SnapshotId, SandboxId>,
    pub deleted_checkpoints: BTreeSet<SnapshotId>,
    /// The sandbox that each idempotency key has been answered with.
    pub keys: BTreeMap<u8, SandboxId>,
}

#[derive(Clone, Default)]
pub struct Expected {
    /// A delete was asked for, or it has a timer that deletes it.
    pub may_vanish: bool,
    pub is_deleted: bool,
    /// Something about it was acknowledged that must survive a power cut.
    pub is_durable: bool,
    /// Its VM was killed at some time.
    pub may_have_failed: bool,
    pub has_secret: bool,
    /// The last write to its guest, if there has been one.
    pub data: Option<u64>,
    /// Since that write it may have gone back to a snapshot.
    pub may_have_gone_back: bool,
    pub rollbacks_under_way: u32,
    /// How many requests that may wake it have started, and how many have ended.
    pub wakes: (u32, u32),
    /// Its suspend was acknowledged, and nothing has woken it since.
    pub is_suspended: bool,
    /// The number in its last acknowledged policy. Later policies have higher numbers.
    pub policy: u32,
}

impl Expectations {
    pub fn of(&mut self, id: SandboxId) -> &mut Expected {
        self.sandboxes.get_mut(&id).expect("the client knows only acknowledged sandboxes")
    }

    pub fn note_daemon_death(&mut self) {
        for expected in self.sandboxes.values_mut() {
            expected.may_have_gone_back |= std::mem::take(&mut expected.rollbacks_under_way) > 0;
            expected.wakes = (0, 0);
        }
    }

    pub fn note_power_cut(&mut self) {
        self.keys.clear();
        for expected in self.sandboxes.values_mut() {
            expected.may_vanish |= !expected.is_durable;
            if !expected.is_suspended {
                (expected.may_have_failed, expected.may_have_gone_back) = (true, true);
            }
        }
    }

    pub fn check_nothing_lost(&self, daemon: &Daemon) {
        for (id, expected) in &self.sandboxes {
            let Ok(entry) = daemon.directory.find(&daemon.caller, *id) else {
                assert!(expected.may_vanish, "{id} is lost");
                continue;
            };
            let (state, record) = (entry.state(), entry.record());
            if expected.is_deleted {
                let can_wake =
                    state != State::Failed || daemon.checkpoints.recovery_point(&entry).is_some();
                assert!(expected.may_have_failed && !can_wake, "{id} is back after its delete");
            }
            let policy =
                record.settings.network.allow.first().map_or(0, |rule| policy_number(rule));
            assert!(policy >= expected.policy, "{id} has an older policy again");
            if expected.may_vanish {
                continue;
            }
            assert!(state != State::Failed || expected.may_have_failed, "{id} has failed");
            assert!(state == State::Suspended || !expected.is_suspended, "{id} is not suspended");
            let world = daemon.world.state();
            assert!(world.secrets.contains(id) || !expected.has_secret, "{id} has lost its secret");
            if let Some(snapshot) = record.status.state.snapshot() {
                let found = world.snapshots.get(&snapshot).filter(|it| it.is_synced);
                expected.check_data(found.expect("a suspended sandbox's snapshot is lost").data);
            }
        }
        let (index, world) = (&daemon.checkpoints.index, daemon.world.state());
        assert!(self.checkpoints.keys().all(|id| index.get(*id).is_some()), "a checkpoint is lost");
        assert!(self.deleted_checkpoints.iter().all(|id| index.get(*id).is_none()), "one is back");
        for checkpoint in index.all() {
            let found = world.snapshots.get(&checkpoint.record.id);
            assert!(found.is_some_and(|it| it.is_synced), "a checkpoint's snapshot is lost");
        }
    }
}

impl Expected {
    pub fn check_data(&self, found: u64) {
        let is_last = self.data.is_none_or(|data| data == found);
        assert!(
            is_last || self.may_have_gone_back || self.rollbacks_under_way > 0,
            "a write is lost"
        );
    }
}

pub fn policy_rule(number: u32) -> String {
    format!("n{number}.test")
}

fn policy_number(rule: &str) -> u32 {
    rule.trim_start_matches('n').trim_end_matches(".test").parse().unwrap()
}

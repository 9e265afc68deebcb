//! Random, overlapping operations, with failed steps, failed commits, killed VMs, killed daemons and
//! power cuts. After each run, nothing acknowledged may be lost and nothing may have leaked.
//!
//! `KINDLING_TEST_SEED=N` repeats one run, and `scripts/plant-bugs` checks that this finds bugs.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use kindling_model::{Fork, Network, Rollback, SandboxId, SandboxSpec, UpdateSandbox};
use tokio::time::{sleep, timeout};

use super::daemon::{self, Daemon};
use super::expectations::{Expectations, Expected, policy_rule};
use super::world::World;
use crate::error::Result;
use crate::journal::RunTimeout;
use crate::replies::IdempotencyKey;
use crate::request::Lifetime;

const RUNS: u64 = 3000;

struct Client {
    daemon: Arc<Daemon>,
    expectations: Rc<RefCell<Expectations>>,
    /// Gives each write and each policy a number above all earlier ones.
    counter: Rc<Cell<u32>>,
}

#[test]
fn nothing_acknowledged_is_lost_and_nothing_leaks() {
    let only = std::env::var("KINDLING_TEST_SEED").ok().map(|seed| seed.parse().unwrap());
    let mut acknowledged = 0;
    for seed in only.map_or(0..RUNS, |seed| seed..seed + 1) {
        let outcome = std::panic::catch_unwind(|| simulate(seed));
        acknowledged +=
            outcome.unwrap_or_else(|_| panic!("KINDLING_TEST_SEED={seed} repeats this"));
    }
    assert!(only.is_some() || acknowledged > 10 * RUNS, "only {acknowledged} operations succeeded");
}

/// Returns how many operations were acknowledged.
fn simulate(seed: u64) -> u64 {
    fastrand::seed(seed);
    let (mut world, mut acknowledged) = (World::default(), 0);
    let (expectations, counter) =
        (Rc::<RefCell<Expectations>>::default(), Rc::<Cell<u32>>::default());
    let client = |daemon: &Arc<Daemon>| Client {
        daemon: daemon.clone(),
        expectations: expectations.clone(),
        counter: counter.clone(),
    };
    for _ in 0..fastrand::u8(1..5) {
        let rate = || [0.0, 0.0, 0.05, 0.2][fastrand::usize(..4)];
        world.state().vm_fault_rate = rate();
        world.state().journal_fault_rate = rate();
        acknowledged += daemon::run(&mut world, async |daemon| {
            expectations.borrow().check_nothing_lost(daemon);
            client(daemon).send_requests().await
        });
        expectations.borrow_mut().note_daemon_death();
        if fastrand::u8(..3) == 0 {
            world.cut_power();
            expectations.borrow_mut().note_power_cut();
        }
    }
    daemon::run(&mut world, async |daemon| {
        expectations.borrow().check_nothing_lost(daemon);
        client(daemon).delete_everything().await;
    });
    acknowledged
}

impl Client {
    /// It returns with requests still under way, or else lets them finish and checks the outcome.
    async fn send_requests(&self) -> u64 {
        let (mut under_way, mut acknowledged) = (FuturesUnordered::new(), 0);
        for _ in 0..fastrand::u8(5..30) {
            under_way.push(self.send_one());
            let gap = if fastrand::u8(..40) == 0 { 70_000 } else { fastrand::u64(..25) };
            let serve = async {
                while let Some(outcome) = under_way.next().await {
                    acknowledged += u64::from(outcome.is_ok());
                }
                std::future::pending::<()>().await
            };
            let _ = timeout(Duration::from_millis(gap), serve).await;
        }
        if fastrand::bool() {
            let finish = timeout(Duration::from_secs(60), under_way.count());
            finish.await.expect("a request never ends");
            self.end_faults();
            self.daemon.check_nothing_leaked().await;
            self.expectations.borrow().check_nothing_lost(&self.daemon);
        }
        acknowledged
    }

    fn end_faults(&self) {
        let mut world = self.daemon.world.state();
        (world.vm_fault_rate, world.journal_fault_rate) = (0.0, 0.0);
    }

    async fn delete_everything(&self) {
        let daemon = &self.daemon;
        self.end_faults();
        for id in daemon.sandboxes.ids() {
            let _ = daemon.delete(id).await;
        }
        for checkpoint in daemon.checkpoints.index.all().into_iter().map(|it| it.record.id) {
            let _ = daemon.checkpoints.delete(&daemon.caller, checkpoint).await;
        }
        daemon.check_nothing_leaked().await;
        let world = daemon.world.state();
        assert!(world.vms.is_empty() && world.snapshots.is_empty() && world.secrets.is_empty());
        assert!(world.committed.checkpoints.is_empty(), "{:?}", world.committed.checkpoints);
    }

    async fn send_one(&self) -> Result<()> {
        let Daemon { caller, .. } = &*self.daemon;
        let (daemon, states) = (&self.daemon, &self.daemon.states);
        let existing = |id: &SandboxId| daemon.directory.contains(*id);
        let known: Vec<_> =
            self.expectations.borrow().sandboxes.keys().copied().filter(existing).collect();
        let Some(id) = fastrand::choice(known) else { return self.create().await };
        match fastrand::u8(..34) {
            0..3 => self.create().await,
            3..8 => self.waking(id, self.write(id)).await,
            8..10 => states.pause(caller, id).await.map(drop),
            10..14 => self.suspend(id).await,
            14..16 => self.waking(id, states.wake(caller, id, false)).await.map(drop),
            16..19 => self.checkpoint(id).await,
            19..22 => self.waking(id, self.roll_back(id)).await,
            22..24 => self.fork(id).await,
            24..26 => self.set_network(id).await,
            26..28 => self.delete(id).await,
            28 => self.delete_checkpoint().await,
            29 => {
                let metadata = Some(Some([("a".into(), "b".into())].into()));
                let request = UpdateSandbox { metadata, ..UpdateSandbox::default() };
                daemon.sandboxes.update(caller, id, request).await.map(drop)
            }
            // Left to chance, a delete would rarely fall in the few milliseconds that matter.
            30 | 31 => {
                let delete = async {
                    sleep(Duration::from_millis(fastrand::u64(..30))).await;
                    self.delete(id).await
                };
                let (forked, deleted) = tokio::join!(biased; self.fork(id), delete);
                forked.or(deleted)
            }
            32 => {
                daemon.drainer.drain().await;
                daemon.drainer.undo();
                Ok(())
            }
            _ => {
                daemon.vm(id).inspect(|vm| vm.crash());
                self.expect(id, |it| (it.may_have_failed, it.may_have_gone_back) = (true, true));
                Ok(())
            }
        }
    }

    fn expect<T>(&self, id: SandboxId, edit: impl FnOnce(&mut Expected) -> T) -> T {
        edit(self.expectations.borrow_mut().of(id))
    }

    fn next_number(&self) -> u32 {
        self.counter.set(self.counter.get() + 1);
        self.counter.get()
    }

    async fn waking<T>(&self, id: SandboxId, request: impl Future<Output = T>) -> T {
        self.expect(id, |it| (it.is_suspended, it.wakes.0) = (false, it.wakes.0 + 1));
        let outcome = request.await;
        self.expect(id, |it| it.wakes.1 += 1);
        outcome
    }

    async fn create(&self) -> Result<()> {
        let (daemon, mut spec) = (&self.daemon, SandboxSpec::default());
        let (mut lifetime, mut key, mut expected) =
            (Lifetime::Persistent, None, Expected::default());
        let limited = |suspends| {
            Lifetime::WithTimeout(RunTimeout { seconds: 30, suspends, ..RunTimeout::default() })
        };
        match fastrand::u8(..12) {
            0 => (spec.ttl_s, expected.may_vanish) = (Some(30), true),
            1 => (lifetime, expected.may_vanish) = (limited(fastrand::bool()), true),
            2 => spec.idle_timeout_s = Some(30),
            3 | 4 => spec.checkpoint_every_s = Some(60),
            5 | 6 => key = Some(fastrand::u8(..2)),
            7 => {
                let checkpoints = &self.expectations.borrow().checkpoints;
                spec.checkpoint = fastrand::choice(checkpoints.keys()).map(ToString::to_string);
            }
            8 => {
                // The client disconnects.
                let wait = Duration::from_millis(fastrand::u64(..8));
                return timeout(wait, daemon.create(spec, lifetime))
                    .await
                    .map_or(Ok(()), |it| it.map(drop));
            }
            _ => {}
        }
        let sent = key.map(|key| IdempotencyKey::new(&[key], &spec));
        let id: SandboxId =
            daemon.creator.create(&daemon.caller, spec, lifetime, sent).await?.0.id.parse()?;
        let mut expectations = self.expectations.borrow_mut();
        if let Some(key) = key {
            assert_eq!(
                *expectations.keys.entry(key).or_insert(id),
                id,
                "a retry made a second one"
            );
            // The first request may have been cut off by a crash, and the sandbox have failed since.
            expected.may_have_failed = true;
            expected.may_vanish = true;
        } else if fastrand::bool() {
            expected.has_secret = daemon.world.state().secrets.insert(id);
        }
        expectations.sandboxes.entry(id).or_insert(expected);
        Ok(())
    }

    async fn write(&self, id: SandboxId) -> Result<()> {
        let entry = self.daemon.directory.find(&self.daemon.caller, id)?;
        let access = self.daemon.states.access(&entry).await?;
        let data = self.next_number().into();
        // An operation that got the turn first has paused the guest, which then runs no command.
        let old =
            access.vm.with(|vm| (!vm.is_paused).then(|| std::mem::replace(&mut vm.data, data)))?;
        if let Some(old) = old {
            self.expect(id, |it| {
                it.check_data(old);
                (it.data, it.may_have_gone_back) = (Some(data), false);
            });
        }
        Ok(())
    }

    async fn suspend(&self, id: SandboxId) -> Result<()> {
        let wakes = self.expect(id, |it| it.wakes);
        self.daemon.states.suspend(&self.daemon.caller, id).await?;
        self.expect(id, |it| {
            it.is_durable = true;
            it.is_suspended |= wakes.0 == wakes.1 && it.wakes == wakes;
        });
        Ok(())
    }

    async fn checkpoint(&self, id: SandboxId) -> Result<()> {
        let made = self
            .daemon
            .checkpoints
            .create(&self.daemon.caller, id, Default::default(), None)
            .await?;
        self.expect(id, |it| it.is_durable = true);
        self.expectations.borrow_mut().checkpoints.insert(made.id.parse()?, id);
        Ok(())
    }

    async fn roll_back(&self, id: SandboxId) -> Result<()> {
        let own = self.daemon.checkpoints.index.of(id);
        let Some(checkpoint) = fastrand::choice(own).map(|it| it.record.id.to_string()) else {
            return self.checkpoint(id).await;
        };
        self.expect(id, |it| it.rollbacks_under_way += 1);
        let request = Rollback { checkpoint, disk_only: None };
        let outcome = self.daemon.states.roll_back(&self.daemon.caller, id, request).await;
        self.expect(id, |it| {
            it.rollbacks_under_way -= 1;
            it.may_have_gone_back |= outcome.is_ok() || it.may_vanish;
        });
        outcome.map(drop)
    }

    async fn fork(&self, id: SandboxId) -> Result<()> {
        let Expected { has_secret, policy, .. } = self.expect(id, |it| it.clone());
        let request = Fork { count: Some(fastrand::usize(1..3)), metadata: None };
        for child in self.daemon.forker.fork(&self.daemon.caller, id, request, None, None).await? {
            let child = child.id.parse()?;
            let has_it = self.daemon.world.state().secrets.contains(&child);
            assert_eq!(has_it, has_secret, "a child lacks its parent's secret");
            let may_vanish = self.expect(id, |it| it.may_vanish);
            let expected = Expected { has_secret, policy, may_vanish, ..Expected::default() };
            self.expectations.borrow_mut().sandboxes.insert(child, expected);
        }
        Ok(())
    }

    async fn set_network(&self, id: SandboxId) -> Result<()> {
        let number = self.next_number();
        let network = Network { allow: vec![policy_rule(number)], ..Network::default() };
        self.daemon.sandboxes.set_network(&self.daemon.caller, id, network).await?;
        self.expect(id, |it| (it.policy, it.is_durable) = (it.policy.max(number), true));
        Ok(())
    }

    async fn delete(&self, id: SandboxId) -> Result<()> {
        self.expect(id, |it| it.may_vanish = true);
        // One that cannot be recorded still ends the VM, and the next daemon finds a failed sandbox.
        let note_failure = |_: &_| self.expect(id, |it| it.may_have_gone_back = true);
        self.daemon.delete(id).await.inspect_err(note_failure)?;
        self.expect(id, |it| it.is_deleted = true);
        assert!(self.daemon.world.state().committed.sandboxes.iter().all(|it| it.id != id));
        Ok(())
    }

    async fn delete_checkpoint(&self) -> Result<()> {
        let chosen = fastrand::choice(self.expectations.borrow().checkpoints.keys()).copied();
        let Some(id) = chosen else { return self.create().await };
        self.expectations.borrow_mut().checkpoints.remove(&id);
        self.daemon.checkpoints.delete(&self.daemon.caller, id).await?;
        self.expectations.borrow_mut().deleted_checkpoints.insert(id);
        Ok(())
    }
}

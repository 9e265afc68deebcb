//! Single operations and timers, each at the moment that matters.

use std::time::Duration;

use kindling_model::{Fork, LifeEventKind, Network, SandboxId, SandboxSpec, State};
use tokio::time::{sleep, timeout};

use super::daemon::{Daemon, run};
use super::fake_vms::SIZE;
use super::world::World;
use crate::error::Error;
use crate::events::Notice;
use crate::journal::RunTimeout;
use crate::replies::IdempotencyKey;
use crate::request::Lifetime;

async fn create(daemon: &Daemon) -> SandboxId {
    daemon.create(SandboxSpec::default(), Lifetime::Persistent).await.unwrap()
}

async fn create_with_timeout(daemon: &Daemon, suspends: bool) -> SandboxId {
    let timeout = RunTimeout { seconds: 15, suspends, ..RunTimeout::default() };
    daemon.create(SandboxSpec::default(), Lifetime::WithTimeout(timeout)).await.unwrap()
}

async fn wait_s(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

#[test]
fn a_create_that_is_cancelled_at_any_point_leaves_nothing() {
    run(&mut World::default(), async |daemon| {
        for ms in (0..12).cycle().take(100) {
            if let Ok(id) = timeout(Duration::from_millis(ms), create(daemon)).await {
                daemon.delete(id).await.unwrap();
            }
            wait_s(1).await;
        }
        daemon.check_nothing_leaked().await;
        assert_eq!(
            (daemon.directory.count(), daemon.world.state().committed.sandboxes.len()),
            (0, 0)
        );
    });
}

#[test]
fn an_idle_sandbox_is_suspended_and_an_expired_one_deleted() {
    run(&mut World::default(), async |daemon| {
        let spec = SandboxSpec { ttl_s: Some(7 * 3600), ..SandboxSpec::default() };
        let id = daemon.create(spec, Lifetime::Persistent).await.unwrap();
        for (seconds, state) in
            [(6 * 3600 - 1, Some(State::Running)), (2, Some(State::Suspended)), (3600, None)]
        {
            wait_s(seconds).await;
            assert_eq!(daemon.state(id), state);
        }
        daemon.check_nothing_leaked().await;
    });
}

#[test]
fn a_timeout_stops_for_a_clients_suspend_and_not_for_a_drain() {
    let mut world = World::default();
    let ids = run(&mut world, async |daemon| {
        let mut ids = Vec::new();
        for suspends in [false, false, false, false, true] {
            ids.push(create_with_timeout(daemon, suspends).await);
        }
        daemon.states.suspend(&daemon.caller, ids[0]).await.unwrap();
        assert_eq!(daemon.drainer.drain().await.suspended, 4);
        daemon.states.suspend(&daemon.caller, ids[1]).await.unwrap();
        ids
    });
    run(&mut world, async |daemon| {
        // The wake must not start the timeout over.
        daemon.states.wake(&daemon.caller, ids[2], false).await.unwrap();
        wait_s(15).await;
        let (kept, states) = (Some(State::Suspended), ids.iter().map(|id| daemon.state(*id)));
        assert_eq!(states.collect::<Vec<_>>(), [kept, kept, None, None, kept]);
        daemon.states.wake(&daemon.caller, ids[4], false).await.unwrap();
        wait_s(299).await;
        assert_eq!(daemon.state(ids[4]), Some(State::Running));
    });
}

#[test]
fn a_suspended_sandboxs_memory_counts_as_disk() {
    run(&mut World::default(), async |daemon| {
        let (id, disk) = (create(daemon).await, || daemon.caller.describe().usage.disk_mib as u32);
        daemon.states.suspend(&daemon.caller, id).await.unwrap();
        assert_eq!(disk(), SIZE.disk_mib + SIZE.memory_mib);
        daemon.states.wake(&daemon.caller, id, false).await.unwrap();
        assert_eq!(disk(), SIZE.disk_mib);
    });
}

#[test]
fn a_fork_whose_parent_is_deleted_gives_all_children_its_secrets_or_fails() {
    run(&mut World::default(), async |daemon| {
        let mut outcomes = [0; 2];
        for ms in 0..80 {
            let id = create(daemon).await;
            daemon.world.state().secrets.insert(id);
            let request = Fork { count: Some(3), metadata: None };
            let delete = async {
                sleep(Duration::from_millis(ms)).await;
                daemon.delete(id).await.unwrap();
            };
            let (forked, ()) =
                tokio::join!(daemon.forker.fork(&daemon.caller, id, request, None, None), delete);
            outcomes[usize::from(forked.is_ok())] += 1;
            for child in forked.unwrap_or_default() {
                assert!(daemon.world.state().secrets.contains(&child.id.parse().unwrap()));
                daemon.delete(child.id.parse().unwrap()).await.unwrap();
            }
        }
        assert!(outcomes.iter().all(|count| *count > 10), "{outcomes:?}");
        daemon.check_nothing_leaked().await;
    });
}

#[test]
fn an_acknowledged_policy_is_synced() {
    run(&mut World::default(), async |daemon| {
        let (id, network) =
            (create(daemon).await, Network { deny: vec!["*".into()], ..Network::default() });
        daemon.sandboxes.set_network(&daemon.caller, id, network.clone()).await.unwrap();
        assert_eq!(daemon.world.state().synced.sandboxes[0].settings.network, network.into());
    });
}

#[test]
fn a_delete_that_cannot_be_committed_says_so_frees_the_vm_and_is_retried() {
    run(&mut World::default(), async |daemon| {
        let id = create(daemon).await;
        daemon.world.state().journal_fault_rate = 1.0;
        assert!(matches!(daemon.delete(id).await, Err(Error::StoreFull(_))));
        assert_eq!((daemon.state(id), daemon.world.state().vms.len()), (Some(State::Failed), 0));
        daemon.world.state().journal_fault_rate = 0.0;
        wait_s(2).await;
        assert_eq!((daemon.state(id), daemon.world.state().committed.sandboxes.len()), (None, 0));
    });
}

#[test]
fn a_sandbox_is_found_for_as_long_as_its_delete_is_not_recorded() {
    run(&mut World::default(), async |daemon| {
        let id = create(daemon).await;
        daemon.world.state().journal_fault_rate = 1.0;
        assert!(daemon.delete(id).await.is_err());
        for _ in 0..3000 {
            sleep(Duration::from_millis(1)).await;
            assert_eq!(daemon.state(id), Some(State::Failed));
        }
    });
}

#[test]
fn a_checkpoint_is_freed_even_if_its_delete_cannot_be_committed() {
    run(&mut World::default(), async |daemon| {
        let (checkpoints, caller) = (&daemon.checkpoints, &daemon.caller);
        let made = checkpoints.create(caller, create(daemon).await, Default::default(), None).await;
        let id = made.unwrap().id.parse().unwrap();
        daemon.world.state().journal_fault_rate = 1.0;
        for _ in 0..2 {
            assert!(matches!(checkpoints.delete(caller, id).await, Err(Error::StoreFull(_))));
            wait_s(1).await;
            assert!(daemon.world.state().snapshots.is_empty());
        }
        daemon.world.state().journal_fault_rate = 0.0;
        wait_s(2).await;
        assert!(daemon.world.state().committed.checkpoints.is_empty());
    });
}

#[test]
fn a_full_store_delays_no_error_and_no_timeout() {
    run(&mut World::default(), async |daemon| {
        let id = create_with_timeout(daemon, false).await;
        let _stuck = daemon.directory.get(id).unwrap().turn().await.unwrap();
        daemon.world.state().is_full = true;
        assert!(matches!(
            daemon.states.suspend(&daemon.caller, id).await,
            Err(Error::StoreFull(_))
        ));
        wait_s(16).await;
        assert_eq!(daemon.state(id), None);
    });
}

#[test]
fn a_retry_after_a_restart_gets_the_first_reply() {
    let mut world = World::default();
    let mut send = |ttl_s| {
        run(&mut world, async |daemon| {
            let spec = SandboxSpec { ttl_s, ..SandboxSpec::default() };
            let key = Some(IdempotencyKey::new(b"once", &spec));
            daemon
                .creator
                .create(&daemon.caller, spec, Lifetime::Persistent, key)
                .await
                .map(|it| it.0)
        })
    };
    assert_eq!(send(None).unwrap(), send(None).unwrap());
    assert!(matches!(send(Some(5)), Err(Error::IdempotencyConflict)));
    assert_eq!(world.state().committed.sandboxes.len(), 1);
}

#[test]
fn a_failure_is_reported_once_however_soon_the_delete_comes() {
    use LifeEventKind::*;
    run(&mut World::default(), async |daemon| {
        for ms in (0..12).cycle().take(60) {
            let id = create(daemon).await;
            let mut events =
                daemon.events.feed.subscribe(daemon.caller.clone(), Some(id.to_string()), None);
            daemon.vm(id).unwrap().crash();
            if ms > 0 {
                sleep(Duration::from_millis(ms)).await;
            }
            daemon.delete(id).await.unwrap();
            let mut kinds = vec![];
            while let Ok(Some((_, Notice::Event(event)))) =
                timeout(Duration::from_secs(5), events.next()).await
            {
                kinds.extend(Some(event.kind).filter(|kind| *kind != Created));
            }
            assert_eq!(kinds, [Failed, Deleted], "after {ms} ms");
        }
    });
}

#[test]
fn events_outlive_a_restart_and_only_a_crash_leaves_a_gap() {
    use LifeEventKind::*;
    for is_clean in [true, false] {
        let mut world = World::default();
        let first = run(&mut world, async |daemon| {
            let mut events = daemon.events.feed.subscribe(daemon.caller.clone(), None, None);
            daemon.states.pause(&daemon.caller, create(daemon).await).await.unwrap();
            wait_s(1).await;
            if is_clean {
                daemon.stop().await;
            }
            events.next().await.unwrap().0
        });
        run(&mut world, async |daemon| {
            let (mut events, mut kinds) =
                (daemon.events.feed.subscribe(daemon.caller.clone(), None, Some(first)), vec![]);
            while let Ok(Some((_, notice))) = timeout(Duration::from_secs(5), events.next()).await {
                kinds.push(if let Notice::Event(event) = notice { Some(event.kind) } else { None });
            }
            let gap = (!is_clean).then_some(None);
            assert!(
                kinds.into_iter().eq([Some(Paused)].into_iter().chain(gap).chain([Some(Adopted)]))
            );
        });
    }
}

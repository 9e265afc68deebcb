//! Faults from a fixed seed, one at a time and under load. `KINDLING_TEST_FLEET_FAULTS` says how
//! many. The clients' history must then show no violation, and nothing may be left.

mod history;
mod load;
mod planted;

use std::io::Write;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use kindling_client::model::{Quota, State};
use rustix::process::Signal;
use tokio::time::sleep;

use self::history::{Call, History, Outcome};
use self::load::{Load, Worker};
use super::witness::Witness;
use super::{LEASE, retried, with_short_lease};
use crate::harness::fleet::{CONTROLS, Fleet, NODES, Peer};
use crate::harness::{Daemon, eventually, setting};
use crate::storage::new_volume;

const SEED: u64 = 16;
const KEEPERS: u64 = 3;
const CONTENDERS: u64 = 3;
const QUOTA: u32 = 5;

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillControl,
    CutControl,
    /// Its VMs run on.
    KillNode,
    PowerOffNode,
    CutNode,
    RestartPostgres,
    RestartBucket,
}

use Fault::*;

/// Each round has them all, in a new order.
const ROUND: [Fault; 9] = [
    KillControl,
    CutControl,
    KillNode,
    PowerOffNode,
    PowerOffNode,
    CutNode,
    CutNode,
    RestartPostgres,
    RestartBucket,
];

const PARTITIONS: [&[Peer]; 4] = [
    &[Peer::Database, Peer::Bucket, Peer::Hosts],
    &[Peer::Database, Peer::Hosts],
    &[Peer::Database],
    &[Peer::Hosts],
];

/// Causes a fault, and mends it after up to one and a half leases. Half of those that can lose a node
/// last until they have, and it returns whether this one did.
async fn inject(fleet: &mut Fleet, fault: Fault, random: &mut fastrand::Rng) -> bool {
    let (index, length) = (random.usize(..2), LEASE.mul_f64(1.5 * random.f64()));
    let (control, node, peers) = (CONTROLS[index], NODES[index], PARTITIONS[random.usize(..4)]);
    eprintln!(
        "FAULT {fault:?} of number {}, for {length:.1?}; if a cut, from {peers:?}",
        index + 1
    );
    match fault {
        KillControl => drop(fleet.end(control, Signal::KILL)),
        CutControl => fleet.cut(control, peers),
        KillNode => drop(fleet.end(node, Signal::KILL)),
        PowerOffNode => fleet.power_off(node).await,
        CutNode => fleet.cut(node, peers),
        RestartPostgres => fleet.postgres.crash(),
        RestartBucket => fleet.minio.kill(),
    }
    let stops_heartbeats = match fault {
        CutNode => peers.contains(&Peer::Database),
        fault => matches!(fault, KillNode | PowerOffNode),
    };
    let loses_node = random.bool() && stops_heartbeats;
    if loses_node {
        fleet.await_state(node, "lost").await;
    }
    sleep(if loses_node { length / 2 } else { length }).await;
    match fault {
        KillControl => fleet.start(control).await,
        CutControl => fleet.heal(control),
        KillNode | PowerOffNode => fleet.start(node).await,
        CutNode => fleet.heal(node),
        RestartPostgres => fleet.postgres.start_again().await,
        RestartBucket => fleet.minio.start_again().await,
    }
    fleet.await_ready().await;
    loses_node
}

#[tokio::test]
async fn nothing_acknowledged_is_lost_doubled_or_leaked() {
    let count: usize = setting("KINDLING_TEST_FLEET_FAULTS").parse().unwrap();
    let settings = with_short_lease().replace("pools.base = 0", "pools.base = 2");
    let mut daemon = Daemon::start_fleet(&settings).await;
    let (at_first, controls) =
        (daemon.settled_objects().await, daemon.tenant_clients("acme").await);
    daemon.set_quota("acme", &Quota { sandboxes: Some(QUOTA), ..Quota::default() }).await.unwrap();
    new_volume(&controls[0], "work").await;
    let witness = Witness::start(daemon.fleet().own_address());
    eprintln!("The history begins at {:?}", SystemTime::UNIX_EPOCH.elapsed().unwrap());
    let (entries, refused_creates, is_over) = Default::default();
    let load = Load { controls, witness: &witness, entries, refused_creates, is_over };

    let (mut node_faults, mut losses) = (Vec::new(), 0);
    let faults = async {
        let (mut random, mut round) = (fastrand::Rng::with_seed(SEED), ROUND);
        for number in 0..count {
            if number % round.len() == 0 {
                random.shuffle(&mut round);
            }
            sleep(Duration::from_millis(random.u64(1500..5000))).await;
            let (fault, began) = (round[number % round.len()], witness.began.elapsed());
            losses += usize::from(inject(daemon.fleet_mut(), fault, &mut random).await);
            if matches!(fault, KillNode | PowerOffNode | CutNode) {
                // A partition that has healed can still end a lease, while TCP waits to resend.
                node_faults.push(began..witness.began.elapsed() + LEASE);
            }
        }
        load.is_over.set(true);
    };
    let keepers = (0..KEEPERS).map(|n| Worker::new(&load, SEED + 1 + n).keep_state());
    let contenders = (0..CONTENDERS).map(|n| Worker::new(&load, SEED + 100 + n).contend());
    tokio::join!(faults, join_all(keepers), join_all(contenders));

    let (entries, sightings) = (load.entries.take(), witness.sightings());
    let history = History { entries, sightings, node_faults, quota: QUOTA as usize };
    let violations = history.violations();
    assert!(violations.is_empty(), "{violations:#?}");
    report(&history, count, losses, load.refused_creates.get());
    assert_nothing_is_left(&daemon, &at_first).await;
}

/// A history in which little happened would prove nothing.
fn report(history: &History, faults: usize, losses: usize, refused_creates: usize) {
    let done = history.entries.iter().filter(|it| it.outcome == Outcome::Done);
    let count = |call: Call| done.clone().filter(|it| it.call == call).count();
    let counts = [
        ("nodes lost on purpose", losses),
        ("suspends", count(Call::Suspend)),
        ("checkpoints", count(Call::Checkpoint)),
        ("wakes after a failure", count(Call::Wake)),
        ("writers of the volume", count(Call::Create { writes_volume: true })),
        ("refused creates", refused_creates),
        ("connections to the witness", history.sightings.len()),
    ];
    let (calls, failures) = (history.entries.len(), count(Call::Get(Some(State::Failed))));
    let note = format!("{faults} faults, {calls} calls, {failures} found failed, {counts:?}... ");
    std::io::stderr().write_all(note.as_bytes()).unwrap();
    assert!(counts.iter().all(|(_, count)| *count >= faults / 20));
    let is_fault_of_the_host =
        |it: &&history::Entry| matches!(it.outcome, Outcome::Refused(500, _));
    assert_eq!(history.entries.iter().find(is_fault_of_the_host).map(|it| &it.outcome), None);
}

async fn assert_nothing_is_left(daemon: &Daemon, objects_at_first: &[String]) {
    assert_eq!(retried(async || daemon.sandboxes(&[]).await).await, []);
    for checkpoint in daemon.checkpoints(None).await.unwrap() {
        daemon.delete_checkpoint(&checkpoint.id).await.unwrap();
    }
    daemon.delete_volume("work@acme").await.unwrap();
    daemon.await_ready(2, 0).await;
    daemon.await_vms(2).await;
    let fleet = daemon.fleet();
    eventually(Vec::new(), async || fleet.leftovers()).await;
    let usage = "SELECT * FROM usage WHERE sandboxes <> 0 OR memory_mib <> 0 OR disk_mib <> 0";
    eventually(String::new(), async || fleet.postgres.query(usage)).await;
    daemon.await_objects(objects_at_first).await;
}

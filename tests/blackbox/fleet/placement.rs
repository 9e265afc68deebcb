//! Where creates, forks, pools and templates go.

use futures_util::future::join_all;
use kindling_client::model::{Fork, PoolSpec, SandboxSpec, Source};
use rustix::process::Signal;
use serde_json::json;

use super::other;
use crate::harness::fleet::{NODES, nodes};
use crate::harness::{BARE, Daemon, assert_refused, drain, eventually};
use crate::lifecycle::Counter;

impl Daemon {
    /// Both the controls' view and the VMs that the nodes really have.
    async fn await_ready_vms(&self, expected: [u64; 2], sandboxes: u64) {
        eventually((expected.to_vec(), expected[0] + expected[1] + sandboxes), async || {
            let listed = nodes(self).await.into_iter().map(|it| it["ready_vms"].as_u64().unwrap());
            (listed.collect(), NODES.iter().map(|node| self.vms_on(node) as u64).sum())
        })
        .await;
    }
}

#[tokio::test]
async fn creates_go_on_until_all_nodes_are_full() {
    let mut daemon = Daemon::start_fleet(&format!("{BARE}limits.sandboxes = 1")).await;
    let fleet = daemon.fleet_mut();
    assert!(fleet.end(NODES[1], Signal::TERM));
    fleet.settings = fleet.settings.replace("sandboxes = 1", "sandboxes = 3");
    fleet.start(NODES[1]).await;

    // They come at once through both controls, so neither's view of the nodes' room is current.
    let (controls, request) = ([(*daemon).clone(), daemon.second_control()], Default::default());
    for created in join_all((0..4).map(|n| controls[n % 2].create(&request))).await {
        created.unwrap();
    }
    assert_eq!(NODES.map(|node| daemon.vms_on(node)), [1, 3]);
    for sandbox in daemon.sandboxes(&[]).await.unwrap() {
        assert_refused(controls[1].create(&request).await, 429, "limits.sandboxes");
        controls[0].delete(&sandbox.id).await.unwrap();
        controls[1].create(&request).await.unwrap();
    }

    // A wake whose own node has filled up goes to the other.
    let ids: Vec<_> = daemon.sandboxes(&[]).await.unwrap().into_iter().map(|it| it.id).collect();
    let homes = join_all(ids.iter().map(|id| daemon.node_of(id))).await;
    let [small, large] = NODES.map(|node| &ids[homes.iter().position(|it| it == node).unwrap()]);
    daemon.suspend(small).await.unwrap();
    daemon.new_sandbox().await;
    assert_refused(daemon.wake(small, &Default::default()).await, 429, "limits.sandboxes");
    daemon.delete(large).await.unwrap();
    assert_eq!(daemon.sh(small, "echo $HOSTNAME").await, *small);
    assert_eq!(daemon.node_of(small).await, NODES[1]);
}

#[tokio::test]
async fn a_node_that_is_too_small_does_not_hide_one_that_is_full_for_now() {
    let limits = "limits.memory_mib = 1200\nlimits.memory_overcommit = 1.0";
    let mut daemon = Daemon::start_fleet(&format!("{BARE}{limits}")).await;
    let fleet = daemon.fleet_mut();
    assert!(fleet.end(NODES[1], Signal::TERM));
    fleet.settings = fleet.settings.replace("= 1200", "= 300");
    fleet.start(NODES[1]).await;

    // The large node still has room for a sandbox of the usual size, so it is asked first.
    daemon.new_sandbox().await;
    let request = SandboxSpec { memory_mib: Some(1024), ..SandboxSpec::default() };
    assert_refused(daemon.create_with(&request).await, 429, "left of the 1200");
}

#[tokio::test]
async fn a_fork_starts_beside_its_parent_and_spills_over() {
    let daemon = Daemon::start_fleet(&format!("{BARE}limits.sandboxes = 3")).await;
    let id = daemon.new_sandbox().await;
    let (mut counter, home) = (Counter::start(&daemon, &id).await, daemon.node_of(&id).await);
    assert_eq!(counter.next(&daemon).await, 1);
    let secret = json!({"value": "own", "hosts": ["a.test"], "scope": format!("sandbox:{id}")});
    daemon.store_secret("api", secret).await;
    let spread = || [daemon.vms_on(&home), daemon.vms_on(other(&home))];

    let mut children = daemon.children(&id, 1).await;
    assert_eq!(spread(), [2, 0]);
    let too_many = Fork { count: Some(5), metadata: None };
    assert_refused(daemon.fork(&id, &too_many).await, 429, "no node has room");
    assert_eq!(daemon.sandboxes(&[]).await.unwrap().len(), 2);
    eventually([2, 0], async || spread()).await;

    children.extend(daemon.children(&id, 3).await);
    assert_eq!(spread(), [3, 2]);
    assert_eq!(daemon.checkpoints(None).await.unwrap(), []);
    daemon.delete(&id).await.unwrap();
    for child in &children {
        assert_eq!(counter.within(child).next(&daemon).await, 2);
        assert_eq!(daemon.sh(child, "echo $HOSTNAME").await, *child);
        assert_eq!(daemon.sandbox(child).await.unwrap().parent_id.as_ref(), Some(&id));
    }
    let mut scopes: Vec<_> = children.iter().map(|child| format!("sandbox:{child}")).collect();
    scopes.sort();
    let listed = daemon.secrets().await.unwrap().into_iter().map(|secret| secret.scope);
    assert_eq!(listed.collect::<Vec<_>>(), scopes);
}

#[tokio::test]
async fn a_pool_is_spread_over_the_nodes_and_follows_demand() {
    let mut daemon = Daemon::start_fleet("berths = 0\npools.base = 4").await;
    daemon.await_ready_vms([2, 2], 0).await;
    let second = daemon.second_control();
    assert_eq!(second.resize_pool("base", 2).await.unwrap().size, 2);
    daemon.await_ready_vms([1, 1], 0).await;
    daemon.await_ready(2, 0).await;

    daemon.drain_whole(NODES[0]).await;
    daemon.await_ready_vms([0, 2], 0).await;
    daemon.undo_drain(NODES[0]).await;
    daemon.await_ready_vms([1, 1], 0).await;

    let following = PoolSpec { size: 2, max_size: Some(4), ..PoolSpec::default() };
    second.resize_pool_with("base", &following).await.unwrap();
    let request = Default::default();
    let burst = join_all((0..8).map(|_| daemon.create(&request))).await;
    let hits = burst.into_iter().filter(|it| it.as_ref().unwrap().source == Source::Pool);
    assert!(hits.count() >= 2, "a create missed while a node had a VM ready");
    daemon.await_ready_vms([2, 2], 8).await;
    let pool = second.pool_details().await.unwrap().remove(0);
    assert_eq!((pool.size, pool.min_size, pool.max_size), (4, Some(2), Some(4)));

    daemon.lose(NODES[0]).await;
    assert_eq!(daemon.nodes().await.unwrap()[0].ready_vms, 0);
}

#[tokio::test]
async fn a_template_is_built_once_and_runs_on_every_node() {
    let mut daemon = Daemon::start_fleet(BARE).await;
    let at_first = daemon.settled_objects().await;
    let dockerfile = "FROM base\nRUN cat /proc/sys/kernel/random/uuid > /built";
    let request = json!({"name": "app", "dockerfile": dockerfile, "memory_mib": 256});
    let log = daemon.built(request).await;
    let second = daemon.second_control();
    let app = SandboxSpec { template: Some("app".into()), ..SandboxSpec::default() };
    let mut ids = daemon.sandbox_on_each_node(&second, &app).await.to_vec();
    let [build] = &second.builds().await.unwrap()[..] else { panic!("not one build") };

    // A node that comes later gets it too.
    daemon.fleet_mut().add_new_node("node-3");
    daemon.fleet_mut().start("node-3").await;
    ids.push(daemon.sandbox_on("node-3", &second, &app).await);
    let marks = join_all(ids.iter().map(|id| daemon.sh(id, "cat /built"))).await;
    assert!(marks.iter().all(|mark| *mark == marks[0] && mark.len() == 36), "{marks:?}");

    for id in ids {
        daemon.delete(&id).await.unwrap();
    }

    // The build's record and its log outlive the node that ran it.
    NODES.iter().for_each(|node| assert!(daemon.fleet_mut().end(node, Signal::TERM)));
    assert_eq!(second.builds().await.unwrap(), std::slice::from_ref(build));
    let (kept, ..) = drain(&mut second.build_log(&build.id).await.unwrap()).await.unwrap();
    assert_eq!(String::from_utf8(kept).unwrap(), log);
    for node in NODES {
        daemon.fleet_mut().start(node).await;
    }
    second.delete_template("app").await.unwrap();
    assert_refused(daemon.create_with(&app).await, 404, "app");
    daemon.await_objects(&at_first).await;
}

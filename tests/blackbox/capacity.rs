//! Pools, bursts, and a host that is full.

use futures_util::future::join_all;
use kindling_client::model::{CreateSandbox, PoolSpec, Source};
use rustix::process::Signal;

use crate::harness::{BARE, Daemon, assert_refused, eventually, host, repeats};

#[tokio::test]
async fn a_burst_is_served_whole_and_the_host_then_shrinks_back() {
    let daemon = Daemon::start("pools.base = 4").await;
    daemon.await_ready(4, 2).await;
    let sandboxes = join_all((0..repeats(24)).map(async |_| {
        let sandbox = daemon.create(&CreateSandbox::default()).await.unwrap();
        assert_eq!(daemon.sh(&sandbox.id, "echo $HOSTNAME").await, sandbox.id);
        sandbox
    }))
    .await;
    // However the requests fell on the shards, each warm VM was found.
    assert!(sandboxes.iter().filter(|sandbox| sandbox.source == Source::Pool).count() >= 4);
    for sandbox in sandboxes {
        daemon.delete(&sandbox.id).await.unwrap();
    }
    daemon.await_ready(4, 2).await;
    daemon.await_vms(6).await;
    eventually(4, async || daemon.status().await.unwrap().slots.free).await;
}

#[tokio::test]
async fn a_pool_is_resized_and_keeps_its_size() {
    let mut daemon = Daemon::start("berths = 0\nshards = 3").await;
    for size in [2, 1] {
        assert_eq!(daemon.resize_pool("base", size).await.unwrap().size, size);
        daemon.await_ready(size, 0).await;
        daemon.await_vms(size).await;
    }
    for (signal, settings, size) in [(Signal::TERM, "", 1), (Signal::INT, "pools.base = 0", 0)] {
        assert!(daemon.end(signal));
        daemon.serve(settings).await;
        assert_eq!(daemon.pool().await.size, size);
    }
}

#[tokio::test]
async fn memory_is_shared_with_the_pool_up_to_the_limit() {
    let settings = "pools.base = 4\nlimits.memory_mib = 1024\nlimits.memory_overcommit = 1.0";
    let daemon = Daemon::start(settings).await;
    daemon.await_ready(2, 2).await;
    let (first, _) = (daemon.new_sandbox().await, daemon.new_sandbox().await);
    assert_refused(daemon.create(&CreateSandbox::default()).await, 429, "limits.memory_mib");
    daemon.delete(&first).await.unwrap();
    assert_eq!(daemon.sh(&daemon.new_sandbox().await, "echo fits").await, "fits");
    assert_eq!(daemon.status().await.unwrap().capacity.memory_mib, 1024);
}

#[tokio::test]
async fn past_the_queue_and_the_count_creates_are_refused() {
    let limits = "limits.restores = 1\nlimits.waiting_creates = 1\nlimits.sandboxes = 3";
    let daemon = Daemon::start(&format!("{BARE}{limits}")).await;
    let replies = join_all((0..3).map(|_| daemon.send("POST", "/v1/sandboxes", &[], ""))).await;
    let mut replies: Vec<_> = replies.into_iter().map(Result::unwrap).collect();
    replies.sort_by_key(|reply| reply.status);
    assert_eq!(replies.iter().map(|reply| reply.status).collect::<Vec<_>>(), [201, 201, 503]);
    assert_eq!(replies[2].header("retry-after"), Some("1"));
    daemon.new_sandbox().await;
    assert_refused(daemon.create(&CreateSandbox::default()).await, 429, "limits.sandboxes");
}

#[tokio::test]
async fn a_full_store_refuses_creates_and_still_deletes() {
    let mut daemon = Daemon::stopped();
    let reserve = host::free_mib(daemon.state()) - 512;
    daemon.serve(&format!("{BARE}limits.store_reserve_mib = {reserve}")).await;
    let id = daemon.new_sandbox().await;

    let filler = daemon.state().join("store/filler");
    host::fill(&filler, reserve - 2048);
    assert_refused(daemon.create(&CreateSandbox::default()).await, 507, "the store is full");
    daemon.delete(&id).await.unwrap();
    daemon.await_vms(0).await;

    std::fs::remove_file(filler).unwrap();
    eventually(true, async || {
        host::free_mib(daemon.state());
        daemon.create(&CreateSandbox::default()).await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn a_pool_grows_so_that_a_burst_that_repeats_is_served_by_hits() {
    let mut daemon = Daemon::start("berths = 0").await;
    let resize = |max_size| PoolSpec { size: 1, max_size: Some(max_size), ..PoolSpec::default() };
    assert_refused(daemon.resize_pool_with("base", &resize(0)).await, 400, "max_size is 0");
    daemon.resize_pool_with("base", &resize(3)).await.unwrap();
    for ready in [1, 3] {
        daemon.await_ready(ready, 0).await;
        let request = CreateSandbox::default();
        let burst = join_all((0..3).map(|_| daemon.create(&request))).await;
        let burst: Vec<_> = burst.into_iter().map(Result::unwrap).collect();
        assert_eq!(burst.iter().filter(|it| it.source == Source::Pool).count(), ready);
    }
    assert!(daemon.end(Signal::TERM));
    daemon.serve("berths = 0").await;
    let pool = daemon.pool_details().await.unwrap().remove(0);
    assert_eq!((pool.size, pool.min_size, pool.max_size), (1, Some(1), Some(3)));
}

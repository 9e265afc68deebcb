//! A sandbox's way out, through wakes, forks and restarts.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use super::network;
use crate::harness::BARE;
use crate::harness::internet::Internet;

#[tokio::test]
async fn policy_and_secrets_hold_through_a_wake_a_fork_and_a_restart() {
    let internet = Internet::start();
    let mut daemon = internet.daemon("").await;
    let id = daemon.sandbox_with(json!({"allow": ["allowed.test"]}), &[]).await;
    let secret =
        json!({"value": "own", "hosts": ["allowed.test"], "scope": format!("sandbox:{id}")});
    daemon.store_secret("api", secret).await;
    let fetch = "curl -so /dev/null -w '%{http_code}' https://allowed.test/";
    let assert_fetches = async |daemon: &crate::harness::Daemon, id: &str| {
        assert_eq!(daemon.sh(id, fetch).await, "200");
        assert!(internet.requests().pop().unwrap().contains("Bearer own"));
    };
    assert_fetches(&daemon, &id).await;

    // Snapshots are taken while packets arrive, and what has arrived must be in them.
    let bytes: Vec<_> = (0..2 << 20).map(|at: u32| (at % 251) as u8).collect();
    std::fs::create_dir_all(internet.folder().join("files")).unwrap();
    std::fs::write(internet.folder().join("files/large"), &bytes).unwrap();
    let download = "curl -s --limit-rate 300K -o /dev/shm/large http://allowed.test/files/large";
    let snapshots = async {
        for _ in 0..3 {
            tokio::time::sleep(Duration::from_millis(1500)).await;
            daemon.checkpoint(&id, &Default::default()).await.unwrap();
        }
    };
    tokio::join!(daemon.sh(&id, download), snapshots);
    daemon.suspend(&id).await.unwrap();
    assert!(daemon.fetch(&id, "/dev/shm/large").await == bytes);
    assert_fetches(&daemon, &id).await;

    let child = daemon.children(&id, 1).await.remove(0);
    daemon.suspend(&id).await.unwrap();
    daemon.set_network(&id, &network(json!({}))).await.unwrap();
    // This connection lingers in the slot when its daemon dies.
    daemon.sh(&child, "exec 3<> /dev/tcp/allowed.test/80; sleep 999 > /dev/null 2>&1 &").await;
    daemon.end(Signal::KILL);
    daemon.serve(BARE).await;
    assert_eq!(daemon.sh(&id, fetch).await, "403");
    daemon.delete(&id).await.unwrap();
    assert_fetches(&daemon, &child).await;
}

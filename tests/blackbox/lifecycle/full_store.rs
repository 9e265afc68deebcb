//! A store that guests, or something else on the host, fill up.

use std::fs;
use std::process::Command;
use std::time::Duration;

use kindling_client::Place;
use kindling_client::model::{CreateSandbox, LifeEventKind, RunCommand, State};
use rustix::process::Signal;
use serde_json::Value;

use super::{is_firecracker, kinds};
use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, assert_refused, drain, eventually, host};
use crate::workspace::whole;

/// Takes every block that is left, and not only what the file system admits to having.
fn exhaust(filler: &std::path::Path) {
    host::fill(filler, 64);
    let script = "for size in 1M 4K; do dd if=/dev/zero bs=$size status=none >> \"$0\"; sync -f \"$0\"; done";
    Command::new("sh").args(["-c", script]).arg(filler).output().unwrap();
}

async fn await_room(daemon: &Daemon, id: &str) {
    eventually(true, async || {
        host::free_mib(daemon.state());
        daemon.exec(id, &RunCommand::argv(["true"])).await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn a_store_that_is_filled_from_outside_loses_nothing_acknowledged() {
    let daemon = Daemon::start(&format!("{BARE}agent_timeout_s = 10")).await;
    let (id, filler) = (daemon.new_sandbox().await, daemon.state().join("store/filler"));
    let bytes: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20).collect();
    daemon.put(&id, "/before", bytes.clone()).await;
    let mut events = daemon.life_events(Some(&id)).await.unwrap();
    let writer = "while [ ! -e /stop ]; do cp /before /copy && sync || exit 1; sleep 0.5; done";
    let mut writer = daemon.stream(&id, &RunCommand::shell(writer)).await.unwrap();

    host::fill(&filler, 128);
    let upload = async || daemon.write_file(Place::new(&id, "/during"), None, whole("x")).await;
    eventually(true, async || upload().await.is_err()).await;
    assert_refused(upload().await, 507, "the store is full");
    assert_eq!(kinds(&mut events, 1).await, [LifeEventKind::Warning]);
    exhaust(&filler);
    // Longer than the agent may stay silent.
    tokio::time::sleep(Duration::from_secs(15)).await;
    assert_refused(daemon.exec(&id, &RunCommand::argv(["true"])).await, 507, "the store is full");
    assert_eq!(daemon.state_of(&id).await, State::Running);

    fs::remove_file(filler).unwrap();
    await_room(&daemon, &id).await;
    daemon.sh(&id, "touch /stop").await;
    assert_eq!(drain(&mut writer).await.unwrap().2.exit_code, 0);
    daemon.sh(&id, "sync; echo 3 > /proc/sys/vm/drop_caches; cmp /before /copy").await;
    assert!(daemon.fetch(&id, "/before").await == bytes);
}

#[tokio::test]
async fn a_write_that_finds_the_store_full_waits_or_fails_its_sandbox_by_name() {
    let mut daemon = Daemon::start(BARE).await;
    let (id, filler) = (daemon.new_sandbox().await, daemon.state().join("store/filler"));
    let writer = "while [ ! -e /stop ]; do cp /bin/bash /copy && sync || exit 1; sleep 0.2; done";
    let writer = daemon.start(&id, &RunCommand::shell(writer)).await.unwrap().id;
    // With no daemon, nothing stops the guest in time.
    daemon.end(Signal::KILL);
    exhaust(&filler);
    tokio::time::sleep(Duration::from_secs(if is_firecracker() { 20 } else { 5 })).await;
    fs::remove_file(filler).unwrap();
    eventually(true, async || host::free_mib(daemon.state()) > 2048).await;

    daemon.serve(BARE).await;
    if is_firecracker() {
        return assert!(daemon.await_failure(&id).await.contains("the store is full"));
    }
    daemon.sh(&id, "touch /stop").await;
    let mut events = daemon.attach(&id, &writer, 0).await.unwrap();
    assert_eq!(drain(&mut events).await.unwrap().2.exit_code, 0);
    daemon.sh(&id, "sync; echo 3 > /proc/sys/vm/drop_caches; cmp /bin/bash /copy").await;
}

#[tokio::test]
async fn a_guest_cannot_use_up_the_reserve() {
    let mut daemon = Daemon::stopped();
    let (filler, reserve) = (daemon.state().join("store/filler"), 1024);
    daemon.serve(BARE).await;
    let (id, quiet) = (daemon.new_sandbox().await, daemon.new_sandbox().await);
    host::fill(&filler, reserve + 32);
    let mut events = daemon.life_events(Some(&id)).await.unwrap();
    let script = "dd if=/dev/zero of=/large bs=1M count=900 oflag=direct status=none";
    daemon.start(&id, &RunCommand::shell(script)).await.unwrap();
    assert_eq!(kinds(&mut events, 1).await, [LifeEventKind::Warning]);
    assert!(host::free_mib(daemon.state()) > reserve / 2);
    assert_eq!(daemon.sh(&quiet, "echo runs").await, "runs");
    daemon.delete(&id).await.unwrap();
}

#[tokio::test]
async fn a_daemon_starts_on_a_full_store_and_rebuilds_base_once_it_has_room() {
    let mut daemon = Daemon::stopped();
    // Every template is out of date once the CA is replaced.
    fs::remove_file(daemon.state().join("store/authority.json")).unwrap();
    let cache = daemon.state().join("store/cache/1/admin");
    fs::create_dir_all(&cache).unwrap();
    host::fill(&cache.join("filler"), 512);
    daemon.serve(BARE).await;
    assert_refused(daemon.create(&CreateSandbox::default()).await, 507, "the store is full");
    assert!(daemon.templates().await.unwrap()[0].error.as_ref().unwrap().contains("is full"));

    let pruned = printed(&mut daemon.kindling(&["store", "prune", "--json"]));
    assert!(serde_json::from_str::<Value>(&pruned).unwrap()["freed_mib"].as_u64() > Some(1024));
    eventually(None, async || daemon.templates().await.unwrap().remove(0).error).await;
    assert_eq!(daemon.sh(&daemon.new_sandbox().await, "echo runs").await, "runs");
}

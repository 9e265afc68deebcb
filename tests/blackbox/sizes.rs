//! Sandboxes at other sizes than their template's.

use std::fs;

use futures_util::future::join_all;
use kindling_client::Client;
use kindling_client::model::{Sandbox, SandboxSpec, Source};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, assert_refused, eventually, host};
use crate::templates::build;

/// Processors, memory in units of 128 MiB, and disk in GiB, as the guest sees them.
const MEASURE: &str = "echo $(nproc) $(($(free -m | sed -n 's/^Mem: *\\([0-9]*\\).*/\\1/p') / 128 + 1)) \
    $(df -BG --output=size / | tail -1)";

async fn create(client: &Client, memory_mib: u32) -> kindling_client::Result<Sandbox> {
    client.create_with(&SandboxSpec { memory_mib: Some(memory_mib), ..Default::default() }).await
}

/// Each stored size, with its versions.
fn stored(daemon: &Daemon) -> Vec<String> {
    let templates = host::stored(daemon.state(), "templates").into_iter();
    let versions = templates.flat_map(|it| fs::read_dir(it).into_iter().flatten().flatten());
    let paths = versions.map(|it| it.path()).filter(|path| path.is_dir());
    let mut sizes: Vec<String> =
        paths.filter_map(|path| Some(path.to_str()?.split_once("/base+")?.1.into())).collect();
    sizes.sort();
    // Each node of a fleet has its own copy.
    sizes.dedup();
    sizes
}

#[tokio::test]
async fn a_new_size_is_made_once_for_all_who_wait_and_can_have_a_pool() {
    let mut daemon = Daemon::start(BARE).await;
    let size = SandboxSpec {
        vcpus: Some(2),
        memory_mib: Some(256),
        disk_mib: Some(6144),
        ..Default::default()
    };
    for sandbox in join_all((0..3).map(|_| daemon.create_with(&size))).await {
        assert_eq!(daemon.sh(&sandbox.unwrap().id, MEASURE).await, "2 2 6G");
    }
    assert_eq!(stored(&daemon), ["2x256x6144/1"]);
    assert_eq!(daemon.templates().await.unwrap().len(), 1);

    let flags = ["--vcpus=2", "--memory-mib=256", "--disk-mib=6144"];
    printed(daemon.kindling(&["pool", "set", "base", "1"]).args(flags));
    eventually(true, async || daemon.pools().await.unwrap().iter().any(|it| it.ready == 1)).await;
    let hit = daemon.create_with(&size).await.unwrap();
    assert_eq!((hit.source, &*hit.template), (Source::Pool, "base"));

    // The size outlives the daemon, and a sandbox keeps it through a suspend.
    daemon.suspend(&hit.id).await.unwrap();
    assert!(daemon.end(Signal::TERM));
    daemon.serve(BARE).await;
    assert_eq!(daemon.sh(&hit.id, MEASURE).await, "2 2 6G");
    let run = printed(daemon.kindling(&["run"]).args(flags).args(["--", "sh", "-c", MEASURE]));
    assert_eq!((&*run, stored(&daemon)), ("2 2 6G", vec!["2x256x6144/1".into()]));
}

#[tokio::test]
async fn a_guest_of_exactly_2_gib_boots() {
    let daemon = Daemon::start(BARE).await;
    let id = create(&daemon, 2048).await.unwrap().id;
    assert_eq!(daemon.sh(&id, MEASURE).await, "1 16 4G");
}

#[tokio::test]
async fn sizes_stay_within_limits_and_quotas_and_unused_ones_are_evicted() {
    let mut daemon =
        Daemon::start(&format!("{BARE}limits.sizes = 1\nlimits.sandbox_vcpus = 2")).await;
    let key = printed(&mut daemon.kindling(&["key", "issue", "acme"]));
    printed(&mut daemon.kindling(&["tenant", "quota", "acme", "--memory-mib", "500"]));
    let tenant = Client::new(&daemon.url(), &key).unwrap();
    for (size, words) in [
        (SandboxSpec { vcpus: Some(3), ..Default::default() }, "limits.sandbox_vcpus"),
        (SandboxSpec { vcpus: Some(0), ..Default::default() }, "vcpus must be 1 to 2"),
        (SandboxSpec { memory_mib: Some(64), ..Default::default() }, "memory_mib must be 128"),
        (SandboxSpec { disk_mib: Some(1024), ..Default::default() }, "the template's 4096"),
    ] {
        assert_refused(daemon.create_with(&size).await, 400, words);
    }
    assert_refused(create(&tenant, 640).await, 429, "quota");
    assert_eq!(stored(&daemon), [""; 0]);

    let first = create(&tenant, 192).await.unwrap().id;
    create(&tenant, 256).await.unwrap();
    assert_eq!(tenant.tenants().await.unwrap()[0].usage.memory_mib, 448);
    // In a fleet each node has its own sizes, and the two may be on different ones.
    if daemon.controls == 0 {
        eventually(vec!["1x256x4096/1".into()], async || stored(&daemon)).await;
    }

    assert!(daemon.end(Signal::TERM));
    daemon.serve(&format!("{BARE}limits.size_idle_s = 1")).await;
    eventually(0, async || stored(&daemon).len()).await;
    assert_eq!(daemon.sh(&first, MEASURE).await, "1 2 4G");
}

#[tokio::test]
async fn a_size_counts_against_its_templates_owner_and_one_that_fails_leaves_nothing() {
    let daemon = Daemon::start(BARE).await;
    let key = printed(&mut daemon.kindling(&["key", "issue", "acme"]));
    let tenant = Client::new(&daemon.url(), &key).unwrap();
    let (start, ready) = ("test $(nproc) = 1 && exec sleep 9999", "pgrep sleep");
    let request = json!({"name": "app", "dockerfile": "FROM base", "start": start, "ready": ready});
    build(&tenant, request).await.unwrap();
    let used_mib = async || tenant.tenants().await.unwrap()[0].usage.disk_mib;
    let app = SandboxSpec { template: Some("app".into()), ..Default::default() };

    let refused = tenant.create_with(&SandboxSpec { vcpus: Some(2), ..app.clone() }).await;
    assert_refused(refused, 422, "does not start at this size");
    let templates = host::stored(daemon.state(), "templates");
    assert!(!templates.iter().any(|it| it.ends_with("app@acme+2x512x4096")));
    assert_eq!(used_mib().await, 4096);

    let small =
        tenant.create_with(&SandboxSpec { memory_mib: Some(256), ..app.clone() }).await.unwrap();
    tenant.delete(&small.id).await.unwrap();
    eventually(true, async || (4097..4096 + 512).contains(&used_mib().await)).await;
    // The size gives way to a sandbox that needs its room, on its own node.
    for node in daemon.nodes().await.unwrap() {
        let sizes = host::stored(daemon.fleet().state(&node.id), "templates");
        if !sizes.iter().any(|it| it.ends_with("app@acme+1x256x4096")) {
            printed(&mut daemon.kindling(&["nodes", "drain", &node.id]));
        }
    }
    printed(&mut daemon.kindling(&["tenant", "quota", "acme", "--disk-mib", "8192"]));
    tenant.create_with(&app).await.unwrap();
    assert_eq!(used_mib().await, 8192);
}

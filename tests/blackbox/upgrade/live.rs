//! The released program stores everything, and today's takes over its state folder and its VMs.

use std::fs;
use std::path::Path;
use std::process::Command;

use kindling_client::model::{CreateSandbox, State};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::populate::{Stored, assert_network, assert_tenant_works, create_through_e2b, populate};
use super::{call, released_daemon, replies, surface, text};
use crate::harness::internet::Internet;
use crate::harness::program::printed;
use crate::harness::{Daemon, assert_refused, eventually, host, setting};
use crate::lifecycle::to;

/// The only release whose guests speak protocol 3, and whose kernel has no modules.
const FIRST_RELEASE: &str = "7da9260";

#[tokio::test]
#[ignore = "NOT RUN without the released program; make test-upgrade runs it"]
async fn all_that_the_released_program_stored_is_adopted_and_used() {
    let (internet, mut daemon) = (Internet::start(), released_daemon());
    internet.serve(&mut daemon, "").await;
    let old_surface = surface::read(&daemon).await;
    let mut stored = populate(&daemon, &internet).await;
    let mut old_replies = replies::read(&daemon).await;
    count_suspended_memory(&mut old_replies);
    let expiring = stop_during_a_timeout(&mut daemon, &stored).await;

    // With no network the daemon cannot fetch today's kernel. This is the note that it has tried.
    fs::write(daemon.state().join("store/kernel/fetch-tried"), "").unwrap();
    daemon.program = Daemon::PROGRAM.into();
    internet.serve(&mut daemon, "").await;
    eventually(false, async || daemon.sandbox(&expiring).await.is_ok()).await;
    daemon.await_templates().await;
    replies::assert_kept(&old_replies, &replies::read(&daemon).await);
    surface::assert_kept(&old_surface, &surface::read(&daemon).await);
    let new = assert_tenant_works(&daemon, &internet, &stored.keys).await;
    use_file_names(&daemon, &stored.running.sandbox, &new).await;
    daemon.delete(&new).await.unwrap();
    use_running_vms(&daemon, &internet, &mut stored).await;

    // The old snapshots are first loaded once the kernel, too, is today's.
    assert!(daemon.end(Signal::TERM));
    set_up_with_todays_kernel(&daemon);
    internet.serve(&mut daemon, "").await;
    daemon.await_templates().await;
    use_e2b(&daemon, &stored).await;
    use_snapshots(&daemon, &internet, &mut stored).await;
    assert_tenant_works(&daemon, &internet, &stored.keys).await;

    for sandbox in daemon.sandboxes(&[]).await.unwrap() {
        daemon.delete(&sandbox.id).await.unwrap();
    }
    daemon.delete_checkpoint(&stored.checkpoint).await.unwrap();
    daemon.delete_template("app@acme").await.unwrap();
    daemon.await_vms(0).await;
    daemon.await_snapshots(0).await;
    assert!(daemon.end(Signal::TERM));
    eventually(0, async || host::page_servers(daemon.state())).await;
}

/// The first release left the memory of the two suspended sandboxes out of their tenant's disk usage.
fn count_suspended_memory(replies: &mut Value) {
    let tenants = replies::items(&mut replies["/v1/tenants"]);
    let disk =
        &mut tenants.iter_mut().find(|it| it["name"] == "acme").unwrap()["usage"]["disk_mib"];
    *disk = (disk.as_u64().unwrap() + 256 + 512).into();
}

/// Returns a sandbox whose timeout only the next daemon can enforce.
async fn stop_during_a_timeout(daemon: &mut Daemon, stored: &Stored) -> String {
    let id = text(&create_through_e2b(daemon, &stored.keys, 3600).await["sandboxID"]);
    let (route, key) = (format!("POST /sandboxes/{id}/timeout"), &*stored.keys.tenant);
    let native_id = daemon.sandboxes(&[]).await.unwrap().pop().unwrap().id;
    call(&daemon.keyless_client(), &route, &[("x-api-key", key)], json!({"timeout": 15})).await;
    assert!(daemon.end(Signal::TERM));
    // The running one, the paused one, E2B's running one, and this.
    assert_eq!(host::vmms(daemon.state()).len(), 4);
    native_id
}

/// The lab's kernel stands in for the one that `setup` would fetch.
fn set_up_with_todays_kernel(daemon: &Daemon) {
    let todays = Path::new(&setting("KINDLING_STATE_DIR")).join("store/kernel");
    let own = daemon.state().join("store/kernel");
    fs::remove_dir_all(&own).unwrap();
    printed(Command::new("cp").args(["-a", "--reflink=auto"]).args([todays, own]));
    printed(&mut daemon.kindling(&["setup", "--vmm", &setting("KINDLING_TEST_VMM")]));
}

/// An agent of protocol 3 has no way to name a file that is not UTF-8.
async fn use_file_names(daemon: &Daemon, old: &str, new: &str) {
    let write = async |id: &str, name: &str| {
        let path = format!("/v1/sandboxes/{id}/files?path=/{name}");
        daemon.send("PUT", &path, &[], "written").await.unwrap().success().await
    };
    write(old, "caf%C3%A9").await.unwrap();
    assert_eq!(daemon.sh(old, "cat /café").await, "written");
    write(new, "caf%E9").await.unwrap();
    if setting("KINDLING_TEST_RELEASE") == FIRST_RELEASE {
        assert_refused(
            write(old, "caf%E9").await,
            409,
            "too old for file names that are not UTF-8",
        );
    }
}

async fn use_running_vms(daemon: &Daemon, internet: &Internet, stored: &mut Stored) {
    let Stored { running, paused, keys, preview, .. } = stored;
    let tenant = daemon.client_with(&keys.tenant);
    assert_eq!(running.clone().next(&tenant).await, 2);
    assert_eq!(daemon.sh(&running.sandbox, "echo $COLOUR").await, "green");
    assert_network(daemon, internet, &running.sandbox, true).await;

    let (_, after_port) = preview.rsplit_once(':').unwrap().1.split_once('/').unwrap();
    let (site, url) = (preview.rsplit_once(':').unwrap().0, daemon.url());
    let link = format!("{site}:{}/{after_port}", url.rsplit(':').next().unwrap());
    let page = async || printed(Command::new("curl").args(["-s", "--noproxy", "*", &link]));
    eventually("changed".into(), page).await;

    assert_eq!(daemon.state_of(&paused.sandbox).await, State::Paused);
    daemon.woken(&paused.sandbox).await;
    assert_eq!(paused.next(&tenant).await, 2);
    // Today's program saves and restores a guest that the released one started.
    let child = daemon.children(&paused.sandbox, 1).await.remove(0);
    assert_eq!(paused.within(&child).next(&tenant).await, 3);
    tenant.delete(&child).await.unwrap();
    tenant.suspend(&paused.sandbox).await.unwrap();
}

async fn use_e2b(daemon: &Daemon, stored: &Stored) {
    let (e2b, key) = (daemon.keyless_client(), [("x-api-key", &*stored.keys.tenant)]);
    for handle in [&stored.e2b_running, &stored.e2b_paused] {
        let (id, token) = (text(&handle["sandboxID"]), text(&handle["envdAccessToken"]));
        call(&e2b, &format!("POST /sandboxes/{id}/connect"), &key, json!({"timeout": 3600})).await;
        let token = [("x-access-token", &*token)];
        assert_eq!(call(&e2b, "GET /envs", &token, Value::Null).await["COLOUR"], "blue");
        let home = call(&e2b, "POST /filesystem.Filesystem/Stat", &token, json!({})).await;
        assert_eq!(home["entry"]["path"], "/home/user");
        call(&e2b, &format!("DELETE /sandboxes/{id}"), &key, Value::Null).await;
    }
}

async fn use_snapshots(daemon: &Daemon, internet: &Internet, stored: &mut Stored) {
    let Stored { running, paused, suspended, checkpoint, keys, .. } = stored;
    let tenant = daemon.client_with(&keys.tenant);
    daemon.woken(&paused.sandbox).await;
    assert_eq!(paused.next(&tenant).await, 3);
    tenant.delete(&paused.sandbox).await.unwrap();

    // The released program wrote the first snapshot, and today's writes the second.
    for count in 2..=3 {
        daemon.woken(&suspended.sandbox).await;
        assert_eq!(suspended.next(&tenant).await, count);
        daemon.assert_clock(&suspended.sandbox).await;
        assert_eq!(daemon.sh(&suspended.sandbox, "echo $GREETING $COLOUR").await, "hello green");
        assert_network(daemon, internet, &suspended.sandbox, false).await;
        tenant.suspend(&suspended.sandbox).await.unwrap();
    }

    for disk_only in [false, true] {
        let (checkpoint, disk_only) = (Some(checkpoint.clone()), Some(disk_only));
        let request = CreateSandbox { checkpoint, disk_only, ..CreateSandbox::default() };
        let copy = tenant.create(&request).await.unwrap().id;
        assert_eq!(daemon.sh(&copy, "cat /file").await, "saved");
        if disk_only == Some(false) {
            assert_eq!(running.within(&copy).next(&tenant).await, 2);
        }
        tenant.delete(&copy).await.unwrap();
    }

    assert_eq!(daemon.sh(&running.sandbox, "cat /file").await, "changed");
    tenant.roll_back(&running.sandbox, &to(checkpoint)).await.unwrap();
    assert_eq!(daemon.sh(&running.sandbox, "cat /file").await, "saved");
    assert_eq!(running.next(&tenant).await, 2);
    assert_network(daemon, internet, &running.sandbox, true).await;
}

//! The upgrade test from the fixtures in `tests/releases`, and the recording of those.

use std::fs;
use std::path::{Path, PathBuf};

use kindling_client::model::Wake;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::fixtures::{self, read_json, write_json};
use super::populate::{Keys, assert_tenant_works, populate};
use super::replies::{self, items};
use super::{released_daemon, surface, text};
use crate::harness::internet::Internet;
use crate::harness::{BARE, Daemon, assert_refused, is_in_the_rig, setting};

const NO_FIXTURES: &str = "the fixtures are not there";

fn releases_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("releases")
}

fn releases() -> Vec<PathBuf> {
    let releases = fixtures::folders(&releases_folder());
    assert!(!releases.is_empty());
    releases
}

#[tokio::test]
async fn no_route_field_flag_setting_or_metric_has_gone() {
    if is_in_the_rig(NO_FIXTURES) {
        return;
    }
    let todays = surface::read(&Daemon::start(BARE).await).await;
    for release in releases() {
        let lines = fs::read_to_string(release.join("surface.txt")).unwrap();
        surface::assert_kept(&lines.lines().map(Into::into).collect(), &todays);
    }
}

#[tokio::test]
async fn the_stored_formats_of_each_release_open() {
    if is_in_the_rig(NO_FIXTURES) {
        return;
    }
    let internet = Internet::start();
    for release in releases() {
        let mut daemon = Daemon::stopped();
        fixtures::restore(&release, daemon.state());
        internet.serve(&mut daemon, "").await;
        daemon.await_templates().await;
        let mut expected = read_json(&release.join("replies.json"));
        remove_vms(&mut expected);
        replies::assert_kept(&expected, &replies::read(&daemon).await);

        // The manifest is read and its checksum is right, or the missing memory would not be met.
        let sandboxes = items(&mut expected["/v1/sandboxes"]);
        for sandbox in sandboxes.iter().filter(|it| it["state"] == "suspended") {
            let woken = daemon.wake(&text(&sandbox["id"]), &Wake::default()).await;
            assert_refused(woken, 409, "cannot be loaded: its file vmstate cannot be read");
        }
        let keys = read_json(&release.join("tenant-keys.json"));
        let keys = Keys { tenant: text(&keys["tenant"]), revoked: text(&keys["revoked"]) };
        assert_tenant_works(&daemon, &internet, &keys).await;
    }
}

/// Changes the replies to those of a host that has lost its VMs, and has today's `base`.
fn remove_vms(replies: &mut Value) {
    let mut e2b_paths = Vec::new();
    for sandbox in items(&mut replies["/v1/sandboxes"]) {
        if sandbox["state"] != "suspended" {
            sandbox["state"] = "failed".into();
            sandbox.as_object_mut().unwrap().remove("failure");
            e2b_paths.push(format!("/sandboxes/{}", text(&sandbox["id"]).replace('-', "")));
        }
    }
    // E2B has no failed sandboxes.
    replies.as_object_mut().unwrap().retain(|path, _| !e2b_paths.contains(path));
    for tenant in items(&mut replies["/v1/tenants"]) {
        tenant["usage"] = json!({"memory_mib": 0});
    }
    for template in items(&mut replies["/v1/templates"]) {
        template.as_object_mut().unwrap().remove("disk_mib");
    }
}

#[tokio::test]
#[ignore = "it is no test, and replaces fixtures; make record-release runs it"]
async fn record_the_released_program() {
    let (internet, mut daemon) = (Internet::start(), released_daemon());
    internet.serve(&mut daemon, "").await;
    let surface: String = surface::read(&daemon).await.into_iter().map(|it| it + "\n").collect();
    let Keys { tenant, revoked } = populate(&daemon, &internet).await.keys;
    let replies = replies::read(&daemon).await;
    assert!(daemon.end(Signal::TERM));

    let folder = releases_folder().join(setting("KINDLING_TEST_RELEASE"));
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("surface.txt"), surface).unwrap();
    write_json(&folder.join("replies.json"), &replies);
    write_json(&folder.join("tenant-keys.json"), &json!({"tenant": tenant, "revoked": revoked}));
    fixtures::save(daemon.state(), &folder);
    // Only a daemon that runs deletes its sandboxes when it is dropped.
    internet.serve(&mut daemon, "").await;
}

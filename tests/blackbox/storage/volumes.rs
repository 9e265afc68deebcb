//! Volumes, with no bucket.

use std::process::Command;

use kindling_client::Place;
use kindling_client::model::{
    CreateVolume, Quota, RunCommand, SandboxSpec, UpdateSandbox, UpdateVolume, VolumeMount,
};

use super::{DISK_ONLY, mounting, new_volume, read, sh, writer};
use crate::harness::program::{assert_fails, printed};
use crate::harness::{BARE, Daemon, assert_refused, eventually};
use crate::lifecycle::to;

/// For a daemon whose only snapshot is one volume's. Only a test may parse that on the host.
async fn assert_clean(daemon: &Daemon) {
    daemon.await_snapshots(1).await;
    let disk = daemon.snapshots()[0].join("disk.ext4");
    let header = printed(Command::new("dumpe2fs").arg("-h").arg(&disk));
    assert!(header.contains(" clean\n") && !header.contains("needs_recovery"), "{header}");
    printed(Command::new("e2fsck").arg("-fn").arg(disk));
}

#[tokio::test]
async fn a_volume_has_all_that_was_written_after_a_delete_an_expiry_or_a_suspend() {
    let daemon = Daemon::start(BARE).await;
    new_volume(&daemon, "work").await;
    let id = writer(&daemon, "work").await;
    daemon.sh(&id, "echo deleted > /data/log").await;
    daemon.delete(&id).await.unwrap();
    assert_clean(&daemon).await;

    let id = writer(&daemon, "work").await;
    daemon.sh(&id, "echo expired >> /data/log").await;
    daemon
        .update(&id, &UpdateSandbox { ttl_s: Some(Some(1)), ..Default::default() })
        .await
        .unwrap();
    eventually(None, async || daemon.volume("work").await.unwrap().attached_to).await;
    assert_clean(&daemon).await;

    let id = writer(&daemon, "work").await;
    daemon.sh(&id, "echo suspended >> /data/log").await;
    daemon.suspend(&id).await.unwrap();
    assert_eq!(read(&daemon, "work", "log").await, "deleted\nexpired\nsuspended");
    assert_eq!(daemon.sh(&id, "echo woken >> /data/log; wc -l < /data/log").await, "4");
    daemon.suspend(&id).await.unwrap();
    daemon.delete(&id).await.unwrap();
    assert_clean(&daemon).await;
}

#[tokio::test]
async fn a_volume_has_what_was_synced_after_its_vm_or_its_host_is_killed_mid_write() {
    let mut daemon = Daemon::start(BARE).await;
    new_volume(&daemon, "work").await;
    let id = writer(&daemon, "work").await;
    let churn = RunCommand::shell(
        "while :; do head -c 1M /dev/urandom > /data/churn; sync /data/churn; done",
    );
    daemon.start(&id, &churn).await.unwrap();
    daemon.sh(&id, "echo one > /data/one; sync /data/one /data").await;
    daemon.kill_vm(&id).await;
    assert_eq!(read(&daemon, "work", "one").await, "one");

    daemon.wake(&id, &DISK_ONLY).await.unwrap();
    daemon.start(&id, &churn).await.unwrap();
    daemon.sh(&id, "echo two > /data/two; sync /data/two /data").await;
    daemon.crash_host().await;
    daemon.serve(BARE).await;
    daemon.delete(&id).await.unwrap();
    let id = writer(&daemon, "work").await;
    assert_eq!(
        daemon
            .sh(&id, "cat /data/one /data/two; dmesg | grep -ci 'ext4-fs error\\|unchecked' || :")
            .await,
        "one\ntwo\n0"
    );
}

#[tokio::test]
async fn a_volume_has_one_writer_and_its_readers_forks_and_rollbacks_change_nothing() {
    let daemon = Daemon::start(BARE).await;
    new_volume(&daemon, "work").await;
    let id = writer(&daemon, "work").await;
    daemon.sh(&id, "echo first > /data/file").await;
    assert_eq!(daemon.volume("work").await.unwrap().attached_to.as_ref(), Some(&id));
    assert_refused(daemon.create_with(&mounting("work", false)).await, 409, &id);
    assert_refused(daemon.delete_volume("work").await, 409, &id);
    assert_refused(daemon.make_folder(Place::new("volume:work", "new")).await, 409, &id);

    let reader = daemon.create_with(&mounting("work", true)).await.unwrap().id;
    assert_eq!(daemon.sh(&reader, "cat /data/file; ! touch /data/file").await, "first");
    daemon.sh(&reader, "mount -o remount,rw /data && echo forced > /data/file; sync").await;
    let child = daemon.children(&id, 1).await.remove(0);
    assert_eq!(daemon.sh(&child, "cat /data/file; echo child > /data/file").await, "first");
    for other in [reader, child] {
        daemon.delete(&other).await.unwrap();
    }
    assert_eq!(read(&daemon, "work", "file").await, "first");

    let checkpoint = daemon.saved(&id).await;
    daemon.sh(&id, "echo second > /data/file").await;
    daemon.roll_back(&id, &to(&checkpoint)).await.unwrap();
    assert_eq!(daemon.sh(&id, "cat /data/file").await, "first");
    assert_eq!(daemon.volume("work").await.unwrap().attached_to, None);
    daemon.delete(&id).await.unwrap();
    assert_eq!(read(&daemon, "work", "file").await, "second");
}

#[tokio::test]
async fn the_command_line_creates_fills_clones_and_grows_a_volume() {
    let (daemon, folder) = (Daemon::start(BARE).await, tempfile::tempdir().unwrap());
    let command = |line: &str| {
        let mut command = daemon.kindling(&line.split(' ').collect::<Vec<_>>());
        command.current_dir(folder.path());
        command
    };
    let run = |line: &str| printed(&mut command(line));
    std::fs::create_dir(folder.path().join("notes")).unwrap();
    std::fs::write(folder.path().join("notes/a"), "apple").unwrap();
    run("volume create work --size-mib 64");
    run("cp notes volume:work:/");
    run("run --volume work:/data cp /data/notes/a /data/b");
    run("volume create copy --from work");
    run("file rm -r volume:work notes");
    let listed = run("file ls volume:work");
    assert!(listed.lines().count() == 2 && listed.ends_with(" b"), "{listed}");
    assert_eq!(run("cp volume:copy:../notes/a -"), "apple");
    assert_fails(&mut command("cp volume:copy:/absent -"), 1, "absent");

    run("volume grow copy --size-mib 512");
    let free = run("run --volume copy:/data df -BM --output=avail /data");
    assert!(
        free.lines().last().unwrap().trim_matches([' ', 'M']).parse::<u32>().unwrap() > 400,
        "{free}"
    );
    run("volume rm work");
    assert_eq!(run("volume ls").lines().count(), 2);
}

#[tokio::test]
async fn volumes_belong_to_a_tenant_and_count_in_its_quota() {
    let daemon = Daemon::start(BARE).await;
    let [acme, rival] = [daemon.key_for("acme").await, daemon.key_for("rival").await]
        .map(|key| daemon.client_with(&key));
    daemon
        .set_quota("acme", &Quota { disk_mib: Some(4096 + 200), ..Quota::default() })
        .await
        .unwrap();
    new_volume(&acme, "work").await;
    let id = writer(&acme, "work").await;
    assert_eq!(acme.tenants().await.unwrap()[0].usage.disk_mib, 4096 + 128);
    let new = |name: &str, size_mib| CreateVolume { name: name.into(), size_mib, from: None };
    let grow = |size_mib| UpdateVolume { size_mib: Some(size_mib) };
    assert_refused(acme.create_volume(&new("more", Some(128))).await, 429, "disk");
    assert_refused(acme.update_volume("work", &grow(256)).await, 429, "disk");
    assert_refused(acme.update_volume("work", &grow(64)).await, 400, "128");
    assert_refused(acme.create_volume(&new("work", Some(16))).await, 409, "work");
    assert_refused(acme.create_volume(&new("../up", Some(16))).await, 400, "name");
    assert_refused(acme.create_volume(&new("none", None)).await, 400, "size_mib");
    assert_refused(
        acme.create_volume(&new("huge", Some(u32::MAX))).await,
        400,
        "limits.volume_mib",
    );
    let full =
        acme.exec(&id, &RunCommand::shell("yes | head -c 200M > /data/large")).await.unwrap();
    assert!(full.stderr.contains("No space left"), "{full:?}");
    sh(&acme, &id, "rm /data/large").await;

    assert_eq!(rival.volumes().await.unwrap(), []);
    for name in ["work", "work@acme"] {
        assert_refused(rival.volume(name).await, 404, "work");
        assert_refused(rival.create_with(&mounting(name, true)).await, 404, "work");
        assert_refused(
            rival.list_files(Place::new(&format!("volume:{name}"), "/")).await,
            404,
            "work",
        );
    }
    for path in ["data", "/", "/proc/x"] {
        let mount = VolumeMount { name: "work".into(), path: path.into(), read_only: true };
        assert_refused(
            rival
                .create_with(&SandboxSpec { volumes: Some(vec![mount]), ..Default::default() })
                .await,
            400,
            &format!("{path:?}"),
        );
    }
    assert_eq!(daemon.volumes().await.unwrap()[0].name, "work@acme");
    acme.delete(&id).await.unwrap();
    acme.delete_volume("work").await.unwrap();
    assert_eq!(acme.tenants().await.unwrap()[0].usage.disk_mib, 0);
}

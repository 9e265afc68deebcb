//! Files and folders, in and out.

use std::fs;

use kindling_client::Place;
use kindling_client::model::{ChangeKind, FileKind};
use serde_json::json;

use super::whole;
use crate::harness::internet::shell;
use crate::harness::program::{assert_fails, outcome, printed};
use crate::harness::{BARE, Daemon, assert_refused, eventually, host, is_in_the_rig};

#[tokio::test]
async fn files_are_written_whole_listed_moved_and_removed() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let (at, odd) = (|path| Place::new(&id, path), "new/a b&c=+%20\n$(é)");
    for len in [0, 65_537] {
        let bytes: Vec<u8> = (0..len).map(|_| fastrand::u8(..)).collect();
        let file = daemon.put(&id, odd, &bytes[..]).await;
        assert_eq!(
            (file.path, file.size_bytes, &*file.mode),
            (format!("/root/{odd}"), len, "0644")
        );
        assert!(daemon.fetch(&id, odd).await == bytes);
    }
    assert!(daemon.fetch(&id, "/proc/version").await.starts_with(b"Linux"));

    daemon
        .sh(
            &id,
            "mkdir d; cd d; echo old > f; chmod 751 f; chown user f; ln -s f link; mkfifo pipe",
        )
        .await;
    let (sender, pieces) = tokio::sync::mpsc::channel(1);
    let abort = async {
        sender.send(Ok(vec![1; 1 << 20])).await.unwrap();
        let wrote = "grep -qs '^wchar: [0-9]\\{7\\}' /proc/$(pgrep -f ^kindling-tool)/io && echo yes || true";
        eventually("yes".into(), async || daemon.sh(&id, wrote).await).await;
        sender.send(Err(std::io::ErrorKind::Other.into())).await.unwrap();
    };
    assert!(tokio::join!(abort, daemon.write_file(at("d/f"), None, pieces)).1.is_err());
    eventually("0".into(), async || daemon.sh(&id, "pgrep -cf ^kindling-tool || true").await).await;
    assert_eq!(daemon.sh(&id, "cat d/f; ls -A d").await, "old\nf\nlink\npipe");
    daemon.put(&id, "d/link", "new").await;
    assert_eq!(daemon.sh(&id, "stat -c '%a %U' d/f; cat d/f").await, "751 user\nnew");
    let listed =
        daemon.list_files(at("d")).await.unwrap().into_iter().map(|it| (it.kind, it.target));
    assert!(listed.eq([
        (FileKind::File, None),
        (FileKind::Symlink, Some("f".into())),
        (FileKind::Other, None)
    ]));
    daemon.sh(&id, "mkdir many; cd many; touch {001..250}").await;
    let names = daemon.list_files(at("many")).await.unwrap().into_iter().map(|it| it.name);
    assert!(names.eq((1..=250).map(|n| format!("{n:03}"))));

    let user = |path| Place { user: Some("user"), ..at(path) };
    assert_eq!(daemon.make_folder(user("a/b")).await.unwrap().uid, 1000);
    assert_refused(
        daemon.write_file(user("/etc/x"), None, whole(vec![0; 8 << 20])).await,
        403,
        "Permission denied",
    );
    assert_refused(daemon.read_file(at("absent")).await, 404, "\"absent\"");
    assert_refused(daemon.read_file(at("d")).await, 409, "Is a directory");
    assert_refused(daemon.read_file(at("d/pipe")).await, 400, "a pipe");
    assert_refused(daemon.stat(at(""), false).await, 400, "path is missing");
    assert_refused(daemon.write_tar(at("t"), whole(vec![b'x'; 2000])).await, 400, "no tar archive");
    assert_refused(daemon.remove_file(at("d"), false).await, 409, "not empty");
    assert_eq!(daemon.move_file(at("d"), "/dev/shm/e/d").await.unwrap().kind, FileKind::Directory);
    assert_eq!(
        daemon.sh(&id, "test ! -e d && stat -c %U /dev/shm/e/d/f && ls -A /dev/shm/e").await,
        "user\nd"
    );
    printed(&mut daemon.kindling(&["file", "rm", "-r", &id, "/dev/shm/e"]));
    assert_fails(&mut daemon.kindling(&["file", "stat", &id, "/dev/shm/e"]), 1, "No such file");
}

#[tokio::test]
async fn a_watch_tells_each_change_until_its_folder_is_gone() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    daemon.sh(&id, "mkdir -p /w/old /elsewhere/inner").await;
    let mut watch = daemon.watch(Place::new(&id, "/w"), true).await.unwrap();
    let mut hears = async |expected: &[(ChangeKind, &str)]| {
        for (kind, path) in expected {
            let change = watch.next().await.unwrap().unwrap();
            assert_eq!((change.kind, &*change.path), (*kind, *path));
        }
    };
    use ChangeKind::{Attributes, Created, Modified, Removed};
    daemon.put(&id, "/w/old/f", "x").await;
    hears(&[(Created, "/w/old/f")]).await;
    daemon.sh(&id, "echo >> /w/old/f; chmod +x /w/old/f; mv /elsewhere /w/new").await;
    hears(&[
        (Modified, "/w/old/f"),
        (Attributes, "/w/old/f"),
        (Created, "/w/new"),
        (Created, "/w/new/inner"),
    ])
    .await;
    daemon.sh(&id, "mv /w/old/f /w/new/inner/g; mv /w /gone").await;
    hears(&[(Removed, "/w/old/f"), (Created, "/w/new/inner/g"), (Removed, "/w")]).await;
    assert_eq!(watch.next().await.unwrap(), None);
}

#[tokio::test]
async fn a_file_larger_than_the_guests_memory_streams_and_a_full_disk_says_so() {
    let daemon = Daemon::start(BARE).await;
    let is_brief = is_in_the_rig("it would take too long with 256 MiB; 32 are moved instead");
    let (file_mib, disk_mib) = if is_brief { (32, 64) } else { (256, 320) };
    let archive = daemon.upload_bytes(crate::templates::images::busybox_root()).await;
    daemon
        .built(json!({"name": "small", "tar": archive, "memory_mib": 192, "disk_mib": disk_mib}))
        .await;
    let id = daemon.sandbox_of("small").await;
    let (folder, remote) = (tempfile::tempdir().unwrap(), format!("{id}:/large"));
    shell(&format!("head -c {file_mib}M /dev/urandom > large"), folder.path());
    let before = host::resident_mib(daemon.pid());
    fs::write(format!("/proc/{}/clear_refs", daemon.pid()), "5").unwrap();
    let cp = |from: &str, to: &str| {
        let mut command = daemon.kindling(&["cp", from, to]);
        command.current_dir(folder.path());
        command
    };
    printed(&mut cp("large", &remote));
    assert_fails(&mut cp("large", &remote), 1, "No space left");
    printed(&mut cp(&remote, "back"));
    shell("cmp large back", folder.path());
    let peak_kib: u64 =
        host::status(daemon.pid(), "VmHWM").trim_end_matches(" kB").parse().unwrap();
    assert!(peak_kib >> 10 < before + 32, "from {before} MiB to {peak_kib} KiB");
    let more = daemon.write_file(Place::new(&id, "/more"), None, whole(vec![1; 64 << 20]));
    assert_refused(more.await, 507, "No space left");
}

#[tokio::test]
async fn cp_copies_folders_as_cp_does_and_never_writes_outside_its_target() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let home = tempfile::tempdir().unwrap();
    let cp = |from: &str, to: &str| {
        let [from, to] = [from, to].map(|path| path.replace("ID", &id));
        outcome(daemon.kindling(&["cp", &from, &to]).current_dir(home.path()))
    };
    shell(
        "mkdir -p app/empty out victim; cd app; echo hi > run; chmod 755 run; ln run again; ln -s run link",
        home.path(),
    );
    for (from, to) in [
        ("app", "ID:/tmp"),
        ("app/.", "ID:/tmp/flat"),
        ("app/run", "ID:bin/"),
        ("ID:/tmp/app", "back"),
        ("ID:bin/run", "out"),
    ] {
        assert_eq!(cp(from, to), (0, vec![], String::new()), "{from}");
    }
    assert_eq!(
        daemon.sh(&id, "stat -c %a:%h /tmp/app/run /tmp/flat/run bin/run").await,
        "755:2\n755:2\n755:1"
    );
    shell(
        "diff -r --no-dereference app back && test -x out/run -a back/run -ef back/again",
        home.path(),
    );
    assert_eq!(cp("ID:bin/run", "-").1, b"hi\n");

    // One download leaves links, and the next would write through them.
    let victim = home.path().join("victim");
    daemon
        .sh(
            &id,
            &format!("mkdir trap; ln -s {} trap/far; ln -s ../victim trap/near", victim.display()),
        )
        .await;
    assert_eq!(cp("ID:trap/.", "out").0, 0);
    daemon
        .sh(&id, "cd trap; rm far near; mkdir far near; touch far/x near/x; chmod 4777 far/x")
        .await;
    for (from, to) in
        [("ID:trap/near", "out"), ("ID:trap/near/.", "out/near/"), ("ID:bin/run", "out/far")]
    {
        assert!(cp(from, to).2.contains("is a link"), "{to}");
    }
    assert_eq!(cp("ID:trap/.", "out").0, 0);
    assert_eq!(shell("ls -A victim; find out -perm -4000; ls out/far", home.path()), "x");
}

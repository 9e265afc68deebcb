//! Paths as people type them, names that are not Unicode, and files that cannot be replaced.

use kindling_client::Place;

use super::whole;
use crate::harness::{BARE, Daemon};

#[tokio::test]
async fn whatever_a_listing_gives_can_be_sent_back() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    // The second name is the character that stands for the first one's last byte.
    let make =
        r"mkdir -p /w/$'\xff'; cd /w/$'\xff'; echo 1 > $'caf\xe9'; echo 2 > $'caf\xf4\x8f\xbb\xa9'";
    daemon.sh(&id, make).await;
    let folder = daemon.list_files(Place::new(&id, "/w")).await.unwrap().remove(0).path;
    let mut contents = Vec::new();
    for file in daemon.list_files(Place::new(&id, &folder)).await.unwrap() {
        contents.extend(daemon.fetch(&id, &file.path).await);
        let moved = format!("{}.old", file.path);
        daemon.move_file(Place::new(&id, &file.path), &moved).await.unwrap();
        daemon.put(&id, &file.path, "new").await;
        daemon.remove_file(Place::new(&id, &moved), false).await.unwrap();
    }
    assert_eq!(contents, b"1\n2\n");
    assert_eq!(daemon.sh(&id, r"cat /w/$'\xff/caf\xe9'; ls /w/* | wc -l").await, "new2");

    // The bytes themselves do as well.
    let path = format!("/v1/sandboxes/{id}/files?path=/w/%FF/caf%E9");
    assert_eq!(daemon.send("GET", &path, &[], "").await.unwrap().bytes().await.unwrap(), b"new");
}

#[tokio::test]
async fn a_put_finds_the_home_and_writes_through_links_and_into_proc() {
    let daemon = Daemon::start(BARE).await;
    let id = daemon.new_sandbox().await;
    let as_user = |path| Place { user: Some("user"), ..Place::new(&id, path) };
    assert_eq!(daemon.put(&id, "~/x", "").await.path, "/root/x");
    let file = daemon.write_file(as_user("~/x"), None, whole("")).await.unwrap();
    assert_eq!(file.path, "/home/user/x");
    assert_eq!(daemon.move_file(as_user("~/x"), "~/y").await.unwrap().path, "/home/user/y");
    assert_eq!(daemon.put(&id, "~x", "").await.path, "/root/~x");

    let make = "echo longer > one; ln one two; touch source target; mount --bind source target";
    daemon.sh(&id, make).await;
    for (path, bytes) in [("one", "1 "), ("target", "2 "), ("/proc/sys/vm/swappiness", "3")] {
        daemon.put(&id, path, bytes).await;
    }
    assert_eq!(daemon.sh(&id, "cat one two source /proc/sys/vm/swappiness").await, "1 1 2 3");
}

//! The `docker` preset pulls, builds, runs and composes, under its sandbox's policy.

use std::fs;

use super::{build_preset, stocked_daemon};
use crate::harness::internet::Internet;
use crate::harness::program::printed;
use crate::templates::images::{Image, Tar, busybox_root, digest};

const DOCKERFILE: &str = r#"FROM allowed.test/team/app
USER root
ENTRYPOINT ["/bin/busybox"]
RUN ["/bin/busybox", "wget", "-qO", "/built", "http://allowed.test/built"]
"#;

/// Docker gives a TLS handshake 10 s, and in the rig its first ones take longer.
const PULL: &str = "for try in 1 2 3 4 5; do
    docker pull allowed.test/team/app 2> /log && exit; grep 'handshake timeout' /log || break
done; cat /log; false";

/// One container asks another for a file, by its service's name.
const COMPOSE: &str = r#"services:
  web: {image: app, command: httpd -f -h /, stop_signal: SIGKILL}
  client:
    image: app
    depends_on: [web]
    command: sh -c 'until busybox wget -qO- http://web/built; do busybox sleep 1; done'
"#;

/// The first mounts are `base`'s curl, and the last mount is what the docs advise.
const HTTPS: &str = "docker run --rm -v /usr:/usr -v /lib:/lib -v /lib64:/lib64 \
    -v /etc/ssl/certs/ca-certificates.crt:/etc/ssl/certs/ca-certificates.crt:ro \
    --entrypoint /usr/bin/curl app -sS https://allowed.test/ https://denied.test/";

#[tokio::test]
async fn a_container_is_built_and_run_and_reaches_only_what_is_allowed() {
    let internet = Internet::start();
    let groups = Tar::new().file("etc/group", "root:x:0:\n").finish();
    let (image, folder) =
        (Image::new("amd64", &[busybox_root(), groups]), internet.folder().join("v2/team/app"));
    let blobs = image.blobs.iter().map(|blob| ("blobs", digest(blob), blob));
    let names = ["latest".into(), digest(&image.manifest)];
    for (kind, name, bytes) in blobs.chain(names.map(|it| ("manifests", it, &image.manifest))) {
        fs::create_dir_all(folder.join(kind)).unwrap();
        fs::write(folder.join(kind).join(name), bytes).unwrap();
    }
    let daemon = stocked_daemon(&internet).await;
    build_preset(&daemon, "docker");
    let id = printed(&mut daemon.kindling(&["create", "-t", "docker", "--allow", "allowed.test"]));
    daemon.put(&id, "/job/Dockerfile", DOCKERFILE).await;
    daemon.put(&id, "/job/compose.yaml", COMPOSE).await;

    daemon.sh(&id, PULL).await;
    let denied = daemon.sh(&id, "! docker pull denied.test/team/app 2>&1").await;
    assert!(denied.contains("403") || denied.contains("no rule allows"), "{denied}");
    daemon.sh(&id, "sudo -u user docker build --quiet --tag app /job").await;
    let replies = daemon.sh(&id, HTTPS).await;
    assert!(
        replies.starts_with("allowed.test got") && replies.contains("no rule allows"),
        "{replies}"
    );
    let compose = "cd /job; docker compose run --rm -T client 2> /log || cat /log";
    assert_eq!(daemon.sh(&id, compose).await, "allowed.test got 0 bytes by HTTP/1.1");
    let heard = internet.heard();
    assert!(!heard.iter().any(|line| line.contains("203.0.113.20")), "{heard:?}");
}

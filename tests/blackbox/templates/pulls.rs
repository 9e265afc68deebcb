//! Images from a registry, and from archives.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use kindling_client::Client;
use kindling_client::model::{IssueKey, RunCommand};
use serde_json::json;

use super::images::{Image, SURVEY, Tar, config, digest, gzip, index, layers};
use super::registry::{BY_PASSWORD, BY_TOKEN, LOGIN, Registry};
use crate::harness::program::{assert_fails, printed};
use crate::harness::{BARE, Daemon};

#[tokio::test]
async fn a_pulled_image_keeps_its_layers_meaning_and_its_settings() {
    let (registry, daemon) = (Registry::start().await, Daemon::start(BARE).await);
    let (image, foreign) =
        (Image::new("amd64", &layers()), Image::new("arm64", &[Tar::new().finish()]));
    registry.push(&image, "amd");
    registry.push(&foreign, "arm");
    registry.push_manifest(&index(&[&foreign, &image]), "both");
    let pull = |host: &str, tail: &str, more: &[&str]| {
        let image = format!("{host}/team/app{tail}");
        let mut command = daemon.kindling(&["template", "build", "app", "--image", &image]);
        command.args(more).env("DOCKER_CONFIG", registry.folder.path());
        command
    };
    for host in [BY_PASSWORD, BY_TOKEN] {
        assert_fails(&mut pull(host, ":both", &[]), 1, "docker login");
    }
    let login = json!({"auth": BASE64_STANDARD.encode(LOGIN)});
    let stored = json!({"auths": {BY_PASSWORD: login, BY_TOKEN: login}});
    fs::write(registry.folder.path().join("config.json"), format!("\u{feff}{stored}\r\n")).unwrap();
    assert_fails(&mut pull(BY_PASSWORD, ":absent", &[]), 1, "404 Not Found");
    assert_fails(&mut pull(BY_PASSWORD, ":arm", &[]), 1, "made for linux/arm64");
    let second = registry.path_of(&image.blobs[1]);
    fs::write(&second, vec![0; image.blobs[1].len()]).unwrap();
    assert_fails(&mut pull(BY_PASSWORD, ":both", &[]), 1, "layer 2: its digest is wrong");
    fs::write(&second, &image.blobs[1]).unwrap();

    let log = printed(&mut pull(BY_TOKEN, ":both", &[]));
    assert!(
        log.contains("Layer 1 of 3 is cached") && log.contains("Pulling layer 2 of 3"),
        "{log}"
    );
    let id = daemon.sandbox_of("app").await;
    assert_eq!(daemon.sh(&id, SURVEY[0]).await, SURVEY[1]);
    let own = RunCommand {
        user: Some("root".into()),
        cwd: Some("/bin".into()),
        env: Some([("WORD".into(), "own".into())].into()),
        ..RunCommand::shell("echo $(id -u) $PWD $WORD")
    };
    assert_eq!(daemon.exec(&id, &own).await.unwrap().stdout, "0 /bin own\n");
    assert_eq!(
        printed(&mut daemon.kindling(&[
            "run",
            "-t",
            "app",
            "-e",
            "WORD=all",
            "sh",
            "-c",
            "echo $WORD"
        ])),
        "all"
    );
    assert_eq!(daemon.put(&id, "/data/own/new", "").await.uid, 700);
    let again = printed(&mut pull(BY_PASSWORD, &format!("@{}", digest(&image.manifest)), &[]));
    assert!(again.contains("Its layers are cached"), "{again}");

    // The registry is the test's own, and to a tenant it is still an address of the host's.
    let key = daemon
        .issue_key(&IssueKey { tenant: "acme".into(), name: None })
        .await
        .unwrap()
        .key
        .unwrap();
    let tenant = Client::new(&daemon.url(), &key).unwrap();
    let refused =
        super::build(&tenant, json!({"name": "app", "image": format!("{BY_TOKEN}/team/app:amd")}))
            .await;
    assert!(refused.unwrap_err().contains("gateway.open"));
}

/// As `docker save` has long written it.
fn saved(layers: &[Vec<u8>], config: &[u8]) -> Vec<u8> {
    let (names, config_name) = (
        (0..layers.len()).map(|n| format!("{n:064}/layer.tar")),
        format!("{}.json", &digest(config)[7..]),
    );
    let manifest = json!([{"Config": config_name, "Layers": names.clone().collect::<Vec<_>>()}]);
    let tar = names.zip(layers).fold(Tar::new(), |tar, (name, layer)| tar.file(&name, layer));
    tar.file(&config_name, config).file("manifest.json", manifest.to_string()).finish()
}

#[tokio::test]
async fn saved_images_and_layouts_build_and_damaged_ones_are_refused() {
    let daemon = Daemon::start(BARE).await;
    let (layers, folder) = (layers(), tempfile::tempdir().unwrap());
    let (image, whole) = (Image::new("amd64", &layers), saved(&layers, &config("amd64", &layers)));
    let blobs = folder.path().join("layout/blobs/sha256");
    fs::create_dir_all(&blobs).unwrap();
    for blob in image.blobs.iter().chain([&image.manifest]) {
        fs::write(blobs.join(&digest(blob)[7..]), blob).unwrap();
    }
    let marker = br#"{"imageLayoutVersion": "1.0.0"}"#.to_vec();
    for (name, bytes) in [
        ("layout/index.json", index(&[&image])),
        ("layout/oci-layout", marker),
        ("saved.tgz", gzip(&whole)),
    ] {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    for name in ["saved.tgz", "layout"] {
        printed(
            daemon.kindling(&["template", "build", name, "--tar", name]).current_dir(folder.path()),
        );
        assert_eq!(daemon.sh(&daemon.sandbox_of(name).await, SURVEY[0]).await, SURVEY[1]);
    }

    let (one, other) = ([Tar::new().file("a", "1").finish()], [Tar::new().file("a", "2").finish()]);
    for (bytes, words) in [
        (b"not an archive at all".repeat(99), "no tar archive"),
        (Vec::new(), "holds no file"),
        (whole[..100_000].into(), "cut short"),
        (gzip(&whole)[..100_000].into(), "compressed data is damaged"),
        (Tar::new().file("a/../../escape", "").finish(), "leads out of the root"),
        (
            Tar::new()
                .file(&format!("{:064}/layer.tar", 0), "")
                .file("manifest.json", "[{")
                .finish(),
            "no valid manifest",
        ),
        (saved(&one, &config("amd64", &other)), "layer 1: its digest is wrong"),
    ] {
        daemon
            .assert_build_fails(
                json!({"name": "bad", "tar": daemon.upload_bytes(bytes).await}),
                words,
            )
            .await;
    }
    assert_eq!(daemon.templates().await.unwrap().len(), 3);
}

#[tokio::test]
async fn layers_mean_the_same_when_a_guest_unpacks_them() {
    let settings = format!("{BARE}unpack_on_host = false");
    let (registry, daemon) = (Registry::start().await, Daemon::start(&settings).await);
    let image = Image::new("amd64", &layers());
    registry.push(&image, "amd");
    let (username, password) = LOGIN.split_once(':').unwrap();
    let request = json!({
        "name": "app", "image": format!("{BY_PASSWORD}/team/app:amd"),
        "registry_auth": {"username": username, "password": password},
    });
    assert!(!daemon.built(request).await.contains("Making its disk"));
    let id = daemon.sandbox_of("app").await;
    assert_eq!(daemon.sh(&id, SURVEY[0]).await, SURVEY[1]);

    let escape = daemon.upload_bytes(Tar::new().file("../out", "x").finish()).await;
    daemon.assert_build_fails(json!({"name": "bad", "tar": escape}), "leads out of the root").await;
}

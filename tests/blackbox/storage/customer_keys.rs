//! A tenant's own key, in a real Vault, and in moto's imitation of AWS KMS.

use std::path::{Path, PathBuf};

use kindling_client::model::{
    CreateBackup, KeyState, SandboxSpec, SecretValue, SetCustomerKey, State,
};
use kindling_client::{Client, Place};
use rustix::process::Signal;
use serde_json::json;

use super::artifacts::settings;
use super::{mounting, new_volume, read, sh};
use crate::harness::engines::{Kms, Minio, Vault};
use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, assert_refused, eventually, is_in_the_rig, scan};
use crate::lifecycle::Counter;

const PLACES: [&str; 5] = ["memory", "disk", "volume", "env", "secret"];

pub fn markers(tenant: &str) -> [String; 5] {
    PLACES.map(|place| format!("marker-of-{tenant}-in-{place}"))
}

/// Returns a counter in a running sandbox that has the tenant's markers in all places.
pub async fn plant_markers(client: &Client, tenant: &str) -> Counter {
    let [memory, disk, volume, env, secret] = markers(tenant);
    let secret = json!({"value": secret, "hosts": ["a.test"]});
    client.put_secret("api", &serde_json::from_value(secret).unwrap()).await.unwrap();
    new_volume(client, "work").await;
    let request =
        SandboxSpec { env: Some([("MARK".into(), env)].into()), ..mounting("work", false) };
    let id = client.create_with(&request).await.unwrap().id;
    sh(
        client,
        &id,
        &format!("echo {memory} > /dev/shm/mark; echo {disk} > /mark; echo {volume} > /data/mark"),
    )
    .await;
    Counter::start(client, &id).await
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let of = |entry: std::fs::DirEntry| match entry.file_type().unwrap() {
        kind if kind.is_dir() => files_in(&entry.path()),
        kind => Vec::from_iter(kind.is_file().then(|| entry.path())),
    };
    entries.flat_map(of).collect()
}

/// For each of the tenant's markers, the files and the objects that hold it, as they are or
/// decompressed.
pub async fn search(daemon: &Daemon, minio: Option<&Minio>, tenant: &str) -> [Vec<String>; 5] {
    let (markers, mut found) = (markers(tenant), <[Vec<String>; 5]>::default());
    let needles = markers.each_ref().map(String::as_str);
    let mut note = |name: &str, holds: [bool; 5]| {
        found.iter_mut().zip(holds).filter(|it| it.1).for_each(|(names, _)| names.push(name.into()))
    };
    let search_object = |bytes: Vec<u8>| {
        let bytes = zstd::decode_all(&*bytes).unwrap_or(bytes);
        needles.map(|needle| memchr::memmem::find(&bytes, needle.as_bytes()).is_some())
    };
    for path in files_in(daemon.state()) {
        let name = path.to_string_lossy();
        note(
            &name,
            match name.contains("/chunks/") {
                true => search_object(std::fs::read(&path).unwrap_or_default()),
                false => scan::file(&path, needles),
            },
        );
    }
    if let Some(minio) = minio {
        for name in minio.names().await {
            note(&name, search_object(minio.get(&name).await.unwrap_or_default()));
        }
    }
    found
}

async fn await_key(daemon: &Daemon, state: KeyState) {
    let expected = (state, state == KeyState::Revoked);
    eventually((expected, None), async || {
        let key = daemon.customer_key("acme").await.unwrap();
        ((key.state, key.sealed), key.reason.filter(|_| (key.state, key.sealed) != expected))
    })
    .await;
}

#[tokio::test]
async fn a_revocation_leaves_nothing_readable_and_giving_the_key_back_restores_everything() {
    let (minio, vault) = (Minio::start().await, Vault::start().await);
    let mut daemon = minio.daemon(&settings()).await;
    let key = daemon.key_for("acme").await;
    let (acme, plain) =
        (daemon.client_with(&key), daemon.client_with(&daemon.key_for("plain").await));
    // The tenant has data in the clear before it adopts its key.
    let mut counter = plant_markers(&acme, "acme").await;
    let (id, checkpoint) = (counter.sandbox.clone(), daemon.saved(&counter.sandbox).await);
    daemon.set_customer_key("acme", &vault.key(6)).await.unwrap();
    assert_eq!(counter.next(&acme).await, 1);
    plain.suspend(&plant_markers(&plain, "plain").await.sandbox).await.unwrap();
    let backup = CreateBackup { url: "s3://test/backups".into(), ..CreateBackup::default() };
    daemon.back_up(&backup).await.unwrap();

    let copy = vault.delete_key().await;
    await_key(&daemon, KeyState::Revoked).await;
    assert_eq!(daemon.state_of(&id).await, State::Suspended);
    assert_eq!(search(&daemon, Some(&minio), "acme").await, <[Vec<String>; 5]>::default());
    // A secret is always sealed, for a tenant with no key under the host's.
    let [memory, disk, volume, env, secret] = search(&daemon, Some(&minio), "plain").await;
    assert!(
        [memory, disk, volume, env]
            .iter()
            .all(|names| names.iter().any(|it| it.starts_with("artifacts/")))
    );
    assert_eq!(secret, [] as [String; 0]);

    daemon.end(Signal::KILL);
    daemon.serve(&settings()).await;
    let (acme, from_checkpoint) = (
        daemon.client_with(&key),
        SandboxSpec { checkpoint: Some(checkpoint), ..Default::default() },
    );
    assert_refused(acme.create_with(&SandboxSpec::default()).await, 403, "revoked");
    assert_refused(acme.create_with(&from_checkpoint).await, 403, "revoked");
    assert_refused(acme.wake(&id, &Default::default()).await, 403, "revoked");
    assert_refused(daemon.read_file(Place::new("volume:work@acme", "mark")).await, 403, "revoked");

    vault.give_back(copy).await;
    await_key(&daemon, KeyState::Active).await;
    assert_eq!(counter.next(&acme).await, 2);
    let show = "cat /dev/shm/mark /mark /data/mark; echo $MARK";
    for id in [id, acme.create_with(&from_checkpoint).await.unwrap().id] {
        assert_eq!(sh(&acme, &id, show).await, markers("acme")[..4].join("\n"));
    }
    assert_eq!(acme.secrets().await.unwrap()[0].name, "api");
    let log = std::fs::read_to_string(daemon.log()).unwrap();
    assert!(!log.contains(Vault::TOKEN) && !log.contains(Minio::PASSWORD));
}

#[tokio::test]
async fn with_no_bucket_a_revocation_seals_a_tenants_template_too() {
    let (vault, daemon) = (Vault::start().await, Daemon::start(BARE).await);
    let (key, folder) = (daemon.key_for("acme").await, tempfile::tempdir().unwrap());
    let acme = daemon.client_with(&key);
    daemon.set_customer_key("acme", &vault.key(6)).await.unwrap();
    std::fs::write(folder.path().join("mark"), &markers("acme")[1]).unwrap();
    std::fs::write(folder.path().join("Dockerfile"), "FROM base\nCOPY mark /mark").unwrap();
    let mut build = daemon.kindling(&["template", "build", "app", "--dockerfile"]);
    printed(build.arg(folder.path().join("Dockerfile")).env("KINDLING_API_KEY", &key));
    plant_markers(&acme, "acme").await;

    let copy = vault.delete_key().await;
    await_key(&daemon, KeyState::Revoked).await;
    assert_eq!(search(&daemon, None, "acme").await, <[Vec<String>; 5]>::default());
    vault.give_back(copy).await;
    await_key(&daemon, KeyState::Active).await;
    let built = SandboxSpec { template: Some("app".into()), ..SandboxSpec::default() };
    assert_eq!(
        sh(&acme, &acme.create_with(&built).await.unwrap().id, "cat /mark").await,
        markers("acme")[1]
    );
    assert_eq!(read(&acme, "work", "mark").await, markers("acme")[2]);
}

#[tokio::test]
async fn a_sealed_vault_is_unreachable_and_a_rotation_frees_the_old_version() {
    let (vault, mut daemon) = (Vault::start().await, Daemon::start(BARE).await);
    let key = daemon.key_for("acme").await;
    let (acme, rival) =
        (daemon.client_with(&key), daemon.client_with(&daemon.key_for("rival").await));
    let changed = |change: fn(&mut kindling_client::model::VaultKey)| {
        let mut key = vault.key(6);
        key.vault.iter_mut().for_each(change);
        key
    };
    assert_refused(
        daemon.set_customer_key("acme", &changed(|it| it.key = "mistyped".into())).await,
        400,
        "not found",
    );
    assert_refused(
        daemon
            .set_customer_key("acme", &changed(|it| it.token = SecretValue("wrong".into())))
            .await,
        400,
        "403",
    );
    assert_refused(daemon.set_customer_key("acme", &SetCustomerKey::default()).await, 400, "vault");
    assert_refused(acme.set_customer_key("acme", &vault.key(6)).await, 403, "admin");
    let token = daemon.state().join("token");
    std::fs::write(&token, format!("\u{feff}{}\r\n", Vault::TOKEN)).unwrap();
    let set = [
        "tenant",
        "key",
        "vault",
        "acme",
        "--key=acme",
        "--lease-s=6",
        "--url",
        &vault.url(),
        "--from-file",
    ];
    assert!(printed(daemon.kindling(&set).arg(token)).contains("active"));
    assert_refused(rival.customer_key("acme").await, 404, "acme");
    assert!(!json!(acme.customer_key("acme").await.unwrap()).to_string().contains(Vault::TOKEN));

    let id = acme.create_with(&SandboxSpec::default()).await.unwrap().id;
    vault.call("POST sys/seal", json!({})).await;
    await_key(&daemon, KeyState::Unreachable).await;
    // Creates go on until the lease ends.
    tokio::time::sleep(std::time::Duration::from_secs(6)).await;
    assert_refused(acme.create_with(&SandboxSpec::default()).await, 503, "sealed");
    sh(&acme, &id, "echo kept > /dev/shm/file").await;
    vault.unseal().await;
    await_key(&daemon, KeyState::Active).await;

    acme.suspend(&id).await.unwrap();
    vault.call("POST transit/keys/acme/rotate", json!({})).await;
    printed(&mut daemon.kindling(&["tenant", "key", "rotate", "acme"]));
    vault.call("POST transit/keys/acme/config", json!({"min_decryption_version": 2})).await;
    daemon.end(Signal::TERM);
    daemon.serve(BARE).await;
    await_key(&daemon, KeyState::Active).await;
    assert_eq!(sh(&daemon.client_with(&key), &id, "cat /dev/shm/file").await, "kept");
}

#[tokio::test]
async fn a_key_in_kms_seals_and_rotates_and_its_deletion_is_a_revocation() {
    if is_in_the_rig("it has no Python for moto") {
        return;
    }
    let (kms, daemon) = (Kms::start().await, Daemon::start(BARE).await);
    let made = kms.call("CreateKey", json!({})).await;
    let key_id = made["KeyMetadata"]["KeyId"].as_str().unwrap();
    let absent = "00000000-0000-0000-0000-000000000000";
    assert_refused(daemon.set_customer_key("acme", &kms.key(absent, 6)).await, 400, "NotFound");
    daemon.set_customer_key("acme", &kms.key(key_id, 6)).await.unwrap();
    let acme = daemon.client_with(&daemon.key_for("acme").await);
    let mut counter = plant_markers(&acme, "acme").await;
    acme.suspend(&counter.sandbox).await.unwrap();
    daemon.rotate_customer_key("acme").await.unwrap();
    assert_eq!(counter.next(&acme).await, 1);

    kms.forget_all_keys().await;
    await_key(&daemon, KeyState::Revoked).await;
    assert_eq!(search(&daemon, None, "acme").await, <[Vec<String>; 5]>::default());
}

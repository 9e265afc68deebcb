//! An empty host takes over from a backup.

use kindling_client::model::{Backup, Quota, SandboxSpec, State};
use serde_json::json;

use super::{new_volume, read, sh, writer};
use crate::harness::engines::Minio;
use crate::harness::program::{assert_fails, printed};
use crate::harness::{BARE, Daemon, setting};
use crate::lifecycle::Counter;

const URL: &str = "s3://test/backups";
const HASHES: &str = "find /root /data -type f | sort | xargs sha256sum";

#[tokio::test]
async fn an_empty_host_takes_over_all_that_a_backup_holds() {
    let minio = Minio::start().await;
    for settings in [BARE.to_owned(), super::artifacts::settings()] {
        take_over(&minio, &settings, &format!("{URL}/{}", settings.len())).await;
    }
}

async fn take_over(minio: &Minio, settings: &str, url: &str) {
    let old = minio.daemon(settings).await;
    let (admin_key, key) = (old.key(), old.key_for("acme").await);
    let acme = old.client_with(&key);
    old.set_quota("acme", &Quota { sandboxes: Some(7), ..Quota::default() }).await.unwrap();
    let secret = json!({"value": "the-secrets-value", "hosts": ["a.test"]});
    acme.put_secret("api", &serde_json::from_value(secret).unwrap()).await.unwrap();
    let dockerfile = old.state().join("context/Dockerfile");
    std::fs::create_dir(dockerfile.parent().unwrap()).unwrap();
    std::fs::write(&dockerfile, "FROM base\nRUN echo built > /built").unwrap();
    if settings == BARE {
        printed(
            old.kindling(&["template", "build", "app", "--dockerfile"])
                .arg(dockerfile)
                .env("KINDLING_API_KEY", &key),
        );
    }
    new_volume(&acme, "work").await;
    let id = writer(&acme, "work").await;
    let mut counter = Counter::start(&acme, &id).await;
    sh(&acme, &id, "for n in 1 2 3; do head -c ${n}M /dev/urandom | tee /root/$n > /data/$n; done; echo kept > /data/file").await;
    let (hashes, checkpoint) = (sh(&acme, &id, HASHES).await, old.saved(&id).await);
    assert_eq!(counter.next(&acme).await, 1);
    acme.suspend(&id).await.unwrap();
    let running = old.new_sandbox().await;

    let back_up = || -> Backup {
        serde_json::from_str(&printed(
            old.kindling(&["backup", url, "--json"]).envs(minio.variables()),
        ))
        .unwrap()
    };
    let (first, second) = (back_up(), back_up());
    assert_eq!(
        (first.volumes, first.checkpoints, first.sandboxes, first.running_sandboxes),
        (1, 1, 1, 1)
    );
    assert!(second.copied_bytes < 1 << 20 && first.copied_bytes > 10 << 20, "{first:?} {second:?}");
    old.sh(&running, "true").await;
    let templates = acme.templates().await.unwrap();
    drop(old);
    for name in minio.names().await.iter().filter(|name| name.starts_with("artifacts/")) {
        minio.replace(name, None).await;
    }

    let mut new = minio.connect(Daemon::not_set_up());
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, settings).unwrap();
    let restore = |daemon: &Daemon, url: &str, key: &str| {
        let mut command = daemon.kindling(&["restore", url, "--config"]);
        command.arg(config.path()).envs(minio.variables()).env("KINDLING_BACKUP_KEY", key);
        command
    };
    assert_fails(&mut restore(&new, url, "wrong"), 1, "key");
    assert_fails(&mut restore(&new, "s3://test/nothing", &admin_key), 1, "there is no backup");
    printed(&mut restore(&new, url, &admin_key));
    assert_fails(&mut restore(&new, url, &admin_key), 1, "empty state directory");
    let setup = ["setup", "--vmm", &setting("KINDLING_TEST_VMM")];
    printed(&mut new.kindling(&setup));
    assert_fails(new.kindling(&setup).arg("--vcpus=2"), 1, "restored from the backup");
    new.serve(settings).await;

    let acme = new.client_with(&key);
    assert_eq!((new.key(), new.state_of(&running).await), (admin_key, State::Failed));
    assert_eq!(acme.tenants().await.unwrap()[0].quota.sandboxes, Some(7));
    assert_eq!(acme.secrets().await.unwrap()[0].name, "api");
    assert_eq!(read(&acme, "work", "file").await, "kept");
    assert_eq!(counter.next(&acme).await, 2);
    assert_eq!(
        sh(&acme, &id, &format!("echo 1 > /proc/sys/vm/drop_caches; {HASHES}")).await,
        hashes
    );
    let copy = SandboxSpec { checkpoint: Some(checkpoint), ..SandboxSpec::default() };
    assert_eq!(sh(&acme, &acme.create_with(&copy).await.unwrap().id, HASHES).await, hashes);
    assert!(
        acme.templates()
            .await
            .unwrap()
            .iter()
            .map(|it| &it.name)
            .eq(templates.iter().map(|it| &it.name))
    );
    if settings == BARE {
        let built = SandboxSpec { template: Some("app".into()), ..SandboxSpec::default() };
        assert_eq!(
            sh(&acme, &acme.create_with(&built).await.unwrap().id, "cat /built").await,
            "built"
        );
    }
}

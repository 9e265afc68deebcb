//! State that outlives a VM and a host.

mod artifacts;
mod backups;
pub mod customer_keys;
mod disks;
mod faults;
mod volumes;

use kindling_client::model::{CreateVolume, IssueKey, RunCommand, SandboxSpec, VolumeMount, Wake};
use kindling_client::{Client, Place};
use rustix::process::Signal;

use crate::harness::{Daemon, eventually, host};

const DISK_ONLY: Wake = Wake { disk_only: Some(true) };

pub async fn new_volume(client: &Client, name: &str) {
    client
        .create_volume(&CreateVolume { name: name.into(), size_mib: Some(128), from: None })
        .await
        .unwrap();
}

/// A sandbox with the volume at `/data`.
pub fn mounting(name: &str, read_only: bool) -> SandboxSpec {
    let mount = VolumeMount { name: name.into(), path: "/data".into(), read_only };
    SandboxSpec { volumes: Some(vec![mount]), ..SandboxSpec::default() }
}

pub async fn writer(client: &Client, volume: &str) -> String {
    client.create_with(&mounting(volume, false)).await.unwrap().id
}

pub async fn sh(client: &Client, id: &str, script: &str) -> String {
    let result = client.exec(id, &RunCommand::shell(script)).await.unwrap();
    assert_eq!(result.exit.exit_code, 0, "{script}: {result:?}");
    result.stdout.trim().into()
}

pub async fn read(client: &Client, volume: &str, path: &str) -> String {
    let reply = client.read_file(Place::new(&format!("volume:{volume}"), path)).await.unwrap();
    String::from_utf8(reply.bytes().await.unwrap()).unwrap().trim().into()
}

impl Daemon {
    pub async fn key_for(&self, tenant: &str) -> String {
        self.issue_key(&IssueKey { tenant: tenant.into(), name: None }).await.unwrap().key.unwrap()
    }

    /// For a daemon that has one VM, which is this sandbox's.
    async fn kill_vm(&self, id: &str) {
        self.await_vms(1).await;
        host::signal(host::vmms(self.state())[0], Signal::KILL);
        self.await_failure(id).await;
    }

    /// Removes from the store all that is in the bucket.
    async fn evict_all(&self) {
        eventually(0, async || {
            self.prune_store().await.unwrap();
            self.snapshots().len()
        })
        .await;
    }
}

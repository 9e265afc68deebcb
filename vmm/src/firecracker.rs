//! Firecracker: the jailer's command line, and the API calls to boot, pause, save and restore.
//!
//! Every request is valid for both 1.12 and 1.17.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use firecracker_rs_sdk::models::{
    ActionType, BackendType, BootSource, InstanceActionInfo, MachineConfiguration, MemoryBackend,
    NetworkInterface, SnapshotCreateParams, SnapshotLoadParams, SnapshotType, VM_STATE_PAUSED,
    VM_STATE_RESUMED, Vsock,
};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use kindling_netfast::TAP_NAME;
use kindling_wire::net::guest_mac_text;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::error::VmmError;
use crate::jail::Jail;
use crate::mode::Mode;
use crate::program::Release;
use crate::requests::count_request;
use crate::{DiskLimits, Drive, KERNEL_ARGS, Program, Shape, names, socket};

/// What the VMM may use beyond its guest's memory.
pub const OVERHEAD_MIB: u32 = 128;

/// Asynchronous page faults can hang a guest whose memory comes through userfaultfd.
const OWN_KERNEL_ARGS: &str = "reboot=k pci=off no-kvmapf KINDLING_CHANNEL=vsock";

const MAX_REPLY_BYTES: usize = 16 * 1024;
const GUEST_CID: u32 = 3;

/// The jailer's command line. The daemon sets up the other namespaces and the cgroup itself. With
/// cgroup version 1 and no cgroup named, the jailer leaves cgroups alone on any host, and only
/// creates the mount namespace and drops privileges.
pub fn command(program: &Program, jails: &Path, jail: &Jail) -> Command {
    let (mut command, uid) =
        (Command::new(program.path.with_file_name("jailer")), jail.uid.to_string());
    command.env_clear().current_dir(jail.root());
    command.args(["--id", &jail.id, "--uid", &uid, "--gid", &uid, "--cgroup-version", "1"]);
    command.arg("--exec-file").arg(&program.path).arg("--chroot-base-dir").arg(jails);
    command.args(["--", "--api-sock", names::CONTROL, "--level", "Error"]);
    command
}

pub async fn restore(root: &File, mode: Mode, resumes: bool) -> Result<()> {
    let (backend_type, path) = match mode {
        Mode::RestorePaged => (BackendType::Uffd, names::PAGES),
        _ => (BackendType::File, names::MEMORY),
    };
    let load = SnapshotLoadParams {
        // Turns on dirty-page tracking, by the only field name that both 1.12 and 1.17 accept.
        enable_diff_snapshots: Some(true),
        mem_file_path: None,
        mem_backend: Some(MemoryBackend { backend_type, backend_path: path.into() }),
        resume_vm: Some(resumes),
        snapshot_path: names::VM_STATE.into(),
    };
    Api::connect(root).await?.call(Method::PUT, "/snapshot/load", load).await
}

/// Settings that only a boot needs. A restore gets them from the snapshot.
pub struct Boot {
    pub drives: Vec<Drive>,
    pub release: Release,
    pub has_balloon: bool,
}

pub async fn boot(root: &File, shape: Shape, limits: DiskLimits, boot: &Boot) -> Result<()> {
    let Boot { drives, release, has_balloon } = boot;
    let mut api = Api::connect(root).await?;
    let machine = MachineConfiguration {
        cpu_template: None,
        smt: None,
        mem_size_mib: shape.memory_mib as isize,
        track_dirty_pages: Some(true),
        vcpu_count: shape.vcpus.into(),
        huge_pages: None,
    };
    // A guest that does not use XSAVES has nothing in `IA32_XSS` for a snapshot to lose.
    let xsaves = if release.loses_xss() { "noxsaves" } else { "" };
    let source = BootSource {
        boot_args: Some(format!("{KERNEL_ARGS} {OWN_KERNEL_ARGS} {xsaves}")),
        initrd_path: Some(names::INITRAMFS.into()),
        kernel_image_path: names::KERNEL.into(),
    };
    let network = NetworkInterface {
        guest_mac: Some(guest_mac_text()),
        host_dev_name: TAP_NAME.into(),
        iface_id: "eth0".into(),
        rx_rate_limiter: None,
        tx_rate_limiter: None,
    };
    let vsock = Vsock { guest_cid: GUEST_CID, uds_path: names::AGENT.into(), vsock_id: None };
    let start = InstanceActionInfo { action_type: ActionType::InstanceStart };
    api.call(Method::PUT, "/machine-config", machine).await?;
    api.call(Method::PUT, "/boot-source", source).await?;
    let disk = Drive { name: names::DISK.into(), is_read_only: false };
    for Drive { name, is_read_only } in std::iter::once(&disk).chain(drives) {
        let id = drive_id(name);
        // The SDK's model misspells the cache type, without which a guest's fsync does nothing.
        let drive = json!({
            "drive_id": id, "path_on_host": name, "is_root_device": false,
            "is_read_only": is_read_only,
            "cache_type": if *is_read_only { "Unsafe" } else { "Writeback" },
            "rate_limiter": rate_limiter(limits),
        });
        api.call(Method::PUT, &format!("/drives/{id}"), drive).await?;
    }
    api.call(Method::PUT, "/network-interfaces/eth0", network).await?;
    api.call(Method::PUT, "/vsock", vsock).await?;
    if *has_balloon {
        api.call(Method::PUT, "/balloon", balloon(*release)).await?;
    }
    api.call(Method::PUT, "/actions", start).await
}

/// It has no statistics, as 1.12 rejects those of Linux 6.12.
fn balloon(release: Release) -> Value {
    let mut device = json!({"amount_mib": 0, "deflate_on_oom": true});
    if release.reports_free_pages() {
        device["free_page_reporting"] = true.into();
    }
    device
}

/// Replaces the limits that a snapshot has for the root disk.
pub async fn limit_disk(root: &File, limits: DiskLimits) -> Result<()> {
    let drive = json!({"drive_id": "disk", "rate_limiter": rate_limiter(limits)});
    Api::connect(root).await?.call(Method::PATCH, "/drives/disk", drive).await
}

/// Opens a drive's file again, and tells the guest its size.
pub async fn reopen_drive(root: &File, name: &str, limits: DiskLimits) -> Result<()> {
    let id = drive_id(name);
    let drive = json!({"drive_id": id, "path_on_host": name, "rate_limiter": rate_limiter(limits)});
    Api::connect(root).await?.call(Method::PATCH, &format!("/drives/{id}"), drive).await
}

fn drive_id(name: &str) -> String {
    name.trim_end_matches(".ext4").replace('-', "_")
}

/// A bucket of size 0 limits nothing.
fn rate_limiter(DiskLimits { bytes, operations }: DiskLimits) -> Value {
    let bucket = |size| json!({"size": size, "refill_time": 1000});
    json!({"bandwidth": bucket(bytes), "ops": bucket(operations)})
}

/// Pauses or resumes the guest. Idempotent.
pub async fn set_paused(root: &File, is_paused: bool) -> Result<()> {
    let state = if is_paused { VM_STATE_PAUSED } else { VM_STATE_RESUMED };
    Api::connect(root).await?.call(Method::PATCH, "/vm", state).await
}

/// Writes a snapshot. A diff patches `memory` in place. The first diff since boot is complete, and
/// unlike a full snapshot it leaves unused pages as holes.
pub async fn snapshot(root: &File, is_diff: bool, memory: &str, state: &str) -> Result<()> {
    let create = SnapshotCreateParams {
        mem_file_path: memory.into(),
        snapshot_path: state.into(),
        snapshot_type: Some(if is_diff { SnapshotType::Diff } else { SnapshotType::Full }),
        version: None,
    };
    Api::connect(root).await?.call(Method::PUT, "/snapshot/create", create).await
}

pub struct Api(SendRequest<Full<Bytes>>);

impl Api {
    pub async fn connect(root: &File) -> Result<Self> {
        let stream = socket::connect(root, names::CONTROL).context("cannot reach Firecracker")?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub async fn call(&mut self, method: Method, path: &str, body: impl Serialize) -> Result<()> {
        self.send(method, path, serde_json::to_vec(&body)?).await.map(drop)
    }

    pub async fn get<T: DeserializeOwned>(&mut self, path: &str) -> Result<T> {
        Ok(serde_json::from_slice(&self.send(Method::GET, path, Vec::new()).await?)?)
    }

    async fn send(&mut self, method: Method, path: &str, body: Vec<u8>) -> Result<Bytes> {
        count_request();
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", "application/json")
            .body(body.into())?;
        self.0.ready().await?;
        let (head, body) = self.0.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(|e| anyhow!(e))?;
        let body = body.to_bytes();
        let fault = String::from_utf8_lossy(&body);
        ensure!(
            head.status.is_success(),
            VmmError::new(format!("Firecracker refused {path}: {fault}"))
        );
        Ok(body)
    }
}

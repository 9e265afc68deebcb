//! QEMU's `microvm` under software emulation, for hosts with no usable KVM.
//!
//! A guest that boots for a template has its memory in a shared file, so its snapshot adds only the
//! device state, and a clone maps the same file privately. For any other guest, the state file
//! holds all of the memory.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kindling_netfast::TAP_NAME;
use kindling_wire::net::guest_mac_text;
use serde_json::json;
use tokio::net::UnixStream;

use crate::error::VmmError;
use crate::jail::Jail;
use crate::mode::Mode;
use crate::names::{AGENT, CONTROL, DISK, INITRAMFS, KERNEL, MEMORY, VM_STATE};
use crate::qmp::Qmp;
use crate::startup::Startup;
use crate::{DiskLimits, Drive, KERNEL_ARGS, Program, Shape, socket};

/// What the VMM may use beyond its guest's memory, translated code included.
pub const OVERHEAD_MIB: u32 = 384;

/// The name of the guest's memory, which snapshots record.
pub const MEMORY_BLOCK: &str = "ram";

/// Without `erms` and `fsrm` a guest copies memory by words, which QEMU emulates far faster than a
/// string of bytes.
const CPU: &str = "max,-la57,-erms,-fsrm";

/// QEMU opens its files, then enters the jail and gives up root, which the filter must allow.
const SECCOMP: &str = "on,obsolete=deny,elevateprivileges=allow,spawn=deny,resourcecontrol=deny";

pub fn command(
    program: &Program,
    jail: &Jail,
    shape: Shape,
    mode: Mode,
    drives: &[Drive],
    limits: DiskLimits,
) -> Command {
    let (Shape { vcpus, memory_mib }, uid, mac) = (shape, jail.uid, guest_mac_text());
    let backend = match mode {
        Mode::BootTemplate => format!("file,mem-path={MEMORY},share=on"),
        Mode::RestoreMapped => format!("file,mem-path={MEMORY},share=off,readonly=on,rom=off"),
        _ => "ram".into(),
    };
    let user = match program.release.series() {
        series if series < (9, 1) => format!("-runas {uid}:{uid}"),
        _ => format!("-run-with user={uid}:{uid}"),
    };
    let writable = format!(
        "werror=enospc,discard=unmap,throttling.bps-total={},throttling.iops-total={}",
        limits.bytes, limits.operations
    );
    let options = format!(
        "-nodefaults -no-user-config -no-reboot -display none -serial stdio
        -sandbox {SECCOMP} -run-with chroot=. {user}
        -machine microvm,acpi=on,rtc=off,pit=off,pic=off,memory-backend={MEMORY_BLOCK}
        -accel tcg,tb-size=128 -cpu {CPU} -smp {vcpus} -m {memory_mib}M
        -object memory-backend-{backend},id={MEMORY_BLOCK},size={memory_mib}M
        -drive id=disk,if=none,file={DISK},format=raw,file.locking=off,{writable}
        -device virtio-blk-device,drive=disk
        -netdev tap,id=net,ifname={TAP_NAME},script=no,downscript=no
        -device virtio-net-device,netdev=net,mac={mac}
        -chardev socket,id=agent,path={AGENT},server=on,wait=off
        -device virtio-serial-device,max_ports=2 -device virtserialport,chardev=agent
        -qmp unix:{CONTROL},server=on,wait=off -S"
    );
    let mut command = Command::new(&program.path);
    // Setting PATH would make `spawn` fork, so the other variables, which may hold secrets, are
    // removed one by one.
    for (name, _) in std::env::vars_os().filter(|(name, _)| name != "PATH") {
        command.env_remove(name);
    }
    command.current_dir(jail.root()).args(options.split_whitespace());
    // These drives come last, so the other devices keep the addresses that every snapshot expects.
    for Drive { name, is_read_only } in drives {
        let access = if *is_read_only { "readonly=on" } else { &writable };
        let drive = format!("id={name},if=none,file={name},format=raw,file.locking=off,{access}");
        command.args(["-drive", &drive, "-device", &format!("virtio-blk-device,drive={name}")]);
    }
    if mode.is_boot() {
        // With no legacy timer the kernel has nothing to measure the TSC against.
        let clock = format!("tsc_early_khz={} no_timer_check", tsc_khz());
        let args = format!("{KERNEL_ARGS} {clock} reboot=t KINDLING_CHANNEL=serial");
        command.args(["-kernel", KERNEL, "-initrd", INITRAMFS, "-append", &args]);
    } else {
        command.args(["-incoming", "defer"]);
    }
    command
}

/// Waits until QEMU answers a command. Its socket listens long before its machine is built.
pub fn await_ready(mut control: &std::os::unix::net::UnixStream, startup: &Startup) -> Result<()> {
    control.write_all(br#"{"execute":"qmp_capabilities"}"#)?;
    let mut received = Vec::new();
    while !String::from_utf8_lossy(&received).contains("\"return\"") {
        startup.wait_readable(control.as_fd())?;
        // `read_to_end` keeps the bytes that it read before it failed with `WouldBlock`.
        let _ = control.take(4096).read_to_end(&mut received);
    }
    Ok(())
}

pub async fn start(root: &File, mode: Mode) -> Result<UnixStream> {
    // The snapshot was taken with a host connected. Connect first, so the guest sees no change.
    let agent = socket::connect(root, AGENT).context("cannot reach the agent's port")?;
    let mut qmp = Qmp::connect(root).await?;
    if !mode.is_boot() {
        migrate(&mut qmp, "migrate-incoming", VM_STATE).await?;
    }
    qmp.call("cont", json!({})).await?;
    Ok(agent)
}

/// Pauses or resumes the guest. Idempotent.
pub async fn set_paused(root: &File, is_paused: bool) -> Result<()> {
    let command = if is_paused { "stop" } else { "cont" };
    Qmp::connect(root).await?.call(command, json!({})).await.map(drop)
}

/// Tells the guest a drive's new size.
pub async fn resize_drive(root: &File, name: &str, bytes: u64) -> Result<()> {
    let request = json!({"device": name, "size": bytes});
    Qmp::connect(root).await?.call("block_resize", request).await.map(drop)
}

/// QEMU pauses a guest whose write finds the store full. This resumes such a guest, which repeats
/// the write. Returns whether the guest was paused for that reason.
pub async fn retry_write(root: &File) -> Result<bool> {
    let mut qmp = Qmp::connect(root).await?;
    let is_waiting = qmp.call("query-status", json!({})).await?["status"] == "io-error";
    if is_waiting {
        qmp.call("cont", json!({})).await?;
    }
    Ok(is_waiting)
}

pub async fn snapshot(root: &File, state: &str) -> Result<()> {
    let mut qmp = Qmp::connect(root).await?;
    qmp.call("migrate-set-parameters", json!({"max-bandwidth": 1u64 << 40})).await?;
    let written = migrate(&mut qmp, "migrate", state).await;
    finish_migration(&mut qmp).await.and(written)
}

/// Cancels any snapshot in progress. QEMU continues one after its client disconnects, and leaves
/// the guest stopped when it completes.
pub async fn cancel_snapshot(root: &File) -> Result<()> {
    let mut qmp = Qmp::connect(root).await?;
    qmp.call("migrate_cancel", json!({})).await?;
    qmp.migration_end().await?;
    finish_migration(&mut qmp).await
}

/// QEMU reports a migration's end shortly before the guest can be resumed, and sends no event for
/// that moment, so this polls.
async fn finish_migration(qmp: &mut Qmp) -> Result<()> {
    while qmp.call("query-status", json!({})).await?["status"] == "finish-migrate" {}
    Ok(())
}

async fn migrate(qmp: &mut Qmp, direction: &str, state: &str) -> Result<()> {
    let on = ["x-ignore-shared", "events"].map(|name| json!({"capability": name, "state": true}));
    qmp.call("migrate-set-capabilities", json!({"capabilities": on})).await?;
    qmp.call(direction, json!({"uri": format!("file:{state}")})).await?;
    qmp.await_migration_event().await?;
    let end = qmp.migration_end().await?;
    let why = end["error-desc"].as_str().unwrap_or_default();
    let error = || VmmError::new(format!("QEMU could not move the VM's state: {why}"));
    ensure!(end["status"] == "completed", error());
    Ok(())
}

/// The rate of the host's time-stamp counter, which an emulated guest reads as its own.
fn tsc_khz() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of several readings, the quickest is the one that was not interrupted.
    let reading = || {
        let readings = (0..16).map(|_| (ticks(), Instant::now(), ticks()));
        readings.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).expect("there are 16")
    };
    let (first, start, _) = reading();
    std::thread::sleep(Duration::from_millis(100));
    let (last, end, _) = reading();
    (u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()) as u64
}

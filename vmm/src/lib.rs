//! Runs one guest in one confined process: Firecracker under its jailer, or QEMU.
//!
//! [`Hypervisor::prepare`] does all that blocks and returns a [`Vm`] whose VMM waits, so it can be
//! done ahead of demand on any thread. Starting and talking to a VM is asynchronous. Dropping one
//! blocks until its process, cgroup and files are gone, unless it is kept for the next daemon.

mod capture;
mod cgroup;
mod dialer;
mod error;
mod firecracker;
mod hypervisor;
mod jail;
mod pit;
mod process;
mod program;
mod qemu;
mod qmp;
mod socket;
mod startup;
mod sweep;
mod systemd;
mod vm;

use std::path::PathBuf;
use std::sync::Arc;

use kindling_snapfs::Snapshot;
use kindling_snapfs::pages::Paging;
use serde::{Deserialize, Serialize};

pub use capture::Capture;
pub use cgroup::{Priority, cgroup_version};
pub use dialer::Dialer;
pub use error::Shortage;
pub use hypervisor::Hypervisor;
pub use program::{Choice, Kind, Program, cpu_model, install_firecracker, prune_firecrackers};
pub use sweep::{Survivor, sweep};
pub use vm::{Usage, Vm};

/// A guest's processors and memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub vcpus: u8,
    pub memory_mib: u32,
}

/// What a VM starts from.
pub enum Origin {
    Boot(BootFiles),
    Restore(Arc<Snapshot>, Memory),
}

#[derive(Clone)]
pub struct BootFiles {
    /// An ELF for Firecracker, and a bzImage for QEMU.
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub disk: PathBuf,
    /// A read-only disk of kernel modules, which all guests share.
    pub modules: Option<PathBuf>,
    /// At most [`MAX_EXTRA_DISKS`], of each of which the guest gets a writable copy.
    pub extra_disks: Vec<PathBuf>,
    pub purpose: Purpose,
}

#[derive(Clone)]
pub enum Purpose {
    Template,
    /// With the text of [`Vm::manifest`].
    Sandbox(String),
    /// It is never snapshotted, so its memory, which may hold secrets, is in no file.
    Build,
}

/// Each device takes an interrupt line, and Firecracker has 19 of them.
pub const MAX_EXTRA_DISKS: usize = 12;

/// A disk that the guest has besides its root, by its name in the jail.
#[derive(Clone)]
struct Drive {
    name: String,
    is_read_only: bool,
}

/// Where a restored Firecracker gets its memory. QEMU always maps the file.
#[derive(Clone)]
pub enum Memory {
    File,
    Userfaultfd(Paging),
}

/// Raise it with any change to a guest's devices or kernel arguments, and templates' snapshots are
/// made anew.
pub const MACHINE_VERSION: u32 = 3;

/// The oldest whose snapshots QEMU can load. Version 2 differs only in having no disk of modules.
pub const OLDEST_QEMU_MACHINE: u32 = 2;

/// What both VMMs put on the kernel's command line. A panic ends the VM, so the host sees it.
///
/// Firecracker 1.12 moves kvm-clock on by a snapshot's age. So time is kept by the TSC, which
/// resumes where it was, and the watchdogs, which would take the gap for a hang, are off.
/// Proactive compaction would wake an idle guest twice a second.
const KERNEL_ARGS: &str = "console=ttyS0 quiet panic=-1 noautogroup cryptomgr.notests \
    clocksource=tsc tsc=reliable nowatchdog rcupdate.rcu_cpu_stall_suppress=1 \
    sysctl.vm.compaction_proactiveness=0";

/// The names in a jail. A snapshot records some, so they are the same in every jail, for good.
mod names {
    pub const AGENT: &str = "agent.sock";
    pub const CONTROL: &str = "control.sock";
    pub const DISK: &str = "disk.ext4";
    pub const INITRAMFS: &str = "initramfs";
    pub const KERNEL: &str = "kernel";
    pub const MEMORY: &str = "memory";
    pub const MODULES: &str = "modules.ext4";
    pub const NEXT_MEMORY: &str = "next-memory";
    pub const NEXT_VM_STATE: &str = "next-vmstate";
    pub const PAGES: &str = "pages.sock";
    pub const VM_STATE: &str = "vmstate";

    pub fn extra_disk(index: usize) -> String {
        format!("extra-{index}.ext4")
    }
}

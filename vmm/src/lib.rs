//! Runs one guest in one confined process: Firecracker under its jailer, or QEMU.
//!
//! [`Hypervisor::prepare`] does all the blocking work and returns a [`Vm`] whose VMM is idle, so it
//! can run ahead of demand on any thread. Starting and talking to a VM is asynchronous. Dropping a
//! VM blocks until its process, cgroup and files are gone, unless it is kept for the next daemon.

mod balloon;
mod capture;
mod cgroup;
mod dialer;
mod disks;
mod error;
mod firecracker;
mod hypervisor;
mod jail;
mod mapped_memory;
mod mode;
mod pit;
mod process;
mod program;
mod qemu;
mod qemu_stream;
mod qmp;
mod requests;
mod rescue;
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
pub use program::{Kind, Program, VmmChoice, cpu_model, install_firecracker, prune_firecrackers};
pub use qemu_stream::split_qemu_state;
pub use requests::vmm_requests;
pub use rescue::{RESCUED_MANIFEST, rescued_name};
pub use sweep::{Survivor, sweep};
pub use vm::{Usage, Vm};

/// A guest's vCPU count and memory size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub vcpus: u8,
    pub memory_mib: u32,
}

/// The most that each of a guest's writable disks may do in a second. 0 is no limit.
#[derive(Clone, Copy)]
pub struct DiskLimits {
    pub bytes: u64,
    pub operations: u64,
}

/// What a VM starts from.
#[derive(Clone)]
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
    /// At most [`MAX_EXTRA_DISKS`]. The guest gets a writable copy of each.
    pub extra_disks: Vec<PathBuf>,
    /// One for each of the guest's drives for volumes, which is empty if the file does not exist.
    pub volumes: Vec<PathBuf>,
    pub purpose: Purpose,
}

#[derive(Clone)]
pub enum Purpose {
    Template,
    /// Holds the text to store at [`Vm::manifest`].
    Sandbox(String),
    /// A build's guest is never snapshotted, so its memory, which may hold secrets, is in no file.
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

/// The version of the virtual machine's definition. Raise it with any change to a guest's devices
/// or kernel arguments, so that templates' snapshots are rebuilt.
pub const MACHINE_VERSION: u32 = 5;

/// The first machine version that has drives for volumes.
pub const VOLUMES_MACHINE: u32 = 5;

/// The oldest machine version whose snapshots QEMU can load. Version 2 only lacks the modules disk.
pub const OLDEST_QEMU_MACHINE: u32 = 2;

/// The kernel arguments that both VMMs use. A panic ends the VM, so the host notices it.
///
/// Firecracker 1.12 advances kvm-clock by a snapshot's age. So the clock source is the TSC, which
/// resumes where it was, and the watchdogs, which would take the gap for a hang, are off. Proactive
/// compaction is off because it would wake an idle guest twice a second.
///
/// Each page that a restored guest touches costs a fault and a copy. So the guest does not clear
/// the kernel's allocations, gives huge pages only to programs that ask for them, and leaves out
/// the security modules that hook every `execve` but have no policy.
const KERNEL_ARGS: &str = "console=ttyS0 quiet panic=-1 noautogroup cryptomgr.notests \
    clocksource=tsc tsc=reliable nowatchdog rcupdate.rcu_cpu_stall_suppress=1 \
    sysctl.vm.compaction_proactiveness=0 init_on_alloc=0 transparent_hugepage=madvise \
    lsm=landlock,yama,apparmor,bpf";

/// File names inside a jail. Snapshots record some, so they are the same in every jail and must
/// never change.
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

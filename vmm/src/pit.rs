//! Finds the kernel thread with which KVM emulates a guest's interval timer.
//!
//! It starts outside the VMM's cgroup, and a guest can keep it busy. KVM names it after the VMM's
//! pid, which is 1 in every jail, so the name does not say whose it is. But it is made just before
//! the VMM's vCPU threads, so its id is just below theirs. Two VMs that start in the same instant
//! may get each other's, and each thread is then still under one VM's limits.

use std::fs;
use std::path::Path;

use kindling_snapfs::entries;

/// How many ids other processes may have taken between the two.
const MAX_GAP: u32 = 1024;

/// Finds none in a container, where kernel threads cannot be seen.
pub fn find_timer_thread(vmm: u32) -> Option<u32> {
    let is_vcpu = |thread: &std::path::PathBuf| {
        fs::read_to_string(thread.join("comm")).is_ok_and(|name| name == "fc_vcpu 0\n")
    };
    let vcpu = entries(Path::new(&format!("/proc/{vmm}/task"))).find(is_vcpu)?;
    let vcpu: u32 = vcpu.file_name()?.to_str()?.parse().ok()?;
    (vcpu.saturating_sub(MAX_GAP)..vcpu).rev().find(|id| is_unconfined_timer(*id))
}

fn is_unconfined_timer(id: u32) -> bool {
    let read = |name| fs::read_to_string(format!("/proc/{id}/{name}")).unwrap_or_default();
    // Any process can take the name, but only a kernel thread has `kthreadd` as its parent.
    read("comm") == "kvm-pit/1\n"
        && read("status").contains("\nPPid:\t2\n")
        && !read("cgroup").contains("/vm-")
}

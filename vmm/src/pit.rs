//! Confines the kernel thread with which KVM emulates a guest's interval timer.
//!
//! It starts outside the VMM's cgroup, and a guest can keep it busy. KVM names it after the VMM's
//! pid, which is 1 in every jail, so the name does not say whose it is. But it is made just before
//! the VMM's vCPU threads, so its id is just below theirs. Two VMs that start in the same instant
//! may get each other's, and each thread is then still under one VM's limits.

use std::fs;
use std::path::Path;

use anyhow::Result;
use kindling_snapfs::entries;
use parking_lot::Mutex;

use crate::cgroup::Cgroup;

/// How many ids other processes may have taken between the two.
const MAX_GAP: u32 = 1024;

/// Does nothing if an earlier daemon has done it.
pub fn confine(vmm: u32, cgroup: &Cgroup) -> Result<()> {
    // Otherwise two VMs could both take one thread, and leave the other.
    static SEARCH: Mutex<()> = Mutex::new(());
    let _alone = SEARCH.lock();
    if cgroup.processes().into_iter().any(is_timer) {
        return Ok(());
    }
    find_timer_thread(vmm).map_or(Ok(()), |thread| cgroup.add(thread))
}

/// Finds none in a container, where kernel threads cannot be seen.
fn find_timer_thread(vmm: u32) -> Option<u32> {
    let is_vcpu = |thread: &std::path::PathBuf| {
        fs::read_to_string(thread.join("comm")).is_ok_and(|name| name == "fc_vcpu 0\n")
    };
    let vcpu = entries(Path::new(&format!("/proc/{vmm}/task"))).find(is_vcpu)?;
    let vcpu: u32 = vcpu.file_name()?.to_str()?.parse().ok()?;
    let is_free = |id: &u32| is_timer(*id) && !read(*id, "cgroup").contains("/vm-");
    (vcpu.saturating_sub(MAX_GAP)..vcpu).rev().find(is_free)
}

/// Any process can take the name, but only a kernel thread has `kthreadd` as its parent.
fn is_timer(id: u32) -> bool {
    read(id, "comm") == "kvm-pit/1\n" && read(id, "status").contains("\nPPid:\t2\n")
}

fn read(id: u32, name: &str) -> String {
    fs::read_to_string(format!("/proc/{id}/{name}")).unwrap_or_default()
}

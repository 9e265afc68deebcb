//! Confines the kernel thread with which KVM emulates a guest's interval timer.
//!
//! The thread starts outside the VMM's cgroup, and a guest can keep it busy. KVM names it after the
//! VMM's pid, which is 1 in every jail, so the name does not identify the VM. But KVM creates it
//! just before the VMM's vCPU threads, so its id is just below theirs. Two VMs that start in the
//! same instant may swap timer threads, and each thread is then still under one VM's limits.

use anyhow::Result;
use parking_lot::Mutex;
use procfs::process::{Process, Task};

use crate::cgroup::Cgroup;

const KTHREADD: i32 = 2;

/// The most ids that other processes may have taken between the timer thread and the first vCPU.
const MAX_GAP: u32 = 1024;

/// Moves the VMM's timer thread into `cgroup`, unless an earlier daemon already has.
pub fn confine(vmm: u32, cgroup: &Cgroup) -> Result<()> {
    // Without the lock, two VMs could pick the same thread and leave the other unconfined.
    static SEARCH: Mutex<()> = Mutex::new(());
    let _guard = SEARCH.lock();
    if cgroup.processes().into_iter().any(is_timer) {
        return Ok(());
    }
    find_timer_thread(vmm).map_or(Ok(()), |thread| cgroup.add(thread))
}

/// Returns `None` in a container, where kernel threads are not visible.
fn find_timer_thread(vmm: u32) -> Option<u32> {
    let threads = Process::new(vmm as i32).ok()?.tasks().ok()?;
    let is_vcpu = |thread: &Task| thread.stat().is_ok_and(|stat| stat.comm == "fc_vcpu 0");
    let vcpu = threads.flatten().find(is_vcpu)?.tid as u32;
    (vcpu.saturating_sub(MAX_GAP)..vcpu).rev().find(|id| is_timer(*id) && !is_confined(*id))
}

/// Any process can take the name, but only a kernel thread has `kthreadd` as its parent.
fn is_timer(id: u32) -> bool {
    let stat = Process::new(id as i32).and_then(|process| process.stat());
    stat.is_ok_and(|stat| stat.comm == "kvm-pit/1" && stat.ppid == KTHREADD)
}

fn is_confined(id: u32) -> bool {
    let groups = Process::new(id as i32).and_then(|process| process.cgroups());
    groups.is_ok_and(|groups| groups.0.iter().any(|group| group.pathname.contains("/vm-")))
}

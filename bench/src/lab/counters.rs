//! Counts kernel events in a set of processes, and in all threads and processes that they start.

use std::io::Read;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use perf_event::events::Tracepoint;
use perf_event::{Builder, Counter};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use super::process;

/// The kernel's list of tracepoints, in a mount that is attached nowhere.
pub struct Tracepoints(OwnedFd);

/// One count, over some tracepoints and some threads.
pub struct EventCount(Vec<Counter>);

impl Tracepoints {
    pub fn open() -> Result<Self> {
        let mount = || {
            let file_system = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
            fsconfig_create(&file_system)?;
            fsmount(&file_system, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
        };
        mount().map(Self).context("cannot mount tracefs")
    }

    /// Starts to count the events with these names, such as `kvm/kvm_exit`.
    pub fn count(&self, names: &[&str], processes: &[u32]) -> Result<EventCount> {
        let mut counters = Vec::new();
        for name in names {
            let mut builder = Builder::new(self.find(name).context(format!("no event {name}"))?);
            builder.include_kernel().include_hv().inherit(true).enabled(true);
            for thread in processes.iter().copied().flat_map(process::threads) {
                match builder.observe_pid(thread).build() {
                    // The thread has ended.
                    Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => {}
                    counter => counters.push(counter.context(format!("cannot count {name}"))?),
                }
            }
        }
        Ok(EventCount(counters))
    }

    fn find(&self, name: &str) -> Result<Tracepoint> {
        let (path, mut id) = (format!("events/{name}/id"), String::new());
        let file = rustix::fs::openat(&self.0, path, OFlags::CLOEXEC, Mode::empty())?;
        std::fs::File::from(file).read_to_string(&mut id)?;
        Ok(Tracepoint::with_id(id.trim().parse()?))
    }
}

impl EventCount {
    pub fn read(&mut self) -> Result<u64> {
        self.0.iter_mut().map(|counter| Ok(counter.read()?)).sum()
    }
}

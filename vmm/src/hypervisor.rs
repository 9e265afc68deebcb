//! Builds jails, each with a VMM that waits in it.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use kindling_netfast::Slot;
use kindling_snapfs::pages::{PageCounts, PageServer};

use crate::cgroup::Cgroup;
use crate::jail::Jail;
use crate::process::Process;
use crate::startup::Startup;
use crate::vm::{Mode, Vm};
use crate::{Kind, Memory, Origin, Priority, Program, Shape};
use crate::{firecracker, names, qemu, socket, sweep};

pub struct Hypervisor {
    program: Program,
    jails: PathBuf,
    cgroup: Cgroup,
    page_server: PageServer,
    jails_made: AtomicU64,
}

impl Hypervisor {
    /// Takes charge of the folder `jails`, and ends whatever still runs there.
    pub fn new(program: Program, jails: PathBuf) -> Result<Self> {
        sweep::sweep(&jails).context("cannot clear away the last daemon's VMs")?;
        let folder = jails.metadata()?;
        let name = format!("kindling-{:x}-{:x}", folder.dev(), folder.ino());
        let cgroup = Cgroup::parent(&name, &jails).context("cannot set up cgroups")?;
        Ok(Self { program, jails, cgroup, page_server: PageServer::new()?, jails_made: 0.into() })
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    pub fn page_counts(&self) -> PageCounts {
        self.page_server.counts()
    }

    /// Blocks until a VMM is jailed on `slot`, with a disk of its own, and ready for [`Vm::start`].
    /// It runs in the background for as long as `is_urgent` says no.
    pub fn prepare(
        &self,
        slot: Slot,
        shape: Shape,
        origin: &Origin,
        is_urgent: &dyn Fn() -> bool,
    ) -> Result<Vm> {
        let kind = self.program.kind;
        let id = format!("vm-{}", self.jails_made.fetch_add(1, Ordering::Relaxed));
        let jail = Jail::create(&self.jails, kind, id, slot.uid())?;
        let root = jail.open_root()?;
        let mode = furnish(&jail, kind, origin)?;
        let (command, overhead_mib) = match kind {
            Kind::Firecracker => {
                (firecracker::command(&self.program, &self.jails, &jail), firecracker::OVERHEAD_MIB)
            }
            Kind::Qemu => (qemu::command(&self.program, &jail, shape, mode), qemu::OVERHEAD_MIB),
        };
        let paged = match origin {
            Origin::Restore(snapshot, Memory::Userfaultfd(paging))
                if mode == Mode::RestorePaged =>
            {
                Some((snapshot, paging, socket::listen(&root, names::PAGES, jail.uid)?))
            }
            _ => None,
        };

        // Page tables, the host's own and KVM's, grow with the guest.
        let limit_mib = shape.memory_mib + shape.memory_mib / 64 + overhead_mib;
        let cgroup = self.cgroup.child(&jail.id, shape.vcpus, limit_mib)?;
        if !is_urgent() {
            cgroup.set_priority(Priority::Background)?;
        }
        let process = Process::spawn(command, slot.namespace(), cgroup)?;
        let paging = paged.map(|(snapshot, paging, listener)| {
            self.page_server.attach(snapshot, paging, listener, process.pidfd())
        });
        let paging = paging.transpose()?;
        let startup = Startup::new(&process, is_urgent);
        startup
            .connect(&root, names::CONTROL)
            .and_then(|control| match kind {
                Kind::Firecracker => Ok(()),
                Kind::Qemu => qemu::await_ready(&control, &startup),
            })
            .map_err(|error| process.explain(error))?;
        Ok(Vm { kind, shape, mode, process, paging, root: root.into(), jail, slot })
    }

    /// Ends the page server and removes the parent cgroup. No VM may be left.
    pub fn close(&self) {
        self.page_server.stop();
        Cgroup::remove_recorded(&self.jails);
    }
}

impl Drop for Hypervisor {
    fn drop(&mut self) {
        self.close();
    }
}

fn furnish(jail: &Jail, kind: Kind, origin: &Origin) -> Result<Mode> {
    match origin {
        Origin::Boot(files) => {
            jail.copy_in(&files.disk, names::DISK)?;
            jail.copy_in(&files.kernel, names::KERNEL)?;
            jail.copy_in(&files.initramfs, names::INITRAMFS)?;
            Ok(Mode::Boot)
        }
        Origin::Restore(snapshot, memory) => {
            jail.copy_in(&snapshot.disk, names::DISK)?;
            jail.link_in(&snapshot.vm_state, names::VM_STATE)?;
            if kind == Kind::Firecracker && matches!(memory, Memory::Userfaultfd(_)) {
                return Ok(Mode::RestorePaged);
            }
            jail.link_in(&snapshot.memory, names::MEMORY)?;
            Ok(Mode::RestoreMapped)
        }
    }
}

//! Creates jails, each with an idle VMM in it, and adopts those that earlier daemons left.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kindling_netfast::{Slot, Slots};
use kindling_snapfs::pages::{PageCounts, PageServer, Service};
use kindling_snapfs::{Store, volume_file};
use kindling_wire::disks::VOLUME_DRIVES;

use crate::cgroup::Cgroup;
use crate::jail::{Jail, kept};
use crate::mode::Mode;
use crate::process::Process;
use crate::startup::Startup;
use crate::vm::Vm;
use crate::{DiskLimits, Drive, Kind, Memory, Origin, Priority, Program, Purpose, Shape, Survivor};
use crate::{capture, firecracker, names, qemu, socket, sweep};

pub struct Hypervisor {
    program: Program,
    jails: PathBuf,
    snapshots: PathBuf,
    cgroup: Cgroup,
    disk_limits: DiskLimits,
    page_server: PageServer,
}

impl Hypervisor {
    /// Takes over the store's jails, and kills each VMM there whose jail is not in `wanted`.
    pub fn new(
        program: Program,
        store: &Store,
        disk_limits: DiskLimits,
        wanted: &HashSet<&str>,
    ) -> Result<(Self, Vec<Survivor>)> {
        let (jails, snapshots) = (store.jails_dir(), store.snapshots_dir());
        let survivors = sweep::sweep_except(&jails, wanted, &snapshots)
            .context("cannot clear away the last daemon's VMs")?;
        if program.kind == Kind::Firecracker {
            // VMMs inherit this. Where huge pages are always on, each VMM's stack and heap would
            // take 4 MiB. A guest gains nothing from them while its dirty pages are tracked.
            let _ = rustix::thread::disable_transparent_huge_pages(true);
        }
        let folder = jails.metadata()?;
        let name = format!("kindling-{:x}-{:x}", folder.dev(), folder.ino());
        let cgroup = Cgroup::parent(&name, &jails).context("cannot set up cgroups")?;
        Ok((
            Self {
                program,
                jails,
                snapshots,
                cgroup,
                disk_limits,
                page_server: PageServer::new()?,
            },
            survivors,
        ))
    }

    /// The default VMM. A snapshot from an earlier version may need another.
    pub fn program(&self) -> &Program {
        &self.program
    }

    pub fn page_counts(&self) -> PageCounts {
        self.page_server.counts()
    }

    /// Blocks until a VMM is jailed on `slot`, with its own disk, and ready for [`Vm::start`]. The
    /// VMM runs at background priority until `is_urgent` returns true.
    pub fn prepare(
        &self,
        program: &Program,
        slot: Slot,
        shape: Shape,
        origin: &Origin,
        is_urgent: &dyn Fn() -> bool,
    ) -> Result<Vm> {
        let (kind, id) = (program.kind, format!("vm-{:016x}", fastrand::u64(..)));
        let jail = Jail::create(&self.jails, kind, id, slot.uid())?;
        let root = jail.open_root()?;
        let (mode, drives) =
            (add_origin_files(&jail, kind, shape, origin)?, add_drives(&jail, origin)?);
        let (command, overhead_mib) = match kind {
            Kind::Firecracker => {
                (firecracker::command(program, &self.jails, &jail), firecracker::OVERHEAD_MIB)
            }
            Kind::Qemu => (
                qemu::command(program, &jail, shape, mode, &drives, self.disk_limits),
                qemu::OVERHEAD_MIB,
            ),
        };

        // Page tables, the host's own and KVM's, grow with the guest.
        let limit_mib = shape.memory_mib + shape.memory_mib / 64 + overhead_mib;
        let cgroup = self.cgroup.child(&jail.id, shape.vcpus, limit_mib)?;
        if !is_urgent() {
            cgroup.set_priority(Priority::Background)?;
        }
        let process = Process::spawn(command, slot.namespace(), cgroup)?;
        let mut vm = Vm::new(kind, self.disk_limits, process, root, (jail, slot));
        if let Origin::Boot(files) = origin {
            // The balloon's driver is among the modules.
            let has_balloon = files.modules.is_some();
            vm.boot = Some(firecracker::Boot { drives, release: program.release, has_balloon });
        }
        self.set_start_mode(&mut vm, shape, mode, origin)?;
        let startup = Startup::new(&vm.process, is_urgent);
        startup
            .connect(&vm.root, names::CONTROL)
            .and_then(|control| match kind {
                Kind::Firecracker => Ok(()),
                Kind::Qemu => qemu::await_ready(&control, &startup),
            })
            .map_err(|error| vm.process.explain(error))?;
        Ok(vm)
    }

    /// Points a Firecracker that has not started yet at another origin of the same shape. This
    /// blocks, but for far less time than creating a new jail.
    pub fn change_origin(&self, vm: &mut Vm, origin: &Origin) -> Result<()> {
        let (shape, _) = vm.start.context("the VM has started")?;
        ensure!(vm.kind == Kind::Firecracker, "QEMU has opened its files already");
        let inside = [names::DISK, names::VM_STATE, names::MEMORY, names::MODULES, names::PAGES];
        let beside = [kept::BASE, kept::MANIFEST, kept::MODULES, kept::PAGING, kept::WORKING_SET];
        let inside =
            inside.into_iter().map(String::from).chain((0..VOLUME_DRIVES).map(volume_file));
        let inside = inside.map(|name| vm.jail.root().join(name));
        for path in inside.chain(beside.map(|name| vm.jail.kept(name))) {
            let _ = fs::remove_file(path);
        }
        let mode = add_origin_files(&vm.jail, vm.kind, shape, origin)?;
        add_drives(&vm.jail, origin)?;
        self.set_start_mode(vm, shape, mode, origin)
    }

    fn set_start_mode(&self, vm: &mut Vm, shape: Shape, mode: Mode, origin: &Origin) -> Result<()> {
        (vm.start, vm.paging) = (Some((shape, mode)), None);
        if let (Origin::Restore(snapshot, Memory::Userfaultfd(paging)), Mode::RestorePaged) =
            (origin, mode)
        {
            let listener = socket::listen(&vm.root, names::PAGES, vm.jail.uid)?;
            let (fifo, vmm) = (vm.jail.kept(kept::PAGING), vm.process.pidfd());
            vm.paging = Some(self.page_server.attach(snapshot, paging, listener, vmm, &fifo)?);
        }
        Ok(())
    }

    /// Adopts a VM of an earlier daemon. The VM is [kept](Vm::keep), and may be in the middle of
    /// any operation: see [`Vm::settle`]. If adoption fails, the VM is killed and its disks are
    /// saved. This blocks.
    pub fn adopt(&self, survivor: Survivor, slots: &Slots) -> Result<Vm> {
        let Survivor { jail_id, kind, pid, pidfd } = survivor;
        let jail = Jail::adopt(&self.jails, kind, jail_id)?;
        jail.rescue_to.get_or_init(|| self.snapshots.clone());
        let process = Process::adopt(pid, pidfd, self.cgroup.existing_child(&jail.id));
        let namespace = File::open(format!("/proc/{pid}/ns/net")).context("its VMM has ended")?;
        let (slot, root) = (slots.adopt(jail.uid, namespace)?, jail.open_root()?);
        let mut vm = Vm::new(kind, self.disk_limits, process, root, (jail, slot));
        let fifo = vm.jail.kept(kept::PAGING);
        vm.paging = fifo.exists().then(|| Service::find(&fifo)).transpose()?;
        capture::remove_partial_snapshot(&vm.jail.root());
        vm.jail.rescue_to.take();
        vm.keep(true);
        Ok(vm)
    }

    /// Stops the page server and removes the parent cgroup, unless kept VMs still need them.
    pub fn close(&self) {
        match sweep::folders(&self.jails).next() {
            Some(_) => self.page_server.release(),
            None => self.page_server.stop(),
        }
        Cgroup::remove_recorded(&self.jails);
    }
}

impl Drop for Hypervisor {
    fn drop(&mut self) {
        self.close();
    }
}

fn add_origin_files(jail: &Jail, kind: Kind, shape: Shape, origin: &Origin) -> Result<Mode> {
    match origin {
        Origin::Boot(files) => {
            jail.copy_in(&files.disk, names::DISK)?;
            jail.copy_in(&files.kernel, names::KERNEL)?;
            jail.copy_in(&files.initramfs, names::INITRAMFS)?;
            let manifest = match &files.purpose {
                Purpose::Template => return Ok(Mode::BootTemplate),
                Purpose::Build => return Ok(Mode::BootPrivate),
                Purpose::Sandbox(manifest) => manifest,
            };
            fs::write(jail.kept(kept::MANIFEST), manifest)?;
            if kind == Kind::Firecracker {
                File::create(jail.kept(kept::BASE))?.set_len(u64::from(shape.memory_mib) << 20)?;
            }
            Ok(Mode::BootPrivate)
        }
        Origin::Restore(snapshot, memory) => {
            jail.copy_in(&snapshot.disk, names::DISK)?;
            jail.link_in(&snapshot.vm_state, names::VM_STATE)?;
            // A template that is being built has neither file yet.
            [(&snapshot.manifest, kept::MANIFEST), (&snapshot.working_set, kept::WORKING_SET)]
                .into_iter()
                .filter(|(file, _)| file.exists())
                .try_for_each(|(file, name)| jail.keep_link(file, name))?;
            if kind == Kind::Firecracker {
                jail.keep_link(&snapshot.memory, kept::BASE)?;
                if matches!(memory, Memory::Userfaultfd(_)) {
                    return Ok(Mode::RestorePaged);
                }
            } else if !snapshot.memory.exists() {
                return Ok(Mode::RestoreWhole);
            }
            jail.link_in(&snapshot.memory, names::MEMORY)?;
            Ok(Mode::RestoreMapped)
        }
    }
}

/// Adds the disks other than the root, and returns them in the order that the guest sees.
fn add_drives(jail: &Jail, origin: &Origin) -> Result<Vec<Drive>> {
    let (modules, extra_disks, volumes) = match origin {
        Origin::Boot(files) => (files.modules.as_ref(), &files.extra_disks[..], &files.volumes),
        Origin::Restore(it, _) => {
            (Some(&it.modules).filter(|it| it.exists()), &[][..], &it.volumes)
        }
    };
    let mut drives = Vec::new();
    if let Some(modules) = modules {
        jail.link_in(modules, names::MODULES)?;
        jail.keep_link(modules, kept::MODULES)?;
        drives.push(Drive { name: names::MODULES.into(), is_read_only: true });
    }
    for (index, disk) in extra_disks.iter().enumerate() {
        let name = names::extra_disk(index);
        jail.copy_in(disk, &name)?;
        drives.push(Drive { name, is_read_only: false });
    }
    for (name, volume) in (0..).map(volume_file).zip(volumes) {
        if volume.exists() {
            jail.copy_in(volume, &name).map(drop)
        } else {
            jail.create_in(&name)
        }?;
        drives.push(Drive { name, is_read_only: false });
    }
    Ok(drives)
}

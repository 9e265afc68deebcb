//! One VM, whichever VMM runs it.

use std::fs::{File, Permissions};
use std::future::pending;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kindling_netfast::{Ports, Slot};
use kindling_snapfs::pages::Service;
use kindling_snapfs::{TemplateFile, TemplateVersion, allocated_bytes, clone_file};
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::error::{VmmError, shows_lost_write};
use crate::jail::{Jail, kept};
use crate::mode::Mode;
use crate::process::{Process, is_readable};
use crate::startup::START_TIMEOUT;
use crate::{Dialer, DiskLimits, Kind, Priority, Shape, firecracker, names, qemu};

/// A dying VMM closes its sockets shortly before its exit status is available.
const EXIT_DELAY: Duration = Duration::from_millis(200);

const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(600);

/// How many packets a guest had received at its last snapshot.
#[derive(Clone, Copy, Default)]
pub enum PacketsAtSnapshot {
    #[default]
    NoSnapshotYet,
    Packets(u64),
    Unknown,
}

/// Whether the VMM's process may run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scheduling {
    /// Holds the time at which the last hold ended, if there was one.
    Running(Option<Instant>),
    /// Stopped until [`Vm::set_held`] releases the VM.
    Held,
    /// Stopped until the VM is dropped.
    Frozen,
}

/// What a VM costs the host.
#[derive(Default)]
pub struct Usage {
    pub cpu_time: Duration,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

/// The fields drop in order, so the process ends before its jail is removed or its slot reused.
pub struct Vm {
    pub(crate) kind: Kind,
    /// `None` for an adopted VM, which has already started.
    pub(crate) start: Option<(Shape, Mode)>,
    /// `None` unless the guest boots, as opposed to being restored.
    pub(crate) boot: Option<firecracker::Boot>,
    pub(crate) disk_limits: DiskLimits,
    /// Whether the snapshot is loaded, and the guest only waits to be resumed.
    is_loaded: AtomicBool,
    pub(crate) may_be_inflated: tokio::sync::Mutex<bool>,
    is_kept: AtomicBool,
    scheduling: Mutex<Scheduling>,
    pub(crate) received: Mutex<PacketsAtSnapshot>,
    pub(crate) process: Process,
    pub(crate) paging: Option<Service>,
    pub(crate) root: Arc<File>,
    pub(crate) jail: Jail,
    pub(crate) slot: Slot,
}

impl Drop for Vm {
    fn drop(&mut self) {
        if self.is_kept() {
            (self.process.is_released, self.jail.is_released) = (true, true);
            self.slot.leak();
        }
    }
}

impl Vm {
    pub(crate) fn new(
        kind: Kind,
        disk_limits: DiskLimits,
        process: Process,
        root: File,
        (jail, slot): (Jail, Slot),
    ) -> Self {
        Self {
            start: None,
            boot: None,
            is_loaded: false.into(),
            may_be_inflated: false.into(),
            is_kept: false.into(),
            scheduling: Scheduling::Running(None).into(),
            received: Mutex::default(),
            paging: None,
            root: root.into(),
            kind,
            disk_limits,
            process,
            jail,
            slot,
        }
    }

    /// The id by which the next daemon finds this VM.
    pub fn jail_id(&self) -> &str {
        &self.jail.id
    }

    /// The manifest of the snapshot that the VM started from.
    pub fn manifest(&self) -> PathBuf {
        self.jail.kept(kept::MANIFEST)
    }

    /// Sets whether the VM keeps running after this handle is dropped.
    pub fn keep(&self, is_kept: bool) {
        self.is_kept.store(is_kept, SeqCst);
    }

    /// Ends the VM when it is dropped, as if it were not kept, but saves its disks in `snapshots`.
    pub fn rescue_disks(&self, snapshots: PathBuf) {
        self.jail.rescue_to.get_or_init(|| snapshots);
        self.keep(false);
    }

    pub fn is_kept(&self) -> bool {
        self.is_kept.load(SeqCst)
    }

    /// Boots or restores the guest. On QEMU this also returns the first stream to the agent.
    pub async fn start(&self) -> Result<Option<UnixStream>> {
        let (shape, mode) = self.start.context("the VM has started")?;
        let start = async {
            match self.kind {
                Kind::Firecracker => self.start_firecracker(shape, mode).await.map(|()| None),
                Kind::Qemu => qemu::start(&self.root, mode).await.map(Some),
            }
        };
        let started = match mode {
            Mode::RestoreWhole => self.with_long_timeout(start).await,
            _ => self.with_timeout(START_TIMEOUT, start).await,
        };
        started.context("cannot start the VM")
    }

    async fn start_firecracker(&self, shape: Shape, mode: Mode) -> Result<()> {
        match &self.boot {
            Some(boot) => firecracker::boot(&self.root, shape, self.disk_limits, boot).await,
            None if self.is_loaded.load(SeqCst) => firecracker::set_paused(&self.root, false).await,
            None => firecracker::restore(&self.root, mode, true).await,
        }
    }

    /// Has Firecracker load its snapshot ahead of [`Self::start`], without running the guest. Its
    /// origin cannot be changed afterwards. QEMU has mapped its guest's memory already.
    pub async fn load(&self) -> Result<()> {
        let (_, mode) = self.start.context("the VM has started")?;
        if self.kind == Kind::Firecracker {
            let load = firecracker::restore(&self.root, mode, false);
            self.with_timeout(START_TIMEOUT, load).await.context("cannot load the snapshot")?;
            self.is_loaded.store(true, SeqCst);
        }
        Ok(())
    }

    /// Applies this host's limits to a restored Firecracker, which has those of its snapshot.
    pub async fn limit_disk(&self) -> Result<()> {
        firecracker::limit_disk(&self.root, self.disk_limits).await
    }

    /// The VMM's CPU time, and the memory that the guest has made its own. This blocks.
    pub fn cpu_time_and_own_bytes(&self) -> (Duration, u64) {
        (self.process.cpu_time(), self.process.anonymous_bytes())
    }

    /// Stops or restarts the guest's vCPUs. Idempotent.
    pub async fn set_paused(&self, is_paused: bool) -> Result<()> {
        let set = async {
            match self.kind {
                Kind::Firecracker => firecracker::set_paused(&self.root, is_paused).await,
                Kind::Qemu => qemu::set_paused(&self.root, is_paused).await,
            }
        };
        let step = if is_paused { "cannot pause the VM" } else { "cannot resume the VM" };
        self.with_long_timeout(set).await.context(step)
    }

    /// Like [`Self::set_paused`], for an adopted VM, which may be in the middle of a snapshot.
    pub async fn force_pause_state(&self, is_paused: bool) -> Result<()> {
        *self.received.lock() = PacketsAtSnapshot::Unknown;
        // The previous daemon may have stopped the process with `set_held`.
        if let Scheduling::Running(_) = *self.scheduling.lock() {
            self.process.signal(Signal::CONT);
        }
        if self.kind == Kind::Qemu {
            self.with_long_timeout(qemu::cancel_snapshot(&self.root)).await?;
        }
        if self.kind == Kind::Firecracker {
            *self.may_be_inflated.lock().await = true;
            drop(self.with_long_timeout(async { Ok(self.deflate_balloon().await) }).await?);
        }
        self.set_paused(is_paused).await
    }

    /// Reads the VM's current resource usage. This blocks.
    pub fn usage(&self) -> Usage {
        Usage {
            cpu_time: self.process.cpu_time(),
            memory_bytes: self.process.resident_bytes(),
            disk_bytes: allocated_bytes(&self.jail.root().join(names::DISK)),
        }
    }

    /// Pauses a booted guest permanently, and writes its state for [`Vm::export`].
    pub async fn snapshot(&self) -> Result<()> {
        let (memory, state) = (names::MEMORY, names::VM_STATE);
        let ((shape, _), boot) = self.start.zip(self.boot.as_ref()).context("it was not booted")?;
        let is_diff = !boot.release.corrupts_diffs(shape.memory_mib);
        let snapshot = async {
            match self.kind {
                Kind::Firecracker => {
                    firecracker::snapshot(&self.root, is_diff, memory, state).await
                }
                Kind::Qemu => qemu::snapshot(&self.root, state).await,
            }
        };
        self.set_paused(true).await?;
        self.with_long_timeout(snapshot).await.context("cannot take a snapshot")
    }

    /// Copies the snapshot into a template. This blocks.
    pub fn export(&self, template: &TemplateVersion) -> Result<()> {
        use TemplateFile::{Disk, Memory, VmState};
        for (name, file) in
            [(names::DISK, Disk), (names::MEMORY, Memory), (names::VM_STATE, VmState)]
        {
            clone_file(&self.jail.root().join(name), &template.file(file))?;
        }
        self.export_modules(&template.file(TemplateFile::Modules))
    }

    pub(crate) fn export_modules(&self, to: &Path) -> Result<()> {
        let modules = self.jail.kept(kept::MODULES);
        if modules.exists() {
            clone_file(&modules, to)?.set_permissions(Permissions::from_mode(0o444))?;
        }
        Ok(())
    }

    /// Like [`Self::export_disk`], for one of a booted guest's extra disks.
    pub fn export_extra_disk(&self, index: usize, to: &Path) -> Result<File> {
        clone_file(&self.jail.root().join(names::extra_disk(index)), to)
    }

    /// Brings KVM's timer thread for this VM under the VM's limits. This blocks.
    pub fn confine_timer_thread(&self) -> Result<()> {
        match self.kind {
            Kind::Firecracker => self.process.confine_timer_thread(),
            Kind::Qemu => Ok(()),
        }
    }

    /// The sockets at which the guest's traffic arrives. Only the first call returns them.
    pub fn take_ports(&self) -> Option<Ports> {
        self.slot.take_ports()
    }

    pub fn dialer(&self) -> Dialer {
        let is_just_restored = self.start.is_some_and(|(_, mode)| !mode.is_boot());
        Dialer { kind: self.kind, root: self.root.clone(), is_just_restored }
    }

    pub fn set_priority(&self, priority: Priority) {
        self.process.set_priority(priority);
    }

    /// Stops the guest at once. The slow part of the teardown happens when the VM is dropped.
    pub fn stop_for_teardown(&self) {
        *self.scheduling.lock() = Scheduling::Frozen;
        self.process.signal(Signal::STOP);
    }

    /// Stops the VMM's process, so that it writes nothing, or lets it run again. A step that talks
    /// to the VMM waits meanwhile, and does not time out.
    pub fn set_held(&self, is_held: bool) {
        let mut scheduling = self.scheduling.lock();
        let (next, signal) = match (*scheduling, is_held) {
            (Scheduling::Running(_), true) => (Scheduling::Held, Signal::STOP),
            (Scheduling::Held, false) => (Scheduling::Running(Some(Instant::now())), Signal::CONT),
            _ => return,
        };
        *scheduling = next;
        self.process.signal(signal);
    }

    /// Whether the VM is held, or was released less than `time` ago.
    pub fn was_held_within(&self, time: Duration) -> bool {
        match *self.scheduling.lock() {
            Scheduling::Running(released) => released.is_some_and(|at| at.elapsed() < time),
            Scheduling::Held => true,
            Scheduling::Frozen => false,
        }
    }

    /// Bytes that the VMM has written to files. This blocks.
    pub fn written_bytes(&self) -> u64 {
        self.process.written_bytes()
    }

    /// Whether a write to the guest's disk has failed because the store was full. This blocks.
    pub fn has_lost_write(&self) -> bool {
        self.kind == Kind::Firecracker
            && shows_lost_write(&String::from_utf8_lossy(&self.process.read_console()))
    }

    /// Retries a write that the VMM delayed because the store was full. Returns whether there was
    /// one. Do not call it for a guest that should stay paused.
    pub async fn retry_write(&self) -> bool {
        self.kind == Kind::Qemu && qemu::retry_write(&self.root).await.unwrap_or(false)
    }

    pub fn is_lost(&self) -> bool {
        let paging = self.paging.as_ref().map(AsFd::as_fd);
        paging.into_iter().chain([self.process.pidfd()]).any(|fd| is_readable(fd, Duration::ZERO))
    }

    /// Waits until the VMM ends or its memory is no longer served, and returns the reason.
    pub async fn lost(&self) -> String {
        let unserved = async {
            let Some(session) = &self.paging else { return pending().await };
            readable(session.as_fd()).await;
            session.reason().to_owned()
        };
        let reason = tokio::select! {
            () = readable(self.process.pidfd()) => "the VMM ended".into(),
            reason = unserved => reason,
        };
        self.process.exit_reason().unwrap_or(reason)
    }

    /// What the guest and its VMM have written after the console's first `offset` bytes.
    pub fn console_after(&self, offset: u64) -> Vec<u8> {
        self.process.console_after(offset)
    }

    /// The VMM's CPU time. This blocks.
    pub fn cpu_time(&self) -> Duration {
        self.process.cpu_time()
    }

    /// The end of the guest's console, ready to be appended to a message.
    pub fn console_summary(&self) -> String {
        self.process.console_summary()
    }

    /// Runs `step` with the long timeout, for a step that may write or read all of the guest's
    /// memory, or wait for another that does.
    pub(crate) async fn with_long_timeout<T>(
        &self,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.with_timeout(SNAPSHOT_TIMEOUT, step).await
    }

    /// Runs `step`, and fails if the VM is lost or the step takes longer than `most`.
    async fn with_timeout<T>(
        &self,
        most: Duration,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut lost = std::pin::pin!(self.lost());
        let mut step = std::pin::pin!(step);
        let error = loop {
            tokio::select! {
                biased;
                result = timeout(most, &mut step) => match result {
                    Ok(Ok(value)) => return Ok(value),
                    Ok(Err(error)) => break error,
                    Err(_) if self.was_held_within(most) => {}
                    Err(_) => break VmmError::timeout(most.as_secs()).into(),
                },
                reason = &mut lost => return Err(VmmError::new(reason).into()),
            }
        };
        Err(match timeout(EXIT_DELAY, lost).await {
            Ok(reason) => error.context(VmmError::new(reason)),
            Err(_) => error,
        })
    }
}

/// Waits until `fd` is readable. Also returns if `fd` cannot be watched, so that a VM that cannot
/// be monitored counts as lost.
async fn readable(fd: BorrowedFd<'_>) {
    // One descriptor cannot be registered twice, and a VM may have several watchers.
    let Ok(fd) = fd.try_clone_to_owned() else { return };
    // SAFETY: the registration owns the descriptor, so it stays open.
    if let Ok(fd) = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) } {
        let _ = fd.readable().await;
    }
}

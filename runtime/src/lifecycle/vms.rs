//! All that the lifecycle asks of VMs and their snapshots.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use kindling_gateway::Policy;
use kindling_model::{SandboxId, Size, SnapshotId, Source, State, VolumeMount};

use crate::error::{Error, Result};
use crate::journal::SandboxRecord;
use crate::meter::Occasion;
use crate::metrics::Phases;
use crate::request::SizeRequest;
use crate::tenants::{Caller, QuotaReservation};
use crate::volume_claims::WriterClaim;

/// Starts VMs, takes their snapshots, and keeps the secrets that are added to their traffic.
#[async_trait]
pub trait Vms: Send + Sync + 'static {
    type Vm: Vm;
    type Snapshot: Snapshot;
    /// A template, at one size.
    type Template: Send + Sync;
    /// A snapshot that has been checked, and that this host can start from.
    type Restorable: Send + Sync;

    async fn find_template(
        &self,
        caller: &Caller,
        name: &str,
        size: SizeRequest,
    ) -> Result<(Self::Template, Size)>;

    /// Takes a new sandbox's part of its tenant's quota. It fails if the store is full.
    fn reserve_quota(&self, owner: &Caller, size: Size) -> Result<QuotaReservation>;

    /// Takes a VM from the pool, or restores one.
    async fn start(
        &self,
        template: &Self::Template,
        owner: &Caller,
        env: Vec<(String, String)>,
        phases: &mut Phases,
    ) -> Result<StartedVm<Self::Vm>>;

    /// Also returns how long the guest was stopped. With `resume` the guest runs afterwards, even
    /// after an error; without, it may be left paused. It must not be cancelled.
    async fn snapshot(
        &self,
        vm: &Arc<Self::Vm>,
        resume: bool,
    ) -> Result<(Arc<Self::Snapshot>, Duration)>;

    /// A snapshot with no memory, so that every VM that starts from it boots. The guest may be left
    /// paused. It must not be cancelled.
    async fn snapshot_disks(&self, vm: &Arc<Self::Vm>) -> Result<Arc<Self::Snapshot>>;

    /// A snapshot that an earlier daemon left in the store. It starts out [kept](Snapshot::set_kept).
    fn stored_snapshot(&self, id: SnapshotId, owner: &Caller) -> Arc<Self::Snapshot>;

    /// Waits for a failed VM's teardown, and returns its disks as a snapshot with no memory.
    async fn rescued_disk(&self, vm: &Self::Vm) -> Option<Arc<Self::Snapshot>>;

    /// Returns once the VM's disks would survive a crash of the host.
    async fn sync_disks(&self, vm: &Self::Vm) -> Result<()>;

    /// Fails if one of these volumes does not exist, or if its writer is wanted and taken. Returns
    /// the sandboxes that write to the others.
    fn check_volumes(&self, owner: &Caller, mounts: &[VolumeMount]) -> Result<Vec<SandboxId>>;

    /// Mounts the volumes in a new sandbox's guest, and adds them to its record.
    async fn attach_volumes(
        &self,
        vm: &Self::Vm,
        record: &mut SandboxRecord,
        mounts: &[VolumeMount],
    ) -> Result<Vec<WriterClaim>>;

    /// For a sandbox that an earlier daemon made.
    fn claim_volumes(&self, record: &SandboxRecord) -> Vec<WriterClaim>;

    /// Makes a writer's copies the contents of its volumes, durably.
    async fn save_volumes(
        &self,
        record: &SandboxRecord,
        from: VolumeSource<'_, Self>,
    ) -> Result<()>;

    /// Checks a snapshot, and brings it into the store. `template` and `size` are its sandbox's.
    async fn inspect(
        &self,
        snapshot: &Arc<Self::Snapshot>,
        kind: RestoreKind,
        template: &str,
        size: Size,
    ) -> Result<Self::Restorable>;

    /// Returns once the guest has answered as the sandbox of `record`. A VM that `replaces` another
    /// uses that one's share of the host's memory.
    async fn restore(
        &self,
        from: &Self::Restorable,
        record: &SandboxRecord,
        replaces: Option<&Self::Vm>,
    ) -> Result<Arc<Self::Vm>>;

    /// Fails unless the caller has a secret by each of these names.
    fn check_secrets(&self, caller: &Caller, names: &[String]) -> Result<()>;

    /// Gives each child its own copy of the secrets in the parent's scope.
    async fn copy_secrets(&self, parent: &SandboxRecord, children: &[SandboxId]) -> Result<()>;

    async fn delete_secrets(&self, sandbox: SandboxId) -> Result<()>;

    /// Meters a sandbox that has been in `state`, with this VM, since the last call. It does not wait.
    fn observe(
        &self,
        owner: &Caller,
        record: &SandboxRecord,
        state: State,
        vm: Option<&Self::Vm>,
        occasion: Occasion,
    );

    /// Returns once what has been metered so far would survive a crash of the daemon.
    async fn flush_usage(&self);
}

pub enum VolumeSource<'a, V: Vms + ?Sized> {
    /// The guest goes on.
    Running(&'a Arc<V::Vm>),
    /// The guest is left paused, with its file systems clean, and frozen until its next claim.
    Ending(&'a Arc<V::Vm>),
    Snapshot(&'a Arc<V::Snapshot>),
}

/// What a snapshot is about to be used for.
#[derive(Clone, Copy, PartialEq)]
pub enum RestoreKind {
    /// One VM boots from its disk.
    DiskOnly,
    /// One VM loads it.
    Single,
    /// Several VMs of one tenant load it at once, and share the pages that they do not write.
    Shared,
}

impl RestoreKind {
    pub fn of_one(disk_only: bool) -> Self {
        if disk_only { Self::DiskOnly } else { Self::Single }
    }
}

/// A pooled VM already knows the id of the sandbox that it will be.
pub struct StartedVm<T> {
    pub id: SandboxId,
    pub source: Source,
    pub vm: Arc<T>,
}

pub enum Problem {
    Failed,
    WaitsForRoom(Error),
}

/// One sandbox's VM. Dropping it ends the VM, unless that is [kept](Self::keep).
#[async_trait]
pub trait Vm: Send + Sync + 'static {
    /// The next daemon finds the VM by this.
    fn jail_id(&self) -> &str;

    /// From now on the VM outlives the daemon, until it fails or is stopped.
    fn keep(&self) -> Result<()>;

    /// The guest runs no more once this returns. Readers of its commands get `reason`.
    fn stop(&self, reason: Error);

    /// Waits until a stopped VM has been torn down.
    async fn gone(&self);

    /// Why the VM has failed. One that was stopped has not.
    fn failure(&self) -> Option<&str>;

    /// Waits until the VM has failed, or until it next begins to wait for room in the store.
    async fn next_problem(&self) -> Problem;

    /// Fails while the VM waits for room in the store.
    fn check_room(&self) -> Result<()>;

    async fn set_paused(&self, is_paused: bool) -> Result<()>;

    /// Like [`Self::set_paused`], for an adopted VM, which may be in the middle of anything.
    async fn force_pause_state(&self, is_paused: bool) -> Result<()>;

    /// Sends the guest its name, its variables, the time and fresh entropy. It does not wait.
    fn claim(&self);

    /// For a guest that has been paused: claims it again, and waits for its answer.
    async fn claim_after_resume(&self) -> Result<()>;

    /// Lets the guest's traffic out under this policy.
    fn open_network(&self, record: &SandboxRecord, policy: Policy);
}

/// A sandbox's memory and disk, in the store. The last drop deletes it, unless it is kept.
#[async_trait]
pub trait Snapshot: Send + Sync + 'static {
    fn id(&self) -> SnapshotId;

    /// Set it before submitting a change that refers to the snapshot. Clear it after submitting the
    /// change that forgets it.
    fn set_kept(&self, is_kept: bool);

    /// Returns once the snapshot would survive a crash of the host, and is an artifact if it should
    /// be one.
    async fn sync(self: Arc<Self>) -> Result<()>;

    async fn copy(self: Arc<Self>) -> Result<Arc<Self>>;
}

/// Opens the network under the record's policy. Rules that do not parse allow nothing.
pub fn open_network(vm: &impl Vm, record: &SandboxRecord) {
    let policy = Policy::parse(&record.settings.network.clone().into());
    vm.open_network(record, policy.unwrap_or_default());
}

/// [`Vm::claim_after_resume`], without waiting for it.
pub fn claim_after_resume_later(vm: &Arc<impl Vm>) {
    let vm = vm.clone();
    tokio::spawn(async move { vm.claim_after_resume().await });
}

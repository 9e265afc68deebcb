//! VMs and snapshots that are only entries in the [`World`], and keep the promises of their traits.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use kindling_gateway::Policy;
use kindling_model::{SandboxId, Size, SnapshotId, Source, VolumeMount};

use super::super::{Problem, RestoreKind, Snapshot, StartedVm, Vm, Vms, VolumeSource};
use super::world::{SnapshotState, VmState, World, delay};
use crate::error::{Error, Result};
use crate::ids::{new_sandbox_id, new_snapshot_id};
use crate::journal::{Journal, SandboxRecord};
use crate::meter::Occasion;
use crate::metrics::Phases;
use crate::request::SizeRequest;
use crate::tenants::{Caller, QuotaReservation};
use crate::vm::Liveness;
use crate::volume_claims::WriterClaim;

pub const SIZE: Size = Size { vcpus: 1, memory_mib: 100, disk_mib: 1000 };

pub struct FakeVms {
    pub world: World,
    pub journal: Arc<dyn Journal>,
}

pub struct FakeVm {
    world: World,
    jail: String,
    liveness: Liveness,
}

pub struct FakeSnapshot {
    world: World,
    journal: Arc<dyn Journal>,
    id: SnapshotId,
    is_kept: AtomicBool,
    was_kept: AtomicBool,
}

impl FakeVms {
    fn new_vm(&self, sandbox: SandboxId, data: u64) -> Arc<FakeVm> {
        let jail = format!("vm-{}", fastrand::u64(..));
        let state = VmState { sandbox, data, is_kept: false, is_paused: false, network: None };
        self.world.state().vms.insert(jail.clone(), state);
        FakeVm::in_jail(&self.world, jail)
    }
}

impl FakeVm {
    pub fn in_jail(world: &World, jail: String) -> Arc<Self> {
        Arc::new(Self { world: world.clone(), jail, liveness: Liveness::default() })
    }

    /// Fails if the VM has ended.
    pub fn with<T>(&self, act: impl FnOnce(&mut VmState) -> T) -> Result<T> {
        self.world.state().vms.get_mut(&self.jail).map(act).ok_or_else(|| self.liveness.error())
    }

    pub fn crash(&self) {
        self.stop(Error::SandboxLost("the VMM ended".into()));
    }
}

impl FakeSnapshot {
    fn new(world: &World, journal: &Arc<dyn Journal>, id: SnapshotId) -> Arc<Self> {
        let (is_kept, was_kept) = Default::default();
        Arc::new(Self { world: world.clone(), journal: journal.clone(), id, is_kept, was_kept })
    }

    fn write(world: &World, journal: &Arc<dyn Journal>, data: u64) -> Arc<Self> {
        let id = new_snapshot_id();
        world.state().snapshots.insert(id, SnapshotState { data, is_synced: false });
        Self::new(world, journal, id)
    }

    fn read(&self) -> Result<u64> {
        let data = self.world.state().snapshots.get(&self.id).map(|it| it.data);
        data.ok_or_else(|| Error::Unusable(format!("the snapshot {} is missing", self.id)))
    }
}

#[async_trait]
impl Vms for FakeVms {
    type Vm = FakeVm;
    type Snapshot = FakeSnapshot;
    type Template = ();
    type Restorable = Arc<FakeSnapshot>;

    async fn find_template(&self, _: &Caller, _: &str, _: SizeRequest) -> Result<((), Size)> {
        Ok(((), SIZE))
    }

    fn observe(
        &self,
        _: &Caller,
        _: &SandboxRecord,
        _: kindling_model::State,
        _: Option<&Self::Vm>,
        _: Occasion,
    ) {
    }

    async fn flush_usage(&self) {}

    fn reserve_quota(&self, owner: &Caller, size: Size) -> Result<QuotaReservation> {
        owner.reserve_sandbox(size)
    }

    async fn start(
        &self,
        _: &(),
        _: &Caller,
        _: Vec<(String, String)>,
        _: &mut Phases,
    ) -> Result<StartedVm<FakeVm>> {
        let id = new_sandbox_id();
        let vm = self.new_vm(id, 0);
        self.world.step().await.map(|()| StartedVm { id, source: Source::Restore, vm })
    }

    async fn snapshot(
        &self,
        vm: &Arc<FakeVm>,
        resume: bool,
    ) -> Result<(Arc<FakeSnapshot>, Duration)> {
        self.world.step().await?;
        vm.set_paused(true).await?;
        let snapshot = FakeSnapshot::write(&self.world, &self.journal, vm.with(|it| it.data)?);
        let written = self.world.step().await;
        if resume {
            vm.set_paused(false).await?;
        }
        written.map(|()| (snapshot, Duration::ZERO))
    }

    async fn snapshot_disks(&self, vm: &Arc<FakeVm>) -> Result<Arc<FakeSnapshot>> {
        Ok(self.snapshot(vm, false).await?.0)
    }

    fn stored_snapshot(&self, id: SnapshotId, _: &Caller) -> Arc<FakeSnapshot> {
        let snapshot = FakeSnapshot::new(&self.world, &self.journal, id);
        snapshot.set_kept(true);
        snapshot
    }

    /// A fake VM has no disk but its memory.
    async fn rescued_disk(&self, vm: &FakeVm) -> Option<Arc<FakeSnapshot>> {
        vm.gone().await;
        None
    }

    async fn sync_disks(&self, vm: &FakeVm) -> Result<()> {
        self.world.step().await.and_then(|()| vm.with(|_| ()))
    }

    fn check_volumes(&self, _: &Caller, _: &[VolumeMount]) -> Result<Vec<SandboxId>> {
        Err(Error::NotFound("the simulation has no volumes".into()))
    }

    async fn attach_volumes(
        &self,
        _: &FakeVm,
        _: &mut SandboxRecord,
        _: &[VolumeMount],
    ) -> Result<Vec<WriterClaim>> {
        unreachable!("no volume passes the check")
    }

    fn claim_volumes(&self, _: &SandboxRecord) -> Vec<WriterClaim> {
        Vec::new()
    }

    async fn save_volumes(&self, _: &SandboxRecord, _: VolumeSource<'_, Self>) -> Result<()> {
        Ok(())
    }

    async fn inspect(
        &self,
        snapshot: &Arc<FakeSnapshot>,
        _: RestoreKind,
        _: &str,
        _: Size,
    ) -> Result<Arc<FakeSnapshot>> {
        delay().await;
        snapshot.read().map(|_| snapshot.clone())
    }

    async fn restore(
        &self,
        from: &Arc<FakeSnapshot>,
        record: &SandboxRecord,
        _: Option<&FakeVm>,
    ) -> Result<Arc<FakeVm>> {
        self.world.step().await?;
        let vm = self.new_vm(record.id, from.read()?);
        vm.open_network(record, Policy::default());
        self.world.step().await.map(|()| vm)
    }

    fn check_secrets(&self, _: &Caller, _: &[String]) -> Result<()> {
        Ok(())
    }

    async fn copy_secrets(&self, parent: &SandboxRecord, children: &[SandboxId]) -> Result<()> {
        for child in children {
            self.world.step().await?;
            let secrets = &mut self.world.state().secrets;
            if secrets.contains(&parent.id) {
                secrets.insert(*child);
            }
        }
        Ok(())
    }

    async fn delete_secrets(&self, sandbox: SandboxId) -> Result<()> {
        delay().await;
        self.world.state().secrets.remove(&sandbox);
        Ok(())
    }
}

#[async_trait]
impl Vm for FakeVm {
    fn jail_id(&self) -> &str {
        &self.jail
    }

    fn keep(&self) -> Result<()> {
        self.with(|it| it.is_kept = true)
    }

    fn stop(&self, reason: Error) {
        self.liveness.end(reason);
        if self.world.is_daemon_alive() {
            self.world.state().vms.remove(&self.jail);
        }
    }

    async fn gone(&self) {
        self.liveness.ended().await;
        delay().await;
    }

    fn failure(&self) -> Option<&str> {
        self.liveness.failure()
    }

    async fn next_problem(&self) -> Problem {
        self.liveness.ended().await;
        if self.failure().is_some() { Problem::Failed } else { pending().await }
    }

    fn check_room(&self) -> Result<()> {
        if self.world.state().is_full { Err(Error::StoreFull("no room".into())) } else { Ok(()) }
    }

    async fn set_paused(&self, is_paused: bool) -> Result<()> {
        delay().await;
        self.with(|it| it.is_paused = is_paused)
    }

    async fn force_pause_state(&self, is_paused: bool) -> Result<()> {
        self.set_paused(is_paused).await
    }

    fn claim(&self) {}

    async fn claim_after_resume(&self) -> Result<()> {
        delay().await;
        self.with(|_| ())
    }

    fn open_network(&self, record: &SandboxRecord, _: Policy) {
        let _ = self.with(|it| it.network = Some(record.settings.network.clone()));
    }
}

impl Drop for FakeVm {
    fn drop(&mut self) {
        if self.with(|it| !it.is_kept).unwrap_or(false) {
            self.stop(Error::SandboxLost("it was discarded".into()));
        }
    }
}

#[async_trait]
impl Snapshot for FakeSnapshot {
    fn id(&self) -> SnapshotId {
        self.id
    }

    fn set_kept(&self, is_kept: bool) {
        self.is_kept.store(is_kept, SeqCst);
        self.was_kept.fetch_or(is_kept, SeqCst);
    }

    async fn sync(self: Arc<Self>) -> Result<()> {
        self.world.step().await?;
        self.world.state().snapshots.entry(self.id).and_modify(|it| it.is_synced = true);
        Ok(())
    }

    async fn copy(self: Arc<Self>) -> Result<Arc<Self>> {
        self.world.step().await?;
        Ok(Self::write(&self.world, &self.journal, self.read()?))
    }
}

impl Drop for FakeSnapshot {
    fn drop(&mut self) {
        if *self.is_kept.get_mut() || !self.world.is_daemon_alive() {
            return;
        }
        let (world, journal, id) = (self.world.clone(), self.journal.clone(), self.id);
        let was_kept = *self.was_kept.get_mut();
        tokio::spawn(async move {
            if was_kept {
                let _ = journal.sync().await;
            }
            world.state().snapshots.remove(&id);
        });
    }
}

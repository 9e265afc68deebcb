//! Takes a snapshot of a sandbox's VM, top to bottom. It must not be cancelled.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kindling_vmm::Capture;
use tokio::sync::Semaphore;

use super::sandbox_vm::SandboxVm;
use crate::error::Result;
use crate::lifecycle::{Vm, claim_after_resume_later};
use crate::machine::Berth;
use crate::snapshot::{
    Base, LocalFiles, Manifest, Need, SnapshotHandle, SnapshotStore, VmSpec, fetch, make_room,
};
use crate::vm::Instance;

/// A guest gets this many times `agent_timeout_s` to sync its disk.
const SYNC_TIMEOUTS: u32 = 4;

pub struct SnapshotWriter {
    snapshots: Arc<SnapshotStore>,
    agent_timeout: Duration,
    /// Bounds how many snapshots are written at once.
    turns: Semaphore,
}

/// A snapshot that is being taken.
struct Draft {
    berth: Arc<Berth>,
    capture: Capture,
    snapshot: Arc<SnapshotHandle>,
}

impl SnapshotWriter {
    pub fn new(snapshots: Arc<SnapshotStore>, agent_timeout: Duration, shards: usize) -> Self {
        Self { snapshots, agent_timeout, turns: Semaphore::new(2 * shards) }
    }

    /// See [`Vms::snapshot`](crate::lifecycle::Vms::snapshot). The snapshot is not synced.
    pub async fn take(
        &self,
        vm: &Arc<SandboxVm>,
        resume: bool,
    ) -> Result<(Arc<SnapshotHandle>, Duration)> {
        vm.check_room()?;
        let (workers, snapshots, bases) =
            (&self.snapshots.workers, self.snapshots.clone(), vm.bases.lock().clone());
        // The VMM writes its diff into a copy of the memory that it started from.
        if let Some(base) = bases.first() {
            fetch(&base.from, Need::All).await?;
        }
        let (berth, spec, snapshot) =
            (vm.instance.berth()?, vm.spec.clone(), self.snapshots.draft(&vm.owner));
        *snapshot.bases.lock() = bases.iter().filter_map(Base::resolve).collect();
        // Room is checked before the guest syncs its disk, which may need some.
        let prepare = move || {
            let capture =
                berth.vm.plan_capture(spec.recipe.shape.memory_mib, &spec.platform.vmm_version);
            make_room(&snapshots, berth.vm.measure_capture(&capture))?;
            snapshot.make_directory()?;
            berth.vm.prepare_capture(&capture)?;
            Ok(Arc::new(Draft { berth, capture, snapshot }))
        };
        let draft = workers.call(prepare).await?;
        let paused = self.write(vm, &draft, resume).await;
        // Dropping the draft blocks, so this runs after an error too.
        let (vm, is_uploaded) = (vm.clone(), self.snapshots.artifacts.takes_data_of(&vm.owner));
        let finish = move || {
            let (paused, Draft { berth, capture, snapshot }) = (paused?, &*draft);
            berth.vm.finish_capture(capture, &snapshot.files)?;
            Manifest::write((*vm.spec).clone(), &snapshot.files)?;
            let mut next = Vec::new();
            if is_uploaded {
                berth.vm.set_parent(&snapshot.artifact())?;
                next = LocalFiles::hold(snapshot).as_bases();
            }
            // A VM that has been stopped meanwhile must hold nothing.
            let mut bases = vm.bases.lock();
            *bases = if vm.instance.liveness.has_ended() { Vec::new() } else { next };
            Ok((snapshot.clone(), paused))
        };
        workers.call(finish).await
    }

    /// See [`Vms::snapshot_disks`](crate::lifecycle::Vms::snapshot_disks). The snapshot is not synced.
    pub async fn take_disks(&self, vm: &SandboxVm) -> Result<Arc<SnapshotHandle>> {
        vm.check_room()?;
        let (instance, spec) = (&vm.instance, VmSpec::clone(&vm.spec));
        let (berth, snapshot) = (instance.berth()?, self.snapshots.draft(&vm.owner));
        let bases = vm.bases.lock().clone();
        *snapshot.bases.lock() = bases.iter().filter_map(Base::resolve).collect();
        self.sync_disk(instance).await?;
        instance.freeze_processes().await;
        instance.set_paused(true).await?;
        let export = move || {
            snapshot.make_directory()?;
            berth.vm.export_disks(&snapshot.files)?;
            Manifest::write(spec, &snapshot.files).map(|()| snapshot)
        };
        self.snapshots.workers.call(export).await
    }

    /// The disk must be usable without the memory, so even a paused guest runs to sync it.
    async fn sync_disk(&self, instance: &Instance) -> Result<()> {
        instance.set_paused(false).await?;
        if !instance.sync_disk(SYNC_TIMEOUTS * self.agent_timeout).await? {
            tracing::warn!(sandbox = %instance.id, "its disk was not synced in time");
        }
        Ok(())
    }

    /// Returns how long the guest was stopped.
    async fn write(
        &self,
        vm: &Arc<SandboxVm>,
        draft: &Arc<Draft>,
        resume: bool,
    ) -> Result<Duration> {
        let instance = &vm.instance;
        self.sync_disk(instance).await?;

        let _turn = self.turns.acquire().await;
        let space = self.snapshots.space.clone();
        let reserve = move |Draft { berth, capture, .. }: &Draft| {
            let bytes = berth.vm.measure_capture(capture);
            let reservation = space.reserve(bytes)?;
            berth.vm.unlink_base().map(|()| (reservation, bytes))
        };
        let reserved = self.on_worker(draft, reserve).await;
        let began = Instant::now();
        instance.freeze_processes().await;
        instance.set_paused(true).await?;
        let write = async {
            let ((_reservation, bytes), space) = (reserved?, self.snapshots.space.clone());
            // A packet that has just arrived can turn a diff into a full snapshot.
            let reserve_more = move |Draft { berth, capture, .. }: &Draft| {
                let more = berth.vm.measure_capture(capture).saturating_sub(bytes);
                Ok((more > 0).then(|| space.reserve(more)).transpose()?)
            };
            let _more = self.on_worker(draft, reserve_more).await?;
            let written = instance.while_alive(draft.berth.vm.capture(&draft.capture)).await;
            instance.note_snapshot();
            written?;
            self.on_worker(draft, |it| it.berth.vm.export_disks(&it.snapshot.files)).await
        };
        let written = write.await;
        if resume {
            instance.set_paused(false).await?;
            claim_after_resume_later(vm);
        }
        written.map(|()| began.elapsed())
    }

    async fn on_worker<T: Send + 'static>(
        &self,
        draft: &Arc<Draft>,
        job: impl FnOnce(&Draft) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let draft = draft.clone();
        self.snapshots.workers.call(move || job(&draft)).await
    }
}

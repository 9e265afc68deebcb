//! Measures what sandboxes and the store use, and prunes what can be deleted without losing work.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use kindling_model::{Pruned, SandboxId, SandboxUsage, Size, StoreDetails};
use kindling_snapfs::{allocated_bytes, remove_tree};
use kindling_vmm::{Usage, prune_firecrackers};
use tokio::sync::Semaphore;

use crate::catalog::Sizes;
use crate::error::Result;
use crate::lifecycle::{Checkpoints, Directory, Phase};
use crate::microvms::MicroVms;
use crate::snapshot::{SnapshotStore, VmSpec, evict};
use crate::tenants::Caller;
use crate::volume_store::VolumeStore;

pub struct Storage {
    pub(crate) snapshots: Arc<SnapshotStore>,
    pub(crate) directory: Arc<Directory<MicroVms>>,
    pub(crate) checkpoints: Arc<Checkpoints<MicroVms>>,
    pub(crate) sizes: Arc<Sizes>,
    pub(crate) volumes: Arc<VolumeStore>,
    /// Bounds the worker threads that these calls take up.
    pub(crate) turns: Semaphore,
}

impl Storage {
    /// It neither wakes the sandbox nor asks its guest.
    pub async fn sandbox_usage(&self, caller: &Caller, id: SandboxId) -> Result<SandboxUsage> {
        let entry = self.directory.find(caller, id)?;
        let (phase, Size { vcpus, memory_mib, disk_mib }) = (entry.phase(), entry.size);
        let _turn = self.turns.acquire().await;
        let Usage { cpu_time, memory_bytes, disk_bytes } =
            self.snapshots.workers.call(move || Ok(usage(&phase))).await?;
        let cpu_ms = cpu_time.as_millis() as u64;
        Ok(SandboxUsage { vcpus, memory_mib, disk_mib, cpu_ms, memory_bytes, disk_bytes })
    }

    pub async fn store_usage(self: &Arc<Self>) -> Result<StoreDetails> {
        let (_turn, this) = (self.turns.acquire().await, self.clone());
        let measure = move || {
            let SnapshotStore { store, space, .. } = &*this.snapshots;
            let (mut disks, mut suspended) = (0, 0);
            for entry in this.directory.all() {
                match entry.phase() {
                    Phase::Suspended(snapshot) => suspended += snapshot.bytes(),
                    Phase::Failed(..) => disks += entry.disk().map_or(0, |disk| disk.bytes()),
                    phase => disks += usage(&phase).disk_bytes,
                }
            }
            let checkpoints = this.checkpoints.index.all();
            let volumes: u64 =
                this.volumes.all().iter().map(|it| it.contents().snapshot.bytes()).sum();
            Ok(StoreDetails {
                volumes_mib: Some(volumes >> 20),
                artifacts_mib: Some(allocated_bytes(&store.state().local_artifacts()) >> 20),
                free_mib: space.measure()?,
                size_mib: space.size_bytes() >> 20,
                free_under_image_mib: store.state().free_bytes_under_image()?.map(|it| it >> 20),
                reserve_mib: space.reserve_mib,
                templates_mib: allocated_bytes(&store.templates_dir()) >> 20,
                build_cache_mib: allocated_bytes(&store.cache_dir()) >> 20,
                sandboxes_mib: disks >> 20,
                suspended_mib: suspended >> 20,
                checkpoints_mib: checkpoints.iter().map(|it| it.snapshot.bytes()).sum::<u64>()
                    >> 20,
            })
        };
        self.snapshots.workers.call(measure).await
    }

    /// Deletes the build cache, the sizes that have no warm VMs, older rolling checkpoints, the
    /// versions of Firecracker that nothing needs, and the store's copies of what is uploaded.
    pub async fn prune(self: &Arc<Self>) -> Result<Pruned> {
        let (_turn, this) = (self.turns.acquire().await, self.clone());
        // The cache goes first: the journal may need the room to record the checkpoints' deletion.
        let clear_cache =
            move || this.snapshots.space.measure().inspect(|_| this.snapshots.store.clear_caches());
        let before = self.snapshots.workers.call(clear_cache).await?;
        let (pruned, this) = (self.checkpoints.prune_rolling().await, self.clone());
        let prune = move || {
            let (SnapshotStore { store, space, journal, .. }, checkpoints) =
                (&*this.snapshots, pruned.len());
            // A drop would delete these in the background, too late for the figures in the reply.
            for snapshot in pruned.iter().filter(|snapshot| Arc::strong_count(snapshot) == 1) {
                journal.sync_blocking().and_then(|()| remove_tree(&snapshot.directory()))?;
            }
            this.sizes.evict_unused_for(Duration::ZERO);
            if let Some(needed) = this.needed_vmm_versions() {
                prune_firecrackers(&store.vmm_dir(), |version| needed.contains(version))?;
            }
            this.snapshots.all().iter().try_for_each(|it| evict(it).map(drop))?;
            store.reclaim()?;
            let free_mib = space.measure()?;
            Ok(Pruned { checkpoints, freed_mib: free_mib.saturating_sub(before), free_mib })
        };
        self.snapshots.workers.call(prune).await
    }

    /// Returns `None` if some snapshot's version cannot be read, as after its eviction. This blocks.
    fn needed_vmm_versions(&self) -> Option<HashSet<String>> {
        let of_vms = || {
            let vms = self.directory.all().into_iter().filter_map(|entry| entry.vm());
            vms.map(|vm| vm.spec.platform.vmm_version.clone())
        };
        // A sandbox may be suspended or woken meanwhile, so the VMs are read before and after.
        let (mut needed, store): (HashSet<_>, _) = (of_vms().collect(), &self.snapshots.store);
        for id in self.snapshots.ids().ok()? {
            let files = kindling_snapfs::Snapshot::in_folder(&store.snapshot_dir(&id.to_string()));
            // A volume, or a failed sandbox's disk, needs none.
            if !files.disk.exists() || files.vm_state.exists() {
                needed.insert(VmSpec::read(&files.manifest).ok()?.platform.vmm_version);
            }
        }
        needed.extend(of_vms());
        Some(needed)
    }
}

/// This blocks.
fn usage(phase: &Phase<MicroVms>) -> Usage {
    if let Phase::Suspended(snapshot) = phase {
        return Usage { disk_bytes: allocated_bytes(&snapshot.files.disk), ..Usage::default() };
    }
    let berth = phase.vm().and_then(|vm| vm.instance.berth().ok());
    berth.map(|berth| berth.vm.usage()).unwrap_or_default()
}

//! What fills the store, and what of that can go without loss of work.

use std::collections::HashSet;
use std::sync::Arc;

use kindling_model::{Pruned, StoreUsage};
use kindling_snapfs::{Snapshot, allocated_bytes};
use kindling_vmm::prune_firecrackers;

use crate::sandbox::Phase;
use crate::snapshot::Blueprint;
use crate::{Result, Runtime};

impl Runtime {
    pub async fn store_usage(self: &Arc<Self>) -> Result<StoreUsage> {
        let (_turn, this) = (self.survey_turns.acquire().await, self.clone());
        let survey = move || {
            let (store, state) = (&this.workshop.store, this.workshop.store.state());
            let (mut disks, mut suspended) = (0, 0);
            for entry in this.entries(|_| true) {
                match entry.phase() {
                    Phase::Suspended(saved) => suspended += saved.bytes(),
                    phase => {
                        let berth = phase.live().and_then(|live| live.instance.berth().ok());
                        disks += berth.map_or(0, |berth| berth.vm.usage().disk_bytes);
                    }
                }
            }
            let checkpoints = this.shelf.matching(|_| true);
            Ok(StoreUsage {
                size_mib: state.size_bytes()? >> 20,
                free_mib: state.free_bytes()? >> 20,
                free_under_image_mib: state.free_bytes_under_image()?.map(|bytes| bytes >> 20),
                reserve_mib: this.config().limits.store_reserve_mib.into(),
                templates_mib: allocated_bytes(&store.templates_dir()) >> 20,
                build_cache_mib: allocated_bytes(&store.cache_dir()) >> 20,
                sandboxes_mib: disks >> 20,
                suspended_mib: suspended >> 20,
                checkpoints_mib: checkpoints.iter().map(|it| it.saved.bytes()).sum::<u64>() >> 20,
            })
        };
        self.workshop.workers.call(survey).await
    }

    /// Removes the builds' cache, the sizes that have no pool, each sandbox's rolling checkpoints
    /// but its last, and the Firecrackers that nothing needs.
    pub async fn prune_store(self: &Arc<Self>) -> Result<Pruned> {
        let (_turn, this) = (self.survey_turns.acquire().await, self.clone());
        let prune = move || {
            let (store, mut checkpoints) = (&this.workshop.store, 0);
            let before = store.state().free_bytes()? >> 20;
            for entry in this.entries(|_| true) {
                let needed = this.last_checkpoint(&entry).map(|it| it.about.id.clone());
                let older = this.rolling(&entry.id).into_iter().rev().skip(1);
                for old in older.filter(|it| Some(&it.about.id) != needed.as_ref()) {
                    this.discard_checkpoint(&old);
                    // The last holder would leave this to the background.
                    if Arc::strong_count(&old) == 1 && this.workshop.journal.sync_now().is_ok() {
                        kindling_snapfs::remove_tree(&store.snapshot_dir(&old.about.id))?;
                    }
                    checkpoints += 1;
                }
            }
            store.clear_caches();
            this.catalog.sizes.evict_unused_for(std::time::Duration::ZERO);
            if let Some(needed) = this.needed_vmms() {
                prune_firecrackers(&store.vmm_dir(), |version| needed.contains(version))?;
            }
            store.reclaim()?;
            this.workshop.measure_store()?;
            let free_mib = this.workshop.store_free_mib();
            Ok(Pruned { checkpoints, freed_mib: free_mib.saturating_sub(before), free_mib })
        };
        self.workshop.workers.call(prune).await
    }

    /// The versions that VMs and snapshots have, unless some snapshot's cannot be told. This blocks.
    fn needed_vmms(&self) -> Option<HashSet<String>> {
        let store = &self.workshop.store;
        let of_vms = || {
            let lives = self.entries(|_| true).into_iter().filter_map(|entry| entry.live());
            lives.map(|live| live.blueprint.platform.vmm_version.clone())
        };
        // A sandbox may pass from VM to snapshot, or back, while this looks.
        let mut needed: HashSet<_> = of_vms().collect();
        for id in store.snapshot_ids().ok()? {
            let manifest = Snapshot::in_folder(&store.snapshot_dir(&id)).manifest;
            needed.insert(Blueprint::read(&manifest).ok()?.platform.vmm_version);
        }
        needed.extend(of_vms());
        Some(needed)
    }
}

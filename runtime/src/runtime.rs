//! Holds the runtime's parts together: their start, their housekeeping, their status and their stop.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kindling_model::{self as model, Slots, State, Status, Tenant};
use kindling_vmm::{Priority, Vm, rescued_name};
use tokio::sync::Semaphore;
use tokio::time::{Instant, MissedTickBehavior};

use crate::artifacts::Artifacts;
use crate::backup::Backups;
use crate::capacity::Capacity;
use crate::catalog::{Catalog, Pools, startup};
use crate::config::Config;
use crate::customer_keys::{CustomerKeys, Sealer, StoredKeys};
use crate::guest::Guests;
use crate::host::{Host, RecoveredState};
use crate::journal::{Contents, SandboxRecord};
use crate::lifecycle::{Dependencies, Leftovers, Lifecycle, Snapshot};
use crate::maintenance::Maintenance;
use crate::metrics::{Metrics, StoreLevels};
use crate::microvms::MicroVms;
use crate::secrets::Secrets;
use crate::shard::Shards;
use crate::snapshot::SnapshotStore;
use crate::storage::Storage;
use crate::tenants::{Caller, Tenants};
use crate::volume_store::VolumeStore;
use crate::volumes::Volumes;

const HOUSEKEEPING: Duration = Duration::from_secs(1);

/// A pool that has grown keeps the VMs that any burst of this long has needed.
const DEMAND_PERIOD: Duration = Duration::from_secs(300);

pub struct Runtime {
    pub host: Arc<Host>,
    pub tenants: Arc<Tenants>,
    pub catalog: Arc<Catalog>,
    pub lifecycle: Lifecycle<MicroVms>,
    pub guests: Guests,
    pub secrets: Secrets,
    pub storage: Arc<Storage>,
    pub volumes: Arc<Volumes>,
    pub customer_keys: Arc<CustomerKeys>,
    pub backups: Arc<Backups>,
    capacity: Arc<Capacity>,
    metrics: Arc<Metrics>,
    shards: usize,
}

impl Runtime {
    /// Adopts the last daemon's sandboxes, loads the templates, and starts to fill the pools. It
    /// blocks at times, so it must not run on a shard.
    pub async fn start(
        host: Arc<Host>,
        RecoveredState { journal, mut contents, vms: survivors }: RecoveredState,
        shards: &Shards,
    ) -> anyhow::Result<Arc<Self>> {
        let (config, count, journal) =
            (host.config.clone(), shards.handles().len(), Arc::new(journal));
        // The last daemon may have died before a sync. A retry that is answered from its commit
        // promises the same as a first request.
        let _ = journal.sync_blocking();
        let templates = startup::stored_names(&host)?;
        let sizes = startup::pool_sizes(&host, &templates, std::mem::take(&mut contents.pools))?;
        let tenants = Arc::new(Tenants::open(&host.store.state().tenants(), config.quota)?);
        let stored_keys = StoredKeys::open(&host, &tenants).await?;
        let artifacts = Arc::new(Artifacts::open(host.store.state(), config.artifacts.clone())?);
        let (capacity, metrics) =
            (Arc::new(Capacity::new(&config.limits, count)), Arc::<Metrics>::default());
        let pools =
            Pools::new(host.clone(), capacity.clone(), metrics.clone(), shards.handles(), sizes);
        let catalog = Catalog::new(
            host.clone(),
            capacity.clone(),
            tenants.clone(),
            journal.clone(),
            pools.into(),
            artifacts.clone(),
        );
        let catalog = Arc::new(catalog);
        let first_shard = shards.handles()[0].clone();
        let snapshots =
            Arc::new(SnapshotStore::new(&host, journal.clone(), artifacts, first_shard.clone()));
        let parents: Vec<_> = survivors.values().flatten().filter_map(Vm::parent).collect();
        snapshots.discard_unfinished_downloads(&parents)?;
        let volumes = Arc::new(VolumeStore::open(
            &host.store.state().volumes(),
            snapshots.clone(),
            &tenants,
        )?);
        let vms = Arc::new(MicroVms::new(
            host.clone(),
            capacity.clone(),
            catalog.clone(),
            (snapshots.clone(), volumes.clone()),
            tenants.clone(),
            shards.handles(),
        ));
        let leftovers = leftovers(&contents, survivors, &vms, &tenants, shards)?;
        let dependencies = Dependencies {
            vms: vms.clone(),
            journal,
            capacity: capacity.clone(),
            metrics: metrics.clone(),
            config: config.clone(),
        };
        let lifecycle = Lifecycle::start(dependencies, contents, leftovers);
        startup::load_all(&catalog, templates).await?;
        let maintenance = Arc::new(Maintenance {
            snapshots: snapshots.clone(),
            catalog: catalog.clone(),
            directory: lifecycle.directory.clone(),
            tenants: tenants.clone(),
        });
        let sealer = Sealer {
            maintenance: maintenance.clone(),
            tenant_data: lifecycle.tenant_data.clone(),
            gateway: host.gateway.clone(),
        };
        let customer_keys = CustomerKeys::start(
            stored_keys,
            sealer,
            host.clone(),
            tenants.clone(),
            first_shard.clone(),
        )
        .await;
        let volumes = Arc::new(Volumes {
            store: volumes,
            saver: lifecycle.volumes.clone(),
            capacity: capacity.clone(),
            host: host.clone(),
            admin: tenants.admin(),
            vms,
        });
        let runtime = Arc::new(Self {
            backups: Arc::new(Backups {
                host: host.clone(),
                snapshots: snapshots.clone(),
                catalog: catalog.clone(),
                volumes: volumes.clone(),
                turn: Arc::default(),
            }),
            guests: Guests {
                directory: lifecycle.directory.clone(),
                states: lifecycle.states.clone(),
                space: host.space.clone(),
                config: config.clone(),
            },
            secrets: Secrets {
                gateway: host.gateway.clone(),
                directory: lifecycle.directory.clone(),
                tenants: tenants.clone(),
                config,
            },
            storage: Arc::new(Storage {
                snapshots,
                directory: lifecycle.directory.clone(),
                checkpoints: lifecycle.checkpoints.clone(),
                sizes: catalog.sizes.clone(),
                volumes: volumes.store.clone(),
                turns: Semaphore::new(2 * count),
            }),
            shards: count,
            volumes,
            customer_keys,
            host,
            tenants,
            catalog,
            lifecycle,
            capacity,
            metrics,
        });
        first_shard.spawn(runtime.clone().housekeeping());
        first_shard
            .spawn(runtime.host.closing.clone().run_until_cancelled_owned(maintenance.run()));
        // On a full disk this fails, and the daemon is needed to make room.
        if let Err(error) = runtime.secrets.delete_orphans().await {
            tracing::warn!("the secrets of deleted sandboxes stay until the next start: {error}");
        }
        Ok(runtime)
    }

    async fn housekeeping(self: Arc<Self>) {
        let mut ticks = tokio::time::interval(HOUSEKEEPING);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (limits, mut last_error) = (&self.config().limits, None);
        let mut period_began = Instant::now();
        while let Some(now) = self.host.closing.run_until_cancelled(ticks.tick()).await {
            if now > period_began + DEMAND_PERIOD {
                period_began = now;
                self.catalog.pools.give_up_unused();
            }
            self.catalog.pools.replace_dead(self.host.has_failed_vm.swap(false, Relaxed));
            self.lifecycle.housekeeping(limits.sandboxes);
            self.catalog.sizes.evict_unused_for(Duration::from_secs(limits.size_idle_s.into()));
            let host = self.host.clone();
            let wire_slots = move || host.slots.keep_spare(host.config.spare_slots);
            let error = self.host.workers.run(Priority::Background, wire_slots).await.err();
            let error = error.map(|error| format!("{error:#}"));
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!("{error}");
            }
            last_error = error;
        }
    }

    /// Leaves the sandboxes' VMs to the next daemon, and ends all others.
    pub async fn stop(&self) {
        self.catalog.pools.close();
        self.lifecycle.stop().await;
        for vm in self.lifecycle.directory.all().iter().filter_map(|entry| entry.vm()) {
            vm.leave_to_next_daemon();
        }
        self.host.close().await;
    }

    pub fn config(&self) -> &Config {
        &self.host.config
    }

    pub fn status(&self) -> Status {
        let (host, slots) = (&self.host, self.host.slots.counts());
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            vmm: host.choice.kind.name().into(),
            vmm_version: host.program().version.clone(),
            vmm_reason: host.choice.reason.clone(),
            accelerator: host.choice.accelerator().into(),
            memory_backend: if host.is_paged() { "uffd" } else { "file" }.into(),
            cpu: host.cpu.clone(),
            shards: self.shards,
            capacity: model::Capacity {
                sandboxes: self.capacity.sandboxes(),
                max_sandboxes: self.config().limits.sandboxes,
                memory_mib: self.capacity.resident_mib() as u64,
                max_memory_mib: self.capacity.memory_mib as u64,
                store_free_mib: host.space.free_mib(),
                waiting: self.capacity.waiting(),
            },
            slots: Slots { in_use: slots.in_use, free: slots.free },
            drained: self.capacity.is_drained(),
        }
    }

    /// A tenant learns nothing of what the others use.
    pub fn status_for(&self, caller: &Caller) -> Status {
        let host = self.status();
        if caller.is_admin() {
            return host;
        }
        let Tenant { quota, usage, .. } = caller.describe();
        let capacity = model::Capacity {
            sandboxes: usage.sandboxes as usize,
            max_sandboxes: quota
                .sandboxes
                .map_or(host.capacity.max_sandboxes, |most| most as usize),
            memory_mib: usage.memory_mib,
            max_memory_mib: quota.memory_mib.map_or(host.capacity.max_memory_mib, u64::from),
            store_free_mib: quota.disk_mib.map_or(host.capacity.store_free_mib, |most| {
                u64::from(most).saturating_sub(usage.disk_mib)
            }),
            waiting: 0,
        };
        Status { slots: Slots { in_use: capacity.sandboxes, free: 0 }, capacity, ..host }
    }

    /// In the OpenMetrics text format, which Prometheus reads.
    pub fn metrics(&self) -> String {
        let (sandboxes, snapshots) = (self.lifecycle.directory.all(), &self.storage.snapshots);
        self.metrics.encode(
            &self.status(),
            &self.catalog.list_pools(),
            self.host.hypervisor.page_counts(),
            self.host.gateway.audit().counts(),
            StoreLevels {
                size_bytes: self.host.space.size_bytes(),
                suspended: sandboxes.iter().filter(|it| it.state() == State::Suspended).count(),
                checkpoints: self.lifecycle.checkpoints.index.all().len(),
                volumes: self.volumes.store.all().len(),
                traffic: snapshots.artifacts.repository.bucket.traffic(),
                evictions: snapshots.evictions.load(Relaxed),
                uploads_pending: snapshots
                    .all()
                    .iter()
                    .filter(|it| it.is_kept() && it.needs_upload())
                    .count(),
                keys: self.customer_keys.states(),
            },
        )
    }
}

/// Spreads the VMs that survived the last daemon over the shards. This blocks.
fn leftovers(
    contents: &Contents,
    mut survivors: HashMap<String, anyhow::Result<Vm>>,
    vms: &MicroVms,
    tenants: &Tenants,
    shards: &Shards,
) -> anyhow::Result<Leftovers<MicroVms>> {
    let found = contents
        .sandboxes
        .iter()
        .filter_map(|record| Some((record, survivors.remove(record.status.state.jail()?)?)));
    let adopted = found.zip(shards.handles().iter().cycle()).map(|((record, vm), shard)| {
        let _on_the_shard = shard.enter();
        let vm = vm
            .and_then(|vm| vms.adopt(vm, record, tenants.owner(&record.tenant)))
            .map_err(|error| format!("{error:#}"));
        (record.id, vm.map(|vm| (vm, shard.clone())))
    });
    let names = contents.sandboxes.iter().map(|it| &it.tenant);
    let names: BTreeSet<_> =
        names.chain(contents.checkpoints.iter().map(|it| &it.tenant)).collect();
    let owners = names.into_iter().map(|name| (name.clone(), tenants.owner(name))).collect();
    // A VM that cannot be adopted leaves its disk, so the store is listed afterwards.
    let (adopted, mut snapshots) = (adopted.collect(), vms.drives.snapshots.ids()?);
    vms.drives
        .volumes
        .all()
        .iter()
        .for_each(|it| _ = snapshots.remove(&it.contents().snapshot.id()));
    let disk_of = |record: &SandboxRecord| {
        let disk = rescued_name(record.status.state.jail()?).parse().ok();
        Some((record.id, disk.filter(|id| snapshots.contains(id))?))
    };
    let disks = contents.sandboxes.iter().filter_map(disk_of).collect();
    Ok(Leftovers {
        vms: adopted,
        disks,
        snapshots: snapshots.into_iter().collect(),
        owners,
        shard: shards.handles()[0].clone(),
    })
}

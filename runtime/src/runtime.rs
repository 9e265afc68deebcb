//! Holds the runtime's parts together: their start, their housekeeping, their status and their stop.

use std::collections::{BTreeMap, BTreeSet, HashMap};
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
use crate::ceilings::{self, Ceilings};
use crate::config::Config;
use crate::customer_keys::{CustomerKeys, Sealer, StoredKeys};
use crate::fleet::{self, Membership, Mirror, Node, NodeParts};
use crate::guest::Guests;
use crate::host::{Host, RecoveredState};
use crate::journal::{Contents, Journal, SandboxRecord};
use crate::lifecycle::{Dependencies, Leftovers, Lifecycle, Snapshot};
use crate::listings::Listings;
use crate::maintenance::Maintenance;
use crate::meter::Meter;
use crate::metering::Metering;
use crate::metrics::{Metrics, StoreLevels};
use crate::microvms::MicroVms;
use crate::secrets::Secrets;
use crate::shard::Shards;
use crate::snapshot::{Requirements, SnapshotStore};
use crate::storage::Storage;
use crate::tenant_deleter::TenantDeleter;
use crate::tenant_remains::TenantRemains;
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
    pub listings: Arc<Listings>,
    pub metering: Arc<Metering>,
    pub ceilings: Arc<Ceilings>,
    pub tenant_deleter: TenantDeleter,
    /// Set if the host is a node of a fleet.
    pub node: Option<Arc<Node>>,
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
        membership: Option<Membership>,
    ) -> anyhow::Result<Arc<Self>> {
        let (config, count, journal) =
            (host.config.clone(), shards.handles().len(), Arc::new(journal));
        // The last daemon may have died before a sync. A retry that is answered from its commit
        // promises the same as a first request.
        let _ = journal.sync_blocking();
        let templates = startup::stored_names(&host)?;
        let (saved_sizes, fleet) = (std::mem::take(&mut contents.pools), membership.as_ref());
        // A node gets its parts of the pools once it is ready.
        let sizes = match fleet {
            Some(_) => BTreeMap::new(),
            None => startup::pool_sizes(&host, &templates, saved_sizes.clone())?,
        };
        let (state, shared) = (host.store.state(), fleet.map(|it| it.settings.clone()));
        let ledger = fleet.map(|it| it.ledger.clone());
        let tenants =
            Arc::new(Tenants::open(&state.tenants(), config.quota, shared.clone().zip(ledger))?);
        ceilings::load_all(&tenants, &host.gateway);
        let stored_keys = StoredKeys::open(&host, &tenants).await?;
        let index = fleet.map(|it| (&*it.fleet_id, it.index.clone()));
        let artifacts = Arc::new(Artifacts::open(state, config.artifacts.clone(), index)?);
        let mirror = match fleet {
            Some(fleet) => {
                fleet::share_secrets(host.gateway.vault(), fleet).await?;
                let stored = (&contents, VolumeStore::records_in(&state.volumes())?);
                let platform = Requirements::of(host.program(), &host.cpu).platform();
                Some(Mirror::new(journal.clone(), stored, fleet, tenants.clone(), platform))
            }
            None => None,
        };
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
            shared.clone(),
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
            mirror.clone().map(|it| it as _),
        )?);
        let vms = Arc::new(MicroVms::new(
            host.clone(),
            capacity.clone(),
            catalog.clone(),
            (snapshots.clone(), volumes.clone()),
            tenants.clone(),
            Meter::open(&state.metering())?.into(),
            shards.handles(),
        ));
        let leftovers = leftovers(&contents, survivors, &vms, &tenants, shards)?;
        let dependencies = Dependencies {
            vms: vms.clone(),
            journal: mirror.clone().map_or(journal as Arc<dyn Journal>, |it| it),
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
            shared.clone(),
        )
        .await;
        let ceilings = Arc::new(Ceilings {
            tenants: tenants.clone(),
            gateway: host.gateway.clone(),
            config: config.clone(),
        });
        let remains = Arc::new(TenantRemains {
            host: host.clone(),
            tenants: tenants.clone(),
            customer_keys: customer_keys.clone(),
            meter: vms.meter.clone(),
            replies: lifecycle.replies.clone(),
            events: lifecycle.events.clone(),
        });
        let node = membership.zip(mirror).map(|(membership, mirror)| {
            let parts = NodeParts {
                lifecycle: &lifecycle,
                host: host.clone(),
                tenants: tenants.clone(),
                customer_keys: customer_keys.clone(),
                catalog: catalog.clone(),
                ceilings: ceilings.clone(),
                remains: remains.clone(),
                snapshots: snapshots.clone(),
                volumes: volumes.clone(),
                capacity: capacity.clone(),
            };
            Node::new(membership, mirror, parts)
        });
        let of_sandboxes = (lifecycle.directory.clone(), lifecycle.events.clone());
        let metering =
            Metering::new(vms.clone(), of_sandboxes, tenants.clone(), node.clone(), config.clone());
        let volumes = Arc::new(Volumes {
            store: volumes,
            saver: lifecycle.volumes.clone(),
            capacity: capacity.clone(),
            host: host.clone(),
            admin: tenants.admin(),
            vms,
        });
        let listings = Arc::new(Listings {
            node: node.clone(),
            sandboxes: lifecycle.sandboxes.clone(),
            checkpoints: lifecycle.checkpoints.clone(),
            volumes: volumes.store.clone(),
            events: lifecycle.events.clone(),
            tenants: tenants.clone(),
            gateway: host.gateway.clone(),
        });
        let runtime = Arc::new(Self {
            backups: Arc::new(Backups {
                host: host.clone(),
                snapshots: snapshots.clone(),
                catalog: catalog.clone(),
                volumes: volumes.clone(),
                turn: Arc::default(),
            }),
            tenant_deleter: TenantDeleter {
                listings: listings.clone(),
                deleter: lifecycle.deleter.clone(),
                checkpoints: lifecycle.checkpoints.clone(),
                volumes: volumes.clone(),
                catalog: catalog.clone(),
                metering: metering.clone(),
                fleet: node.clone().zip(shared),
                remains,
            },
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
                is_in_fleet: node.is_some(),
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
            node,
            listings,
            metering,
            ceilings,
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
        first_shard.spawn(
            runtime.host.closing.clone().run_until_cancelled_owned(runtime.metering.clone().run()),
        );
        first_shard
            .spawn(runtime.host.closing.clone().run_until_cancelled_owned(maintenance.run()));
        if let Some(node) = runtime.node.clone() {
            let closing = runtime.host.closing.clone();
            first_shard
                .spawn(closing.clone().run_until_cancelled_owned(fleet::fence(node.clone())));
            node.catch_up(&saved_sizes).await?;
            first_shard.spawn(closing.run_until_cancelled_owned(fleet::run_upkeep(node)));
        }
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
        self.metering.stop().await;
        if let Some(node) = &self.node {
            node.announce_stop().await;
        }
        for vm in self.lifecycle.directory.all().iter().filter_map(|entry| entry.vm()) {
            vm.leave_to_next_daemon();
        }
        self.host.close().await;
    }

    /// On a node, this fails with [`Error::Elsewhere`](crate::error::Error::Elsewhere) if another node
    /// has the sandbox, the checkpoint or the volume. Otherwise that stays here while the result is held.
    pub async fn keep_here(&self, id: &str) -> crate::error::Result<Option<fleet::Stay>> {
        let Some(node) = &self.node else { return Ok(None) };
        node.routing.keep_here(id).await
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
    pub async fn status_for(&self, caller: &Caller) -> crate::error::Result<Status> {
        let host = self.status();
        if caller.is_admin() {
            return Ok(host);
        }
        let mut own = [caller.describe()];
        self.listings.complete_usage(&mut own).await?;
        let [Tenant { quota, usage, .. }] = own;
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
        Ok(Status { slots: Slots { in_use: capacity.sandboxes, free: 0 }, capacity, ..host })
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

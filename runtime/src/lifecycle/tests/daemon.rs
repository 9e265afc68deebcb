//! Runs one simulated daemon after another on the same [`World`].

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use kindling_model::{Quota, SandboxId, SandboxSpec, State, Usage};
use tokio::runtime::{Builder, Handle};
use tokio::time::sleep;

use super::super::{Dependencies, Leftovers, Lifecycle, Vm};
use super::fake_journal::FakeJournal;
use super::fake_vms::{FakeVm, FakeVms, SIZE};
use super::world::World;
use crate::capacity::Capacity;
use crate::clock;
use crate::config::{Config, Limits};
use crate::error::Result;
use crate::journal::{Journal, SandboxRecord};
use crate::request::Lifetime;
use crate::tenants::Caller;

pub struct Daemon {
    lifecycle: Lifecycle<FakeVms>,
    pub world: World,
    /// The only tenant.
    pub caller: Caller,
    capacity: Arc<Capacity>,
}

impl Deref for Daemon {
    type Target = Lifecycle<FakeVms>;

    fn deref(&self) -> &Self::Target {
        &self.lifecycle
    }
}

/// Starts a daemon, and kills it when `script` returns, whatever it is in the middle of.
pub fn run<T>(world: &mut World, script: impl AsyncFnOnce(&Arc<Daemon>) -> T) -> T {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        clock::follow_tokio_from(world.state().time + Duration::from_secs(1));
        let daemon = Daemon::start(world);
        let result = script(&daemon).await;
        world.state().time = clock::now();
        world.kill_daemon();
        result
    })
}

impl Daemon {
    fn start(world: &World) -> Arc<Self> {
        let caller = Caller::new("acme".parse().unwrap());
        caller.set_quota(Quota {
            sandboxes: Some(8),
            memory_mib: Some(600),
            disk_mib: Some(14_000),
        });
        let limits = Limits { memory_mib: Some(10_000), ..Limits::default() };
        let capacity = Arc::new(Capacity::new(&limits, 1));
        let journal: Arc<dyn Journal> = Arc::new(FakeJournal::start(world.clone()));

        // A real daemon ends the VMs and deletes the secrets that the journal does not know.
        let mut state = world.state();
        let contents = state.committed.clone();
        let records = || contents.sandboxes.iter().filter(|it| !it.details.is_disposable);
        state.vms.retain(|jail, _| records().any(|it| it.status.state.jail() == Some(jail)));
        state.secrets.retain(|id| records().any(|it| it.id == *id));
        let adopt = |(jail, vm): (&String, &mut super::world::VmState)| {
            vm.network = None;
            (vm.sandbox, Ok((FakeVm::in_jail(world, jail.clone()), Handle::current())))
        };
        let leftovers = Leftovers {
            vms: state.vms.iter_mut().map(adopt).collect(),
            disks: Default::default(),
            snapshots: state.snapshots.keys().copied().collect(),
            owners: [(caller.tenant().clone(), caller.clone())].into(),
            shard: Handle::current(),
        };
        drop(state);

        let dependencies = Dependencies {
            vms: FakeVms { world: world.clone(), journal: journal.clone() }.into(),
            journal,
            capacity: capacity.clone(),
            metrics: Arc::default(),
            config: Config { limits, ..Config::default() }.into(),
        };
        let lifecycle = Lifecycle::start(dependencies, contents, leftovers);
        let daemon = Arc::new(Self { lifecycle, world: world.clone(), caller, capacity });
        let own = daemon.clone();
        tokio::spawn(async move {
            loop {
                sleep(Duration::from_secs(1)).await;
                own.housekeeping(usize::MAX);
            }
        });
        daemon
    }

    pub async fn create(&self, spec: SandboxSpec, lifetime: Lifetime) -> Result<SandboxId> {
        Ok(self.creator.create(&self.caller, spec, lifetime, None).await?.0.id.parse()?)
    }

    pub async fn delete(&self, id: SandboxId) -> Result<()> {
        self.deleter.delete(&self.caller, id)?.await
    }

    pub fn state(&self, id: SandboxId) -> Option<State> {
        self.sandboxes.get(&self.caller, id).ok().map(|sandbox| sandbox.state)
    }

    pub fn vm(&self, id: SandboxId) -> Option<Arc<FakeVm>> {
        self.directory.find(&self.caller, id).ok()?.vm()
    }

    /// Lets the operations under way finish, and checks that what exists in the world, in the journal
    /// and in the quota is exactly what the listed sandboxes and checkpoints need.
    pub async fn check_nothing_leaked(&self) {
        // The timers would begin new operations.
        self.operations.stopping.cancel();
        sleep(Duration::from_secs(10)).await;
        let (entries, checkpoints) = (self.directory.all(), self.checkpoints.index.all());
        let records: Vec<_> = entries.iter().map(|entry| entry.record()).collect();
        let world = self.world.state();

        let alive = entries.iter().filter_map(|entry| Some((entry.phase().vm()?.clone(), entry)));
        let mut jails = BTreeSet::new();
        for (vm, entry) in alive {
            let found = &world.vms[vm.jail_id()];
            assert_eq!(found.is_paused, entry.state() == State::Paused, "the VM of {}", entry.id);
            assert_eq!(found.network, Some(entry.record().settings.network), "a VM's policy");
            jails.insert(vm.jail_id().to_owned());
        }
        assert!(world.vms.keys().eq(&jails), "a VM has leaked: {:?}", world.vms);

        let of_sandboxes = records.iter().flat_map(|it| it.snapshots());
        let needed: BTreeSet<_> =
            of_sandboxes.chain(checkpoints.iter().map(|it| it.record.id)).collect();
        assert!(world.snapshots.keys().all(|id| needed.contains(id)), "a snapshot has leaked");
        assert!(world.secrets.iter().all(|id| self.directory.contains(*id)), "a secret has leaked");

        let count = |wanted: &[State]| {
            records.iter().filter(|it| wanted.contains(&it.status.state.state())).count() as u64
        };
        let (with_vm, suspended) =
            (count(&[State::Running, State::Paused]), count(&[State::Suspended]));
        let (memory, disk) = (u64::from(SIZE.memory_mib), u64::from(SIZE.disk_mib));
        let has_disk =
            |it: &&SandboxRecord| it.status.state.failure().and(it.status.disk).is_some();
        let disks = with_vm + records.iter().filter(has_disk).count() as u64;
        let usage = Usage {
            sandboxes: with_vm + suspended,
            memory_mib: with_vm * memory,
            disk_mib: disks * disk + (suspended + checkpoints.len() as u64) * (disk + memory),
        };
        assert_eq!(self.caller.describe().usage, usage, "the quota's count");
        assert_eq!(self.capacity.sandboxes() as u64, with_vm, "the host's count");

        for record in records.iter().filter(|it| it.status.state.failure().is_none()) {
            let stored = world.committed.sandboxes.iter().find(|it| it.id == record.id);
            assert_eq!(stored.map(|it| &it.status), Some(&record.status), "the journal's state");
        }
    }
}

//! Sandboxes, from their create to their delete.
//!
//! This module does no I/O. It reaches VMs through [`Vms`] and the journal through [`Journal`], so
//! its tests run in simulated time.
//!
//! An operation on a sandbox waits for its turn, in order of arrival. It then runs in a task of its
//! own, so a client that disconnects cuts nothing short. Only a delete does not wait, unless it has
//! volumes to save: it stops the VM, and the operation under way fails.

mod adopt;
mod checkpoints;
mod create;
mod delete;
mod directory;
mod drain;
mod entry;
mod fork;
mod operations;
mod other_nodes;
mod phase;
mod registrar;
mod sandboxes;
mod state_machine;
mod states;
mod tenant_data;
#[cfg(test)]
mod tests;
mod timers;
mod transfers;
mod vms;
mod volume_saver;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use self::adopt::Adopter;
pub(crate) use self::adopt::Leftovers;
pub use self::checkpoints::{CheckpointFilter, Checkpoints};
pub(crate) use self::checkpoints::{explain_failure, recovery_point, usage as checkpoint_usage};
pub use self::create::Creator;
pub use self::delete::Deleter;
pub(crate) use self::directory::Directory;
pub use self::drain::Drainer;
pub use self::fork::Forker;
use self::operations::Operations;
pub(crate) use self::other_nodes::{OtherNodes, OtherNodesSlot};
pub(crate) use self::phase::Phase;
use self::registrar::Registrar;
pub use self::sandboxes::{SandboxDetails, SandboxFilter, Sandboxes};
use self::state_machine::StateMachine;
pub(crate) use self::states::Access;
pub use self::states::States;
pub(crate) use self::tenant_data::TenantData;
use self::timers::Timers;
pub(crate) use self::transfers::Transfers;
pub(crate) use self::vms::{
    Problem, RestoreKind, Snapshot, StartedVm, Vm, Vms, VolumeSource, claim_after_resume_later,
    open_network,
};
pub(crate) use self::volume_saver::VolumeSaver;
pub use crate::age_index::{Page, cursor};
use crate::capacity::Capacity;
use crate::config::Config;
use crate::events::Events;
use crate::journal::{Contents, Journal};
use crate::metrics::Metrics;
use crate::replies::Replies;

/// The parts of the lifecycle. Each is handed only the others that it uses.
pub struct Lifecycle<V: Vms> {
    pub creator: Arc<Creator<V>>,
    pub forker: Arc<Forker<V>>,
    pub sandboxes: Arc<Sandboxes<V>>,
    pub states: Arc<States<V>>,
    pub checkpoints: Arc<Checkpoints<V>>,
    pub deleter: Arc<Deleter<V>>,
    pub drainer: Arc<Drainer<V>>,
    pub events: Arc<Events>,
    pub(crate) directory: Arc<Directory<V>>,
    pub(crate) replies: Arc<Replies>,
    pub(crate) volumes: Arc<VolumeSaver<V>>,
    pub(crate) tenant_data: Arc<TenantData<V>>,
    pub(crate) transfers: Arc<Transfers<V>>,
    pub(crate) other_nodes: OtherNodesSlot<V>,
    timers: Arc<Timers<V>>,
    operations: Arc<Operations>,
    journal: Arc<dyn Journal>,
}

/// What the lifecycle needs from the rest of the daemon.
pub(crate) struct Dependencies<V> {
    pub vms: Arc<V>,
    pub journal: Arc<dyn Journal>,
    pub capacity: Arc<Capacity>,
    pub metrics: Arc<Metrics>,
    pub config: Arc<Config>,
}

impl<V: Vms> Lifecycle<V> {
    /// Also adopts what the last daemon left. It waits for no guest.
    pub(crate) fn start(
        Dependencies { vms, journal, capacity, metrics, config }: Dependencies<V>,
        contents: Contents,
        leftovers: Leftovers<V>,
    ) -> Self {
        let events =
            Arc::new(Events::new(journal.clone(), contents.events, contents.next_event_id));
        let replies = Arc::new(Replies::new(journal.clone(), contents.replies));
        let (directory, other_nodes) = (Arc::new(Directory::default()), OtherNodesSlot::default());
        let operations = Arc::new(Operations::new(metrics.clone()));
        // Makes a part out of its own clones of the variables that are named.
        macro_rules! part {
            ($part:ident { $($field:ident),* $(; $($own:ident),*)? }) => {
                Arc::new($part { $($field: $field.clone(),)* $($($own: Default::default(),)*)? })
            };
        }
        let machine = part!(StateMachine { vms, journal, events, metrics });
        let volumes = part!(VolumeSaver { directory, machine, vms, operations });
        let checkpoints = part!(Checkpoints {
            directory, vms, journal, events, replies, operations, config; index, unrecorded
        });
        let sandboxes = part!(Sandboxes { directory, checkpoints, vms, journal, events, config });
        let deleter = part!(Deleter {
            directory, checkpoints, machine, volumes, vms, journal, events, operations; failed
        });
        let states = part!(States {
            directory,
            sandboxes,
            checkpoints,
            machine,
            volumes,
            vms,
            capacity,
            operations
        });
        let timers = part!(Timers { states, deleter, checkpoints, machine, volumes, events, config, operations; needs_sync });
        let registrar =
            part!(Registrar { directory, timers, vms, capacity, journal, events, config });
        let creator = part!(Creator {
            registrar,
            checkpoints,
            volumes,
            vms,
            replies,
            metrics,
            config,
            other_nodes
        });
        let forker = part!(Forker {
            directory,
            registrar,
            checkpoints,
            vms,
            capacity,
            replies,
            operations,
            config,
            other_nodes
        });
        let drainer = part!(Drainer { directory, states, capacity, journal });
        let tenant_data =
            part!(TenantData { directory, checkpoints, states, volumes, capacity, journal });
        let adopter = part!(Adopter {
            registrar,
            checkpoints,
            deleter,
            volumes,
            vms,
            capacity,
            journal,
            events,
            operations,
            metrics
        });
        let transfers = part!(Transfers { adopter, directory, checkpoints, states, vms, journal });
        adopter.adopt(contents.sandboxes, contents.checkpoints, leftovers);
        Self {
            creator,
            forker,
            sandboxes,
            states,
            checkpoints,
            deleter,
            drainer,
            events,
            directory,
            replies,
            volumes,
            tenant_data,
            transfers,
            other_nodes,
            timers,
            operations,
            journal,
        }
    }

    /// The periodic work. Of the failed sandboxes, the newest `max_failed` are kept.
    pub(crate) fn housekeeping(&self, max_failed: usize) {
        self.deleter.retry_failed();
        self.deleter.delete_old_failures(max_failed);
        self.checkpoints.delete_expired();
        self.events.save();
        if self.timers.needs_sync.swap(false, Relaxed) {
            let journal = self.journal.clone();
            tokio::spawn(async move { journal.sync().await });
        }
    }

    /// Lets the operations under way finish, and starts no more. The VMs keep running.
    pub(crate) async fn stop(&self) {
        self.operations.finish().await;
        self.events.close();
        // A VM is stopped only after the commit that forgets it.
        let _ = self.journal.await_submitted().await;
    }
}

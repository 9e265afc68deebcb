//! The steps that every new sandbox goes through, whether a create or a fork makes it: admission,
//! the journal, and the directory.

use std::sync::Arc;

use kindling_model::{LifeEventKind as Kind, Sandbox, Size, State};

use super::directory::Directory;
use super::entry::{Current, Entry, Reservations};
use super::phase::Phase;
use super::timers::Timers;
use super::vms::{Vm, Vms};
use crate::capacity::Capacity;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::journal::{Change, EventRecord, Journal, SandboxRecord};
use crate::meter::Occasion;
use crate::replies::ReplySlot;
use crate::tenants::Caller;
use crate::volume_claims::VolumeClaims;

pub struct Registrar<V: Vms> {
    pub(super) directory: Arc<Directory<V>>,
    pub(super) timers: Arc<Timers<V>>,
    pub(super) vms: Arc<V>,
    pub(super) capacity: Arc<Capacity>,
    pub(super) journal: Arc<dyn Journal>,
    pub(super) events: Arc<Events>,
    pub(super) config: Arc<Config>,
}

/// A sandbox whose VM runs, and which no client can see yet.
pub struct PendingSandbox<V: Vms> {
    pub record: SandboxRecord,
    pub vm: Arc<V::Vm>,
    pub reservations: Reservations,
    pub volumes: VolumeClaims,
}

impl<V: Vms> Registrar<V> {
    /// Admits one of `count` new sandboxes.
    pub fn admit(&self, owner: &Caller, size: Size, count: usize) -> Result<Reservations> {
        self.capacity.check_not_drained()?;
        owner.check_key()?;
        let most = self.config.limits.all_sandboxes;
        if self.directory.count() + count > most {
            return Err(Error::HostFull(format!(
                "the host would have over {most} sandboxes, which is limits.all_sandboxes"
            )));
        }
        let mut quota = self.vms.reserve_quota(owner, size)?;
        let vm = self.capacity.reserve(quota.split_off_memory(), size.memory_mib)?;
        Ok(Reservations { sandbox: Some(quota), vm: Some(vm), _stored: None })
    }

    /// Commits all of them or none. If this fails or is cancelled, the commit is undone. The
    /// reply that is saved also lists `others`, which other nodes have started.
    pub async fn commit_to_journal(
        &self,
        all: &mut [PendingSandbox<V>],
        slot: &ReplySlot,
        others: &[Sandbox],
    ) -> Result<()> {
        self.capacity.check_not_drained()?;
        for PendingSandbox { record, vm, .. } in all.iter_mut() {
            record.status.state = Phase::<V>::Running(vm.clone()).stored();
            record.details.run_timeout.iter_mut().for_each(|it| it.restart(it.seconds));
        }
        let undo = Undo { journal: &*self.journal, all, slot };
        let mut persistent = all.iter().filter(|new| new.record.details.is_kept());
        persistent.try_for_each(|new| new.vm.keep())?;
        let created = all.iter().map(|new| Change::SandboxCreated(new.record.clone().into()));
        let reply = slot.save(|| {
            all.iter().map(|new| new.record.describe()).chain(others.to_vec()).collect::<Vec<_>>()
        });
        self.journal.commit(created.chain(reply).collect()).await?;
        // Otherwise a power cut could lose the record, and with it what the guest has synced there.
        if all.iter().any(|new| new.record.details.writes_volumes()) {
            self.journal.sync().await?;
        }
        self.journal.share().await?;
        self.capacity.check_not_drained().map(|()| std::mem::forget(undo))
    }

    /// Makes a committed sandbox visible.
    pub fn publish(&self, owner: &Caller, new: PendingSandbox<V>) -> Sandbox {
        let PendingSandbox { record, vm, reservations, volumes } = new;
        let (sandbox, checkpoint) = (record.describe(), record.status.checkpoint);
        let current: Current<V> =
            Current { record, phase: Phase::Running(vm), disk: None, reservations, volumes };
        // These records are older than their VMs. A pool hit is not observed at all.
        if checkpoint.is_some() || current.record.parent_id.is_some() {
            current.observe(owner, &self.vms, Occasion::Skip);
        }
        let (entry, state) = (Entry::new(owner.clone(), current), Some(State::Running));
        if entry.writes_volumes() {
            entry.note_restorable();
        }
        self.events.publish(EventRecord { state, checkpoint, ..entry.event(Kind::Created) });
        self.insert(entry);
        sandbox
    }

    /// Adds a sandbox to the directory, and starts its timers on this shard.
    pub fn insert(&self, entry: Arc<Entry<V>>) {
        self.directory.insert(entry.clone());
        tokio::spawn(self.timers.clone().run(entry));
    }
}

/// Dropping it deletes the sandboxes from the journal, and then stops their VMs.
struct Undo<'a, V: Vms> {
    journal: &'a (dyn Journal + 'static),
    all: &'a [PendingSandbox<V>],
    slot: &'a ReplySlot,
}

impl<V: Vms> Drop for Undo<'_, V> {
    fn drop(&mut self) {
        let deleted = self.all.iter().map(|new| Change::SandboxDeleted(new.record.id));
        let vms: Vec<_> = self.all.iter().map(|new| new.vm.clone()).collect();
        let reason = Error::SandboxLost("it was discarded".into());
        let stop = move || vms.iter().for_each(|vm| vm.stop(reason.clone()));
        drop(self.journal.commit_then(deleted.chain(self.slot.forget()).collect(), stop));
    }
}

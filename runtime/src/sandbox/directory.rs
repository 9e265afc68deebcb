//! The sandboxes that exist. Any shard can look one up here, for a caller who sees its tenant.

use std::sync::Arc;

use kindling_gateway::Scope;
use kindling_model::{
    LifeEventKind as Kind, List, Network, Sandbox, SandboxUsage, State, UpdateSandbox,
};
use kindling_snapfs::allocated_bytes;
use kindling_vmm::Usage;

use super::entry::{Entry, Now, not_found};
use super::{Live, Phase};
use crate::journal::{Change, Journal, Record, Size};
use crate::tenants::Share;
use crate::{Caller, Error, Result, Runtime, request};

/// Which sandboxes to list.
pub struct Filter {
    pub state: Option<State>,
    pub metadata: Vec<(String, String)>,
    pub cursor: Option<String>,
    pub limit: usize,
}

/// A sandbox that runs, and that nobody knows of yet.
pub struct Newborn {
    pub record: Record,
    pub live: Arc<Live>,
    pub share: Share,
}

impl Runtime {
    pub fn sandbox(&self, caller: &Caller, id: &str) -> Result<Sandbox> {
        Ok(self.describe(&*self.entry(caller, id)?))
    }

    /// Oldest first.
    pub fn sandboxes(&self, caller: &Caller, filter: &Filter) -> List<Sandbox> {
        let mut found = self.entries(|entry| {
            let has = |(key, value): &(_, _)| {
                entry.now.lock().record.sandbox.metadata.get(key) == Some(value)
            };
            caller.sees(entry.owner.tenant())
                && filter.state.is_none_or(|state| state == entry.state())
                && filter.metadata.iter().all(has)
                && filter.cursor.as_ref().is_none_or(|cursor| entry.cursor() > *cursor)
        });
        let more = found.len() > filter.limit;
        found.truncate(filter.limit);
        let next_cursor = found.last().filter(|_| more).map(|entry| entry.cursor());
        List { data: found.iter().map(|entry| self.describe(entry)).collect(), next_cursor }
    }

    pub(super) fn describe(&self, entry: &Entry) -> Sandbox {
        let (phase, sandbox) = {
            let now = entry.now.lock();
            (now.phase.current(), now.record.sandbox.clone())
        };
        let state = phase.state();
        let Phase::Failed(reason, _) = phase else { return Sandbox { state, ..sandbox } };
        Sandbox { state, failure: Some(self.explain_failure(entry, reason)), ..sandbox }
    }

    pub(super) fn explain_failure(&self, entry: &Entry, reason: String) -> String {
        let Some(last) = self.last_checkpoint(entry) else { return reason };
        let (id, time) = (&last.about.id, last.about.created_at);
        format!("{reason}; a wake takes it back to its last checkpoint, {id} of {time:.0}")
    }

    /// It neither wakes the sandbox nor asks its guest.
    pub async fn usage(&self, caller: &Caller, id: &str) -> Result<SandboxUsage> {
        let entry = self.entry(caller, id)?;
        let (phase, size) = (entry.phase(), entry.now.lock().record.details.size);
        let measure = move || {
            Ok(match (&phase, phase.live().and_then(|live| live.instance.berth().ok())) {
                (_, Some(berth)) => berth.vm.usage(),
                (Phase::Suspended(saved), _) => {
                    Usage { disk_bytes: allocated_bytes(&saved.files.disk), ..Usage::default() }
                }
                _ => Usage::default(),
            })
        };
        let _turn = self.survey_turns.acquire().await;
        let Usage { processor_time, memory_bytes, disk_bytes } =
            self.workshop.workers.call(measure).await?;
        let (Size { vcpus, memory_mib, disk_mib }, cpu_ms) =
            (size, processor_time.as_millis() as u64);
        Ok(SandboxUsage { vcpus, memory_mib, disk_mib, cpu_ms, memory_bytes, disk_bytes })
    }

    pub async fn update(&self, caller: &Caller, id: &str, to: UpdateSandbox) -> Result<Sandbox> {
        let entry = self.entry(caller, id)?;
        let _presence = entry.activity.enter();
        let recorded = {
            let mut now = entry.now.lock();
            now.record.sandbox = request::update(now.record.sandbox.clone(), to, self.config())?;
            self.events.tell(&entry, Kind::Updated, None, None, None);
            self.workshop.journal.record(Change::Amended(now.record.sandbox.clone().into()))
        };
        entry.changed.send_replace(());
        recorded.await?;
        self.sync_if_suspended(&entry).await.map(|()| self.describe(&entry))
    }

    /// The policy is in force before it is in the journal, so that a full disk cannot keep a
    /// sandbox from being cut off.
    pub async fn set_network(&self, caller: &Caller, id: &str, network: Network) -> Result<()> {
        let entry = self.entry(caller, id)?;
        let policy = request::policy(&network, &self.config().limits)?;
        let recorded = {
            // Racing requests take effect, and reach the journal, in one order.
            let mut now = entry.now.lock();
            now.record.sandbox.network = network;
            if let Some(live) = now.phase.live() {
                live.open_network_with(&now.record.sandbox, policy);
            }
            self.workshop.journal.record(Change::Amended(now.record.sandbox.clone().into()))
        };
        // A VM that is starting has the old policy until its operation is over.
        entry.turn().await?;
        recorded.await?;
        self.sync_if_suspended(&entry).await
    }

    /// A suspended sandbox survives a crash of the host, and so must a change to it.
    pub(super) async fn sync_if_suspended(&self, entry: &Entry) -> Result<()> {
        if entry.state() == State::Suspended { self.sync_journal().await } else { Ok(()) }
    }

    /// The sandbox is gone when this returns. When the future ends, it is out of the journal and
    /// its guest has stopped.
    pub fn delete(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
    ) -> Result<impl Future<Output = ()> + use<>> {
        self.entry(caller, id)?;
        self.remove(id)
    }

    pub(super) fn remove(self: &Arc<Self>, id: &str) -> Result<impl Future<Output = ()> + use<>> {
        let (id, entry) = self.directory.remove(id).ok_or_else(|| not_found(id))?;
        let mut now = entry.now.lock();
        entry.deleted.cancel();
        let mut had_snapshots = now.phase.state() == State::Suspended;
        let last = std::mem::replace(&mut now.phase, Phase::Failed("it was deleted".into(), None));
        last.live().and_then(|live| live.ticket.lock().take());
        now.share.take();
        let end = move || last.give_up(None, Error::SandboxLost("it was deleted".into()));
        let recorded = self.workshop.journal.queue(Change::Deleted { id: id.clone() }, end);
        drop(now);
        for checkpoint in self.shelf.of(&id) {
            had_snapshots = true;
            if checkpoint.about.rolling {
                self.discard_checkpoint(&checkpoint);
            }
        }
        self.events.tell(&entry, Kind::Deleted, None, None, None);
        tracing::debug!(sandbox = id, "deleted");
        let (this, scope) = (self.clone(), Scope::Sandbox(id));
        let forgotten = self
            .vault()
            .has(&scope, None)
            .then(|| self.clone())
            .map(|this| tokio::spawn(async move { this.drop_if_orphaned(scope).await }));
        // A delete must work on a full disk. The journal logs its own failures, and the next start
        // drops any secrets that are left.
        Ok(async move {
            drop(recorded.await);
            if had_snapshots {
                drop(this.sync_journal().await);
            }
            if let Some(forgotten) = forgotten {
                drop(forgotten.await);
            }
        })
    }

    /// Journals them all or none, and takes that back if the caller stops waiting.
    pub(crate) async fn write_down(&self, all: &mut [Newborn]) -> Result<()> {
        struct Undo<'a>(&'a Journal, &'a [Newborn]);
        impl Drop for Undo<'_> {
            fn drop(&mut self) {
                for Newborn { record, live, .. } in self.1 {
                    let (id, live) = (record.sandbox.id.clone(), live.clone());
                    let why = Error::SandboxLost("it was discarded".into());
                    self.0.queue(Change::Deleted { id }, move || live.instance.stop(why));
                }
            }
        }
        self.check_open()?;
        for Newborn { record, live, .. } in all.iter_mut() {
            record.details.jail = Some(live.instance.jail_id.clone());
            record.details.lease.iter_mut().for_each(|lease| lease.begin(lease.term_s));
        }
        let undo = Undo(&self.workshop.journal, all);
        // A run's sandbox ends with its request, and so with the daemon.
        let mut lasting = all.iter().filter(|new| !new.record.details.is_disposable);
        lasting.try_for_each(|new| new.live.instance.keep())?;
        let records = all.iter().map(|new| new.record.clone()).collect();
        self.workshop.journal.record(Change::Created(records)).await?;
        self.check_open().map(|()| std::mem::forget(undo))
    }

    /// For one that is in the journal.
    pub(crate) fn announce(self: &Arc<Self>, owner: &Caller, new: Newborn) -> Sandbox {
        let (Newborn { record, live, share }, state) = (new, Some(State::Running));
        let sandbox = record.sandbox.clone();
        let now = Now { record, phase: Phase::Running(live), share: Some(share) };
        let entry = Entry::new(owner.clone(), now);
        self.events.tell(&entry, Kind::Created, state, sandbox.checkpoint.clone(), None);
        self.enter(entry);
        sandbox
    }

    pub(super) fn enter(self: &Arc<Self>, entry: Arc<Entry>) {
        self.directory.insert(entry.id.clone(), entry.clone());
        tokio::spawn(self.clone().watch_over(entry));
    }

    /// Failed sandboxes hold nothing but their record and checkpoints. Only the newest `keep` stay.
    pub(crate) fn forget_failures(self: &Arc<Self>, keep: usize) {
        if self.directory.len() > keep {
            let failed = self.entries(|entry| entry.state() == State::Failed);
            let hopeless = failed.iter().rev().filter(|entry| self.shelf.of(&entry.id).is_empty());
            hopeless.skip(keep).for_each(|entry| drop(self.remove(&entry.id)));
        }
    }

    pub(crate) fn entries(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<Arc<Entry>> {
        let mut found: Vec<_> = self.directory.iter().map(|entry| entry.clone()).collect();
        found.retain(|entry| wanted(entry));
        found.sort_by_cached_key(|entry| entry.cursor());
        found
    }

    /// Another tenant's sandbox is one that does not exist.
    pub(crate) fn entry(&self, caller: &Caller, id: &str) -> Result<Arc<Entry>> {
        let entry = self.directory.get(id).filter(|entry| caller.sees(entry.owner.tenant()));
        entry.map(|entry| entry.clone()).ok_or_else(|| not_found(id))
    }
}

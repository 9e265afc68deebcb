//! The latest lifecycle events, for any number of subscribers. No subscriber holds up a change.
//!
//! Events have consecutive ids, so a gap means that some are lost. They are saved to the journal
//! after they are published. A daemon that is killed may not have saved its last ones, so the next
//! daemon leaves a gap.

use std::collections::VecDeque;
use std::sync::Arc;

use kindling_model::{LifeEvent, LifeEventKind, TenantName};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::clock::now;
use crate::journal::{Change, EventRecord, Journal};
use crate::tenants::Caller;

pub const MAX_KEPT: usize = 8192;

/// This host's events.
pub struct Events {
    pub feed: Arc<Feed>,
    journal: Arc<dyn Journal>,
    first_unsaved_id: Mutex<u64>,
}

/// The events that can be subscribed to: this host's, or a fleet's.
pub struct Feed {
    recent: Mutex<Recent>,
    published: Notify,
    closed: CancellationToken,
}

struct Recent {
    /// With their ids, oldest first.
    events: VecDeque<(u64, EventRecord)>,
    next_id: u64,
}

pub enum Notice {
    Event(LifeEvent),
    /// Some events at this point are no longer known.
    Lost,
}

pub struct Subscription {
    feed: Arc<Feed>,
    caller: Caller,
    sandbox: Option<String>,
    next_id: u64,
}

impl Events {
    /// Takes the events and the next id that the journal held.
    pub(crate) fn new(
        journal: Arc<dyn Journal>,
        saved: Vec<(u64, EventRecord)>,
        next_id: Option<u64>,
    ) -> Self {
        // No daemon publishes an event each microsecond, so the time is above all ids in use.
        let after_saved = saved.last().map_or(0, |(id, _)| id + 1);
        let after_gap = || (now().as_microsecond() as u64).max(after_saved + 1);
        let next_id = next_id.map_or_else(after_gap, |id| id.max(after_saved));
        journal.queue(Change::EventsClosed(None));
        Self { journal, feed: Feed::new(saved, next_id).into(), first_unsaved_id: next_id.into() }
    }

    pub(crate) fn publish(&self, event: EventRecord) {
        // A create does not pay for a second commit. Its event waits for the next `save`.
        let can_wait = event.kind == LifeEventKind::Created;
        self.feed.add(None, event);
        if !can_wait {
            self.save();
        }
    }

    /// Submits the events that the journal does not have yet. Returns whether there were any.
    pub(crate) fn save(&self) -> bool {
        let (mut first_unsaved_id, recent) =
            (self.first_unsaved_id.lock(), self.feed.recent.lock());
        let events: Vec<_> = recent.since(*first_unsaved_id).cloned().collect();
        let has_any = !events.is_empty();
        if has_any {
            *first_unsaved_id = recent.next_id;
            self.journal.queue(Change::EventsSaved { events, first_kept: recent.events[0].0 });
        }
        has_any
    }

    pub(crate) fn forget_tenant(&self, tenant: &TenantName) {
        self.feed.forget_tenant(tenant);
        self.journal.queue(Change::EventsForgotten(tenant.clone()));
    }

    /// Ends all subscriptions, and records that no event is missing.
    pub(crate) fn close(&self) {
        self.feed.close();
        self.save();
        self.journal.queue(Change::EventsClosed(Some(self.feed.recent.lock().next_id)));
    }
}

impl Feed {
    pub(crate) fn new(events: Vec<(u64, EventRecord)>, next_id: u64) -> Self {
        let recent = Recent { events: events.into(), next_id }.into();
        Self { recent, published: Notify::new(), closed: CancellationToken::new() }
    }

    /// With no `id`, it gets the next.
    pub(crate) fn add(&self, id: Option<u64>, event: EventRecord) {
        let mut recent = self.recent.lock();
        if recent.events.len() >= MAX_KEPT {
            recent.events.pop_front();
        }
        let id = id.unwrap_or(recent.next_id);
        recent.events.push_back((id, event));
        recent.next_id = id + 1;
        drop(recent);
        self.published.notify_waiters();
    }

    /// Its events become gaps.
    pub(crate) fn forget_tenant(&self, tenant: &TenantName) {
        self.recent.lock().events.retain(|(_, event)| event.tenant != *tenant);
    }

    /// Uses up an id, which tells the subscribers that events are lost.
    pub(crate) fn add_gap(&self, id: u64) {
        self.recent.lock().next_id = id + 1;
        self.published.notify_waiters();
    }

    /// Ends all subscriptions.
    pub(crate) fn close(&self) {
        self.closed.cancel();
    }

    /// The events that are kept and whose ids are above `after`.
    pub(crate) fn following(&self, after: u64) -> Vec<(u64, EventRecord)> {
        self.recent.lock().since(after + 1).cloned().collect()
    }

    /// The events that follow the one with the id `after`. With 0 that is all that are kept, and with
    /// `None` those from now on.
    pub fn subscribe(
        self: &Arc<Self>,
        caller: Caller,
        sandbox: Option<String>,
        after: Option<u64>,
    ) -> Subscription {
        let recent = self.recent.lock();
        let next_id = match after {
            None => recent.next_id,
            Some(0) => recent.events.front().map_or(recent.next_id, |(id, _)| *id),
            Some(after) => after.saturating_add(1).min(recent.next_id),
        };
        Subscription { feed: self.clone(), caller, sandbox, next_id }
    }
}

impl Recent {
    fn since(&self, first_id: u64) -> impl Iterator<Item = &(u64, EventRecord)> {
        self.events.range(self.events.partition_point(|(id, _)| *id < first_id)..)
    }
}

impl Subscription {
    /// Returns a notice and its id, or `None` once the daemon stops or the tenant is deleted.
    /// Cancelling it loses nothing.
    pub async fn next(&mut self) -> Option<(u64, Notice)> {
        let deleted = self.caller.deleted().clone();
        deleted.run_until_cancelled(self.await_next()).await?.filter(|_| !deleted.is_cancelled())
    }

    async fn await_next(&mut self) -> Option<(u64, Notice)> {
        let feed = self.feed.clone();
        loop {
            let published = feed.published.notified();
            if let Some(notice) = self.try_next(&feed.recent.lock()) {
                return Some((self.next_id - 1, notice));
            }
            feed.closed.run_until_cancelled(published).await?;
        }
    }

    fn try_next(&mut self, recent: &Recent) -> Option<Notice> {
        for (id, event) in recent.since(self.next_id) {
            if *id > self.next_id {
                return self.skip_to(*id);
            }
            self.next_id += 1;
            let is_wanted = |sandbox: &String| sandbox.parse().ok() == Some(event.sandbox_id);
            if self.caller.sees(&event.tenant) && self.sandbox.as_ref().is_none_or(is_wanted) {
                return Some(Notice::Event(event.describe()));
            }
        }
        self.skip_to(recent.next_id)
    }

    fn skip_to(&mut self, id: u64) -> Option<Notice> {
        (std::mem::replace(&mut self.next_id, id) < id).then_some(Notice::Lost)
    }
}

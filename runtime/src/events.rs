//! The latest changes in sandboxes' lives, for any number of readers. None holds up a change.

use std::collections::VecDeque;
use std::sync::Arc;

use kindling_model::{Checkpoint, LifeEvent, LifeEventKind as Kind, State};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::sandbox::Entry;
use crate::{Caller, Runtime};

const KEPT: usize = 8192;

pub struct Events {
    ring: Mutex<Ring>,
    added: Notify,
}

struct Ring {
    events: VecDeque<LifeEvent>,
    /// It begins at the time in microseconds, so that ids rise from one daemon to the next.
    first_id: u64,
}

pub enum News {
    Change(LifeEvent),
    /// Some changes are no longer known.
    Lost,
}

pub struct Subscription {
    runtime: Arc<Runtime>,
    caller: Caller,
    sandbox: Option<String>,
    next_id: u64,
}

impl Events {
    pub fn new() -> Self {
        let ring = Ring { events: VecDeque::new(), first_id: crate::now().as_microsecond() as u64 };
        Self { ring: ring.into(), added: Notify::new() }
    }

    pub fn tell(
        &self,
        entry: &Entry,
        kind: Kind,
        state: Option<State>,
        checkpoint: Option<String>,
        message: Option<String>,
    ) {
        let (sandbox_id, tenant) = (entry.id.clone(), entry.owner.tenant().into());
        self.add(LifeEvent {
            kind,
            sandbox_id,
            tenant,
            state,
            checkpoint,
            message,
            at: crate::now(),
        });
    }

    pub fn tell_of_deleted(&self, Checkpoint { id, sandbox_id, tenant, .. }: &Checkpoint) {
        self.add(LifeEvent {
            kind: Kind::CheckpointDeleted,
            sandbox_id: sandbox_id.clone(),
            tenant: tenant.clone(),
            state: None,
            checkpoint: Some(id.clone()),
            message: None,
            at: crate::now(),
        });
    }

    fn add(&self, event: LifeEvent) {
        let mut ring = self.ring.lock();
        if ring.events.len() == KEPT {
            ring.events.pop_front();
            ring.first_id += 1;
        }
        ring.events.push_back(event);
        self.added.notify_waiters();
    }
}

impl Runtime {
    /// The changes behind the event `after`, or if that is 0, from now on.
    pub fn subscribe(
        self: &Arc<Self>,
        caller: Caller,
        sandbox: Option<String>,
        after: u64,
    ) -> Subscription {
        let ring = self.events.ring.lock();
        let end = ring.first_id + ring.events.len() as u64;
        let next_id = if after == 0 { end } else { after.saturating_add(1).min(end) };
        Subscription { runtime: self.clone(), caller, sandbox, next_id }
    }
}

impl Subscription {
    /// With its id, or `None` once the daemon stops. Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Option<(u64, News)> {
        let runtime = self.runtime.clone();
        loop {
            let added = runtime.events.added.notified();
            if let Some(news) = self.try_next(&runtime.events.ring.lock()) {
                return Some((self.next_id - 1, news));
            }
            runtime.workshop.closing.run_until_cancelled(added).await?;
        }
    }

    fn try_next(&mut self, ring: &Ring) -> Option<News> {
        let Some(skip) = self.next_id.checked_sub(ring.first_id) else {
            self.next_id = ring.first_id;
            return Some(News::Lost);
        };
        let found = ring.events.range(skip as usize..).find(|event| {
            self.next_id += 1;
            self.caller.sees(&event.tenant)
                && self.sandbox.as_ref().is_none_or(|id| *id == event.sandbox_id)
        });
        found.cloned().map(News::Change)
    }
}

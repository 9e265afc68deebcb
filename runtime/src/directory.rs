//! The sandboxes that exist, from their create until their delete.
//!
//! Any shard can look one up here. A task beside each notes its failure and enforces its expiry.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kindling_client::model::{List, RunCommand, Sandbox, State};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::admission::Ticket;
use crate::journal::Change;
use crate::vm::{Command, Instance};
use crate::{Error, Result, Runtime, request};

/// Which sandboxes to list.
pub struct Filter {
    pub state: Option<State>,
    pub metadata: Vec<(String, String)>,
    pub cursor: Option<String>,
    pub limit: usize,
}

pub struct Entry {
    /// As it was entered. A later failure is the instance's to tell.
    record: Sandbox,
    /// A sandbox from before a restart has none.
    instance: Option<Instance>,
    ticket: Mutex<Option<Ticket>>,
    deleted: CancellationToken,
}

impl Entry {
    fn failure(&self) -> Option<&str> {
        self.record.failure.as_deref().or_else(|| self.instance.as_ref()?.life.reason())
    }

    fn state(&self) -> State {
        if self.failure().is_some() { State::Failed } else { State::Running }
    }

    fn describe(&self) -> Sandbox {
        let failure = self.failure().map(Into::into);
        Sandbox { state: self.state(), failure, ..self.record.clone() }
    }

    /// Sorts by age.
    fn cursor(&self) -> String {
        format!("{:018}-{}", self.record.created_at.as_microsecond(), self.record.id)
    }
}

impl Runtime {
    pub fn sandbox(&self, id: &str) -> Result<Sandbox> {
        Ok(self.entry(id)?.describe())
    }

    /// Oldest first.
    pub fn sandboxes(&self, filter: &Filter) -> List<Sandbox> {
        let mut found = self.entries(|entry| {
            let has = |(key, value): &(_, _)| entry.record.metadata.get(key) == Some(value);
            filter.state.is_none_or(|state| state == entry.state())
                && filter.metadata.iter().all(has)
                && filter.cursor.as_ref().is_none_or(|cursor| entry.cursor() > *cursor)
        });
        let more = found.len() > filter.limit;
        found.truncate(filter.limit);
        let next_cursor = found.last().filter(|_| more).map(|entry| entry.cursor());
        List { data: found.iter().map(|entry| entry.describe()).collect(), next_cursor }
    }

    /// The sandbox is gone when this returns, and out of the journal when the future ends.
    pub fn delete(&self, id: &str) -> Result<impl Future<Output = ()> + use<>> {
        let (id, entry) = self.directory.remove(id).ok_or_else(|| not_found(id))?;
        entry.deleted.cancel();
        if let Some(instance) = &entry.instance {
            instance.stop("it was deleted");
        }
        entry.ticket.lock().take();
        tracing::debug!(sandbox = id, "deleted");
        let recorded = self.journal.record(Change::Deleted { id });
        // A delete must work on a full disk. The journal logs its own failures.
        Ok(async { drop(recorded.await) })
    }

    /// Refuses a command that no sandbox could run.
    pub fn check_command(&self, request: &RunCommand) -> Result<()> {
        request::spawn(request.clone(), &self.config().limits).map(drop)
    }

    pub async fn spawn(&self, id: &str, request: RunCommand) -> Result<Command> {
        let entry = self.entry(id)?;
        let spawn = request::spawn(request, &self.config().limits)?;
        match (&entry.instance, entry.failure()) {
            (Some(instance), None) => instance.spawn(spawn).await,
            (_, failure) => Err(Error::SandboxLost(failure.unwrap_or_default().into())),
        }
    }

    pub(crate) fn enter(self: &Arc<Self>, record: Sandbox, live: Option<(Instance, Ticket)>) {
        let (instance, ticket) = live.unzip();
        let deleted = CancellationToken::new();
        let entry = Arc::new(Entry { record, instance, ticket: Mutex::new(ticket), deleted });
        self.directory.insert(entry.record.id.clone(), entry.clone());
        let this = self.clone();
        tokio::spawn(async move {
            let watch = async { tokio::join!(this.note_failure(&entry), this.expire(&entry)) };
            tokio::select! {
                biased;
                () = entry.deleted.cancelled() => {}
                _ = watch => {}
            }
        });
    }

    async fn note_failure(&self, entry: &Entry) {
        let Some(instance) = &entry.instance else { return };
        let (id, reason) = (instance.id.clone(), instance.life.ended().await.to_owned());
        entry.ticket.lock().take();
        if !entry.deleted.is_cancelled() && !self.workshop.closing.is_cancelled() {
            self.workshop.metrics.note_failure("sandbox");
            tracing::warn!(sandbox = id, "failed: {reason}");
            self.journal.note(Change::Failed { id, reason });
        }
    }

    async fn expire(&self, entry: &Entry) {
        let Some(expires_at) = entry.record.expires_at else { return };
        // The wall clock decides, and it may be set meanwhile, so it is read at least each minute.
        while let Ok(left) = Duration::try_from(expires_at.duration_since(Timestamp::now())) {
            let _ = timeout(left.min(Duration::from_secs(60)), std::future::pending::<()>()).await;
        }
        let _ = self.delete(&entry.record.id);
    }

    /// Failed sandboxes hold nothing but their record. Only the newest `keep` stay.
    pub(crate) fn forget_failures(&self, keep: usize) {
        if self.directory.len() > keep {
            let failed = self.entries(|entry| entry.failure().is_some());
            for entry in failed.iter().rev().skip(keep) {
                let _ = self.delete(&entry.record.id);
            }
        }
    }

    fn entries(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<Arc<Entry>> {
        let found = self.directory.iter().filter(|entry| wanted(entry));
        let mut found: Vec<_> = found.map(|entry| entry.clone()).collect();
        found.sort_by_cached_key(|entry| entry.cursor());
        found
    }

    fn entry(&self, id: &str) -> Result<Arc<Entry>> {
        self.directory.get(id).map(|entry| entry.clone()).ok_or_else(|| not_found(id))
    }
}

fn not_found(id: &str) -> Error {
    Error::NotFound(format!("there is no sandbox {id:?}"))
}

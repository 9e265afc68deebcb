//! The sandboxes that exist, from their create until their delete.
//!
//! Any shard can look one up here, for a caller who sees its tenant. A task beside each notes
//! its failure and enforces its expiry.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kindling_client::model::{List, Network, Sandbox, State};
use kindling_gateway::Scope;
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::admission::Ticket;
use crate::commands::History;
use crate::journal::Change;
use crate::supply::Supply;
use crate::vm::Instance;
use crate::{Caller, Error, Result, Runtime, request};

/// Which sandboxes to list.
pub struct Filter {
    pub state: Option<State>,
    pub metadata: Vec<(String, String)>,
    pub cursor: Option<String>,
    pub limit: usize,
}

pub struct Entry {
    /// As it was entered, less its policy. A later failure is the instance's to tell.
    record: Sandbox,
    network: Mutex<Network>,
    /// A sandbox from before a restart has none.
    live: Option<Live>,
    deleted: CancellationToken,
    pub history: History,
}

pub struct Live {
    pub instance: Instance,
    pub ticket: Mutex<Option<Ticket>>,
    /// The names in the create's `env`, which neither the template nor a placeholder may hide.
    pub variables: Vec<String>,
    /// Its version of its template, which it keeps from being collected.
    pub supply: Arc<Supply>,
}

impl Live {
    /// A relative path begins at the template's folder. With none, the agent takes the user's home.
    pub fn locate(&self, path: &str) -> String {
        match self.supply.recipe.defaults.workdir.as_ref().filter(|_| !path.starts_with('/')) {
            Some(folder) => format!("{}/{path}", folder.trim_end_matches('/')),
            None => path.into(),
        }
    }
}

impl Entry {
    pub fn id(&self) -> &str {
        &self.record.id
    }

    fn failure(&self) -> Option<&str> {
        self.record.failure.as_deref().or_else(|| self.live.as_ref()?.instance.life.reason())
    }

    pub fn running(&self) -> Result<&Live> {
        match (&self.live, self.failure()) {
            (Some(live), None) => Ok(live),
            (_, failure) => Err(Error::SandboxLost(failure.unwrap_or_default().into())),
        }
    }

    fn state(&self) -> State {
        if self.failure().is_some() { State::Failed } else { State::Running }
    }

    fn describe(&self) -> Sandbox {
        let (failure, network) = (self.failure().map(Into::into), self.network.lock().clone());
        Sandbox { state: self.state(), failure, network, ..self.record.clone() }
    }

    /// Sorts by age.
    fn cursor(&self) -> String {
        format!("{:018}-{}", self.record.created_at.as_microsecond(), self.record.id)
    }
}

impl Runtime {
    pub fn sandbox(&self, caller: &Caller, id: &str) -> Result<Sandbox> {
        Ok(self.entry(caller, id)?.describe())
    }

    /// Oldest first.
    pub fn sandboxes(&self, caller: &Caller, filter: &Filter) -> List<Sandbox> {
        let mut found = self.entries(|entry| {
            let has = |(key, value): &(_, _)| entry.record.metadata.get(key) == Some(value);
            caller.sees(&entry.record.tenant)
                && filter.state.is_none_or(|state| state == entry.state())
                && filter.metadata.iter().all(has)
                && filter.cursor.as_ref().is_none_or(|cursor| entry.cursor() > *cursor)
        });
        let more = found.len() > filter.limit;
        found.truncate(filter.limit);
        let next_cursor = found.last().filter(|_| more).map(|entry| entry.cursor());
        List { data: found.iter().map(|entry| entry.describe()).collect(), next_cursor }
    }

    /// The sandbox is gone when this returns, and out of the journal when the future ends.
    pub fn delete(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
    ) -> Result<impl Future<Output = ()> + use<>> {
        self.entry(caller, id)?;
        self.remove(id)
    }

    fn remove(self: &Arc<Self>, id: &str) -> Result<impl Future<Output = ()> + use<>> {
        let (id, entry) = self.directory.remove(id).ok_or_else(|| not_found(id))?;
        entry.deleted.cancel();
        if let Some(live) = &entry.live {
            live.instance.stop("it was deleted");
            live.ticket.lock().take();
        }
        tracing::debug!(sandbox = id, "deleted");
        let scope = Scope::Sandbox(id.clone());
        let forgotten = self
            .vault()
            .has(&scope, None)
            .then(|| self.clone())
            .map(|this| tokio::spawn(async move { this.drop_if_orphaned(scope).await }));
        let recorded = self.journal.record(Change::Deleted { id });
        // A delete must work on a full disk. The journal logs its own failures, and the next start
        // drops any secrets that are left.
        Ok(async {
            drop(recorded.await);
            if let Some(forgotten) = forgotten {
                drop(forgotten.await);
            }
        })
    }

    /// The policy is in force before it is in the journal, so that a full disk cannot keep a
    /// sandbox from being cut off.
    pub async fn set_network(&self, caller: &Caller, id: &str, network: Network) -> Result<()> {
        let entry = self.entry(caller, id)?;
        let policy = request::policy(&network, &self.config().limits)?;
        let recorded = {
            // Racing requests take effect, and reach the journal, in one order.
            let mut current = entry.network.lock();
            if let Some(egress) = &entry.running()?.instance.egress {
                egress.set_policy(policy);
            }
            *current = network.clone();
            self.journal.record(Change::Network { id: id.into(), network })
        };
        recorded.await
    }

    pub(crate) fn enter(self: &Arc<Self>, mut record: Sandbox, live: Option<Live>) {
        let (network, deleted) =
            (std::mem::take(&mut record.network).into(), CancellationToken::new());
        let entry = Arc::new(Entry { record, network, live, deleted, history: History::default() });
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
        let Some(Live { instance, ticket, .. }) = &entry.live else { return };
        let (id, reason) = (instance.id.clone(), instance.life.ended().await.to_owned());
        ticket.lock().take();
        if !entry.deleted.is_cancelled() && !self.workshop.closing.is_cancelled() {
            self.workshop.metrics.note_failure("sandbox");
            tracing::warn!(sandbox = id, "failed: {reason}");
            self.journal.note(Change::Failed { id, reason });
        }
    }

    async fn expire(self: &Arc<Self>, entry: &Entry) {
        let Some(expires_at) = entry.record.expires_at else { return };
        // The wall clock decides, and it may be set meanwhile, so it is read at least each minute.
        while let Ok(left) = Duration::try_from(expires_at.duration_since(Timestamp::now())) {
            let _ = timeout(left.min(Duration::from_secs(60)), std::future::pending::<()>()).await;
        }
        let _ = self.remove(&entry.record.id);
    }

    /// Failed sandboxes hold nothing but their record. Only the newest `keep` stay.
    pub(crate) fn forget_failures(self: &Arc<Self>, keep: usize) {
        if self.directory.len() > keep {
            let failed = self.entries(|entry| entry.failure().is_some());
            for entry in failed.iter().rev().skip(keep) {
                let _ = self.remove(&entry.record.id);
            }
        }
    }

    fn entries(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<Arc<Entry>> {
        let found = self.directory.iter().filter(|entry| wanted(entry));
        let mut found: Vec<_> = found.map(|entry| entry.clone()).collect();
        found.sort_by_cached_key(|entry| entry.cursor());
        found
    }

    /// Another tenant's sandbox is one that does not exist.
    pub(crate) fn entry(&self, caller: &Caller, id: &str) -> Result<Arc<Entry>> {
        let entry = self.directory.get(id).filter(|entry| caller.sees(&entry.record.tenant));
        entry.map(|entry| entry.clone()).ok_or_else(|| not_found(id))
    }
}

fn not_found(id: &str) -> Error {
    Error::NotFound(format!("there is no sandbox {id:?}"))
}

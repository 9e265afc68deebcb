//! Leases: a limit on how long a sandbox runs at a stretch, which is E2B's kind of timeout.
//!
//! Unlike `ttl_s`, a lease does not run while its sandbox is paused or suspended.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kindling_model::{Sandbox, State};
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use crate::journal::{Change, Size};
use crate::{Caller, Result, Runtime};

/// A wake gives at least this, so that a short term does not end the request that caused it.
const LEAST_TERM_AFTER_WAKE_S: u32 = 300;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lease {
    /// When the term began.
    pub since: Timestamp,
    pub term_s: u32,
    /// At the term's end the sandbox is suspended, and not deleted.
    pub suspends: bool,
    /// When it was last suspended.
    pub rested_at: Timestamp,
    /// It is deleted once it has been suspended for this long.
    pub retention_s: Option<u32>,
    /// Whatever else its giver must remember.
    pub notes: serde_json::Value,
}

/// A sandbox, with what the API does not show of it.
pub struct Dossier {
    pub sandbox: Sandbox,
    pub lease: Option<Lease>,
    pub size: Size,
    pub env: Vec<(String, String)>,
    /// It sorts by age.
    pub cursor: String,
}

impl Lease {
    pub fn ends_at(&self, state: State) -> Option<Timestamp> {
        let (since, seconds) = match state {
            State::Suspended => (self.rested_at, self.retention_s?),
            State::Paused => return None,
            State::Running | State::Failed => (self.since, self.term_s),
        };
        since.checked_add(Duration::from_secs(seconds.into())).ok()
    }

    pub fn begin(&mut self, term_s: u32) {
        (self.since, self.term_s) = (crate::now(), term_s);
    }
}

impl Runtime {
    pub fn dossier(&self, caller: &Caller, id: &str) -> Result<Dossier> {
        Ok(dossier(&*self.entry(caller, id)?))
    }

    /// Oldest first. Each is made only when it is reached.
    pub fn dossiers(&self, caller: &Caller) -> impl DoubleEndedIterator<Item = Dossier> + use<> {
        let entries = self.entries(|entry| caller.sees(entry.owner.tenant()));
        entries.into_iter().map(|entry| dossier(&entry))
    }

    /// Of all tenants, in no order.
    pub fn sandbox_ids(&self) -> Vec<String> {
        self.directory.iter().map(|entry| entry.key().clone()).collect()
    }

    /// It does not wake the sandbox.
    pub async fn amend_lease(
        &self,
        caller: &Caller,
        id: &str,
        amend: impl FnOnce(&mut Option<Lease>),
    ) -> Result<()> {
        let entry = self.entry(caller, id)?;
        self.change_lease(&entry, amend).await?;
        self.sync_if_suspended(&entry).await
    }

    /// It comes before a wake, so that no crash leaves a sandbox running with its term over.
    pub(super) async fn renew_lease(&self, entry: &Arc<Entry>) -> Result<()> {
        let renew = |lease: &mut Lease| lease.begin(lease.term_s.max(LEAST_TERM_AFTER_WAKE_S));
        self.change_lease(entry, |lease| lease.iter_mut().for_each(renew)).await
    }

    pub(super) async fn change_lease(
        &self,
        entry: &Arc<Entry>,
        change: impl FnOnce(&mut Option<Lease>),
    ) -> Result<()> {
        let recorded = {
            let details = &mut entry.now.lock().record.details;
            change(&mut details.lease);
            if details.lease.is_none() {
                return Ok(());
            }
            self.workshop.journal.record(Change::Detailed(entry.id.clone(), details.clone()))
        };
        entry.changed.send_replace(());
        recorded.await
    }
}

fn dossier(entry: &Entry) -> Dossier {
    let (now, cursor) = (entry.now.lock(), entry.cursor());
    let sandbox = Sandbox { state: now.phase.current().state(), ..now.record.sandbox.clone() };
    let details = now.record.details.clone();
    Dossier { sandbox, lease: details.lease, size: details.size, env: details.env, cursor }
}

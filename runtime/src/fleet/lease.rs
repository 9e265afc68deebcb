//! A node's right to run its VMs.
//!
//! Each heartbeat that PostgreSQL takes renews it. So do the controls while all of them report that
//! PostgreSQL is down, since no node is declared lost then. It ends well before the controls may give
//! the node's sandboxes to others. The heartbeats have a thread of their own.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kindling_metastore::{Error, Heartbeat, MAX_OUTAGE, NodeRow, Report, Session};
use kindling_model::NodeState;
use kindling_peer::{heartbeat_period, placement};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

pub struct Lease {
    session: Arc<Session>,
    length: Duration,
    term: Mutex<Term>,
    own: Mutex<Own>,
    /// The controls that the last answer named. It is locked during a heartbeat.
    controls: tokio::sync::Mutex<Vec<String>>,
    nodes: Mutex<KnownNodes>,
    failure: Mutex<Option<Error>>,
    changed: Notify,
    pub answers: watch::Sender<Option<Heartbeat>>,
    /// Cancelled once the fleet has declared the node lost.
    pub ended: CancellationToken,
}

/// What the node says of itself.
#[derive(Default)]
struct Own {
    state: NodeState,
    report: Report,
    /// The last report that has been sent, or is about to be.
    sent: Report,
}

impl Own {
    fn send(&mut self) -> (NodeState, Report) {
        self.sent = self.report.clone();
        (self.state, self.report.clone())
    }
}

#[derive(Default)]
struct KnownNodes {
    rows: Arc<[NodeRow]>,
    /// The rows are at least as new as this revision.
    membership: Option<i64>,
}

struct Term {
    /// When the last heartbeat that succeeded was sent.
    renewed_at: Instant,
    /// The controls that could declare the node lost, each with the time of its last report.
    witnesses: HashMap<String, Instant>,
    length: Duration,
}

impl Term {
    fn renew(&mut self, sent_at: Instant, witnesses: impl IntoIterator<Item = String>) {
        self.renewed_at = sent_at;
        self.witnesses = witnesses.into_iter().map(|id| (id, sent_at)).collect();
    }

    /// Once it has run out, the node may have been declared lost, and only a heartbeat can tell.
    fn note_outage(&mut self, control: &str) {
        if let (true, Some(time)) = (self.is_held(), self.witnesses.get_mut(control)) {
            *time = Instant::now();
        }
    }

    fn is_held(&self) -> bool {
        let start = self.witnesses.values().min().unwrap_or(&self.renewed_at);
        start.elapsed() < self.length * 2 / 3 && self.renewed_at.elapsed() < MAX_OUTAGE
    }
}

impl Lease {
    /// Its owner must call [`Self::send_heartbeat`] and [`Self::await_next_heartbeat`] in turns.
    pub fn new(session: Arc<Session>, length: Duration) -> Self {
        let (own, controls, nodes, failure, changed, answers, ended) = Default::default();
        let term = Term { renewed_at: Instant::now(), witnesses: HashMap::new(), length }.into();
        Self { session, length, term, own, controls, nodes, failure, changed, answers, ended }
    }

    pub(super) fn start(session: Arc<Session>, length: Duration) -> anyhow::Result<Arc<Self>> {
        let lease = Arc::new(Self::new(session, length));
        let (this, runtime) =
            (lease.clone(), tokio::runtime::Builder::new_current_thread().enable_time().build()?);
        let heartbeats = async move {
            while !this.ended.is_cancelled() {
                // `renew` logs a failure, and the next round repeats all of it.
                let _ = this.send_heartbeat().await;
                this.await_next_heartbeat().await;
            }
        };
        std::thread::Builder::new()
            .name("lease".into())
            .spawn(move || runtime.block_on(heartbeats))?;
        Ok(lease)
    }

    pub async fn await_next_heartbeat(&self) {
        let _ = timeout(heartbeat_period(self.length), self.changed.notified()).await;
    }

    pub fn is_held(&self) -> bool {
        !self.ended.is_cancelled() && self.term.lock().is_held()
    }

    pub fn note_outage(&self, control: &str) {
        self.term.lock().note_outage(control);
    }

    /// Fails at once while PostgreSQL is down.
    pub async fn check_database(&self) -> Result<(), Error> {
        let has_failed = self.failure.lock().is_some();
        if !has_failed {
            return Ok(());
        }
        // It may have come back since.
        self.changed.notify_one();
        let _ = timeout(Duration::from_millis(250), self.answers.subscribe().changed()).await;
        self.failure.lock().clone().map_or(Ok(()), Err)
    }

    /// Their states and addresses are as of the last heartbeat. Their reports may be far older.
    pub fn nodes(&self) -> Arc<[NodeRow]> {
        self.nodes.lock().rows.clone()
    }

    /// A change that matters for placement is sent at once, and any other with the next heartbeat.
    pub fn set_report(&self, report: Report) {
        let mut own = self.own.lock();
        if placement::is_urgent_change(&own.sent, &report) {
            own.sent = report.clone();
            self.changed.notify_one();
        }
        own.report = report;
    }

    pub(super) fn has_reported_room(&self) -> bool {
        placement::has_room(&self.own.lock().sent, placement::USUAL_MEMORY_MIB)
    }

    pub async fn set_state(&self, state: NodeState) -> Result<(), Error> {
        self.own.lock().state = state;
        self.exchange_reports().await
    }

    /// Reports now, and reads the other nodes' reports.
    pub async fn exchange_reports(&self) -> Result<(), Error> {
        self.read_nodes(self.renew().await?).await
    }

    pub async fn send_heartbeat(&self) -> Result<(), Error> {
        self.read_nodes_if_changed(self.renew().await?).await
    }

    /// Brings [`Self::nodes`] up to date, for a choice on which all nodes must agree at once.
    pub async fn refresh_nodes(&self) -> Result<(), Error> {
        self.check_database().await?;
        self.read_nodes_if_changed(self.session.store.membership().await?).await
    }

    /// The list of a large fleet is long.
    async fn read_nodes_if_changed(&self, membership: i64) -> Result<(), Error> {
        let is_known = self.nodes.lock().membership == Some(membership);
        if is_known { Ok(()) } else { self.read_nodes(membership).await }
    }

    async fn read_nodes(&self, membership: i64) -> Result<(), Error> {
        let rows = self.session.nodes().await?.into();
        *self.nodes.lock() = KnownNodes { rows, membership: Some(membership) };
        Ok(())
    }

    /// Returns the revision of the fleet's membership.
    async fn renew(&self) -> Result<i64, Error> {
        let mut controls = self.controls.lock().await;
        let (sent_at, (state, report)) = (Instant::now(), self.own.lock().send());
        let outcome = self.session.heartbeat(state, &report, &controls, self.length).await;
        match (
            std::mem::replace(&mut *self.failure.lock(), outcome.as_ref().err().cloned()),
            &outcome,
        ) {
            (_, Err(Error::SessionEnded)) => self.ended.cancel(),
            (None, Err(error)) => tracing::warn!("{error}"),
            (Some(_), Ok(_)) => tracing::info!("PostgreSQL is available again"),
            _ => {}
        }
        // After a crash of PostgreSQL, a revision may be given out a second time.
        let answer = outcome.inspect_err(|_| self.nodes.lock().membership = None)?;
        let membership = answer.membership;
        // PostgreSQL has the old list now, and may get the new one without this node's hearing of it.
        let old = std::mem::replace(&mut *controls, answer.controls.clone());
        self.term.lock().renew(sent_at, old.into_iter().chain(controls.clone()));
        self.answers.send_replace(Some(answer));
        Ok(membership)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn term(witnesses: &[&str]) -> Term {
        let mut term =
            Term { renewed_at: Instant::now(), witnesses: HashMap::new(), length: 15 * SECOND };
        term.renew(Instant::now(), witnesses.iter().map(ToString::to_string));
        term
    }

    /// How many seconds it is held while these controls report an outage each second.
    async fn held_for(mut term: Term, reporters: &[&str]) -> u64 {
        let began = Instant::now();
        while term.is_held() {
            reporters.iter().for_each(|it| term.note_outage(it));
            advance(SECOND).await;
        }
        ["a", "b"].iter().for_each(|it| term.note_outage(it));
        assert!(!term.is_held(), "reports have brought it back");
        began.elapsed().as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn only_all_witnesses_together_prolong_it() {
        assert_eq!(held_for(term(&["a", "b"]), &[]).await, 10);
        assert_eq!(held_for(term(&["a", "b"]), &["a", "stranger"]).await, 10);
        assert_eq!(held_for(term(&[]), &["a"]).await, 10);
        assert_eq!(held_for(term(&["a", "b"]), &["a", "b"]).await, MAX_OUTAGE.as_secs());
    }
}

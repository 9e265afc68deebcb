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
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

pub struct Lease {
    session: Arc<Session>,
    length: Duration,
    term: Mutex<Term>,
    own: Mutex<(NodeState, Report)>,
    /// The controls that the last answer named. It is locked during a heartbeat.
    controls: tokio::sync::Mutex<Vec<String>>,
    nodes: Mutex<Arc<[NodeRow]>>,
    failure: Mutex<Option<Error>>,
    changed: Notify,
    pub answers: watch::Sender<Option<Heartbeat>>,
    /// Cancelled once the fleet has declared the node lost.
    pub ended: CancellationToken,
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
    pub fn start(session: Arc<Session>, length: Duration) -> anyhow::Result<Arc<Self>> {
        let (own, controls, nodes, failure, changed, answers, ended) = Default::default();
        let term = Term { renewed_at: Instant::now(), witnesses: HashMap::new(), length }.into();
        let lease = Arc::new(Self {
            session,
            length,
            term,
            own,
            controls,
            nodes,
            failure,
            changed,
            answers,
            ended,
        });
        let (this, runtime) =
            (lease.clone(), tokio::runtime::Builder::new_current_thread().enable_time().build()?);
        let heartbeats = async move {
            let (period, mut read_at) = (kindling_peer::heartbeat_period(length), None::<Instant>);
            while !this.ended.is_cancelled() {
                // A busy node reports often, and the list of a large fleet is long.
                let is_due = read_at.is_none_or(|it| it.elapsed() >= period);
                if this.renew().await.is_ok() && is_due {
                    read_at = Some(Instant::now());
                    this.read_nodes().await;
                }
                let _ = timeout(period, this.changed.notified()).await;
            }
        };
        std::thread::Builder::new()
            .name("lease".into())
            .spawn(move || runtime.block_on(heartbeats))?;
        Ok(lease)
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

    /// As of the last heartbeat.
    pub fn nodes(&self) -> Arc<[NodeRow]> {
        self.nodes.lock().clone()
    }

    /// A change is sent without waiting for the next heartbeat, unless it is only in the free space.
    pub fn set_report(&self, report: Report) {
        let old = &mut self.own.lock().1;
        old.store_free_mib = report.store_free_mib;
        if *old != report {
            *old = report;
            self.changed.notify_one();
        }
    }

    pub async fn set_state(&self, state: NodeState) -> Result<(), Error> {
        self.own.lock().0 = state;
        self.heartbeat().await
    }

    /// Reports now, and reads the other nodes' reports.
    pub async fn heartbeat(&self) -> Result<(), Error> {
        self.renew().await?;
        self.read_nodes().await;
        Ok(())
    }

    async fn read_nodes(&self) {
        if let Ok(nodes) = self.session.nodes().await {
            *self.nodes.lock() = nodes.into();
        }
    }

    async fn renew(&self) -> Result<(), Error> {
        let mut controls = self.controls.lock().await;
        let (sent_at, (state, report)) = (Instant::now(), self.own.lock().clone());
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
        let answer = outcome?;
        // PostgreSQL has the old list now, and may get the new one without this node's hearing of it.
        let old = std::mem::replace(&mut *controls, answer.controls.clone());
        self.term.lock().renew(sent_at, old.into_iter().chain(controls.clone()));
        self.answers.send_replace(Some(answer));
        Ok(())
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

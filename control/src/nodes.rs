//! The nodes as they last reported, and the choice among them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kindling_metastore::{NodeRow, Report};
use kindling_model::NodeState;
use kindling_peer::placement::{self, USUAL_MEMORY_MIB};
use parking_lot::Mutex;
use tokio::sync::watch;

/// A report may lack a sandbox that was placed this long before the report was stored.
const REPORT_LAG: Duration = Duration::from_millis(150);

/// No placement is remembered for longer.
const MAX_AGE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Nodes {
    /// Sorted by id. It is `None` until PostgreSQL has answered once.
    all: watch::Sender<Option<Vec<NodeRow>>>,
    /// Oldest first. It is changed while `all` is locked.
    placed: Mutex<VecDeque<Placed>>,
}

struct Placed {
    at: Instant,
    node: String,
    template: String,
}

impl Nodes {
    /// What [`Self::place`] has counted stays, until the node's own report has it.
    pub(crate) fn update(&self, mut new: Vec<NodeRow>) {
        self.all.send_modify(|all| {
            self.placed.lock().retain(|placed| {
                let (node, age) =
                    (position(&new, &placed.node).map(|at| &mut new[at]), placed.at.elapsed());
                let node = node.filter(|it| age < MAX_AGE.min(it.silent_for + REPORT_LAG));
                node.map(|it| count(&mut it.report, &placed.template)).is_some()
            });
            *all = Some(new);
        });
    }

    pub fn are_known(&self) -> bool {
        self.all.borrow().is_some()
    }

    pub fn all(&self) -> Vec<NodeRow> {
        self.all.borrow().clone().unwrap_or_default()
    }

    pub fn find(&self, id: &str) -> Option<NodeRow> {
        let all = self.all.borrow();
        Some(all.as_ref()?[position(all.as_ref()?, id)?].clone())
    }

    /// A node for a request that any can answer.
    pub fn any(&self, skipped: &[String]) -> Option<NodeRow> {
        let all = self.all.borrow();
        let serving = || candidates(all.as_deref().unwrap_or_default(), skipped);
        let answering = serving().filter(|it| !placement::is_suspect(it));
        placement::at_random(answering).or_else(|| placement::at_random(serving())).cloned()
    }

    /// A node for a new sandbox. The sandbox is counted at once, so that a burst spreads.
    pub fn place(&self, template: &str, skipped: &[String]) -> Option<NodeRow> {
        let mut chosen = None;
        self.all.send_if_modified(|all| {
            let all = all.as_deref_mut().unwrap_or_default();
            chosen = placement::choose(candidates(all, skipped), Some(template), USUAL_MEMORY_MIB)
                .cloned();
            if let Some(at) = chosen.as_ref().and_then(|it| position(all, &it.id)) {
                count(&mut all[at].report, template);
                let (node, template) = (all[at].id.clone(), template.into());
                self.placed.lock().push_back(Placed { at: Instant::now(), node, template });
            }
            false
        });
        chosen
    }

    /// Returns once the node has been declared lost.
    pub async fn await_loss(&self, id: &str) {
        let is_lost = |all: &Option<Vec<NodeRow>>| {
            all.as_ref().is_some_and(|all| {
                position(all, id).is_none_or(|at| all[at].state == NodeState::Lost)
            })
        };
        let _ = self.all.subscribe().wait_for(is_lost).await;
    }
}

fn count(report: &mut Report, template: &str) {
    report.sandboxes += 1;
    report.memory_mib += USUAL_MEMORY_MIB;
    if let Some(ready) = report.ready.get_mut(template) {
        *ready = ready.saturating_sub(1);
    }
}

fn position(nodes: &[NodeRow], id: &str) -> Option<usize> {
    nodes.binary_search_by(|it| it.id.as_str().cmp(id)).ok()
}

fn candidates<'a>(nodes: &'a [NodeRow], skipped: &[String]) -> impl Iterator<Item = &'a NodeRow> {
    nodes.iter().filter(|it| placement::is_serving(it) && !skipped.contains(&it.id))
}

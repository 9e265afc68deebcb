//! A node's background work. Each job has a task of its own, so that a slow one holds up no other.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use kindling_gateway::Scope;
use tokio::time::{Instant, sleep};

use super::node::Node;
use crate::error::Result;

/// How often a node looks for a change in its report.
pub const REPORT_PERIOD: Duration = Duration::from_millis(100);

/// The events of this long share one write.
pub const EVENTS_PERIOD: Duration = Duration::from_millis(500);

const OFTEN: Duration = Duration::from_millis(100);
const SELDOM: Duration = Duration::from_millis(500);
const AFTER_ERROR: Duration = Duration::from_secs(1);

/// How often a node that is to be drained looks for what it still has.
const DRAIN_PERIOD: Duration = Duration::from_secs(30);

/// Longer than a fork may take, whose children have their secrets before they have records.
const ORPHAN_PERIOD: Duration = Duration::from_secs(1800);

pub async fn run(node: Arc<Node>) {
    let (membership, logs) = (&node.membership, &node.logs);
    let answer = || {
        membership.lease.answers.borrow().as_ref().map(|it| (it.revision, it.has_pending_records))
    };
    tokio::join!(
        follow_drains(&node),
        delete_orphaned_secrets(&node),
        repeat("a report", REPORT_PERIOD, async || {
            node.report();
            Ok(())
        }),
        repeat("a write of records", OFTEN, async || {
            node.mirror.flush().await?;
            Ok(membership.index.flush().await?)
        }),
        repeat("a write of events", EVENTS_PERIOD, async || logs.store_events().await),
        repeat("a read of events", OFTEN, async || logs.follow_events().await),
        repeat("a write of audit records", SELDOM, async || logs.store_audit().await),
        repeat("a change of pools", SELDOM, async || {
            node.settings.spread_pools();
            Ok(())
        }),
        repeat("a read of settings", SELDOM, async || node
            .settings
            .catch_up(answer().unwrap_or_default().0)
            .await),
        repeat("a takeover of records", SELDOM, async || match answer() {
            Some((_, true)) => node.arrivals.take_over_all().await,
            _ => Ok(()),
        }),
    );
}

async fn repeat<F: Future<Output = Result<()>>>(what: &str, period: Duration, job: impl Fn() -> F) {
    let mut last_error = None;
    loop {
        let error = job().await.err().map(|error| error.to_string());
        if let Some(error) = error.as_ref().filter(|_| last_error.is_none()) {
            tracing::warn!("{what} will be tried again: {error}");
        }
        sleep(if error.is_some() { AFTER_ERROR } else { period }).await;
        last_error = error;
    }
}

/// Keeps every VM paused while the node has no lease.
pub async fn fence(node: Arc<Node>) {
    let mut is_fenced = false;
    loop {
        let is_held = node.lease().is_held();
        match (is_held, is_fenced) {
            (false, false) => {
                tracing::warn!("this node is cut off from its fleet, and pauses its VMs")
            }
            (true, true) => {
                tracing::info!("this node is in touch with its fleet again, and resumes its VMs");
                node.transfers.resume_all_vms();
            }
            _ => {}
        }
        is_fenced = !is_held;
        if is_fenced {
            // A VM that is busy with a snapshot must not hold up the others' next round.
            let _ = tokio::time::timeout(AFTER_ERROR, node.transfers.pause_all_vms()).await;
        }
        sleep(OFTEN).await;
    }
}

/// A drain goes on although the control that asked for it, or this node's daemon, has restarted.
async fn follow_drains(node: &Arc<Node>) {
    let (mut answers, mut drained_at) = (node.lease().answers.subscribe(), None::<Instant>);
    while answers.changed().await.is_ok() {
        let is_draining = answers.borrow().as_ref().is_some_and(|it| it.is_draining);
        match (is_draining, drained_at) {
            // The control's own call comes first, and gets the count of what has moved.
            (true, None) => {
                node.set_closed(true).await;
                drained_at = Some(Instant::now());
            }
            (true, Some(time)) if time.elapsed() > DRAIN_PERIOD => {
                let _ = node.drain().await;
                drained_at = Some(Instant::now());
            }
            (false, Some(_)) => {
                node.set_closed(false).await;
                drained_at = None;
            }
            _ => {}
        }
    }
}

/// A sandbox's secrets stay if PostgreSQL fails just as the sandbox is deleted.
async fn delete_orphaned_secrets(node: &Node) {
    let (vault, mut suspects) = (node.host.gateway.vault(), BTreeSet::new());
    loop {
        sleep(ORPHAN_PERIOD).await;
        let earlier = std::mem::take(&mut suspects);
        for scope in vault.scopes() {
            if let Scope::Sandbox(id) = &scope
                && node.routing.require_home(id).await.is_ok()
                && matches!(node.store().owner(id).await, Ok(None))
            {
                match earlier.contains(&scope) {
                    true => drop(vault.delete(scope, None).await),
                    false => drop(suspects.insert(scope)),
                }
            }
        }
    }
}

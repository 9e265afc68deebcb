//! The leader's work: it declares silent nodes lost, gives their records to other nodes, and deletes
//! old rows.

use std::time::Duration;

use kindling_metastore::{Leader, Metastore, NodeRow, Result, StrandedUnit};

use kindling_peer::{heartbeat_period, placement};
use tokio::time::sleep;

use crate::{Metrics, Nodes};

const UNITS_PER_STATEMENT: usize = 500;
const CLEAN_UP_PERIOD: Duration = Duration::from_secs(60);

pub struct Controller<'a> {
    pub id: &'a str,
    pub lease: Duration,
    pub leader: Leader,
    pub store: &'a Metastore,
    pub nodes: &'a Nodes,
    pub metrics: &'a Metrics,
}

impl Controller<'_> {
    pub async fn run(&self) {
        tokio::join!(self.watch_nodes(), self.clean_up());
    }

    async fn watch_nodes(&self) {
        loop {
            let is_leader = self.leader.is_elected(self.lease).await.unwrap_or(false);
            self.metrics.is_leader.set(is_leader.into());
            if is_leader && let Err(error) = self.replace_lost_nodes().await {
                tracing::warn!("the check for lost nodes will be tried again: {error}");
            }
            sleep(heartbeat_period(self.lease) / 2).await;
        }
    }

    async fn replace_lost_nodes(&self) -> Result<()> {
        for node in self.leader.declare_lost(self.id, self.lease).await? {
            tracing::warn!("the node {node} is lost");
            self.metrics.nodes_lost.inc();
        }
        let nodes = self.nodes.all();
        let absent = self.leader.absent_nodes().await?;
        let heirs: Vec<_> = nodes
            .iter()
            .filter(|it| placement::takes_work(it) && !placement::is_suspect(it))
            .collect();
        // With no heir the records wait, and their node keeps them if it comes back first.
        for node in absent.iter().filter(|_| !heirs.is_empty()) {
            loop {
                let units = self.leader.stranded_units(node, UNITS_PER_STATEMENT).await?;
                let moves =
                    units.into_iter().filter_map(|it| Some((heir(&heirs, node, &it)?, it.unit)));
                let (to, units): (Vec<_>, Vec<_>) = moves.unzip();
                let count = if units.is_empty() {
                    0
                } else {
                    self.leader.reassign(node, &units, &to).await?
                };
                if count == 0 {
                    break;
                }
                self.metrics.records_reassigned.inc_by(count as u64);
            }
            self.leader.release(node).await?;
        }
        Ok(())
    }

    async fn clean_up(&self) {
        loop {
            sleep(CLEAN_UP_PERIOD).await;
            if self.metrics.is_leader.get() == 1
                && let Err(error) = self.store.delete_old_rows().await
            {
                tracing::warn!("old rows stay for now: {error}");
            }
        }
    }
}

/// A unit has no VM, so it needs no room until it is woken.
fn heir(nodes: &[&NodeRow], lost: &str, unit: &StrandedUnit) -> Option<String> {
    let others = || nodes.iter().copied().filter(|it| it.id != lost);
    let able = others().filter(|it| it.report.platform == unit.platform);
    Some(placement::at_random(able).or_else(|| placement::at_random(others()))?.id.clone())
}

//! What a control's `/metrics` shows.

use std::time::Duration;

use kindling_metastore::{NodeRow, Report};
use kindling_model::NodeState;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Label<T = &'static str> = [(&'static str, T); 1];

const CLASSES: [&str; 5] = ["1xx", "2xx", "3xx", "4xx", "5xx"];

pub struct Metrics {
    placements: Family<Label, Counter>,
    requests: Family<Label, Counter>,
    creates: Histogram,
    pub(crate) nodes_lost: Counter,
    pub(crate) records_reassigned: Counter,
    pub(crate) is_leader: Gauge,
}

/// What became of offering a create to a node.
#[derive(Clone, Copy)]
pub enum Placement {
    Placed,
    /// The node was full, or did not answer.
    Skipped,
    /// No node is left.
    Refused,
}

impl Placement {
    fn label(self) -> Label {
        [("outcome", ["placed", "skipped", "refused"][self as usize])]
    }
}

impl Default for Metrics {
    fn default() -> Self {
        let (placements, requests, nodes_lost, records_reassigned, is_leader) = Default::default();
        let creates = Histogram::new(exponential_buckets(0.0005, 2.0, 18));
        let this =
            Self { placements, requests, creates, nodes_lost, records_reassigned, is_leader };
        // A rate needs a series that starts at zero.
        for outcome in [Placement::Placed, Placement::Skipped, Placement::Refused] {
            this.placements.get_or_create(&outcome.label()).inc_by(0);
        }
        CLASSES.iter().for_each(|class| _ = this.requests.get_or_create(&[("class", *class)]));
        this
    }
}

impl Metrics {
    pub fn note_placement(&self, outcome: Placement) {
        self.placements.get_or_create(&outcome.label()).inc();
    }

    pub fn note_create(&self, time: Duration) {
        self.creates.observe(time.as_secs_f64());
    }

    pub fn note_request(&self, status: u16) {
        self.requests
            .get_or_create(&[("class", CLASSES[usize::from(status / 100).clamp(1, 5) - 1])])
            .inc();
    }

    pub(crate) fn encode(
        &self,
        nodes: &[NodeRow],
        is_database_up: bool,
        database_failures: u64,
    ) -> String {
        let mut all = Registry::with_prefix("kindling_fleet");
        all.register("placements", "Creates that were offered to a node", self.placements.clone());
        all.register("requests", "Requests, by the class of their status", self.requests.clone());
        all.register(
            "create_seconds",
            "From a create's arrival to its reply",
            self.creates.clone(),
        );
        all.register(
            "nodes_lost",
            "Nodes that this control has declared lost",
            self.nodes_lost.clone(),
        );
        all.register(
            "records_reassigned",
            "Records taken from lost nodes",
            self.records_reassigned.clone(),
        );
        all.register("leader", "Whether this control is the leader", self.is_leader.clone());
        all.register(
            "database_up",
            "Whether PostgreSQL answers",
            ConstGauge::new(i64::from(is_database_up)),
        );
        all.register(
            "database_failures",
            "Failed calls to PostgreSQL",
            ConstCounter::new(database_failures),
        );

        let states = Family::<Label, Gauge>::default();
        use NodeState::{Draining, Lost, Ready, Restarting, Starting};
        for state in [Starting, Ready, Draining, Restarting, Lost] {
            let count = nodes.iter().filter(|it| it.state == state).count();
            states.get_or_create(&[("state", state.as_str())]).set(count as i64);
        }
        all.register("nodes", "Nodes, by state", states);
        let mut for_each_node = |name, help, value: fn(&Report) -> u64| {
            let family = Family::<Label<String>, Gauge>::default();
            for node in nodes.iter().filter(|it| it.state != Lost) {
                family.get_or_create(&[("node", node.id.clone())]).set(value(&node.report) as i64);
            }
            all.register(name, help, family);
        };
        for_each_node("node_sandboxes", "Sandboxes that have a VM", |it| it.sandboxes as u64);
        for_each_node("node_max_sandboxes", "The limit on those", |it| it.max_sandboxes as u64);
        for_each_node("node_memory_mib", "Memory that sandboxes have reserved", |it| it.memory_mib);
        for_each_node("node_max_memory_mib", "The limit on that", |it| it.max_memory_mib);
        for_each_node("node_ready_vms", "VMs in pools", |it| {
            it.ready.values().sum::<usize>() as u64
        });
        for_each_node("node_bucket_failures", "Failed requests since the node's start", |it| {
            it.bucket_failures
        });

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &all)
            .expect("a string takes any write");
        text
    }
}

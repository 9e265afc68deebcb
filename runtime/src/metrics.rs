//! What `/metrics` shows. Counters are updated as events happen, and gauges are read on each
//! scrape.

use std::time::{Duration, Instant};

use kindling_artifacts::Traffic;
use kindling_model::{ErrorCode, KeyState, PoolDetails, SandboxId, Source, Status};
use kindling_snapfs::pages::PageCounts;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

type Labels<const N: usize> = [(&'static str, &'static str); N];

pub struct Metrics {
    creates: Family<Labels<1>, Histogram>,
    phases: Family<Labels<2>, Histogram>,
    refills: Histogram,
    operations: Family<Labels<2>, Histogram>,
    refusals: Family<Labels<1>, Counter>,
    failures: Family<Labels<1>, Counter>,
}

/// How long each step of a create took.
#[derive(Clone)]
pub struct Phases {
    last: Instant,
    ended: Vec<(&'static str, Duration)>,
}

impl Default for Phases {
    fn default() -> Self {
        Self { last: Instant::now(), ended: Vec::with_capacity(8) }
    }
}

impl Phases {
    pub(crate) fn end(&mut self, name: &'static str) {
        let began = std::mem::replace(&mut self.last, Instant::now());
        self.ended.push((name, self.last - began));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, Duration)> {
        self.ended.iter().copied()
    }
}

pub struct StoreLevels {
    pub size_bytes: u64,
    pub suspended: usize,
    pub checkpoints: usize,
    pub volumes: usize,
    pub traffic: Traffic,
    pub evictions: u64,
    pub uploads_pending: usize,
    pub keys: Vec<KeyState>,
}

/// Buckets from 25 µs (one phase of a pool hit) to 52 s (a miss in a long queue).
fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(25e-6, 2.0, 22))
}

impl Default for Metrics {
    fn default() -> Self {
        let failures = Family::<Labels<1>, Counter>::default();
        // Export these at zero, so that an alert on their rate sees the first increment.
        for kind in ["sandbox", "refill"] {
            failures.get_or_create(&[("kind", kind)]).inc_by(0);
        }
        Self {
            creates: Family::new_with_constructor(seconds),
            phases: Family::new_with_constructor(seconds),
            refills: seconds(),
            operations: Family::new_with_constructor(seconds),
            refusals: Family::default(),
            failures,
        }
    }
}

impl Metrics {
    /// Takes the sandbox's id, source and phases, or the code of the error.
    pub fn note_create(&self, outcome: Result<(SandboxId, Source, Phases), ErrorCode>) {
        let (sandbox, source, phases) = match outcome {
            Ok(created) => created,
            Err(code) => {
                self.refusals.get_or_create(&[("code", code.as_str())]).inc();
                return;
            }
        };
        let source = ("source", if source == Source::Pool { "pool" } else { "restore" });
        let total: Duration = phases.iter().map(|(_, time)| time).sum();
        self.creates.get_or_create(&[source]).observe(total.as_secs_f64());
        for (phase, time) in phases.iter() {
            self.phases.get_or_create(&[source, ("phase", phase)]).observe(time.as_secs_f64());
        }
        tracing::debug!(%sandbox, source = source.1, took_us = total.as_micros() as u64, "created");
    }

    pub fn note_refill(&self, time: Duration) {
        self.refills.observe(time.as_secs_f64());
    }

    pub fn note_operation(&self, name: &'static str, outcome: &'static str, time: Duration) {
        let labels = [("operation", name), ("outcome", outcome)];
        self.operations.get_or_create(&labels).observe(time.as_secs_f64());
    }

    pub fn note_failure(&self, kind: &'static str) {
        self.failures.get_or_create(&[("kind", kind)]).inc();
    }

    pub fn encode(
        &self,
        status: &Status,
        pools: &[PoolDetails],
        pages: PageCounts,
        (allowed, denied): (u64, u64),
        store: StoreLevels,
    ) -> String {
        let mut all = Registry::with_prefix("kindling");
        all.register("create_seconds", "The time to serve a create", self.creates.clone());
        all.register("create_phase_seconds", "Its time for each phase", self.phases.clone());
        all.register("refill_seconds", "The time to warm one VM", self.refills.clone());
        all.register("operation_seconds", "Suspends, forks and the like", self.operations.clone());
        all.register("create_errors", "Creates that were refused", self.refusals.clone());
        all.register("failures", "Sandboxes and refills that failed", self.failures.clone());
        all.register("page_faults", "Faults served on demand", ConstCounter::new(pages.faults));
        let prefetched = ConstCounter::new(pages.prefetched_bytes);
        all.register("prefetched_bytes", "Memory copied ahead of faults", prefetched);
        let requests = ConstCounter::new(kindling_vmm::vmm_requests());
        all.register("vmm_requests", "Round trips to VMMs", requests);
        let round_trips = ConstCounter::new(crate::vm::guest_round_trips());
        all.register("guest_round_trips", "Round trips to guests' agents", round_trips);
        let decisions = Family::<Labels<1>, Counter>::default();
        for (decision, count) in [("allowed", allowed), ("denied", denied)] {
            decisions.get_or_create(&[("decision", decision)]).inc_by(count);
        }
        all.register("gateway_decisions", "What the audit log was given", decisions);

        for (name, help, count) in [
            (
                "artifact_uploaded_bytes",
                "Bytes written to the bucket",
                store.traffic.uploaded_bytes,
            ),
            ("artifact_downloaded_bytes", "Bytes read from it", store.traffic.downloaded_bytes),
            ("artifact_deleted_objects", "Garbage collected there", store.traffic.deleted_objects),
            (
                "artifact_failed_requests",
                "Requests to it that failed",
                store.traffic.failed_requests,
            ),
            ("artifact_evictions", "Uploaded snapshots removed from the store", store.evictions),
        ] {
            all.register(name, help, ConstCounter::new(count));
        }
        let keys = Family::<Labels<1>, Gauge>::default();
        for (name, state) in [
            ("active", KeyState::Active),
            ("unreachable", KeyState::Unreachable),
            ("revoked", KeyState::Revoked),
        ] {
            keys.get_or_create(&[("state", name)])
                .set(store.keys.iter().filter(|it| **it == state).count() as i64);
        }
        all.register("customer_keys", "Tenants that have a key of their own", keys);

        let by_template = |level: fn(&PoolDetails) -> usize| {
            let family = Family::<[(&str, String); 1], Gauge>::default();
            for pool in pools {
                family
                    .get_or_create(&[("template", pool.template.clone())])
                    .set(level(pool) as i64);
            }
            family
        };
        all.register("pool_size", "Warm VMs wanted", by_template(|pool| pool.size));
        all.register("pool_ready", "Warm VMs ready", by_template(|pool| pool.ready));
        all.register("berths_ready", "Berths ready", by_template(|pool| pool.berths_ready));
        let Status { capacity, slots, .. } = status;
        for (name, help, level) in [
            ("sandboxes", "Running and paused sandboxes", capacity.sandboxes as u64),
            ("creates_waiting", "Misses that have no VM yet", capacity.waiting as u64),
            ("guest_memory_bytes", "The memory of all guests", capacity.memory_mib << 20),
            ("guest_memory_limit_bytes", "Its limit", capacity.max_memory_mib << 20),
            ("store_free_bytes", "Room in the store", capacity.store_free_mib << 20),
            ("store_size_bytes", "Its size", store.size_bytes),
            ("suspended_sandboxes", "Sandboxes that are only in the store", store.suspended as u64),
            ("checkpoints", "Checkpoints in the store", store.checkpoints as u64),
            ("volumes", "Volumes", store.volumes as u64),
            (
                "artifact_uploads_pending",
                "Snapshots and volumes that wait for an upload",
                store.uploads_pending as u64,
            ),
            ("slots_in_use", "Network slots in use", slots.in_use as u64),
        ] {
            all.register(name, help, ConstGauge::new(level as i64));
        }
        let host = [("vmm", status.vmm.clone()), ("accelerator", status.accelerator.clone())];
        all.register("host", "What runs the guests", Info::new(host));

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &all)
            .expect("a string takes any text");
        text
    }
}

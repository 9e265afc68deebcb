//! The last hour's samples of each running sandbox. They are kept only in memory.

use std::collections::{HashMap, VecDeque};

use kindling_model::SandboxId;
use kindling_vmm::Usage;
use parking_lot::Mutex;

const KEPT_US: i64 = 3_600_000_000;

#[derive(Default)]
pub struct History(Mutex<HashMap<SandboxId, Series>>);

#[derive(Default)]
struct Series {
    samples: VecDeque<Sample>,
    /// The VM of the last sample, and its CPU time then.
    jail: String,
    cpu_us: i64,
}

#[derive(Clone, Copy)]
pub struct Sample {
    pub at_us: i64,
    /// The mean since the sample before it.
    pub busy_cpus: f32,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

impl History {
    /// Oldest first.
    pub fn of(&self, id: SandboxId) -> Vec<Sample> {
        self.0.lock().get(&id).map(|it| it.samples.iter().copied().collect()).unwrap_or_default()
    }

    pub(crate) fn retain(&self, now_us: i64, exists: impl Fn(SandboxId) -> bool) {
        let is_recent = |it: &Sample| it.at_us > now_us - KEPT_US;
        self.0
            .lock()
            .retain(|id, series| exists(*id) && series.samples.back().is_some_and(is_recent));
    }

    pub(super) fn add(&self, id: SandboxId, jail: &str, at_us: i64, usage: &Usage) {
        let (mut all, cpu_us) = (self.0.lock(), usage.cpu_time.as_micros() as i64);
        let series = all.entry(id).or_default();
        let last = series.samples.back().filter(|last| series.jail == jail && last.at_us < at_us);
        let busy_cpus = last.map_or(0.0, |last| {
            (cpu_us - series.cpu_us).max(0) as f32 / (at_us - last.at_us) as f32
        });
        while series.samples.pop_front_if(|it| it.at_us < at_us - KEPT_US).is_some() {}
        let Usage { memory_bytes, disk_bytes, .. } = *usage;
        series.samples.push_back(Sample { at_us, busy_cpus, memory_bytes, disk_bytes });
        (series.jail, series.cpu_us) = (jail.into(), cpu_us);
    }
}

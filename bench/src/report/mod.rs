//! What a run measured, as it is saved and shown.

mod compare;
mod html;
mod plot;
mod text;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use compare::compare;
use kindling_client::model::Status;
use kindling_loadgen::{Latencies, Tally, Times};
use serde::{Deserialize, Serialize};
pub use text::number;

const FORMAT: u32 = 1;

/// The least noise that is assumed, as a fraction. Two runs differ by more than their samples do.
const MIN_NOISE: f64 = 0.05;

/// The noise of a figure that has too few samples to show its own.
const UNKNOWN_NOISE: f64 = 0.15;

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    format: u32,
    pub started_at: String,
    pub command: String,
    /// The pool's size, the pacing and the request rates.
    pub method: Vec<String>,
    pub host: Host,
    /// By name. A series gives `NAME.p50` and `NAME.p90`, in milliseconds.
    pub figures: BTreeMap<String, Figure>,
    pub series: Vec<Series>,
    /// The daemon's own median time for each phase of a create.
    pub phases: Vec<Phase>,
    pub errors: BTreeMap<String, u64>,
    pub verdicts: Vec<Verdict>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub kindling: String,
    pub vmm: String,
    pub vmm_version: String,
    pub accelerator: String,
    pub cpu: String,
    pub shards: usize,
}

/// A value, and the range in which a repeat would likely fall.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Figure {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Series {
    pub name: String,
    pub count: u64,
    /// Percentiles 0, 5, … 100, and then the 99th.
    curve_ms: Vec<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct Phase {
    pub scenario: String,
    pub name: String,
    pub p50_ms: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Verdict {
    pub name: String,
    pub value: Option<f64>,
    pub bound: String,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Met,
    Missed,
    NotMeasured,
}

impl Series {
    fn at(&self, percentile: usize) -> f64 {
        self.curve_ms[if percentile == 99 { 21 } else { percentile / 5 }]
    }
}

impl Figure {
    fn new(value: f64, (low, high): (f64, f64), noise: f64) -> Self {
        let (low, high) =
            (low.min(value - value.abs() * noise), high.max(value + value.abs() * noise));
        Self { value: round(value), low: round(low), high: round(high) }
    }
}

fn round(value: f64) -> f64 {
    (value * 1e4).round() / 1e4
}

impl Report {
    pub fn new(status: Status, command: String) -> Self {
        let Status { version: kindling, vmm, vmm_version, accelerator, cpu, shards, .. } = status;
        let host = Host { kindling, vmm, vmm_version, accelerator, cpu, shards };
        Self { host, ..Self::of_unknown_host(command) }
    }

    /// A report on a server that reveals neither its hardware nor which creates were pool hits.
    pub fn of_unknown_host(command: String) -> Self {
        Self {
            format: FORMAT,
            started_at: format!("{:.0}", jiff::Timestamp::now()),
            command,
            ..Self::default()
        }
    }

    pub fn add_series(&mut self, name: &str, times: &Latencies) {
        if times.count() == 0 {
            return;
        }
        for percentile in [50.0, 90.0] {
            let (value, range) = (times.percentile_ms(percentile), times.confidence_ms(percentile));
            let noise = if times.can_bound(percentile) { MIN_NOISE } else { UNKNOWN_NOISE };
            self.figures.insert(format!("{name}.p{percentile}"), Figure::new(value, range, noise));
        }
        let points = (0..=100).step_by(5).chain([99]);
        let curve_ms = points.map(|at| round(times.percentile_ms(at.into()))).collect();
        self.series.push(Series { name: name.into(), count: times.count(), curve_ms });
    }

    pub fn add_times(&mut self, scenario: &str, times: &Times) {
        self.add_series(&format!("{scenario}.create"), &times.create);
        self.add_series(&format!("{scenario}.first_output"), &times.first_output);
        self.phases.extend(times.phases.iter().map(|(name, times)| Phase {
            scenario: scenario.into(),
            name: name.clone(),
            p50_ms: round(times.percentile_ms(50.0)),
        }));
    }

    pub fn add_tally(&mut self, scenario: &str, tally: &Tally) {
        if self.host == Host::default() {
            self.add_series(&format!("{scenario}.create"), &tally.create());
            self.add_series(&format!("{scenario}.first_output"), &tally.first_output());
        } else {
            self.add_times(&format!("{scenario}.hit"), &tally.hits);
            self.add_times(&format!("{scenario}.miss"), &tally.misses);
        }
        self.add_errors(scenario, tally);
    }

    pub fn add_errors(&mut self, scenario: &str, tally: &Tally) {
        for (error, count) in &tally.errors {
            *self.errors.entry(format!("{scenario}: {error}")).or_default() += count;
        }
    }

    /// Adds the median of some readings.
    pub fn add_value(&mut self, name: &str, readings: &[f64]) {
        let mut sorted = readings.to_vec();
        sorted.sort_by(f64::total_cmp);
        if let (Some(low), Some(high)) = (sorted.first(), sorted.last()) {
            let noise = if sorted.len() == 1 { UNKNOWN_NOISE } else { MIN_NOISE };
            self.figures
                .insert(name.into(), Figure::new(sorted[sorted.len() / 2], (*low, *high), noise));
        }
    }

    /// Writes `report.json`, `report.html` and the plots into `folder`.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let save = || -> Result<()> {
            fs::create_dir_all(folder)?;
            fs::write(folder.join("report.json"), serde_json::to_string_pretty(self)? + "\n")?;
            let plots = plot::all(self)?;
            for (name, svg) in &plots {
                fs::write(folder.join(name), svg)?;
            }
            Ok(fs::write(folder.join("report.html"), html::page(self, &plots))?)
        };
        save().with_context(|| format!("cannot write the report to {}", folder.display()))
    }

    pub fn load(path: &Path) -> Result<Self> {
        let load = || -> Result<Self> {
            let text = fs::read_to_string(path)?;
            let json: serde_json::Value =
                serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
            let format =
                json["format"].as_u64().context("it is not a report of `kindling bench`")?;
            ensure!(
                format == u64::from(FORMAT),
                "it has format {format}, and needs a newer kindling"
            );
            Ok(serde_json::from_value(json)?)
        };
        load().with_context(|| format!("cannot read {}", path.display()))
    }
}

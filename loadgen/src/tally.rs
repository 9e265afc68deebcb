//! The results of a load: times for pool hits and for pool misses, and a count of every error.

use std::collections::BTreeMap;
use std::time::Duration;

use kindling_client::model::Source;

use crate::Latencies;

/// Distinct error messages beyond this many are counted together, since a message may contain a
/// sandbox's id.
const MAX_KINDS: usize = 20;

pub struct Sample {
    pub source: Source,
    pub create: Duration,
    pub first_output: Duration,
    /// The server's own time for each phase of the create, in milliseconds.
    pub phases: Vec<(String, f64)>,
}

#[derive(Clone, Default)]
pub struct Times {
    pub create: Latencies,
    pub first_output: Latencies,
    pub phases: Vec<(String, Latencies)>,
}

impl Times {
    pub fn record(&mut self, sample: Sample) {
        self.create.record(sample.create);
        self.first_output.record(sample.first_output);
        for (name, ms) in sample.phases {
            let known = self.phases.iter().position(|(known, _)| *known == name);
            let index = known.unwrap_or_else(|| {
                self.phases.push((name, Latencies::default()));
                self.phases.len() - 1
            });
            self.phases[index].1.record(Duration::try_from_secs_f64(ms / 1e3).unwrap_or_default());
        }
    }
}

#[derive(Clone, Default)]
pub struct Tally {
    pub hits: Times,
    pub misses: Times,
    /// How often each error occurred.
    pub errors: BTreeMap<String, u64>,
    /// The longest first output, which for a burst is the time until all have answered.
    pub slowest: Duration,
}

impl Tally {
    pub fn record(&mut self, outcome: anyhow::Result<Sample>) {
        match outcome {
            Ok(sample) => {
                self.slowest = self.slowest.max(sample.first_output);
                let is_hit = sample.source == Source::Pool;
                (if is_hit { &mut self.hits } else { &mut self.misses }).record(sample);
            }
            Err(error) => {
                let kind = format!("{error:#}");
                let has_room = self.errors.len() < MAX_KINDS || self.errors.contains_key(&kind);
                *self
                    .errors
                    .entry(if has_room { kind } else { "other errors".into() })
                    .or_default() += 1;
            }
        }
    }

    pub fn error_count(&self) -> u64 {
        self.errors.values().sum()
    }

    pub fn count(&self) -> u64 {
        self.hits.create.count() + self.misses.create.count() + self.error_count()
    }

    /// Create times, for pool hits and misses together.
    pub fn create(&self) -> Latencies {
        let mut all = self.hits.create.clone();
        all.add(&self.misses.create);
        all
    }

    /// First-output times, for pool hits and misses together, as a client experiences them.
    pub fn first_output(&self) -> Latencies {
        let mut all = self.hits.first_output.clone();
        all.add(&self.misses.first_output);
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_error_goes_uncounted() {
        let mut tally = Tally::default();
        (0..100).for_each(|n| tally.record(Err(anyhow::anyhow!("error {n}"))));
        assert_eq!((tally.error_count(), tally.count(), tally.errors.len()), (100, 100, 21));
    }
}

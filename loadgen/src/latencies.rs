//! A distribution of times, kept to three significant digits.

use std::time::Duration;

use hdrhistogram::Histogram;

const MAX_NANOS: u64 = 3600 * 1_000_000_000;

#[derive(Clone)]
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(MAX_NANOS, 3).expect("the bounds are valid"))
    }
}

impl Latencies {
    pub fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_nanos().try_into().unwrap_or(u64::MAX));
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    pub fn percentile_ms(&self, percentile: f64) -> f64 {
        self.0.value_at_percentile(percentile) as f64 / 1e6
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_right_to_three_digits() {
        let mut latencies = Latencies::default();
        (1..=100).for_each(|ms| latencies.record(Duration::from_millis(ms)));
        assert!((latencies.percentile_ms(50.0) - 50.0).abs() < 0.05);
        assert!((latencies.percentile_ms(90.0) - 90.0).abs() < 0.09);
    }
}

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

    /// The approximate 95% confidence interval for a percentile. It is based on ranks, so it
    /// assumes nothing about the distribution.
    pub fn confidence_ms(&self, percentile: f64) -> (f64, f64) {
        let margin = self.margin(percentile);
        let at = |percentile: f64| self.percentile_ms(percentile.clamp(0.0, 100.0));
        (at(percentile - margin), at(percentile + margin))
    }

    /// Whether there are enough samples for both ends of the confidence interval to lie among them.
    pub fn can_bound(&self, percentile: f64) -> bool {
        self.margin(percentile) <= percentile.min(100.0 - percentile)
    }

    fn margin(&self, percentile: f64) -> f64 {
        1.96 * (percentile * (100.0 - percentile) / self.count() as f64).sqrt()
    }

    pub fn add(&mut self, other: &Self) {
        self.0.add(&other.0).expect("all have the same bounds");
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
        let (low, high) = latencies.confidence_ms(50.0);
        assert_eq!((low.round(), high.round()), (41.0, 60.0));
        assert!(latencies.can_bound(90.0) && !latencies.can_bound(99.0));
    }
}

//! When requests are due.

use std::time::Duration;

/// The gaps between requests that come at a given rate, in requests per second.
pub struct Arrivals {
    mean_gap_s: f64,
    /// If set, the gaps are exponentially distributed, like those between independent clients.
    random: Option<fastrand::Rng>,
}

impl Arrivals {
    /// The seed is fixed, so every run has the same bursts.
    pub fn new(rate: f64, poisson: bool) -> Self {
        Self { mean_gap_s: rate.recip(), random: poisson.then(|| fastrand::Rng::with_seed(1)) }
    }

    pub fn next_gap(&mut self) -> Duration {
        let factor = self.random.as_mut().map_or(1.0, |random| -(1.0 - random.f64()).ln());
        Duration::from_secs_f64((self.mean_gap_s * factor).abs().min(86_400.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn poisson_gaps_have_the_rate_and_its_spread() {
        let mut arrivals = Arrivals::new(50.0, true);
        let gaps: Vec<_> = (0..20_000).map(|_| arrivals.next_gap().as_secs_f64()).collect();
        assert!((gaps.iter().sum::<f64>() / 400.0 - 1.0).abs() < 0.03);
        let long = gaps.iter().filter(|gap| **gap > 0.02).count() as f64 / 20_000.0;
        assert!((long - (-1f64).exp()).abs() < 0.02);
    }
}

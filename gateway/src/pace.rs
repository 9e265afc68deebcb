//! A rate limit that delays, and so never fails a client that is merely quick.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// How much of a quiet spell counts towards a burst.
const BURST: Duration = Duration::from_secs(1);

pub struct Pace {
    per_s: f64,
    /// When all that has been charged will have been earned, counted from a burst ago.
    earned_at: Mutex<Instant>,
}

impl Pace {
    pub fn new(per_s: u64) -> Self {
        Self { per_s: per_s as f64, earned_at: Mutex::new(Instant::now()) }
    }

    /// Returns the time to wait for, if that is not past.
    pub fn charge(&self, count: usize) -> Option<Instant> {
        let (now, mut earned_at) = (Instant::now(), self.earned_at.lock());
        *earned_at = now.max(*earned_at) + Duration::from_secs_f64(count as f64 / self.per_s);
        (*earned_at > now + BURST).then(|| *earned_at - BURST)
    }

    pub async fn take(&self, count: usize) {
        if let Some(time) = self.charge(count) {
            sleep_until(time).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_one_seconds_worth_however_long_the_quiet() {
        let pace = Pace::new(10);
        tokio::time::advance(Duration::from_secs(100)).await;
        let began = Instant::now();
        for taken in 1..=40u64 {
            pace.take(1).await;
            assert_eq!(began.elapsed().as_millis() as u64 / 100, taken.saturating_sub(10));
        }
    }
}

//! A rate limiter that delays callers instead of failing them.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// The burst size, as time at the full rate. Longer idle periods earn no more.
const BURST: Duration = Duration::from_secs(1);

pub struct RateLimiter {
    per_s: f64,
    /// The time by which the rate will have paid for everything charged. Callers wait while it is
    /// more than `BURST` ahead.
    earned_at: Mutex<Instant>,
}

impl RateLimiter {
    pub fn new(per_s: u64) -> Self {
        Self { per_s: per_s as f64, earned_at: Mutex::new(Instant::now()) }
    }

    /// Charges `count` units. Returns the time to wait until, or `None` if no wait is needed.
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
        let rate_limiter = RateLimiter::new(10);
        tokio::time::advance(Duration::from_secs(100)).await;
        let began = Instant::now();
        for taken in 1..=40u64 {
            rate_limiter.take(1).await;
            assert_eq!(began.elapsed().as_millis() as u64 / 100, taken.saturating_sub(10));
        }
    }
}

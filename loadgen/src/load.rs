//! Load patterns. Dropping a run's future stops it, and the tally keeps the results so far.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep_until;

use crate::{Arrivals, Sample, Tally};

/// An open loop does not wait for replies, so it needs its own limit on requests in flight.
const MAX_IN_FLIGHT: usize = 2048;

/// A timer can fire this late, so the end of each wait is spent polling. Otherwise the timer's
/// delay would count as server latency.
const TIMER_SLACK: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug)]
pub enum Pattern {
    /// One after another, with a pause between.
    Sequential { pause: Duration },
    /// `size` requests at once, then a pause after all have ended, repeatedly.
    Burst { size: usize, pause: Duration },
    /// Open loop: `rate` requests a second, however fast the server replies.
    Open { rate: f64, poisson: bool },
}

/// When a load stops sending.
#[derive(Clone, Copy, Debug)]
pub enum StopAfter {
    Count(u64),
    Time(Duration),
}

/// Runs units of load, each given the time at which it was due.
pub struct Load<'a, F> {
    pub unit: F,
    /// Called after each outcome.
    pub progress: &'a dyn Fn(&Tally),
}

impl<F: AsyncFn(Instant) -> Result<Sample>> Load<'_, F> {
    pub async fn run(&self, pattern: Pattern, stop_after: StopAfter, tally: &mut Tally) {
        let began = now();
        let wanted = |sent: u64, at: Instant| match stop_after {
            StopAfter::Count(count) => sent < count,
            StopAfter::Time(time) => at - began < time,
        };
        let (size, pause) = match pattern {
            Pattern::Sequential { pause } => (1, pause),
            Pattern::Burst { size, pause } => (size as u64, pause),
            Pattern::Open { rate, poisson } => {
                return self.run_open(Arrivals::new(rate, poisson), wanted, tally).await;
            }
        };
        let (mut sent, mut next) = (0, began);
        while wanted(sent, next) {
            sleep_until(next.into()).await;
            let due = now();
            let units = (sent..sent + size).filter(|n| wanted(*n, next)).map(|_| (self.unit)(due));
            self.finish(units.collect(), tally).await;
            (sent, next) = (sent + size, now() + pause);
        }
    }

    async fn run_open(
        &self,
        mut arrivals: Arrivals,
        wanted: impl Fn(u64, Instant) -> bool,
        tally: &mut Tally,
    ) {
        let (mut in_flight, mut sent, mut due) = (FuturesUnordered::new(), 0, now());
        while wanted(sent, due) {
            tokio::select! {
                biased;
                Some(outcome) = in_flight.next() => self.record(outcome, tally),
                () = wait_until(due) => {
                    if in_flight.len() < MAX_IN_FLIGHT {
                        in_flight.push((self.unit)(due));
                    } else {
                        let error = anyhow!("not sent: {MAX_IN_FLIGHT} were in flight");
                        self.record(Err(error), tally);
                    }
                    (sent, due) = (sent + 1, due + arrivals.next_gap());
                }
            }
        }
        self.finish(in_flight, tally).await;
    }

    async fn finish(
        &self,
        mut in_flight: FuturesUnordered<impl Future<Output = Result<Sample>>>,
        tally: &mut Tally,
    ) {
        while let Some(outcome) = in_flight.next().await {
            self.record(outcome, tally);
        }
    }

    fn record(&self, outcome: Result<Sample>, tally: &mut Tally) {
        tally.record(outcome);
        (self.progress)(tally);
    }
}

/// The time on tokio's clock, which a test can pause.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

async fn wait_until(due: Instant) {
    sleep_until((due - TIMER_SLACK).into()).await;
    let polling = Instant::now();
    while now() < due && polling.elapsed() < TIMER_SLACK {
        tokio::task::yield_now().await;
    }
    if now() < due {
        sleep_until(due.into()).await;
    }
}

/// Searches for the highest sustainable rate: doubles the rate until one fails, then bisects.
pub struct Ramp {
    /// The highest rate that passed.
    pub best: Option<f64>,
    failed: Option<f64>,
    first: f64,
    steps: u32,
}

impl Ramp {
    const MAX_STEPS: u32 = 12;

    pub fn new(first_rate: f64) -> Self {
        Self { best: None, failed: None, first: first_rate, steps: 0 }
    }

    /// The rate to try next, or `None` once the result is known to within 10%.
    pub fn next_rate(&self) -> Option<f64> {
        let rate = match (self.best, self.failed) {
            (None, None) => self.first,
            (Some(best), None) => best * 2.0,
            (None, Some(failed)) if failed > self.first / 8.0 => failed / 2.0,
            (Some(best), Some(failed)) if failed > best * 1.1 => best.midpoint(failed),
            _ => return None,
        };
        (self.steps < Self::MAX_STEPS).then_some(rate)
    }

    /// Records whether a rate passed: no errors, and a first-output p90 (pool misses included) of
    /// at most `p90_ms`.
    pub fn record(&mut self, rate: f64, tally: &Tally, p90_ms: f64) -> bool {
        let held = tally.errors.is_empty() && tally.first_output().percentile_ms(90.0) <= p90_ms;
        *(if held { &mut self.best } else { &mut self.failed }) = Some(rate);
        self.steps += 1;
        held
    }
}

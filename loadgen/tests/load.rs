use std::time::{Duration, Instant};

use kindling_client::model::Source;
use kindling_loadgen::{Load, Pattern, Ramp, Sample, StopAfter, Tally};
use tokio::sync::Mutex;

/// Loads a server that takes 100 ms for each request, one at a time.
async fn run(pattern: Pattern, stop_after: StopAfter) -> Tally {
    let (server, mut tally) = (Mutex::new(()), Tally::default());
    let unit = async |due: Instant| {
        let _turn = server.lock().await;
        tokio::time::sleep(Duration::from_millis(100)).await;
        let time = tokio::time::Instant::now().into_std() - due;
        Ok(Sample { source: Source::Pool, create: time, first_output: time, phases: vec![] })
    };
    Load { unit, progress: &|_| {} }.run(pattern, stop_after, &mut tally).await;
    tally
}

#[tokio::test(start_paused = true)]
async fn an_open_loop_counts_the_time_that_requests_queue() {
    let pattern = Pattern::Open { rate: 20.0, poisson: false };
    let tally = run(pattern, StopAfter::Time(Duration::from_secs(2))).await;
    assert_eq!((tally.count(), tally.slowest.as_millis()), (40, 4000 - 1950));
}

#[tokio::test(start_paused = true)]
async fn a_burst_is_sent_at_once_and_a_sequence_is_not() {
    let pause = Duration::from_secs(1);
    let burst = run(Pattern::Burst { size: 4, pause }, StopAfter::Count(10)).await;
    assert_eq!((burst.count(), burst.slowest.as_millis()), (10, 400));
    let sequence = run(Pattern::Sequential { pause }, StopAfter::Time(pause * 11)).await;
    assert_eq!((sequence.count(), sequence.slowest.as_millis()), (10, 100));
}

#[tokio::test(start_paused = true)]
async fn a_ramp_finds_the_servers_capacity() {
    let mut ramp = Ramp::new(1.0);
    while let Some(rate) = ramp.next_rate() {
        ramp.record(
            rate,
            &run(Pattern::Open { rate, poisson: false }, StopAfter::Count(30)).await,
            150.0,
        );
    }
    assert!((9.0..=10.2).contains(&ramp.best.unwrap()));
}

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use kindling_pool::{Pool, PromotionSignal, Refill};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

const SECOND: Duration = Duration::from_secs(1);

/// Starts a pool of two lanes. `make` is given the lane.
fn start<F>(
    size: usize,
    permits: usize,
    make: impl Fn(usize, PromotionSignal) -> F + Send + Sync + 'static,
) -> Arc<Pool<usize>>
where
    F: Future<Output = Refill<usize>> + Send,
{
    let pool = Arc::new(Pool::new(2, size));
    let shared = Arc::new((Semaphore::new(permits), make));
    for lane in 0..2 {
        let (pool, shared) = (pool.clone(), shared.clone());
        tokio::spawn(async move { pool.fill(lane, &shared.0, |h| shared.1(lane, h)).await });
    }
    pool
}

async fn in_a_second(lane: usize, promotion: PromotionSignal) -> Refill<usize> {
    let _ = timeout(SECOND, promotion.wait()).await;
    Refill::Made(lane)
}

#[tokio::test(start_paused = true)]
async fn a_lane_is_emptied_before_its_neighbour_and_both_refill() {
    let pool = start(3, 2, in_a_second);
    sleep(SECOND * 5).await;
    let taken: Vec<_> = std::iter::from_fn(|| pool.take(1)).collect();
    assert_eq!(taken, [1, 0, 0]);
    sleep(SECOND * 5).await;
    assert_eq!(pool.ready(), 3);
}

#[tokio::test(start_paused = true)]
async fn refills_take_turns() {
    let pool = start(8, 1, in_a_second);
    sleep(SECOND * 7 / 2).await;
    assert_eq!(pool.ready(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_pool_grows_shrinks_and_closes() {
    let pool = start(2, 2, in_a_second);
    for size in [7, 1, 0, 4] {
        pool.resize(size);
        sleep(SECOND * 10).await;
        assert_eq!(pool.ready(), size);
    }
    pool.close();
    sleep(SECOND).await;
    assert_eq!(pool.ready(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_caller_gets_the_item_in_the_making_at_once() {
    let pool = start(1, 1, in_a_second);
    sleep(SECOND / 10).await;
    let asked = Instant::now();
    assert_eq!(tokio::join!(pool.take_in_progress(1), pool.take_in_progress(1)), (Some(0), None));
    assert_eq!(asked.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn rejected_items_are_replaced() {
    let pool = start(4, 2, in_a_second);
    sleep(SECOND * 5).await;
    pool.retain(|&lane| lane == 0);
    assert_eq!(pool.ready(), 2);
    sleep(SECOND * 5).await;
    assert_eq!(pool.ready(), 4);
}

#[tokio::test(start_paused = true)]
async fn failures_back_off_until_a_resize() {
    static TRIES: AtomicUsize = AtomicUsize::new(0);
    let pool = start(1, 1, |lane, _| async move {
        match TRIES.fetch_add(1, SeqCst) {
            0..8 => Refill::Failed("broken".into()),
            _ => Refill::Made(lane),
        }
    });
    sleep(SECOND * 40).await;
    assert_eq!((TRIES.load(SeqCst), pool.error().as_deref()), (8, Some("broken")));
    pool.resize(1);
    sleep(SECOND).await;
    assert_eq!((pool.ready(), pool.error()), (1, None));
}

#[tokio::test(start_paused = true)]
async fn a_promoted_item_is_never_pooled() {
    let pool = start(1, 1, |_, promotion| async move {
        sleep(SECOND).await;
        Refill::Made(promotion.is_raised().into())
    });
    sleep(SECOND / 10).await;
    assert!(timeout(SECOND / 10, pool.take_in_progress(0)).await.is_err());
    sleep(SECOND * 5).await;
    assert_eq!(pool.take(0), Some(0));
}

#[tokio::test(start_paused = true)]
async fn a_refill_holds_off_only_while_the_pool_can_spare_the_time() {
    for (size, takes, wanted) in [(4, 1, SECOND / 8), (4, 2, SECOND / 100), (1, 1, Duration::ZERO)]
    {
        let (began, mut starts) = tokio::sync::mpsc::unbounded_channel();
        let pool = start(size, 2, move |lane, promotion| {
            began.send(Instant::now()).unwrap();
            in_a_second(lane, promotion)
        });
        sleep(SECOND * 5).await;
        while starts.try_recv().is_ok() {}
        let first_taken = Instant::now();
        for _ in 0..takes {
            pool.take(0).unwrap();
            sleep(SECOND / 100).await;
        }
        assert_eq!(starts.recv().await.unwrap() - first_taken, wanted, "{takes} of {size}");
    }
}

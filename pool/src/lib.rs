//! A warm pool of anything that is slow to make.
//!
//! The pool has one lane per shard, and its size is spread over them. Each lane is filled by one
//! task, [`Pool::fill`], one item at a time. Any thread may take from any lane, without a lock.

#![forbid(unsafe_code)]

mod demand;

use std::time::Duration;

use crossbeam_queue::SegQueue;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, oneshot};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

pub use self::demand::Bounds;
use self::demand::Demand;

const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
const MAX_BACK_OFF: Duration = Duration::from_secs(30);

/// Starting a refill slows the first use of the item that was just taken. So a lane that was full
/// delays its refill by an eighth of the last refill's duration, unless the pool is empty.
const HOLD_OFF_DIVISOR: u32 = 8;
const MAX_HOLD_OFF: Duration = Duration::from_millis(250);

/// How an attempt to make an item ended.
pub enum Refill<T> {
    Made(T),
    /// The resources are in use by real requests. This is no failure, so the pool soon retries.
    NoRoom,
    Failed(String),
}

/// Signals to a refill that a caller has started waiting for its item.
#[derive(Clone, Default)]
pub struct PromotionSignal(CancellationToken);

impl PromotionSignal {
    /// A signal that is already raised, for work that a caller waits for from the start.
    pub fn raised() -> Self {
        let promotion = Self::default();
        promotion.0.cancel();
        promotion
    }

    pub fn is_raised(&self) -> bool {
        self.0.is_cancelled()
    }

    pub async fn wait(&self) {
        self.0.cancelled().await;
    }
}

pub struct Pool<T> {
    lanes: Box<[Lane<T>]>,
    demand: Demand,
    refills_on_resize: bool,
    error: Mutex<Option<String>>,
    closed: CancellationToken,
}

struct Lane<T> {
    ready: SegQueue<T>,
    in_progress: Mutex<Option<PendingRefill<T>>>,
    taken: Notify,
    resized: Notify,
}

struct PendingRefill<T> {
    promotion: PromotionSignal,
    waiter: Option<oneshot::Sender<T>>,
}

impl<T> Pool<T> {
    pub fn new(lanes: usize, size: usize) -> Self {
        let lane = |_| Lane {
            ready: SegQueue::new(),
            in_progress: Mutex::new(None),
            taken: Notify::new(),
            resized: Notify::new(),
        };
        let demand = Demand::default();
        demand.set_bounds(size.into());
        Self {
            lanes: (0..lanes.max(1)).map(lane).collect(),
            demand,
            refills_on_resize: false,
            error: Mutex::new(None),
            closed: CancellationToken::new(),
        }
    }

    /// If set, an item that is taken is not replaced until [`Self::resize`] is next called. A
    /// benchmark can then count a request's work without a refill's.
    pub fn refilling_on_resize(self, refills_on_resize: bool) -> Self {
        Self { refills_on_resize, ..self }
    }

    /// Takes the oldest item of lane `home`, or else one from the nearest lane that has any.
    pub fn take(&self, home: usize) -> Option<T> {
        self.lanes_from(home).find_map(|lane| {
            let item = lane.ready.pop()?;
            lane.taken.notify_one();
            self.demand.note_take(self.ready());
            Some(item)
        })
    }

    /// Grows the pool, within its bounds, for a caller that found it empty.
    pub fn note_miss(&self) {
        if self.demand.note_miss() {
            self.lanes.iter().for_each(|lane| lane.taken.notify_one());
        }
    }

    /// Shrinks the pool, within its bounds, if some items were not needed since the last call.
    pub fn give_up_unused(&self) {
        if self.demand.end_period() {
            self.lanes.iter().for_each(|lane| lane.taken.notify_one());
        }
    }

    /// Waits for an item that is being made and that nobody else waits for, if there is one.
    pub async fn take_in_progress(&self, home: usize) -> Option<T> {
        let receiver = self.lanes_from(home).find_map(|lane| {
            let mut in_progress = lane.in_progress.lock();
            let pending = in_progress.as_mut()?;
            if pending.waiter.as_ref().is_some_and(|waiter| !waiter.is_closed()) {
                return None;
            }
            let (sender, receiver) = oneshot::channel();
            pending.waiter = Some(sender);
            pending.promotion.0.cancel();
            Some(receiver)
        });
        receiver?.await.ok()
    }

    /// Drops the ready items for which `keep` returns false, and refills their places.
    pub fn retain(&self, keep: impl Fn(&T) -> bool) {
        for lane in &self.lanes {
            for item in (0..lane.ready.len()).map_while(|_| lane.ready.pop()) {
                if keep(&item) {
                    lane.ready.push(item);
                }
            }
            lane.taken.notify_one();
        }
    }

    /// Sets the pool's size, or its bounds. Also ends any back-off, so an operator who fixed the cause need not
    /// wait.
    pub fn resize(&self, bounds: impl Into<Bounds>) {
        self.demand.set_bounds(bounds.into());
        for lane in &self.lanes {
            lane.resized.notify_one();
            lane.taken.notify_one();
        }
    }

    /// Stops the filling tasks, which drop all items, ready or in progress.
    pub fn close(&self) {
        self.closed.cancel();
    }

    pub fn size(&self) -> usize {
        self.demand.size()
    }

    pub fn bounds(&self) -> Bounds {
        self.demand.bounds()
    }

    pub fn ready(&self) -> usize {
        self.lanes.iter().map(|lane| lane.ready.len()).sum()
    }

    /// Why the latest refill failed, until one succeeds.
    pub fn error(&self) -> Option<String> {
        self.error.lock().clone()
    }

    /// Keeps lane `index` at its share of the size until the pool closes. Each refill holds a
    /// permit of `permits`.
    pub async fn fill<F>(
        &self,
        index: usize,
        permits: &Semaphore,
        make: impl Fn(PromotionSignal) -> F,
    ) where
        F: Future<Output = Refill<T>>,
    {
        self.closed.run_until_cancelled(self.fill_forever(index, permits, make)).await;
        let lane = &self.lanes[index];
        lane.in_progress.lock().take();
        while lane.ready.pop().is_some() {}
    }

    async fn fill_forever<F>(
        &self,
        index: usize,
        permits: &Semaphore,
        make: impl Fn(PromotionSignal) -> F,
    ) where
        F: Future<Output = Refill<T>>,
    {
        let lane = &self.lanes[index];
        let (mut back_off, mut hold_off) = (FIRST_BACK_OFF, Duration::ZERO);
        loop {
            while lane.ready.len() > self.share(index) {
                lane.ready.pop();
            }
            if lane.ready.len() >= self.share(index) {
                if self.refills_on_resize {
                    lane.resized.notified().await;
                    continue;
                }
                lane.taken.notified().await;
                if lane.ready.len() < self.share(index) && self.ready() > 0 {
                    let _ = timeout(hold_off, lane.taken.notified()).await;
                }
                continue;
            }
            let permit = permits.acquire().await;
            let promotion = PromotionSignal::default();
            *lane.in_progress.lock() =
                Some(PendingRefill { promotion: promotion.clone(), waiter: None });
            let began = Instant::now();
            let refill = make(promotion).await;
            hold_off = MAX_HOLD_OFF.min(began.elapsed() / HOLD_OFF_DIVISOR);
            let waiter = lane.in_progress.lock().take().and_then(|pending| pending.waiter);
            drop(permit);
            let pause = match refill {
                Refill::Made(item) => {
                    match waiter {
                        // If the waiter has left, the item is dropped, since a promoted refill may
                        // have skipped steps.
                        Some(waiter) => drop(waiter.send(item)),
                        None => lane.ready.push(item),
                    }
                    (*self.error.lock(), back_off) = (None, FIRST_BACK_OFF);
                    continue;
                }
                Refill::NoRoom => FIRST_BACK_OFF,
                Refill::Failed(error) => {
                    *self.error.lock() = Some(error);
                    let pause = back_off;
                    back_off = MAX_BACK_OFF.min(back_off * 2);
                    pause
                }
            };
            drop(waiter);
            let _ = timeout(pause, lane.resized.notified()).await;
        }
    }

    fn share(&self, index: usize) -> usize {
        (self.size() + self.lanes.len() - 1 - index) / self.lanes.len()
    }

    fn lanes_from(&self, home: usize) -> impl Iterator<Item = &Lane<T>> {
        let (before, after) = self.lanes.split_at(home % self.lanes.len());
        after.iter().chain(before)
    }
}

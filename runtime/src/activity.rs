//! Tracks how long a sandbox has been idle.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The number of guards, and when one was last dropped.
pub struct Activity(Mutex<(usize, Instant)>);

/// Held by a request, a connection or a foreground command. Meanwhile the sandbox is not idle.
pub struct ActivityGuard(Arc<Activity>);

impl Activity {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new((0, Instant::now()))))
    }

    pub fn enter(self: &Arc<Self>) -> ActivityGuard {
        self.0.lock().0 += 1;
        ActivityGuard(self.clone())
    }

    pub fn idle_for(&self) -> Duration {
        let (guards, last) = *self.0.lock();
        if guards > 0 { Duration::ZERO } else { last.elapsed() }
    }
}

impl Clone for ActivityGuard {
    fn clone(&self) -> Self {
        self.0.enter()
    }
}

impl Drop for ActivityGuard {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        *state = (state.0 - 1, Instant::now());
    }
}

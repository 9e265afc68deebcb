//! Whether anybody uses a sandbox, and since when nobody has.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// How many are present, and when one last left.
pub struct Activity(Mutex<(usize, Instant)>);

/// A request, a connection or a foreground command. While it lasts the sandbox is not idle.
pub struct Presence(Arc<Activity>);

impl Activity {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new((0, Instant::now()))))
    }

    pub fn enter(self: &Arc<Self>) -> Presence {
        self.0.lock().0 += 1;
        Presence(self.clone())
    }

    pub fn idle_for(&self) -> Duration {
        let (present, last) = *self.0.lock();
        if present > 0 { Duration::ZERO } else { last.elapsed() }
    }
}

impl Clone for Presence {
    fn clone(&self) -> Self {
        self.0.enter()
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        *state = (state.0 - 1, Instant::now());
    }
}

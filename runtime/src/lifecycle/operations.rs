//! Runs each operation in a task of its own, so that it finishes even if its client disconnects.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kindling_model::SandboxId;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::error::{Error, Result};
use crate::metrics::Metrics;

/// How long a stop waits for the operations under way. The next daemon recovers any that it cuts off.
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Operations {
    tasks: TaskTracker,
    /// Once it is cancelled, no operation begins.
    pub stopping: CancellationToken,
    metrics: Arc<Metrics>,
}

impl Operations {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self { tasks: TaskTracker::new(), stopping: CancellationToken::new(), metrics }
    }

    /// Starts the operation at once. `name` is its label in the metrics.
    pub fn run<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        name: &'static str,
        sandbox: SandboxId,
        operation: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let (metrics, stopping) = (self.metrics.clone(), self.stopping.clone());
        self.spawn(async move {
            tracing::debug!(%sandbox, "{name} began");
            let began = Instant::now();
            let outcome =
                if stopping.is_cancelled() { Err(Error::stopping()) } else { operation.await };
            let code = outcome.as_ref().map_or_else(|error| error.code().as_str(), |_| "ok");
            metrics.note_operation(name, code, began.elapsed());
            outcome
        })
    }

    /// For work that must be finished even while the daemon stops.
    pub fn spawn<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let task = self.tasks.spawn(work);
        async { task.await? }
    }

    pub async fn finish(&self) {
        self.stopping.cancel();
        self.tasks.close();
        let _ = timeout(STOP_TIMEOUT, self.tasks.wait()).await;
    }
}

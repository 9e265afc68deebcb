//! The HTTP API. It turns requests into calls on the runtime, and holds no lifecycle logic.
//!
//! Every shard accepts and serves its own connections.

#![forbid(unsafe_code)]

mod auth;
mod buffered;
mod error;
mod extract;
mod idempotency;
mod query;
mod routes;
mod server;
mod sse;
mod tls;
mod utf8;

use std::sync::Arc;

use kindling_runtime::Runtime;
pub use server::{Listeners, Server};
pub use tls::Tls;
use tokio::sync::Semaphore;

/// What every route can reach.
struct App {
    runtime: Arc<Runtime>,
    admin_key: String,
    replies: idempotency::Replies,
    /// Bytes of output that all buffered replies together may hold.
    output_budget: Arc<Semaphore>,
}

type State = axum::extract::State<Arc<App>>;

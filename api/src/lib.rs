//! The HTTP API. It turns requests into calls on the runtime, and holds no lifecycle logic.
//!
//! Every shard accepts and serves its own connections. In a fleet, a control relays each request to
//! a node, which runs the same routes.

#![deny(unsafe_code)]

mod admin_key;
mod auth;
mod body;
mod buffered;
mod dispatch;
mod e2b;
mod error;
mod extract;
mod fleet;
mod mcp;
mod ports;
mod query;
mod routes;
mod server;
mod sse;
mod streams;
mod tls;

use std::sync::Arc;

pub use admin_key::AdminKey;
pub use fleet::Traces;
use kindling_builder::Builder;
use kindling_runtime::{Caller, Runtime};
pub use server::{Listeners, Server};
pub use tls::Tls;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

/// The state that all routes share.
struct App {
    runtime: Arc<Runtime>,
    builder: Arc<Builder>,
    admin_key: AdminKey,
    body_budget: body::BodyBudget,
    /// Bytes of output that all buffered replies together may hold.
    output_budget: Arc<Semaphore>,
    previews: ports::Previews,
    e2b: e2b::Surface,
    connections: TaskTracker,
}

impl App {
    /// Cancels and forgets a tenant's builds on this host.
    async fn delete_builds_of(&self, owner: &Caller) -> kindling_runtime::Result<()> {
        self.e2b.forget_tenant(owner);
        self.builder.delete_tenant(owner).await
    }
}

type State = axum::extract::State<Arc<App>>;

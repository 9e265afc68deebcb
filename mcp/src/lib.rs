//! Kindling's tools for the Model Context Protocol. They use only the public API, through a client that
//! has the caller's key, and keep nothing between calls.

#![forbid(unsafe_code)]

mod clip;
mod commands;
mod files;
mod sandboxes;
mod tools;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use kindling_client::Client;
use rmcp::ServiceExt;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};

use self::tools::Tools;

/// Answers one request of the streamable HTTP transport.
pub async fn answer(client: Client, request: Request) -> Response {
    // Each request needs a key, which no web page gets by rebinding a name to this host.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .disable_allowed_hosts();
    let service = StreamableHttpService::new(
        move || Ok(Tools(client.clone())),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    service.handle(request).await.map(Body::new)
}

/// Returns when standard input ends.
pub async fn serve_stdio(client: Client) -> anyhow::Result<()> {
    Tools(client).serve(rmcp::transport::stdio()).await?.waiting().await?;
    Ok(())
}

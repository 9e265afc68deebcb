//! A bare hyper server on a pinned thread: the least that `/healthz` could cost.

use std::convert::Infallible;
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::Full;
use hyper::Response;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use kindling_client::Client;
use kindling_runtime::Shards;
use tokio::net::TcpListener;

use super::process::ChildProcess;

/// The argument with which the program must call [`serve`] on its standard input.
pub const SUBCOMMAND: &str = "bare-server";

/// Starts the server as a separate process, like the daemon. Inside the client's process it would
/// benefit from the client's warm caches.
pub(super) fn start(program: &Path) -> Result<(Client, ChildProcess)> {
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    let client = Client::new(&format!("http://{}", listener.local_addr()?), "none")?;
    let server = ChildProcess::spawn(program, |command| {
        command.arg(SUBCOMMAND).stdin(OwnedFd::from(listener));
    })?;
    Ok((client, server))
}

pub async fn serve(listener: OwnedFd) -> Result<()> {
    let (shards, listener) =
        (Shards::start(Some(NonZeroUsize::MIN))?, std::net::TcpListener::from(listener));
    listener.set_nonblocking(true)?;
    Ok(shards.handles()[0].spawn(accept(listener)).await??)
}

async fn accept(listener: std::net::TcpListener) -> std::io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let reply = async |_| Ok::<_, Infallible>(Response::new(Full::new(Bytes::from_static(b"{}"))));
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        tokio::spawn(
            http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(reply)),
        );
    }
}

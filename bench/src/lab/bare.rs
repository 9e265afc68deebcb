//! A bare hyper server on a pinned thread: the least that `/healthz` could cost.

use std::convert::Infallible;
use std::num::NonZeroUsize;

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

/// The server runs until the shards are dropped.
pub fn start() -> Result<(Client, Shards)> {
    let shards = Shards::start(Some(NonZeroUsize::MIN))?;
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    listener.set_nonblocking(true)?;
    let client = Client::new(&format!("http://{}", listener.local_addr()?), "none")?;
    shards.handles()[0].spawn(serve(listener));
    Ok((client, shards))
}

async fn serve(listener: std::net::TcpListener) -> std::io::Result<()> {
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

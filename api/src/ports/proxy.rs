//! Proxies one HTTP request, or the connection that it upgrades to, into a sandbox.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, Version, header};
use axum::response::Response;
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use kindling_gateway::remove_hop_headers;
use kindling_model::SandboxId;
use kindling_runtime::{Caller, Error};
use kindling_wire::MAX_CHUNK_BYTES;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::App;
use crate::error::Result;

const BUFFER_BYTES: usize = 64 * 1024;

/// How long a client may take to close a connection that the sandbox has closed.
const LINGER: Duration = Duration::from_secs(5);

/// How long a sandbox may keep using a connection that the client has closed.
const HALF_OPEN: Duration = Duration::from_secs(600);

pub async fn connect(app: &App, caller: &Caller, id: SandboxId, port: u16) -> Result<Tunnel> {
    let mut tool = app.runtime.guests.connect(caller, id, port).await?;
    let ((ours, theirs), control) = (tokio::io::duplex(BUFFER_BYTES), tool.control());
    let (alive, dropped) = oneshot::channel::<()>();
    tokio::spawn(async move {
        let (mut from_client, mut to_client) = tokio::io::split(ours);
        let up = async {
            let mut buffer = Vec::with_capacity(MAX_CHUNK_BYTES);
            while let Ok(len) = from_client.read_buf(&mut buffer).await
                && control.write(&buffer, len == 0).await.is_ok()
                && len > 0
            {
                buffer.clear();
            }
            std::future::pending().await
        };
        let down = async {
            while let Ok(Some(bytes)) = tool.bytes().await
                && to_client.write_all(&bytes).await.is_ok()
            {}
        };
        let abandoned = async {
            let _ = dropped.await;
            // The client's last bytes may still be in transit.
            tokio::time::sleep(LINGER).await;
        };
        tokio::select! { () = up => {}, () = down => {}, () = abandoned => {} }
    });
    Ok(Tunnel { stream: theirs, _alive: alive })
}

/// A connection to the sandbox. It ends soon after it is dropped.
pub struct Tunnel<S = DuplexStream> {
    stream: S,
    _alive: oneshot::Sender<()>,
}

/// An upgraded connection is closed after `lifetime`.
pub async fn forward(
    app: &App,
    guest: Tunnel,
    mut request: Request,
    lifetime: Option<Duration>,
) -> Result<Response> {
    let failed = |error| Error::Guest(format!("the sandbox's server gave no HTTP reply: {error}"));
    let Tunnel { stream, _alive } = guest;
    let mut builder = http1::Builder::new();
    let handshake =
        builder.title_case_headers(true).max_buf_size(BUFFER_BYTES).handshake(TokioIo::new(stream));
    let (mut sender, driver) = handshake.await.map_err(failed)?;
    let (keep, kept) = oneshot::channel();
    tokio::spawn(async move {
        let _ = driver.with_upgrades().await;
        let _ = keep.send(_alive);
    });

    let client =
        request.extensions_mut().remove::<OnUpgrade>().filter(|_| is_websocket(request.headers()));
    remove_hop_headers(request.headers_mut(), client.is_some());
    // This server handles `100 Continue` itself.
    request.headers_mut().remove(header::EXPECT);
    *request.version_mut() = Version::HTTP_11;
    let mut response = sender.send_request(request).await.map_err(failed)?;
    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if switches {
        let client = client.ok_or_else(|| {
            Error::Guest("the sandbox's server switched protocols unasked".into())
        })?;
        let server = hyper::upgrade::on(&mut response);
        let guest = async {
            let (stream, alive) = (TokioIo::new(server.await.ok()?), kept.await.ok()?);
            Some(Tunnel { stream, _alive: alive })
        };
        join(app, client, guest, lifetime);
    }
    remove_hop_headers(response.headers_mut(), switches);
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Body::new))
}

/// Copies bytes in both directions. The tunnel counts towards the server's connection limit.
pub fn join(
    app: &App,
    client: OnUpgrade,
    guest: impl Future<Output = Option<Tunnel<impl AsyncRead + AsyncWrite + Unpin + Send>>>
    + Send
    + 'static,
    lifetime: Option<Duration>,
) {
    let carry = async move {
        let mut guest = guest.await?;
        splice(client, &mut guest.stream).await
    };
    app.connections.spawn(timeout(lifetime.unwrap_or(Duration::MAX), carry));
}

/// Copies bytes in both directions, until both sides have closed or one has waited for the other.
pub async fn splice(
    client: OnUpgrade,
    server: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> Option<()> {
    let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client.await.ok()?));
    let (mut from_server, mut to_server) = tokio::io::split(server);
    let mut up = std::pin::pin!(relay(&mut from_client, &mut to_server));
    let mut down = std::pin::pin!(relay(&mut from_server, &mut to_client));
    tokio::select! {
        result = &mut up => {
            result.ok()?;
            timeout(HALF_OPEN, down).await.ok()?.ok()
        }
        _ = &mut down => timeout(LINGER, up).await.ok()?.ok(),
    }
}

async fn relay(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
) -> std::io::Result<()> {
    tokio::io::copy(from, to).await?;
    to.shutdown().await
}

fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

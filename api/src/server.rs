//! Listening: one `SO_REUSEPORT` socket and one accept loop for each shard.

use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::response::IntoResponse;
use futures_util::future::Either;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use kindling_builder::Builder;
use kindling_gateway::DrainOnDrop;
use kindling_runtime::{Error, Runtime, Shards};
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::body::BodyBudget;
use crate::error::ApiError;
use crate::ports::{self, Previews};
use crate::{App, Tls, e2b, routes};

const BACKLOG: i32 = 4096;

/// How long a connection may be idle, or take to send a request's headers.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);

/// How long a client may read nothing while a reply waits for it.
const STALL_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// The most that hyper buffers for a connection, in each direction.
const BUFFER_BYTES: usize = 64 * 1024;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Listeners {
    sockets: Vec<Socket>,
    address: SocketAddr,
}

impl Listeners {
    /// Fails if anything listens there already, even with `SO_REUSEPORT`.
    pub fn bind(address: &str, shards: &Shards) -> io::Result<Self> {
        let mut address = address.to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound)?;
        let mut sockets = Vec::new();
        for _ in shards.handles() {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            // The first socket binds without `SO_REUSEPORT`, which proves that the port is free,
            // and sets the option afterwards.
            socket.set_reuse_port(!sockets.is_empty())?;
            socket.bind(&address.into())?;
            socket.set_reuse_port(true)?;
            socket.set_tcp_nodelay(true)?;
            socket.set_tcp_user_timeout(Some(STALL_TIMEOUT))?;
            socket.set_nonblocking(true)?;
            socket.listen(BACKLOG)?;
            address = socket.local_addr()?.as_socket().unwrap_or(address);
            sockets.push(socket);
        }
        Ok(Self { sockets, address })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

#[derive(Clone)]
pub struct Server {
    app: Arc<App>,
    router: Router,
    e2b: Arc<e2b::Routers>,
    tls: Option<TlsAcceptor>,
    max_connections: usize,
    stopping: CancellationToken,
}

impl Server {
    pub fn start(
        listeners: Listeners,
        shards: &Shards,
        runtime: Arc<Runtime>,
        builder: Arc<Builder>,
        admin_key: String,
        tls: Option<Tls>,
    ) -> anyhow::Result<Self> {
        let limits = runtime.config().limits.clone();
        let output_budget = Arc::new(Semaphore::new((limits.buffered_output_mib as usize) << 20));
        let (scheme, port) =
            (if tls.is_some() { "https" } else { "http" }, listeners.address.port());
        let own = || format!("{scheme}://localhost:{port}");
        let base = runtime.config().preview_url.clone().unwrap_or_else(own);
        let key = kindling_keys::signing_key(&runtime.host.store.state().preview_key())?;
        let previews = Previews::new(&base, &key)?;
        let e2b = e2b::Surface::new(&key, previews.domain().into(), tls.is_some());
        let (body_budget, connections) = (BodyBudget::new(&limits), TaskTracker::new());
        let app = Arc::new(App {
            runtime,
            builder,
            admin_key,
            body_budget,
            output_budget,
            previews,
            e2b,
            connections,
        });
        let server = Self {
            router: routes::router(app.clone()),
            e2b: e2b::Routers::new(&app).into(),
            app,
            tls: tls.map(|tls| tls.acceptor),
            max_connections: limits.connections,
            stopping: CancellationToken::new(),
        };
        for (socket, shard) in listeners.sockets.into_iter().zip(shards.handles()) {
            let _on_the_shard = shard.enter();
            shard.spawn(server.clone().accept(TcpListener::from_std(socket.into())?));
        }
        Ok(server)
    }

    /// Stops accepting requests. Those in progress get a short grace period after `ending`
    /// completes.
    pub async fn stop(&self, ending: impl Future<Output = ()>) {
        self.stopping.cancel();
        self.app.connections.close();
        ending.await;
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, self.app.connections.wait()).await;
    }

    async fn accept(self, listener: TcpListener) {
        while let Some(accepted) = self.stopping.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, _)) if self.app.connections.len() >= self.max_connections => {
                    let _ = self.refuse_connection(stream);
                }
                Ok((stream, _)) => drop(self.app.connections.spawn(self.clone().serve(stream))),
                // Most likely out of file descriptors. Retrying at once would spin.
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }

    async fn serve(self, stream: TcpStream) {
        let Some(tls) = &self.tls else { return self.serve_http(stream).await };
        let handshake = async {
            let mut first = [0];
            stream.peek(&mut first).await?;
            if first[0].is_ascii_uppercase() {
                let error = Error::Invalid("this port serves TLS; use https".into());
                return refuse_plain(stream, error).await.map(|()| None);
            }
            tls.accept(stream).await.map(Some)
        };
        if let Ok(Ok(Some(stream))) = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await {
            self.serve_http(stream).await;
        }
    }

    async fn serve_http(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let service = service_fn(|request| {
            let request = DrainOnDrop::wrap(request);
            match ports::preview_target(request.headers()) {
                None => {
                    let router = self.e2b.pick(request.uri(), request.headers());
                    let router = router.unwrap_or(&self.router).clone();
                    Either::Left(TowerToHyperService::new(router).call(request))
                }
                Some(preview) => {
                    let (app, request) = (self.app.clone(), request.map(Body::new));
                    Either::Right(Box::pin(async move {
                        Ok(app.preview(preview, request).await.into_response())
                    }))
                }
            }
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades();
        let mut connection = std::pin::pin!(connection);
        if self.stopping.run_until_cancelled(&mut connection).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }

    /// Replies without reading the request, so that a refusal is cheap. A TLS connection is just
    /// closed.
    fn refuse_connection(&self, stream: TcpStream) -> io::Result<()> {
        if self.tls.is_some() {
            return Ok(());
        }
        let most = self.max_connections;
        let error =
            Error::Busy(format!("{most} connections are open, which is limits.connections"));
        let reply = last_reply("503 Service Unavailable\r\nretry-after: 1", error)?;
        stream.into_std()?.write_all(reply.as_bytes())
    }
}

/// Reads to the end, since closing with unread data sends a reset, which can discard the reply.
async fn refuse_plain(mut stream: TcpStream, error: Error) -> io::Result<()> {
    stream.write_all(last_reply("400 Bad Request", error)?.as_bytes()).await?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
}

fn last_reply(start: &str, error: Error) -> io::Result<String> {
    let body = serde_json::to_string(&ApiError::from(error).body())?;
    Ok(format!(
        "HTTP/1.1 {start}\r\ncontent-type: application/json\r\nconnection: close\r\n\
         content-length: {}\r\n\r\n{body}",
        body.len()
    ))
}

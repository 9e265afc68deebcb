//! Listening: one `SO_REUSEPORT` socket and one accept loop for each shard.

use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::body::Body;
use axum::response::IntoResponse;
use axum::response::Response;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use kindling_builder::Builder;
use kindling_control::Control;
use kindling_gateway::DrainOnDrop;
use kindling_peer::Credential;
use kindling_runtime::{Error, Limits, Runtime, Shards};
use socket2::{Domain, Socket, Type};
use tokio::io::DuplexStream;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::admin_key::AdminKey;
use crate::body::BodyBudget;
use crate::dispatch::Routes;
use crate::error::ApiError;
use crate::fleet::{Gate, Relay};
use crate::mcp::Mcp;
use crate::ports::Previews;
use crate::{App, Tls, e2b};

const BACKLOG: i32 = 4096;
const PROBE: &[u8; 13] = b"GET /healthz ";

/// How long a connection may be idle, or take to send a request's headers.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);

/// How long a client may read nothing while a reply waits for it.
const STALL_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// The most that hyper buffers for a connection, in each direction.
const BUFFER_BYTES: usize = 64 * 1024;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// A control cannot end the requests that it relays, so it gives them longer.
const CONTROL_DRAIN_TIMEOUT: Duration = Duration::from_secs(15);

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
    role: Role,
    mcp: Arc<Mcp>,
    tls: Option<TlsAcceptor>,
    connections: TaskTracker,
    max_connections: usize,
    stopping: CancellationToken,
}

#[derive(Clone)]
enum Role {
    Host(Arc<Routes>),
    Node(Arc<Gate>),
    Control(Arc<Relay>),
}

type Daemon = (Arc<Runtime>, Arc<Builder>);

fn new_app(
    (runtime, builder): Daemon,
    admin_key: AdminKey,
    port: u16,
    has_tls: bool,
) -> anyhow::Result<Arc<App>> {
    let limits = &runtime.config().limits;
    let output_budget = Arc::new(Semaphore::new((limits.buffered_output_mib as usize) << 20));
    let own = || format!("{}://localhost:{port}", if has_tls { "https" } else { "http" });
    let base = runtime.config().preview_url.clone().unwrap_or_else(own);
    let key = kindling_keys::signing_key(&runtime.host.store.state().preview_key())?;
    let previews = Previews::new(&base, &key)?;
    let e2b = e2b::Surface::new(&key, previews.domain().into(), has_tls);
    let (body_budget, connections) = (BodyBudget::new(limits), TaskTracker::new());
    Ok(Arc::new(App {
        runtime,
        builder,
        admin_key,
        body_budget,
        output_budget,
        previews,
        e2b,
        connections,
    }))
}

impl Server {
    pub fn for_host(
        listeners: Listeners,
        shards: &Shards,
        daemon: Daemon,
        admin_key: AdminKey,
        tls: Option<Tls>,
    ) -> anyhow::Result<Self> {
        let app = new_app(daemon, admin_key, listeners.address.port(), tls.is_some())?;
        let (role, limits) =
            (Role::Host(Routes::new(app.clone()).into()), &app.runtime.config().limits);
        Self::start(
            listeners,
            shards,
            role,
            tls.map(|it| it.acceptor),
            (app.connections.clone(), limits),
        )
    }

    /// It serves only the members of its fleet.
    pub fn for_node(
        listeners: Listeners,
        shards: &Shards,
        daemon: Daemon,
        admin_key: AdminKey,
        credential: &Credential,
    ) -> anyhow::Result<Self> {
        let app = new_app(daemon, admin_key, listeners.address.port(), false)?;
        let node = app.runtime.node.clone().context("the host is in no fleet")?;
        let connections = (app.connections.clone(), &app.runtime.config().limits);
        let role =
            Role::Node(Gate { routes: Routes::new(app.clone()), app: app.clone(), node }.into());
        Self::start(listeners, shards, role, Some(credential.server().into()), connections)
    }

    pub fn for_control(
        listeners: Listeners,
        shards: &Shards,
        control: Arc<Control>,
        admin_key: AdminKey,
        limits: &Limits,
        tls: Option<Tls>,
    ) -> anyhow::Result<Self> {
        let relay = Arc::new(Relay::new(control, admin_key, limits, tls.is_some()));
        let connections = (relay.connections.clone(), limits);
        Self::start(listeners, shards, Role::Control(relay), tls.map(|it| it.acceptor), connections)
    }

    fn start(
        listeners: Listeners,
        shards: &Shards,
        role: Role,
        tls: Option<TlsAcceptor>,
        (connections, limits): (TaskTracker, &Limits),
    ) -> anyhow::Result<Self> {
        let (mcp, max_connections) = (Mcp::new(limits).into(), limits.connections);
        let server = Self {
            role,
            mcp,
            tls,
            connections,
            max_connections,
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
        self.connections.close();
        ending.await;
        let is_control = matches!(self.role, Role::Control(_));
        let grace = if is_control { CONTROL_DRAIN_TIMEOUT } else { DRAIN_TIMEOUT };
        let _ = tokio::time::timeout(grace, self.connections.wait()).await;
    }

    async fn accept(self, listener: TcpListener) {
        while let Some(accepted) = self.stopping.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, _)) if self.connections.len() >= self.max_connections => {
                    let _ = self.refuse_connection(stream);
                }
                Ok((stream, _)) => drop(self.connections.spawn(self.clone().serve(stream))),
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
                return self.answer_plain(stream).await.map(|()| None);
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
            let boxed: BoxFuture<Response> = match self.role.clone() {
                Role::Host(_) | Role::Control(_)
                    if Mcp::takes(request.uri(), request.headers()) =>
                {
                    self.answer_mcp(request.map(Body::new))
                }
                Role::Host(routes) => return Either::Left(routes.call(request)),
                Role::Node(gate) => {
                    Box::pin(async move { gate.handle(request.map(Body::new)).await })
                }
                Role::Control(relay) => {
                    Box::pin(async move { relay.handle(request.map(Body::new)).await })
                }
            };
            Either::Right(boxed.map(Ok))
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

    fn answer_mcp(&self, request: axum::extract::Request) -> BoxFuture<'static, Response> {
        let (mcp, this) = (self.mcp.clone(), self.clone());
        Box::pin(async move {
            mcp.answer(request, Box::new(move || this.connect_in_process())).await.into_response()
        })
    }

    fn connect_in_process(&self) -> DuplexStream {
        let (client, server) = tokio::io::duplex(BUFFER_BYTES);
        self.connections.spawn(self.clone().serve_http(server));
        client
    }

    /// Answers a request in the clear on a port that serves TLS. A probe has no certificate, so a node
    /// tells it that it is alive.
    async fn answer_plain(&self, mut stream: TcpStream) -> io::Result<()> {
        let mut start = [0; PROBE.len()];
        stream.peek(&mut start).await?;
        let reply = match self.role {
            Role::Node(_) if start == *PROBE => {
                "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 0\r\n\r\n".into()
            }
            Role::Node(_) => last_reply(
                "400 Bad Request",
                Error::Invalid("this is a node; use a control".into()),
            )?,
            _ => last_reply(
                "400 Bad Request",
                Error::Invalid("this port serves TLS; use https".into()),
            )?,
        };
        stream.write_all(reply.as_bytes()).await?;
        // Closing with unread data sends a reset, which can discard the reply.
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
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

fn last_reply(start: &str, error: Error) -> io::Result<String> {
    let body = serde_json::to_string(&ApiError::from(error).body())?;
    Ok(format!(
        "HTTP/1.1 {start}\r\ncontent-type: application/json\r\nconnection: close\r\n\
         content-length: {}\r\n\r\n{body}",
        body.len()
    ))
}

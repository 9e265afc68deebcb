//! The pool of upstream connections for one guest connection. It is never shared between guests.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::header::{HOST, HeaderValue, MAX_FORWARDS, PROXY_AUTHORIZATION};
use hyper::http::uri::{Authority, PathAndQuery, Scheme};
use hyper::rt::Executor;
use hyper::{Request, Response, Uri, Version};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::{BUFFER_BYTES, DrainOnDrop, PROTOCOLS, Tasks, headers};
use crate::flow::Flow;
use crate::policy::{Destination, Traffic};
use crate::refusal::Refusal;
use crate::socket::Stream;

const MAX_IDLE: usize = 8;

/// HTTP/2 flow-control windows for a server, per stream and per connection. They bound what is
/// buffered for a guest that does not read.
const WINDOWS: (u32, u32) = (1 << 20, 2 << 20);

pub struct Upstream {
    flow: Arc<Flow>,
    tasks: Tasks,
    is_tls: bool,
    http1: Mutex<Vec<Http1>>,
    /// Locked while dialling, so that a burst of requests opens only one connection.
    http2: tokio::sync::Mutex<Option<http2::SendRequest<DrainOnDrop>>>,
    lacks_http2: AtomicBool,
}

/// A connection that is ready for a request.
pub struct Connection {
    sender: Sender,
    pub is_reused: bool,
}

impl Connection {
    pub fn is_to_proxy(&self) -> bool {
        matches!(self.sender, Sender::Http1(Http1 { is_to_proxy: true, .. }))
    }
}

struct Http1 {
    sender: http1::SendRequest<DrainOnDrop>,
    /// The connection is to `gateway.proxy`, which forwards each request.
    is_to_proxy: bool,
}

enum Sender {
    Http1(Http1),
    Http2(http2::SendRequest<DrainOnDrop>),
}

impl Upstream {
    pub fn new(flow: Arc<Flow>, tasks: Tasks, is_tls: bool) -> Self {
        let (http1, http2, lacks_http2) = Default::default();
        Self { flow, tasks, is_tls, http1, http2, lacks_http2 }
    }

    /// Reuses or dials a connection, in the guest's HTTP version if the server supports it.
    pub async fn connection(
        &self,
        to: &Destination,
        version: Version,
    ) -> Result<Connection, Refusal> {
        let reused = |sender| Ok(Connection { sender, is_reused: true });
        if version == Version::HTTP_2 {
            let mut shared = self.http2.lock().await;
            if let Some(sender) = shared.as_ref().filter(|sender| !sender.is_closed()) {
                return reused(Sender::Http2(sender.clone()));
            }
            if !self.lacks_http2.load(Relaxed) {
                let connection = self.dial(to, true).await?;
                match &connection.sender {
                    Sender::Http2(sender) => *shared = Some(sender.clone()),
                    Sender::Http1(_) => self.lacks_http2.store(true, Relaxed),
                }
                return Ok(connection);
            }
        }
        let idle = {
            let mut all = self.http1.lock();
            all.retain(|connection| !connection.sender.is_closed());
            // An HTTP/1.1 guest sends one request at a time, so a pooled connection that is busy is
            // about to be free.
            let is_free =
                |connection: &Http1| version != Version::HTTP_2 || connection.sender.is_ready();
            all.iter().position(is_free).map(|at| all.swap_remove(at))
        };
        if let Some(mut connection) = idle
            && connection.sender.ready().await.is_ok()
        {
            return reused(Sender::Http1(connection));
        }
        self.dial(to, false).await
    }

    /// An error gives the request back if none of it was sent.
    pub async fn send(
        &self,
        connection: Connection,
        mut request: Request<DrainOnDrop>,
        authority: &Authority,
    ) -> Result<Response<Incoming>, TrySendError<Request<DrainOnDrop>>> {
        let mut target = hyper::http::uri::Parts::default();
        let path = request.uri().path_and_query().cloned();
        target.path_and_query = path.or(Some(PathAndQuery::from_static("/")));
        match connection.sender {
            Sender::Http2(mut sender) => {
                target.scheme = Some(if self.is_tls { Scheme::HTTPS } else { Scheme::HTTP });
                target.authority = Some(authority.clone());
                *request.uri_mut() = Uri::from_parts(target).unwrap_or_default();
                *request.version_mut() = Version::HTTP_2;
                request.headers_mut().remove(HOST);
                sender.try_send_request(request).await
            }
            Sender::Http1(Http1 { mut sender, is_to_proxy }) => {
                if let Some(proxy) = self.flow.guest.shared.proxy.as_ref().filter(|_| is_to_proxy) {
                    // Use the port that the policy checked, even if the guest's `Host` omits it.
                    // The proxy builds a new `Host` from this, so the default port is left out.
                    let judged = match self.flow.original.port() {
                        80 => authority.host().into(),
                        port => format!("{}:{port}", authority.host()),
                    };
                    (target.scheme, target.authority) = (Some(Scheme::HTTP), judged.parse().ok());
                    // With `Max-Forwards`, a guest could make the proxy echo the request, including
                    // the proxy login.
                    request.headers_mut().remove(MAX_FORWARDS);
                    let login = proxy.authorization.clone();
                    request.headers_mut().extend(login.map(|login| (PROXY_AUTHORIZATION, login)));
                }
                *request.uri_mut() = Uri::from_parts(target).unwrap_or_default();
                *request.version_mut() = Version::HTTP_11;
                let host =
                    HeaderValue::from_str(authority.as_str()).expect("an authority is ASCII");
                request.headers_mut().insert(HOST, host);
                headers::join_cookies(request.headers_mut());
                let response = sender.try_send_request(request).await?;
                let mut all = self.http1.lock();
                if all.len() < MAX_IDLE {
                    all.push(Http1 { sender, is_to_proxy });
                }
                Ok(response)
            }
        }
    }

    async fn dial(&self, to: &Destination, wants_http2: bool) -> Result<Connection, Refusal> {
        let sender = if self.is_tls {
            let protocols = PROTOCOLS[usize::from(!wants_http2)..].iter().map(|name| name.to_vec());
            let stream = self.flow.dial_tls(to, Traffic::Web, protocols.collect()).await?;
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(PROTOCOLS[0]);
            self.handshake(stream, is_http2, false).await
        } else if wants_http2 {
            self.handshake(self.flow.dial(to, Traffic::Web).await?, true, false).await
        } else {
            let (stream, is_to_proxy) = self.flow.dial_plain_http(to).await?;
            self.handshake(stream, false, is_to_proxy).await
        };
        let sender =
            sender.map_err(|error| Refusal::failed(format!("no HTTP with {to}: {error}")))?;
        Ok(Connection { sender, is_reused: false })
    }

    async fn handshake(
        &self,
        stream: impl Stream,
        is_http2: bool,
        is_to_proxy: bool,
    ) -> hyper::Result<Sender> {
        let stream = TokioIo::new(stream);
        if is_http2 {
            let mut builder = http2::Builder::new(self.tasks.clone());
            builder.initial_stream_window_size(WINDOWS.0).initial_connection_window_size(WINDOWS.1);
            builder.max_send_buf_size(BUFFER_BYTES).max_header_list_size(BUFFER_BYTES as u32);
            let (sender, driver) = builder.handshake(stream).await?;
            self.tasks.execute(driver);
            return Ok(Sender::Http2(sender));
        }
        let mut builder = http1::Builder::new();
        builder.preserve_header_case(true).title_case_headers(true).max_buf_size(BUFFER_BYTES);
        let (sender, driver) = builder.handshake(stream).await?;
        self.tasks.execute(driver.with_upgrades());
        Ok(Sender::Http1(Http1 { sender, is_to_proxy }))
    }
}

//! One request's path: check its host, dial, add secrets, record, send, and mask the reply.

use std::sync::{Arc, OnceLock};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http_body_util::BodyExt;
use hyper::body::{Bytes, Frame};
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::io::{InspectReader, InspectWriter};

use super::reply::{self, Body};
use super::upstream::{Connection, Upstream};
use super::{Channel, DrainOnDrop, Tasks, headers};
use crate::Secret;
use crate::audit::{Entry, OpenRecord};
use crate::byte_counts::Direction;
use crate::flow::Flow;
use crate::guest::Guest;
use crate::policy::{Destination, Host, Traffic};
use crate::refusal::Refusal;
use crate::secrets::{Needle, Redactor};
use crate::upstream_proxy::LOGIN_REFUSED;

pub(super) struct Proxy {
    pub has_answered: Notify,
    flow: Arc<Flow>,
    channel: Channel,
    /// The only host that this connection serves: the TLS server name, or the host of the first
    /// allowed request.
    host: OnceLock<Host>,
    upstream: Upstream,
    websocket: Mutex<Option<WebSocket>>,
}

struct WebSocket {
    guest: OnUpgrade,
    server: OnUpgrade,
    secrets: Secrets,
    record: Option<OpenRecord>,
}

#[derive(Default)]
struct Secrets {
    /// Every secret configured for this host, any of which the host might echo.
    known: Vec<Arc<Secret>>,
    used: Vec<Arc<Secret>>,
    /// The login for `gateway.proxy`, set if the proxy reads this request and so might quote it in
    /// an error.
    proxy_login: Vec<Needle>,
}

/// A request that has passed every check.
struct Approved {
    to: Destination,
    authority: Authority,
    connection: Connection,
    secrets: Secrets,
    record: Option<OpenRecord>,
}

impl Proxy {
    pub fn new(flow: Arc<Flow>, tasks: Tasks, channel: Channel) -> Self {
        let (host, is_tls) = match &channel {
            Channel::Tls(host) => (host.clone().into(), true),
            _ => (OnceLock::new(), false),
        };
        let upstream = Upstream::new(flow.clone(), tasks, is_tls);
        Self {
            has_answered: Notify::new(),
            flow,
            channel,
            host,
            upstream,
            websocket: Mutex::default(),
        }
    }

    /// An error closes the connection, or resets the stream.
    pub async fn answer(
        self: Arc<Self>,
        request: Request<DrainOnDrop>,
    ) -> hyper::Result<Response<Body>> {
        let guest = &self.flow.guest;
        let permit = guest.open_requests.clone().try_acquire_owned();
        let protocol = if matches!(self.channel, Channel::Plain) { "http" } else { "https" };
        let (mut head, body) = request.into_parts();
        let named = headers::host_of(&head, self.flow.original.port());
        let host = named.as_ref().ok().map(|(host, _)| host).or(self.host.get()).cloned();
        let host = host.unwrap_or(Host::Address((*self.flow.original.ip()).into()));
        let entry = Entry::to(protocol, &self.flow.to(host));
        let entry = entry.with_request(head.method.as_str(), head.uri.path());
        if let Channel::Refused(refusal) = &self.channel {
            self.has_answered.notify_one();
            return Ok(reply::refuse(refusal, guest.sandbox()));
        }
        let Ok(permit) = permit else {
            // Free the request before waiting, so that only its audit entry stays in memory.
            drop((head, body, named));
            let most = guest.shared.settings.connections;
            let reason =
                format!("the sandbox has {most} requests open, which is gateway.connections");
            guest.requests.take(1).await;
            return Ok(self.refuse(entry, &Refusal::limit(reason)).await);
        };
        guest.requests.take(1).await;

        let upgrade =
            head.extensions.remove::<OnUpgrade>().filter(|_| headers::asks_for_websocket(&head));
        let approved = match named {
            Ok(named) => self.approve(&mut head, named, upgrade.is_some(), entry.clone()).await,
            Err(refusal) => Err(refusal),
        };
        let response = match approved {
            Ok(approved) => {
                self.forward(Request::from_parts(head, body), approved, upgrade).await?
            }
            Err(refusal) => Err(refusal),
        };
        let response = match response {
            Ok(response) => response,
            Err(refusal) => self.refuse(entry, &refusal).await,
        };
        // Hold the permit until the reply's body has been read.
        Ok(response.map(|body| body.map_err(move |error| (error, &permit).0).boxed_unsync()))
    }

    /// Checks the request, and connects upstream. A secret is added, counted and recorded only
    /// after the server's certificate has been verified.
    async fn approve(
        &self,
        head: &mut Parts,
        (host, authority): (Host, Authority),
        is_websocket: bool,
        mut entry: Entry,
    ) -> Result<Approved, Refusal> {
        if head.method == Method::CONNECT {
            return Err(Refusal::forbidden("CONNECT is not passed on; connect to the host itself"));
        }
        let same = |own: &Host| match *own == host {
            true => Ok(()),
            false => {
                Err(Refusal::forbidden(format!("the Host is {host}, on a connection to {own}")))
            }
        };
        self.host.get().map_or(Ok(()), same)?;
        let to = self.flow.to(host.clone());
        self.flow.guest.policy().evaluate(&to, Traffic::Web)?;
        same(self.host.get_or_init(|| host.clone()))?;
        let rule = self.flow.admit(&to, Traffic::Web).await?;
        let connection = self.upstream.connection(&to, head.version).await?;

        let takes_trailers = headers::lists(&head.headers, header::TE, "trailers");
        headers::remove_hop_headers(&mut head.headers, is_websocket);
        if takes_trailers {
            head.headers.insert(header::TE, HeaderValue::from_static("trailers"));
        }
        // The gateway sends `100 Continue` itself.
        head.headers.remove(header::EXPECT);
        let (guest, mut secrets) = (&self.flow.guest, Secrets::default());
        if matches!(self.channel, Channel::Tls(_)) {
            secrets = add_secrets(head, &to, guest)?;
            entry.warning = guest.deleted_secret_warning();
        } else {
            entry.warning = guest.skipped_secret_warning(&to, "the request is not HTTPS");
        }
        if let Some(proxy) =
            self.flow.guest.shared.proxy.as_ref().filter(|_| connection.is_to_proxy())
        {
            secrets.proxy_login = proxy.encodings.clone();
        }
        if secrets.may_be_echoed() {
            // An echoed secret cannot be found in compressed data.
            head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            head.headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
        }
        entry.secrets = secrets.used.iter().map(|secret| secret.about.name.clone()).collect();
        let record = self.flow.guest.record_open(entry, &rule, Arc::default()).await;
        Ok(Approved { to, authority, connection, secrets, record })
    }

    async fn forward(
        &self,
        mut request: Request<DrainOnDrop>,
        Approved { to, authority, mut connection, secrets, mut record }: Approved,
        upgrade: Option<OnUpgrade>,
    ) -> hyper::Result<Result<Response<Body>, Refusal>> {
        let version = request.version();
        request.body_mut().counts = record.as_ref().map(|it| it.counts.clone());
        let mut response = loop {
            let is_reused = connection.is_reused;
            let mut error = match self.upstream.send(connection, request, &authority).await {
                Ok(response) => break response,
                Err(error) => error,
            };
            request = match (is_reused, error.take_message()) {
                (true, Some(unsent)) => unsent,
                // The server closed the idle connection just as it was reused. Pass the failure on,
                // since the client knows whether a retry is safe.
                (true, None) => return Err(error.into_error()),
                (false, _) => {
                    let reason = format!("{to} gave no reply: {}", error.into_error());
                    return Ok(Err(Refusal::failed(reason)));
                }
            };
            connection = match self.upstream.connection(&to, version).await {
                Ok(connection) => connection,
                Err(refusal) => return Ok(Err(refusal)),
            };
            if secrets.used.iter().any(|secret| secret.revoked.is_cancelled()) {
                return Ok(Err(Refusal::failed("its secret was revoked while it waited")));
            }
        };
        record.iter_mut().for_each(|it| it.status = Some(response.status().as_u16()));
        let has_proxy = self.flow.guest.shared.proxy.is_some();
        if has_proxy && response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            return Ok(Err(Refusal::failed(LOGIN_REFUSED)));
        }
        let redactor = secrets.may_be_echoed().then(|| secrets.redactor());
        let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if switches {
            let is_websocket = headers::lists(response.headers(), header::UPGRADE, "websocket");
            let Some(guest) = upgrade.filter(|_| is_websocket) else {
                return Ok(Err(Refusal::failed(format!("{to} switched protocols unexpectedly"))));
            };
            let server = upgrade::on(&mut response);
            *self.websocket.lock() =
                Some(WebSocket { guest, server, secrets, record: record.take() });
        }
        *response.version_mut() = version;
        headers::remove_hop_headers(response.headers_mut(), switches);
        // `Alt-Svc` would make the guest try HTTP/3, which needs UDP.
        response.headers_mut().remove(header::ALT_SVC);
        // The record is completed when the body is dropped.
        let count = move |frame: Frame<Bytes>| {
            let len = frame.data_ref().map_or(0, Bytes::len);
            record.iter().for_each(|it| it.counts.add(Direction::ToGuest, len));
            frame
        };
        Ok(Ok(reply::redact(response, redactor).map(|body| body.map_frame(count).boxed_unsync())))
    }

    async fn refuse(&self, entry: Entry, refusal: &Refusal) -> Response<Body> {
        self.flow.guest.record(entry, Err(refusal)).await;
        let mut response = reply::refuse(refusal, self.flow.guest.sandbox());
        if let Some(seconds) = refusal.retry_after_s {
            response.headers_mut().insert(header::RETRY_AFTER, seconds.into());
        }
        response
    }

    /// If the connection was upgraded to a WebSocket, relays it until it ends or a secret that it
    /// used is deleted.
    pub async fn relay_websocket(&self) {
        let Some(WebSocket { guest, server, secrets, record }) = self.websocket.lock().take()
        else {
            return;
        };
        let Ok((guest, server)) = tokio::try_join!(guest, server) else { return };
        let redactor = secrets.redactor();
        let count = |direction| {
            let counts = record.as_ref().map(|it| it.counts.clone()).unwrap_or_default();
            move |bytes: &[u8]| counts.add(direction, bytes.len())
        };
        let guest = InspectReader::new(TokioIo::new(guest), count(Direction::FromGuest));
        let guest = InspectWriter::new(guest, count(Direction::ToGuest));
        let mut tunnel = std::pin::pin!(reply::tunnel(guest, TokioIo::new(server), redactor));
        let revocations = secrets.used.iter().map(|secret| secret.revoked.cancelled());
        let mut revocations: FuturesUnordered<_> = revocations.collect();
        tokio::select! {
            _ = &mut tunnel => {}
            Some(()) = revocations.next() => self.flow.reset.cancel(),
        }
    }
}

impl Secrets {
    fn may_be_echoed(&self) -> bool {
        !(self.known.is_empty() && self.proxy_login.is_empty())
    }

    fn redactor(&self) -> Redactor {
        let encodings = self.known.iter().flat_map(|secret| &secret.encodings);
        Redactor::new(encodings.chain(&self.proxy_login).cloned())
    }
}

/// Adds the matching secrets' headers. If several secrets set the same header, the first wins.
fn add_secrets(head: &mut Parts, to: &Destination, guest: &Guest) -> Result<Secrets, Refusal> {
    let (mut known, mut used, mut added) = (guest.secrets(), Vec::new(), header::HeaderMap::new());
    known.retain(|secret| secret.is_for(to));
    for secret in known.iter().filter(|secret| secret.covers(&head.method, head.uri.path())) {
        if added.contains_key(&secret.header.0) {
            continue;
        }
        secret.count_use().map_err(|seconds| {
            let (name, most) = (&secret.about.name, secret.about.rate_per_min.unwrap_or(0));
            let reason =
                format!("the secret {name} for {} is at its {most} uses a minute", to.host);
            Refusal { retry_after_s: Some(seconds), ..Refusal::limit(reason) }
        })?;
        if secret.about.methods.is_some() || secret.about.path_prefix.is_some() {
            headers::OVERRIDES.into_iter().for_each(|name| drop(head.headers.remove(name)));
        }
        let (value, stored) = guest.shared.vault.header_value(secret).map_err(Refusal::failed)?;
        added.insert(&secret.header.0, value);
        used.push(secret.clone());
        used.extend(stored);
    }
    head.headers.extend(added);
    known.extend(used.iter().filter(|it| it.is_stored_value()).cloned());
    Ok(Secrets { known, used, ..Secrets::default() })
}

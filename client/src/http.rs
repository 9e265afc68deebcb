//! HTTP/1.1 to one server, over connections that are kept alive.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, HOST, HeaderValue};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper::{HeaderMap, Request, Uri};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use serde::de::DeserializeOwned;
use tokio::io::DuplexStream;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::model::ErrorBody;
use crate::tls::Trust;
use crate::{Error, Result};

/// Shorter than the server's idle timeout, so a connection is never reused just as it closes.
const MAX_IDLE: Duration = Duration::from_secs(30);

type Connection = SendRequest<Body>;

pub type Body = UnsyncBoxBody<Bytes, std::io::Error>;

/// Opens a connection to a server in this process.
pub type Connector = Box<dyn Fn() -> DuplexStream + Send + Sync>;

pub struct Server {
    pub connector: Option<Connector>,
    address: String,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    prefix: String,
    host: String,
    authorization: Option<HeaderValue>,
    idle: Mutex<Vec<(Connection, Instant)>>,
}

impl Server {
    pub fn new(
        url: &str,
        key: Option<&str>,
        trust: impl FnOnce() -> Result<Trust>,
    ) -> Result<Self> {
        let bad_url =
            || Error::Settings(format!("{url:?} is not a URL like http://127.0.0.1:7070"));
        let uri: Uri = url.trim().parse().map_err(|_| bad_url())?;
        let host = uri.host().ok_or_else(bad_url)?;
        let (port, tls) = match uri.scheme_str() {
            Some("http") => (80, None),
            Some("https") => {
                let name = host.trim_matches(['[', ']']).to_owned().try_into();
                let name = name.map_err(|_| bad_url())?;
                (443, Some((Arc::new(trust()?.into_config()).into(), name)))
            }
            _ => return Err(bad_url()),
        };
        let authorization = key
            .map(|key| HeaderValue::try_from(format!("Bearer {}", key.trim())))
            .transpose()
            .map_err(|_| Error::Settings("the API key has a control character".into()))?;
        Ok(Self {
            connector: None,
            address: format!("{host}:{}", uri.port_u16().unwrap_or(port)),
            host: uri.port().map_or(host.into(), |port| format!("{host}:{port}")),
            tls,
            prefix: uri.path().trim_end_matches('/').into(),
            authorization,
            idle: Mutex::default(),
        })
    }

    pub async fn send(
        self: &Arc<Self>,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: Body,
    ) -> Result<Reply> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.prefix))
            .header(HOST, &self.host);
        let request =
            self.authorization.iter().fold(request, |it, key| it.header(AUTHORIZATION, key));
        let request = headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, *value))
            .body(body)
            .map_err(|error| Error::Settings(format!("cannot make the request: {error}")))?;
        let mut connection = self.connection().await?;
        let (mut head, body) = connection.send_request(request).await?.into_parts();
        let (status, return_to) = (head.status.as_u16(), Some((self.clone(), connection)));
        Ok(Reply {
            status,
            upgrade: head.extensions.remove(),
            headers: head.headers,
            body,
            return_to,
        })
    }

    async fn connection(&self) -> Result<Connection> {
        loop {
            let Some((mut connection, since)) = self.idle().pop() else { break };
            if since.elapsed() < MAX_IDLE && connection.ready().await.is_ok() {
                return Ok(connection);
            }
        }
        if let Some(connect) = &self.connector {
            return handshake(connect()).await;
        }
        let stream = TcpStream::connect(&self.address)
            .await
            .and_then(|stream| stream.set_nodelay(true).map(|()| stream))
            .map_err(|cause| Error::Connect { address: self.address.clone(), cause })?;
        let Some((tls, name)) = &self.tls else { return handshake(stream).await };
        let stream = tls.connect(name.clone(), stream).await;
        handshake(stream.map_err(|cause| Error::Tls { address: self.address.clone(), cause })?)
            .await
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(Connection, Instant)>> {
        self.idle.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<Connection> {
    let (connection, driver) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(driver.with_upgrades());
    Ok(connection)
}

/// A reply whose body is yet to be read. Dropping it before the end closes the connection.
pub struct Reply {
    pub status: u16,
    headers: HeaderMap,
    body: Incoming,
    upgrade: Option<OnUpgrade>,
    return_to: Option<(Arc<Server>, Connection)>,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The phases in the `Server-Timing` header, in milliseconds.
    pub fn phases(&self) -> Vec<(String, f64)> {
        let phases = self.header("server-timing").unwrap_or_default().split(',');
        let phases = phases.filter_map(|phase| {
            let (name, ms) = phase.trim().split_once(";dur=")?;
            Some((name.into(), ms.parse().ok()?))
        });
        phases.collect()
    }

    /// Turns a status other than 2xx into an error.
    pub async fn success(self) -> Result<Self> {
        let status = self.status;
        if (200..300).contains(&status) {
            return Ok(self);
        }
        let body = self.json::<ErrorBody>().await;
        let body = body.map_err(|_| Error::Reply(format!("it has status {status}")))?;
        Err(Error::Refused { status, problem: body.error })
    }

    pub async fn json<T: DeserializeOwned>(self) -> Result<T> {
        serde_json::from_slice(&self.bytes().await?).map_err(|e| Error::Reply(e.to_string()))
    }

    pub async fn bytes(mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(piece) = self.piece().await? {
            bytes.extend(piece);
        }
        Ok(bytes)
    }

    /// The connection, once the server has switched it to another protocol.
    pub async fn upgraded(mut self) -> Result<TokioIo<Upgraded>> {
        match self.upgrade.take() {
            Some(upgrade) => Ok(TokioIo::new(upgrade.await?)),
            None => self.success().await.and(Err(Error::Reply("it is not an upgrade".into()))),
        }
    }

    /// The next part of the body.
    pub async fn piece(&mut self) -> Result<Option<Bytes>> {
        while let Some(frame) = self.body.frame().await {
            if let Ok(piece) = frame?.into_data() {
                return Ok(Some(piece));
            }
        }
        if let Some((server, connection)) = self.return_to.take() {
            server.idle().push((connection, Instant::now()));
        }
        Ok(None)
    }
}

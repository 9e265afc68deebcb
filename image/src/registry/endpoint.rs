//! Requests to one server, either a registry or a mirror, with authentication and redirects.
//!
//! A tenant can name any host, and that host can name others in redirects or as its token server.
//! So each request uses a new client, which connects only to addresses that were checked.

use std::cell::Cell;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kindling_client::tls::{Trust, trusting_nobody};
use kindling_model::{RegistryAuth, SecretValue};
use percent_encoding::percent_decode_str;
use reqwest::header::{
    ACCEPT, CONTENT_RANGE, HeaderName, LOCATION, RANGE, RETRY_AFTER, WWW_AUTHENTICATE,
};
use reqwest::redirect::Policy;
use reqwest::{Client, Proxy, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;

use super::retry::Transient;
use super::{AddressFilter, ProxyChoice, PullOptions};
use crate::Reference;
use crate::blob::MAX_JSON_BYTES;
use crate::manifest::ObjectKind;

const MAX_REDIRECTS: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(60);

/// How long to try TLS before falling back to plain HTTP, where that is allowed.
const TLS_PROBE_TIMEOUT: Duration = Duration::from_secs(10);

const PROXY_ADVICE: &str = " (a tenant's pull uses gateway.proxy only with gateway.proxy_resolves)";

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

pub struct Endpoint<'a> {
    base: Url,
    repository: String,
    credentials: Option<RegistryAuth>,
    address_filter: Option<AddressFilter<'a>>,
    proxy: ProxyChoice<'a>,
    access: Access,
    /// Connection failures are retried only once this is set. A server that was never reached is
    /// more likely misspelt than briefly down.
    has_answered: Cell<bool>,
}

enum Access {
    Open,
    Basic,
    Bearer(String),
}

impl<'a> Endpoint<'a> {
    /// As in Docker, a registry on loopback need not have TLS.
    pub async fn origin(reference: &Reference, options: &PullOptions<'a>) -> Result<Self> {
        let mut this = Self {
            base: Url::parse(&format!("https://{}/v2/", reference.host()))?,
            repository: reference.repository.clone(),
            credentials: options.credentials.clone(),
            address_filter: options.address_filter,
            proxy: options.proxy,
            access: Access::Open,
            has_answered: false.into(),
        };
        if is_loopback(&this.base) || options.allows_plain_http && !reference.is_on_hub() {
            let probe = tokio::time::timeout(TLS_PROBE_TIMEOUT, this.send(&this.base, Client::get));
            if !matches!(probe.await, Ok(Ok(_))) {
                this.base = Url::parse(&format!("http://{}/v2/", reference.host()))?;
            }
        }
        Ok(this)
    }

    pub fn mirror(url: &Url, reference: &Reference, options: &PullOptions<'a>) -> Result<Self> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let credentials = url.password().map(|password| RegistryAuth {
            username: Some(decode(url.username())),
            password: Some(SecretValue(decode(password))),
            identity_token: None,
        });
        let repository = format!("{}/{}", url.path().trim_matches('/'), reference.repository);
        Ok(Self {
            base: Url::parse(&format!("{}/v2/", url.origin().ascii_serialization()))?,
            repository: repository.trim_start_matches('/').into(),
            credentials,
            address_filter: None,
            proxy: options.proxy,
            access: Access::Open,
            has_answered: false.into(),
        })
    }

    pub fn host(&self) -> String {
        self.base.authority().into()
    }

    /// Requests a manifest or a blob, starting at byte `offset`.
    pub async fn get(&mut self, place: ObjectKind, name: &str, offset: u64) -> Result<Response> {
        let place = if matches!(place, ObjectKind::Manifests) { "manifests" } else { "blobs" };
        let mut url = self.base.join(&format!("./{}/{place}/{name}", self.repository))?;
        let mut has_logged_in = false;
        for _ in 0..MAX_REDIRECTS {
            let is_own = url.origin() == self.base.origin();
            let request = |client: &Client, url| {
                let mut request = client.get(url).header(ACCEPT, MANIFEST_TYPES);
                if offset > 0 {
                    request = request.header(RANGE, format!("bytes={offset}-"));
                }
                match &self.access {
                    Access::Basic if is_own => self.with_password(request),
                    Access::Bearer(token) if is_own => request.bearer_auth(token),
                    _ => request,
                }
            };
            let response = self.send(&url, request).await?;
            let [location, challenge] =
                [LOCATION, WWW_AUTHENTICATE].map(|it| header(&response, it));
            match (response.status(), location, challenge) {
                (status, Some(location), _) if status.is_redirection() => {
                    url = url.join(location)?
                }
                // A token may also expire during a long pull.
                (StatusCode::UNAUTHORIZED, _, Some(challenge)) if is_own && !has_logged_in => {
                    (self.access, has_logged_in) = (self.log_in(challenge).await?, true);
                }
                // Some registries answer an expired token with no challenge.
                (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, ..)
                    if is_own && !has_logged_in && matches!(self.access, Access::Bearer(_)) =>
                {
                    self.access = Access::Open
                }
                _ => return self.success(response).await,
            }
        }
        bail!("the registry redirects too often")
    }

    async fn log_in(&self, header: &str) -> Result<Access> {
        let challenges = http_auth::parse_challenges(header).unwrap_or_default();
        let bearer = challenges.iter().find(|it| it.scheme.eq_ignore_ascii_case("bearer"));
        let Some(bearer) = bearer else { return Ok(Access::Basic) };
        let parameter = |name: &str| {
            let found = bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped()).unwrap_or_default()
        };
        let mut url =
            Url::parse(&parameter("realm")).context("the registry names no token server")?;
        let scope = format!("repository:{}:pull", self.repository);
        let mut fields = vec![("service", parameter("service")), ("scope", scope)];
        let response = match self.credentials.as_ref().and_then(|it| it.identity_token.clone()) {
            Some(token) => {
                fields.extend([
                    ("grant_type", "refresh_token".into()),
                    ("client_id", "kindling".into()),
                    ("refresh_token", token.0),
                ]);
                self.send(&url, |client, url| client.post(url).form(&fields)).await?
            }
            None => {
                url.query_pairs_mut().extend_pairs(fields);
                self.send(&url, |client, url| self.with_password(client.get(url))).await?
            }
        };
        let reply = json(&read_small(self.success(response).await?).await?);
        let token = reply["token"].as_str().or(reply["access_token"].as_str());
        Ok(Access::Bearer(token.context("the registry's token server gave no token")?.into()))
    }

    fn with_password(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.credentials {
            Some(RegistryAuth { username: Some(name), password, .. }) => {
                request.basic_auth(name, password.as_ref().map(|password| &password.0))
            }
            _ => request,
        }
    }

    async fn success(&self, response: Response) -> Result<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let retry_after = header(&response, RETRY_AFTER).map(String::from);
        let reply = json(&read_small(response).await.unwrap_or_default());
        let words = reply["errors"][0]["message"].as_str().unwrap_or_default();
        let words: String = words.chars().take(200).collect();
        let advice = match (status.as_u16(), &self.credentials) {
            (401 | 403, None) => "; it may not exist, or may need `docker login`",
            (401 | 403, Some(_)) => "; it may not exist, or the credentials may be wrong",
            _ => "",
        };
        let message = format!("the registry answers {status}, {words:?}{advice}");
        match status.as_u16() {
            408 | 429 | 500 | 502.. => {
                bail!(Transient::new(message).with_retry_after(retry_after.as_deref()))
            }
            _ => bail!(message),
        }
    }

    async fn send(
        &self,
        url: &Url,
        request: impl FnOnce(&Client, Url) -> RequestBuilder,
    ) -> Result<Response> {
        let (host, scheme) = (url.host_str().unwrap_or_default(), url.scheme());
        ensure!(
            [self.base.scheme(), "https"].contains(&scheme),
            "the registry leads to {host} without TLS"
        );
        let tls = match Trust::of_host() {
            Err(_) if scheme == "http" => trusting_nobody(),
            trust => trust?.into_config(),
        };
        let mut builder = Client::builder()
            .tls_backend_preconfigured(tls)
            .user_agent(concat!("kindling/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            .connect_timeout(TIMEOUT)
            .read_timeout(TIMEOUT);
        let port = url.port_or_known_default().unwrap_or_default();
        let proxy =
            (self.proxy)(host, port, self.address_filter.is_some()).filter(|_| !is_loopback(url));
        if self.address_filter.is_some() || is_loopback(url) {
            builder = builder.no_proxy();
        }
        // The proxy would resolve the name again, and could then dial a blocked address.
        let skips_proxy =
            proxy.is_none() && !is_loopback(url) && (self.proxy)(host, port, false).is_some();
        let advice = if skips_proxy { PROXY_ADVICE } else { "" };
        if let Some(proxy) = proxy {
            builder = builder.proxy(Proxy::all(proxy)?);
        } else if let Some(address_filter) = self.address_filter {
            let found = url
                .socket_addrs(|| None)
                .map_err(|error| anyhow!("cannot resolve {host}{advice}: {error}"))?;
            let open: Vec<_> =
                found.iter().copied().filter(|it| address_filter(*it).is_none()).collect();
            let kind = found.into_iter().find_map(address_filter).unwrap_or("no address");
            ensure!(
                !open.is_empty(),
                "{host} is at {kind}, which only `gateway.open` can open to a tenant"
            );
            builder = builder.resolve_to_addrs(host, &open);
        }
        let sent = request(&builder.build()?, url.clone()).send().await;
        match sent.inspect(|_| self.has_answered.set(true)) {
            Err(error) if self.has_answered.get() || !error.is_connect() => {
                Err(anyhow!(Transient::connection_lost(error))
                    .context(format!("cannot reach {host}")))
            }
            sent => sent
                .map_err(reqwest::Error::without_url)
                .context(format!("cannot reach {host}{advice}")),
        }
    }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn header(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// The offset in the blob at which the reply's body begins.
pub fn first_byte(response: &Response) -> Option<u64> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Some(0);
    }
    header(response, CONTENT_RANGE)?.strip_prefix("bytes ")?.split('-').next()?.parse().ok()
}

pub async fn read_small(mut response: Response) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(Transient::connection_lost)? {
        bytes.extend(chunk);
        ensure!(bytes.len() <= MAX_JSON_BYTES, "the registry's reply is over 4 MiB");
    }
    Ok(bytes)
}

fn json(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap_or_default()
}

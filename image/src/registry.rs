//! Pulls from an OCI registry.
//!
//! A tenant can name any host, and that host can name others, in redirects and as its token server.
//! So each request is made on its own, to addresses that were checked.

use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kindling_client::model::RegistryAuth;
use kindling_client::tls::{Trust, trusting_nobody};
use reqwest::header::{ACCEPT, LOCATION, WWW_AUTHENTICATE};
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;

use crate::manifest::{self, MAX_BYTES, Place};
use crate::{Digest, Hashing, Image, Reference};

const MAX_REDIRECTS: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(60);

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// Says what an address is, if it may not be dialled.
pub type Guard<'a> = &'a dyn Fn(SocketAddr) -> Option<&'static str>;

pub struct Registry<'a> {
    reference: Reference,
    base: Url,
    credentials: Option<RegistryAuth>,
    guard: Option<Guard<'a>>,
    access: Access,
}

enum Access {
    Open,
    Basic,
    Bearer(String),
}

impl<'a> Registry<'a> {
    /// As in Docker, a registry on loopback need not have TLS.
    pub async fn connect(
        reference: Reference,
        credentials: Option<RegistryAuth>,
        is_plain_http: bool,
        guard: Option<Guard<'a>>,
    ) -> Result<Self> {
        let scheme = if is_plain_http { "http" } else { "https" };
        let base = Url::parse(&format!("{scheme}://{}/v2/", reference.host()))?;
        let mut this = Self { reference, base, credentials, guard, access: Access::Open };
        if is_loopback(&this.base) && this.send(&this.base, Client::get).await.is_err() {
            this.base = Url::parse(&format!("http://{}/v2/", this.reference.host()))?;
        }
        Ok(this)
    }

    pub async fn image(&mut self) -> Result<Image> {
        let Reference { tag, digest, .. } = self.reference.clone();
        let name = digest.as_ref().map_or(tag, Digest::to_string);
        let top = small(self.get(Place::Manifests, &name).await?).await?;
        digest.map_or(Ok(()), |digest| digest.check(&Digest::of(&top))).context("its manifest")?;
        manifest::resolve(top, async |place, digest| {
            small(self.get(place, &digest.to_string()).await?).await
        })
        .await
    }

    /// Writes a blob of `len` bytes, and checks it.
    pub async fn download(&mut self, digest: &Digest, len: u64, out: impl Write) -> Result<()> {
        let mut response = self.get(Place::Blobs, &digest.to_string()).await?;
        let (mut out, mut left) = (Hashing::new(out), len);
        while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            left = left
                .checked_sub(chunk.len() as u64)
                .context("it is longer than its manifest says")?;
            out.write_all(&chunk)?;
        }
        digest.check(&out.finish())
    }

    async fn get(&mut self, place: Place, name: &str) -> Result<Response> {
        let place = if matches!(place, Place::Manifests) { "manifests" } else { "blobs" };
        let mut url = self.base.join(&format!("./{}/{place}/{name}", self.reference.repository))?;
        let mut has_logged_in = false;
        for _ in 0..MAX_REDIRECTS {
            let is_own = url.origin() == self.base.origin();
            let request = |client: &Client, url| {
                let request = client.get(url).header(ACCEPT, MANIFEST_TYPES);
                match &self.access {
                    Access::Basic if is_own => self.with_password(request),
                    Access::Bearer(token) if is_own => request.bearer_auth(token),
                    _ => request,
                }
            };
            let response = self.send(&url, request).await?;
            let header = |name| response.headers().get(name).and_then(|it| it.to_str().ok());
            match (response.status(), header(LOCATION), header(WWW_AUTHENTICATE)) {
                (status, Some(location), _) if status.is_redirection() => {
                    url = url.join(location)?
                }
                // A token may also expire during a long pull.
                (StatusCode::UNAUTHORIZED, _, Some(challenge)) if is_own && !has_logged_in => {
                    (self.access, has_logged_in) = (self.log_in(challenge).await?, true);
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
        let scope = format!("repository:{}:pull", self.reference.repository);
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
        let reply = json(self.success(response).await?).await;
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
        let reply = json(response).await;
        let words = reply["errors"][0]["message"].as_str().unwrap_or_default();
        let words: String = words.chars().take(200).collect();
        let advice = match (status.as_u16(), &self.credentials) {
            (401 | 403, None) => "; it may not exist, or may need `docker login`",
            (401 | 403, Some(_)) => "; it may not exist, or the credentials may be wrong",
            _ => "",
        };
        bail!("the registry answers {status}, {words:?}{advice}")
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
        if self.guard.is_some() || is_loopback(url) {
            builder = builder.no_proxy();
        }
        if let Some(guard) = self.guard {
            let found =
                url.socket_addrs(|| None).with_context(|| format!("cannot resolve {host}"))?;
            let open: Vec<_> = found.iter().copied().filter(|it| guard(*it).is_none()).collect();
            let kind = found.into_iter().find_map(guard).unwrap_or("no address");
            ensure!(
                !open.is_empty(),
                "{host} is at {kind}, which only `gateway.open` can open to a tenant"
            );
            builder = builder.resolve_to_addrs(host, &open);
        }
        let sent = request(&builder.build()?, url.clone()).send().await;
        sent.map_err(|error| anyhow!(error.without_url()).context(format!("cannot reach {host}")))
    }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

async fn small(mut response: Response) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        bytes.extend(chunk);
        ensure!(bytes.len() <= MAX_BYTES, "the registry's reply is over 4 MiB");
    }
    Ok(bytes)
}

async fn json(response: Response) -> Value {
    serde_json::from_slice(&small(response).await.unwrap_or_default()).unwrap_or_default()
}

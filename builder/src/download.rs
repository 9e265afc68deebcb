//! `ADD` of a URL. It goes through the gateway as a `RUN` step's request would, under the build's
//! policy and with its secrets, but from the daemon, so that a step that is cached needs no guest.

use std::io::Write;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST, LOCATION, USER_AGENT};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use kindling_gateway::Egress;
use kindling_image::{Blob, Digest, Hashing};
use percent_encoding::percent_decode_str;
use url::{Position, Url};

use crate::context::{BuildContext, new_file};

const MAX_REDIRECTS: usize = 10;

/// The gateway's own error responses are shorter than this.
const MAX_EXPLANATION_BYTES: usize = 1024;

/// A file with a checksum is fetched only if the cache lacks it.
pub async fn download(job: &BuildContext, url: &str, checksum: Option<&Digest>) -> Result<Blob> {
    if let Some(file) = checksum.and_then(|digest| job.cache().open(digest.hex())) {
        return Ok(Blob::new(file)?);
    }
    let (host, url) = (&job.host, Url::parse(url)?);
    // The URL's credentials and query may be secret.
    let shown = url[Position::BeforeHost..Position::AfterPath].to_owned();
    job.build.log_line(format!("Fetching {shown}"));
    let egress = ClosedOnDrop(host.gateway.egress_without_guest());
    job.open_network(&egress.0)?;
    let scratch = host.store.scratch("download")?;
    let draft = scratch.path().join("download");
    let file = new_file(&draft)?;
    let fetch = async {
        let (mut body, mut out) = (get(&egress.0, url).await?, Hashing::new(job.metered(&file)));
        while let Some(frame) = body.frame().await {
            out.write_all(&frame?.into_data().unwrap_or_default())?;
        }
        let digest = out.finish();
        checksum.map_or(Ok(()), |wanted| wanted.check(&digest)).map(|()| digest)
    };
    let digest = fetch.await.with_context(|| format!("cannot fetch {shown}"))?;
    let blob = Blob::new(file.try_clone()?)?;
    job.add_to_cache(file, &draft, digest.hex(), 0).map(|()| blob)
}

struct ClosedOnDrop(Egress);

impl Drop for ClosedOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

async fn get(egress: &Egress, mut url: Url) -> Result<Incoming> {
    for _ in 0..=MAX_REDIRECTS {
        let (head, body) = send(egress, &url).await?.into_parts();
        let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        match header(LOCATION) {
            _ if head.status.is_success() => return Ok(body),
            Some(location) if head.status.is_redirection() => url = url.join(location)?,
            _ => {
                let is_text = header(CONTENT_TYPE).is_some_and(|it| it.starts_with("text/plain"));
                let text = Limited::new(body, MAX_EXPLANATION_BYTES).collect().await;
                let text = text.ok().filter(|_| is_text).unwrap_or_default().to_bytes();
                let text = String::from_utf8_lossy(&text);
                bail!("the answer is {}. {}", head.status, text.lines().next().unwrap_or_default());
            }
        }
    }
    bail!("it redirects over {MAX_REDIRECTS} times")
}

async fn send(egress: &Egress, url: &Url) -> Result<Response<Incoming>> {
    let stream = match (url.scheme(), url.host_str(), url.port_or_known_default()) {
        (scheme @ ("http" | "https"), Some(host), Some(port)) => {
            egress.open_http(host, port, scheme == "https")
        }
        _ => None,
    };
    let stream = TokioIo::new(stream.context("it leads to no web server")?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    tokio::spawn(connection);
    let mut request = Request::get(&url[Position::BeforePath..Position::AfterQuery])
        .header(HOST, &url[Position::BeforeHost..Position::AfterPort])
        .header(ACCEPT, "*/*")
        .header(USER_AGENT, concat!("kindling/", env!("CARGO_PKG_VERSION")));
    if !url.username().is_empty() {
        let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let login = BASE64_STANDARD.encode(percent_decode_str(&login).collect::<Vec<_>>());
        request = request.header(AUTHORIZATION, format!("Basic {login}"));
    }
    Ok(sender.send_request(request.body(Empty::<Bytes>::new())?).await?)
}

//! Pulls from an OCI registry or its mirrors. Transient failures are retried, and an interrupted
//! layer download resumes where it stopped.

mod endpoint;
mod retry;

use std::cell::Cell;
use std::io::Write;
use std::net::SocketAddr;

use anyhow::{Context, Error, Result, ensure};
use kindling_model::RegistryAuth;
use reqwest::Url;
use serde::Deserialize;

use self::endpoint::{Endpoint, read_small};
use self::retry::{Backoff, Transient};
use crate::manifest::{self, ObjectKind};
use crate::{Digest, Hashing, Image, Reference};

/// Describes an address (such as "a private address") if it may not be dialled.
pub type AddressFilter<'a> = &'a dyn Fn(SocketAddr) -> Option<&'static str>;

/// Returns the proxy's URL for a host and a port. The flag is true if a tenant chose the host.
type ProxyChoice<'a> = &'a dyn Fn(&str, u16, bool) -> Option<String>;

#[derive(Clone)]
pub struct PullOptions<'a> {
    /// Sent to the registry only, never to its mirrors.
    pub credentials: Option<RegistryAuth>,
    /// Use plain HTTP if the registry has no TLS.
    pub allows_plain_http: bool,
    pub mirrors: &'a [Mirror],
    /// For a tenant's pull. It does not apply to mirrors, which the operator chose.
    pub address_filter: Option<AddressFilter<'a>>,
    pub proxy: ProxyChoice<'a>,
    /// Called with a message for each retry.
    pub report: &'a dyn Fn(String),
}

/// A URL, with an optional login, and an optional path that comes before each repository's name.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Mirror(Url);

impl TryFrom<String> for Mirror {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.map(Self).context("a mirror is a URL, such as https://mirror.example.com")
    }
}

pub struct Registry<'a> {
    reference: Reference,
    /// The one in use is last, and the registry itself is first. A mirror that fails is dropped.
    endpoints: Vec<Endpoint<'a>>,
    report: &'a dyn Fn(String),
}

impl<'a> Registry<'a> {
    pub async fn connect(reference: Reference, options: PullOptions<'a>) -> Result<Self> {
        let mut endpoints = vec![Endpoint::origin(&reference, &options).await?];
        for Mirror(url) in options.mirrors.iter().rev() {
            endpoints.push(Endpoint::mirror(url, &reference, &options)?);
        }
        Ok(Self { reference, endpoints, report: options.report })
    }

    /// If a mirror is in use and may have caused the error, switches to the next server and returns
    /// true.
    pub fn fall_back(&mut self, error: &Error) -> bool {
        // An I/O error comes from the local store, so another server would not help.
        let leaves = self.endpoints.len() > 1 && !error.is::<std::io::Error>();
        if let Some(mirror) = self.endpoints.pop_if(|_| leaves) {
            (self.report)(format!("Leaving the mirror {}: {error:#}", mirror.host()));
        }
        leaves
    }

    pub async fn image(&mut self) -> Result<Image> {
        loop {
            match self.read_image().await {
                Err(error) if self.fall_back(&error) => {}
                result => return result,
            }
        }
    }

    async fn read_image(&mut self) -> Result<Image> {
        let Reference { tag, digest, .. } = self.reference.clone();
        let name = digest.as_ref().map_or(tag, Digest::to_string);
        let top = self.read(ObjectKind::Manifests, &name).await?;
        digest.map_or(Ok(()), |digest| digest.check(&Digest::of(&top))).context("its manifest")?;
        manifest::resolve(top, async |kind, digest| self.read(kind, &digest.to_string()).await)
            .await
    }

    async fn read(&mut self, kind: ObjectKind, name: &str) -> Result<Vec<u8>> {
        let attempt = async |from: &mut Endpoint| read_small(from.get(kind, name, 0).await?).await;
        self.with_retries(&Cell::new(0), attempt).await
    }

    /// Writes a blob of `len` bytes, and checks it.
    pub async fn download(&mut self, digest: &Digest, len: u64, out: impl Write) -> Result<()> {
        let (mut out, written) = (Hashing::new(out), Cell::new(0));
        let mut attempt = async |from: &mut Endpoint| {
            let mut response =
                from.get(ObjectKind::Blobs, &digest.to_string(), written.get()).await?;
            // A server may ignore the range, and start again.
            let mut position = endpoint::first_byte(&response).filter(|at| *at <= written.get());
            let position = position.as_mut().context("the registry sent another part of it")?;
            while let Some(chunk) = response.chunk().await.map_err(Transient::connection_lost)? {
                let known = (written.get() - *position).min(chunk.len() as u64);
                *position += chunk.len() as u64;
                ensure!(*position <= len, "it is longer than its manifest says");
                out.write_all(&chunk[known as usize..])?;
                written.set(written.get().max(*position));
            }
            ensure!(written.get() == len, Transient::new("it is shorter than its manifest says"));
            Ok(())
        };
        // If the connection breaks after the last byte, there is nothing left to retry.
        let until_whole = async |from: &mut Endpoint| match attempt(from).await {
            Err(error) if error.is::<Transient>() && written.get() == len && len > 0 => Ok(()),
            result => result,
        };
        self.with_retries(&written, until_whole).await?;
        digest.check(&out.finish())
    }

    /// Retries `attempt` with backoff. An attempt that increases `progress` resets the retry count.
    async fn with_retries<T>(
        &mut self,
        progress: &Cell<u64>,
        mut attempt: impl AsyncFnMut(&mut Endpoint) -> Result<T>,
    ) -> Result<T> {
        let mut backoff = Backoff::default();
        loop {
            let (before, is_mirror) = (progress.get(), self.endpoints.len() > 1);
            let endpoint = self.endpoints.last_mut().expect("the registry itself is never dropped");
            let error = match attempt(endpoint).await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            if progress.get() > before {
                backoff = Backoff::default();
            }
            let host = endpoint.host();
            match backoff.next(&error, is_mirror) {
                Some(delay) => {
                    (self.report)(format!(
                        "{host}: {error:#}; trying again in {} s",
                        delay.as_secs()
                    ));
                    tokio::time::sleep(delay).await;
                }
                None if self.fall_back(&error) => backoff = Backoff::default(),
                None => return Err(error),
            }
        }
    }
}

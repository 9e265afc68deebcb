//! The HTTP client for the services that the daemon holds credentials for.

use std::time::Duration;

use anyhow::Result;
use kindling_client::tls::{Trust, trusting_nobody};
use object_store::ClientOptions;
use object_store::client::{HttpClient, HttpConnector};
use reqwest::redirect::Policy;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Gives `object_store` a client with Kindling's TLS settings.
#[derive(Clone, Debug)]
pub struct Connector(pub(crate) reqwest::Client);

impl Connector {
    /// Each request must end within `timeout`. This blocks.
    pub fn new(timeout: Duration) -> Result<Self> {
        let tls = Trust::of_host().map_or_else(|_| trusting_nobody(), Trust::into_config);
        // A redirect would take the credentials to another server.
        let builder = reqwest::Client::builder().redirect(Policy::none());
        let builder = builder.tls_backend_preconfigured(tls).connect_timeout(CONNECT_TIMEOUT);
        Ok(Self(builder.timeout(timeout).build()?))
    }
}

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

/// Makes what a service has said fit for a log or a reply: one short line, with no credential.
pub fn hide<'a>(text: &str, credentials: impl IntoIterator<Item = &'a str>) -> String {
    let credentials = credentials.into_iter().filter(|it| !it.is_empty());
    let text = credentials.fold(text.to_owned(), |text, it| text.replace(it, "(hidden)"));
    let words: Vec<_> = text.split(|c: char| c.is_whitespace() || c.is_control()).collect();
    words
        .into_iter()
        .filter(|it| !it.is_empty())
        .collect::<Vec<_>>()
        .join(" ")
        .chars()
        .take(300)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_credential_is_hidden() {
        assert_eq!(hide("no token\n\t* s.abc\x1b here", ["s.abc", ""]), "no token * (hidden) here");
    }
}

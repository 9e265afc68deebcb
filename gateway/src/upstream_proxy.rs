//! The HTTP proxy through which the host reaches the internet, if it has one.
//!
//! Only the last hop changes. Policy checks and secret injection work as they do without a proxy.

use std::io;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::HeaderValue;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use url::Url;

use crate::policy::{Host, Rule, classify};
use crate::secrets::{Needle, needle};

const MAX_REPLY_BYTES: usize = 16 * 1024;

const PRIVATE_DOMAINS: [&str; 6] = ["arpa", "internal", "lan", "local", "localdomain", "localhost"];

pub struct UpstreamProxy {
    pub url: Url,
    pub authorization: Option<HeaderValue>,
    /// The forms in which a proxy's error page may quote the login.
    pub encodings: Vec<Needle>,
    /// If set, the proxy is sent host names instead of addresses that the gateway has checked.
    resolves: bool,
    bypassed: Vec<Rule>,
}

impl UpstreamProxy {
    pub fn new(url: &str, resolves: bool, bypassed: Vec<Rule>) -> Result<Self> {
        // The text may hold a password, so no error quotes it.
        let url = Url::parse(url).ok().filter(|url| url.scheme() == "http" && url.path() == "/");
        let url =
            url.context("gateway.proxy must be a URL such as http://proxy.example.com:3128")?;
        ensure!(
            url.password().is_some() || url.username().is_empty(),
            "gateway.proxy has no password"
        );
        let login = url.password().map(|password| {
            let login = format!("{}:{password}", url.username());
            BASE64_STANDARD.encode(percent_decode_str(&login).collect::<Vec<_>>())
        });
        let header = |login| HeaderValue::try_from(format!("Basic {login}"));
        let encodings = login.iter().map(|login| login.trim_end_matches('=')).flat_map(|login| {
            [needle(login), needle(&utf8_percent_encode(login, NON_ALPHANUMERIC).to_string())]
        });
        let (authorization, encodings) =
            (login.as_ref().map(header).transpose()?, encodings.collect());
        Ok(Self { url, authorization, encodings, resolves, bypassed })
    }

    pub fn serves(&self, host: &Host, port: u16) -> bool {
        !self.bypassed.iter().any(|rule| rule.matches(host, port))
    }

    /// Whether to reach this address through the proxy. A private address that the operator has
    /// opened is on the host's own network, so it is dialled directly.
    pub fn serves_address(&self, host: &Host, address: IpAddr, port: u16) -> bool {
        classify(address).is_none()
            && self.serves(host, port)
            && self.serves(&Host::Address(address), port)
    }

    /// Whether the proxy resolves this host. The gateway still resolves and checks a name that
    /// could be on the proxy's internal network, or could be an unusual spelling of an address.
    pub fn resolves(&self, host: &Host, port: u16) -> bool {
        let Host::Name(name) = host else { return false };
        let is_public = name.rsplit_once('.').is_some_and(|(_, last)| {
            last.starts_with(char::is_alphabetic) && !PRIVATE_DOMAINS.contains(&last)
        });
        self.resolves && is_public && self.serves(host, port)
    }

    pub async fn connect(&self) -> io::Result<TcpStream> {
        let host = self.url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let connected = TcpStream::connect((host, self.url.port().unwrap_or(80))).await;
        connected.map_err(|error| io::Error::other(format!("cannot reach gateway.proxy: {error}")))
    }

    /// `target` is a checked name or an address, with its port.
    pub async fn tunnel(&self, target: &str) -> io::Result<TcpStream> {
        let login = self.authorization.iter().flat_map(HeaderValue::to_str);
        let login: String =
            login.map(|login| format!("Proxy-Authorization: {login}\r\n")).collect();
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n");
        let (mut stream, mut reply) = (self.connect().await?, Vec::new());
        stream.write_all(request.as_bytes()).await?;
        // Read byte by byte, since the data after the proxy's reply comes from the server.
        while !reply.ends_with(b"\r\n\r\n") && reply.len() < MAX_REPLY_BYTES {
            reply.push(stream.read_u8().await?);
        }
        let status = reply.split(|byte| *byte == b' ').nth(1).and_then(|it| it.get(..3));
        let status = status.and_then(|digits| str::from_utf8(digits).ok()?.parse::<u16>().ok());
        let advice = if self.resolves { "" } else { "; it may need gateway.proxy_resolves" };
        match status.filter(|_| reply.len() < MAX_REPLY_BYTES) {
            Some(200..=299) => Ok(stream),
            Some(407) => Err(io::Error::other(LOGIN_REFUSED)),
            Some(status) => {
                Err(io::Error::other(format!("gateway.proxy answers {status}{advice}")))
            }
            None => Err(io::Error::other("gateway.proxy does not answer in HTTP")),
        }
    }
}

pub const LOGIN_REFUSED: &str = "gateway.proxy answers 407, so its login is missing or wrong";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_public_names_are_left_to_the_proxy() {
        let bypassed = Rule::parse_all("", &["*.corp.test".into(), "203.0.113.9".into()]).unwrap();
        let proxy = UpstreamProxy::new("http://a:p%40ss@proxy.test:3128", true, bypassed).unwrap();
        assert_eq!(proxy.authorization.as_ref().unwrap(), "Basic YTpwQHNz");
        let redactor = crate::secrets::Redactor::new(proxy.encodings.iter().cloned());
        assert_eq!(redactor.mask(b"Basic%20YTpwQHNz").unwrap(), b"Basic%20********");
        let name = |name: &str| Host::Name(name.into());
        assert!(proxy.resolves(&name("example.test"), 443));
        for kept in
            ["localhost", "a.localhost", "a.internal", "intranet", "0x7f.0x1", "git.corp.test"]
        {
            assert!(!proxy.resolves(&name(kept), 443), "{kept}");
        }
        let serves =
            |address: &str| proxy.serves_address(&name("a.test"), address.parse().unwrap(), 80);
        assert_eq!(["203.0.113.8", "203.0.113.9", "10.0.0.1"].map(serves), [true, false, false]);
        for url in ["proxy.test:3128", "https://proxy.test", "http://proxy.test/a", "http://a@b"] {
            assert!(UpstreamProxy::new(url, false, Vec::new()).is_err(), "{url}");
        }
    }
}

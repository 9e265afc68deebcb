//! Previews: a port under a host name of its own, `PORT-ID.DOMAIN`, opened by an expiring token.
//!
//! A request for such a name never reaches the API, and no other request reaches a preview.

use std::time::Duration;

use anyhow::Context;
use aws_lc_rs::hmac;
use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, COOKIE, HOST, LOCATION, SET_COOKIE};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use kindling_model::ErrorCode;
use kindling_model::{Preview, SandboxId};
use url::Url;

use super::proxy;
use crate::App;
use crate::auth::holder;
use crate::error::{ApiError, Result};

/// The token's name, in the query and as a cookie.
const NAME: &str = "kindling_preview=";

const DEFAULT_TTL_S: u64 = 3600;
const MAX_TTL_S: u64 = 30 * 24 * 3600;

pub struct Previews {
    base: Url,
    key: hmac::Key,
}

impl Previews {
    pub fn new(base: &str, key: &[u8]) -> anyhow::Result<Self> {
        let is_origin = |url: &Url| {
            matches!(url.scheme(), "http" | "https")
                && url.domain().is_some()
                && url.as_str() == url.origin().ascii_serialization() + "/"
        };
        let base = Url::parse(base).ok().filter(is_origin).with_context(|| {
            format!("preview_url is {base:?}, and must be like https://preview.example.com")
        })?;
        Ok(Self { base, key: hmac::Key::new(hmac::HMAC_SHA256, key) })
    }

    /// What follows a preview's own label in its host name, with any port.
    pub fn domain(&self) -> &str {
        self.base.authority()
    }

    pub fn issue(&self, id: SandboxId, port: u16, ttl_s: Option<u64>) -> Result<Preview> {
        let ttl_s =
            Some(ttl_s.unwrap_or(DEFAULT_TTL_S)).filter(|ttl_s| (1..=MAX_TTL_S).contains(ttl_s));
        let ttl_s =
            ttl_s.ok_or_else(|| ApiError::invalid(format!("ttl_s must be 1 to {MAX_TTL_S}")))?;
        let expires_at = Timestamp::now() + Duration::from_secs(ttl_s);
        let (label, expiry) = (format!("{port}-{id}"), expires_at.as_millisecond());
        let tag = hmac::sign(&self.key, format!("{label} {expiry}").as_bytes());
        let (scheme, rest) = (self.base.scheme(), &self.base[url::Position::BeforeHost..]);
        let url = format!(
            "{scheme}://{label}.{rest}?{NAME}{expiry}.{}",
            BASE64_URL_SAFE_NO_PAD.encode(tag)
        );
        Ok(Preview { url, expires_at })
    }

    /// Verifies the token, and returns the time until it expires.
    fn check(&self, label: &str, token: &str) -> Option<Duration> {
        let (expiry, tag) = token.split_once('.')?;
        let (message, tag) =
            (format!("{label} {expiry}"), BASE64_URL_SAFE_NO_PAD.decode(tag).ok()?);
        hmac::verify(&self.key, message.as_bytes(), &tag).ok()?;
        Timestamp::from_millisecond(expiry.parse().ok()?)
            .ok()?
            .duration_since(Timestamp::now())
            .try_into()
            .ok()
    }

    /// In a frame on another site, a browser keeps only a partitioned cookie, which needs TLS.
    fn cookie(&self, token: &str, left: Duration) -> String {
        let site = if self.base.scheme() == "https" { "None; Secure; Partitioned" } else { "Lax" };
        format!("{NAME}{token}; Path=/; Max-Age={}; HttpOnly; SameSite={site}", left.as_secs() + 1)
    }
}

/// The port and the sandbox, if the request is for a preview.
pub fn preview_target(headers: &HeaderMap) -> Option<(u16, String)> {
    let (label, _) = headers.get(HOST)?.to_str().ok()?.split_once('.')?;
    let (port, id) = label.split_once('-').filter(|(_, id)| id.starts_with("sb-"))?;
    Some((port.parse().ok()?, id.into()))
}

impl App {
    pub async fn preview(
        &self,
        (port, id): (u16, String),
        mut request: Request,
    ) -> Result<Response> {
        let (target, from_link) = take_from_query(&request);
        let (label, cookies) = (format!("{port}-{id}"), take_cookies(request.headers_mut()));
        let headers = request.headers();
        let header = |name| headers.get(name).and_then(|it| it.to_str().ok());
        let host = header("host").unwrap_or_default().to_owned();
        // All previews are same-site, so one preview's page could otherwise send requests with
        // another's cookie.
        let is_own = match (header("sec-fetch-site"), header("origin")) {
            (Some("same-origin"), _) | (None, None) => true,
            (Some(_), _) => {
                request.method() == Method::GET && header("sec-fetch-mode") == Some("navigate")
            }
            (None, Some(origin)) => origin.split_once("://").is_some_and(|(_, own)| own == host),
        };
        let check = |token: &String| self.previews.check(&label, token);
        let by_link = from_link.as_ref().and_then(|token| Some((token, check(token)?)));
        let by_cookie = || cookies.iter().filter(|_| is_own).find_map(check);
        let left = by_link.map(|(_, left)| left).or_else(by_cookie).ok_or_else(|| {
            ApiError::new(
                StatusCode::UNAUTHORIZED,
                ErrorCode::Unauthorized,
                "this preview's link is missing, wrong or expired; ask for a new one",
            )
        })?;
        let cookie = by_link
            .and_then(|(token, _)| HeaderValue::try_from(self.previews.cookie(token, left)).ok());
        let (scheme, is_page) = (
            self.previews.base.scheme(),
            header("accept").is_some_and(|it| it.contains("text/html")),
        );
        if let Some(cookie) = cookie.clone().filter(|_| is_page && request.method() == Method::GET)
        {
            // Redirect, to keep the token out of the address bar, the history and the referrer.
            let location = [(LOCATION, format!("{scheme}://{host}{target}"))];
            return Ok((StatusCode::SEE_OTHER, location, [(SET_COOKIE, cookie)]).into_response());
        }

        *request.uri_mut() =
            target.parse().map_err(|_| ApiError::invalid("the path is not valid"))?;
        // The sandbox's server may use this header for its own login, but must not see a Kindling
        // key.
        if holder(self, request.headers()).is_ok() {
            request.headers_mut().remove(AUTHORIZATION);
        }
        let scheme = HeaderValue::from_static(if scheme == "https" { "https" } else { "http" });
        request.headers_mut().insert("x-forwarded-proto", scheme);
        let guest = proxy::connect(self, &self.runtime.tenants.admin(), id.parse()?, port).await?;
        let mut response = proxy::forward(self, guest, request, Some(left)).await?;
        confine_cookies(response.headers_mut(), cookie);
        Ok(response)
    }
}

/// Returns the request's target without the token, and the token.
fn take_from_query(request: &Request) -> (String, Option<String>) {
    let pairs = request.uri().query().into_iter().flat_map(|query| query.split('&'));
    let (tokens, rest): (Vec<_>, Vec<_>) = pairs.partition(|pair| pair.starts_with(NAME));
    let mark = if rest.is_empty() { "" } else { "?" };
    let target = format!("{}{mark}{}", request.uri().path(), rest.join("&"));
    (target, tokens.last().map(|pair| pair[NAME.len()..].into()))
}

/// Takes the tokens out of the cookies.
fn take_cookies(headers: &mut HeaderMap) -> Vec<String> {
    let all =
        headers.get_all(COOKIE).iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    let (tokens, rest): (Vec<_>, Vec<_>) =
        all.map(<[u8]>::trim_ascii).partition(|it| it.starts_with(NAME.as_bytes()));
    let tokens =
        tokens.iter().map(|it| String::from_utf8_lossy(&it[NAME.len()..]).into()).collect();
    match HeaderValue::from_bytes(&rest.join(&b"; "[..])) {
        Ok(rest) if !rest.is_empty() => headers.insert(COOKIE, rest),
        _ => headers.remove(COOKIE),
    };
    tokens
}

/// Restricts the cookies that a sandbox sets to its own host name.
pub fn confine_cookies(headers: &mut HeaderMap, ours: Option<HeaderValue>) {
    let confine = |cookie: &HeaderValue| {
        let is_domain = |part: &[u8]| part.trim_ascii().to_ascii_lowercase().starts_with(b"domain");
        let parts = cookie.as_bytes().split(|byte| *byte == b';').enumerate();
        let kept: Vec<_> =
            parts.filter(|(at, part)| *at == 0 || !is_domain(part)).map(|it| it.1).collect();
        HeaderValue::from_bytes(&kept.join(&b';')).ok()
    };
    let cookies: Vec<_> =
        headers.get_all(SET_COOKIE).iter().filter_map(confine).chain(ours).collect();
    headers.remove(SET_COOKIE);
    headers.extend(cookies.into_iter().map(|cookie| (SET_COOKIE, cookie)));
}

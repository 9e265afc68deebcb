//! Finds the host that a request is for, and removes the headers that must not be forwarded.

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::{Method, Version};

use crate::audit::truncate;
use crate::hop_headers::HOP_HEADERS;
use crate::policy::{Host, split_port};
use crate::refusal::Refusal;

/// With these headers, some servers would use a method or path that the secret does not allow.
pub const OVERRIDES: [&str; 5] = [
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// A request can name its host in its target and in any number of `Host` headers. All must agree
/// with each other and with the connection's port. Returns the host, and the first authority as it
/// was written.
pub fn host_of(request: &Parts, port: u16) -> Result<(Host, Authority), Refusal> {
    let headers = request.headers.get_all(header::HOST).iter().map(HeaderValue::as_bytes);
    let mut named =
        request.uri.authority().map(|it| it.as_str().as_bytes()).into_iter().chain(headers);
    let parse = |text: &[u8]| {
        let authority = Authority::try_from(text).ok()?;
        let (host, own) = split_port(authority.as_str())?;
        own.is_none_or(|own| own == port).then_some((Host::parse(host)?, authority))
    };
    let first = named.next().ok_or_else(|| Refusal::forbidden("the request has no Host"))?;
    let wrong = |how| {
        Refusal::forbidden(format!(
            "the Host {:?} {how}",
            truncate(&String::from_utf8_lossy(first))
        ))
    };
    let (host, authority) =
        parse(first).ok_or_else(|| wrong(format!("is not a valid host for port {port}")))?;
    if !named.all(|other| parse(other).is_some_and(|(other, _)| other == host)) {
        return Err(wrong("is not the only one in the request".into()));
    }
    Ok((host, authority))
}

/// WebSocket is the only upgrade that is forwarded. After `h2c`, for example, requests would go
/// unchecked.
pub fn asks_for_websocket(request: &Parts) -> bool {
    (&request.method, request.version) == (&Method::GET, Version::HTTP_11)
        && lists(&request.headers, header::UPGRADE, "websocket")
}

pub fn lists(headers: &HeaderMap, name: HeaderName, word: &str) -> bool {
    list_items(headers, name).any(|own| own.eq_ignore_ascii_case(word))
}

fn list_items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|list| list.split(',')).map(str::trim)
}

pub fn remove_hop_headers(headers: &mut HeaderMap, keeps_websocket: bool) {
    let mut named: Vec<HeaderName> =
        list_items(headers, header::CONNECTION).filter_map(|name| name.parse().ok()).collect();
    // The body is re-framed, and a `Content-Length` sent with chunked encoding is not reliable.
    named.extend(headers.contains_key(header::TRANSFER_ENCODING).then_some(header::CONTENT_LENGTH));
    for name in named.iter().chain(&HOP_HEADERS) {
        headers.remove(name);
    }
    if keeps_websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
}

/// HTTP/2 allows several `Cookie` headers, but HTTP/1.1 allows only one.
pub fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<_> =
        headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}

#[cfg(test)]
mod tests {
    use hyper::Request;

    use super::*;

    fn host(target: &str, headers: &[&str]) -> Option<String> {
        let request =
            headers.iter().fold(Request::get(target), |it, host| it.header("host", *host));
        host_of(&request.body(()).unwrap().into_parts().0, 443)
            .ok()
            .map(|(host, _)| host.to_string())
    }

    #[test]
    fn a_request_names_one_host_or_none() {
        assert_eq!(host("/", &["A.test.:443"]).as_deref(), Some("a.test"));
        assert_eq!(host("https://a.test/", &["a.test"]).as_deref(), Some("a.test"));
        assert_eq!(host("https://[2001:db8::1]/", &[]).as_deref(), Some("[2001:db8::1]"));
        for (target, headers) in [
            ("/", &[][..]),
            ("/", &["a.test", "b.test"]),
            ("/", &["a.test, b.test"]),
            ("/", &["a.test:444"]),
            ("/", &["a.test:443@b.test"]),
            ("/", &["b.test@a.test"]),
            ("https://b.test/", &["a.test"]),
        ] {
            assert_eq!(host(target, headers), None, "{target} {headers:?}");
        }
    }
}

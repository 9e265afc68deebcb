//! The port proxy under the API's own origin. A sandbox's responses must not affect that origin.

use axum::extract::Request;
use axum::http::header::{self, HeaderName};
use axum::http::{HeaderMap, HeaderValue};
use axum::response::Response;
use kindling_model::ErrorBody;
use url::Url;

use super::{parse_port, proxy};
use crate::State;
use crate::auth::{Who, key_in};
use crate::error::{ApiError, Result};
use crate::extract::parse_id;

/// Response headers that a browser or client would apply to the whole origin.
const ORIGIN_HEADERS: [&str; 9] = [
    "access-control-allow-credentials",
    "access-control-allow-origin",
    "alt-svc",
    "clear-site-data",
    "nel",
    "refresh",
    "service-worker-allowed",
    "set-cookie",
    "strict-transport-security",
];

/// Send a request to a server in a sandbox
///
/// Any method works, and so do WebSockets. The API key is taken out of the request.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/ports/{port}/{path}", operation_id = "proxy",
    params(("id" = String, Path), ("port" = u16, Path), ("path" = String, Path)), responses(
    (status = 200, description = "The server's reply, whatever its status"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn by_path(app: State, Who(caller): Who, mut request: Request) -> Result<Response> {
    let uri = request.uri().clone();
    // The path is forwarded as written, without decoding.
    let parts: Vec<_> = uri.path().splitn(7, '/').collect();
    let (id, rest) = (parse_id(parts[3])?, parts.get(6).unwrap_or(&""));
    app.runtime.lifecycle.sandboxes.get(&caller, id)?;
    let (port, prefix) = (parse_port(parts[5])?, parts[..6].join("/"));
    let target =
        format!("/{rest}{}", uri.query().map(|query| format!("?{query}")).unwrap_or_default());
    let invalid = || ApiError::invalid("the path is not valid");
    let inner = Url::parse(&format!("http://localhost:{port}{target}")).map_err(|_| invalid())?;
    *request.uri_mut() = target.parse().map_err(|_| invalid())?;
    let headers = request.headers_mut();
    remove_key(headers);
    for (name, value) in
        [("host", format!("localhost:{port}")), ("x-forwarded-prefix", prefix.clone())]
    {
        headers.insert(name, value.try_into().map_err(|_| invalid())?);
    }

    let guest = proxy::connect(&app, &caller, id, port).await?;
    let mut response = proxy::forward(&app, guest, request, None).await?;
    let headers = response.headers_mut();
    ORIGIN_HEADERS.into_iter().for_each(|name| drop(headers.remove(name)));
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if let Some(location) = headers.remove(header::LOCATION) {
        match relocate(&location, &inner, &prefix) {
            Some(location) => headers.insert(header::LOCATION, location),
            None => headers.insert("kindling-location", location),
        };
    }
    Ok(response)
}

/// Some clients repeat their key in other headers.
fn remove_key(headers: &mut HeaderMap) {
    let key = key_in(headers).unwrap_or_default();
    let holds = |value: &HeaderValue| memchr::memmem::find(value.as_bytes(), key).is_some();
    let names: Vec<HeaderName> =
        headers.iter().filter(|(_, value)| holds(value)).map(|(name, _)| name.clone()).collect();
    names.into_iter().chain([header::AUTHORIZATION]).for_each(|name| drop(headers.remove(name)));
}

/// A client resends its API key when it follows a redirect, so only redirects to the same server in
/// the sandbox are kept.
fn relocate(location: &HeaderValue, from: &Url, prefix: &str) -> Option<HeaderValue> {
    let to = from.join(location.to_str().ok()?).ok()?;
    let is_local = matches!(to.host_str()?, "localhost" | "127.0.0.1" | "0.0.0.0" | "[::1]");
    // Some clients percent-decode a path before they resolve `..`.
    let climbs = to.path().to_lowercase().replace("%2e", ".").contains("..");
    let rest = &to[url::Position::BeforePath..];
    let is_own = is_local
        && to.port_or_known_default() == from.port_or_known_default()
        && to.scheme() == "http";
    format!("{prefix}{rest}").try_into().ok().filter(|_| is_own && !climbs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_stays_under_the_port_or_is_none() {
        let from = Url::parse("http://localhost:8000/a/b").unwrap();
        let to = |text| relocate(&HeaderValue::from_static(text), &from, "/P");
        for (location, expected) in [
            ("c?q", "/P/a/c?q"),
            ("../../../v1/keys", "/P/v1/keys"),
            ("http://127.0.0.1:8000", "/P/"),
        ] {
            assert_eq!(to(location).unwrap(), expected);
        }
        for location in [
            "//example.com/",
            "http://localhost:7070/v1/keys",
            "\\\\example.com",
            "/..%2f..%2fkeys",
        ] {
            assert_eq!(to(location), None, "{location}");
        }
    }
}

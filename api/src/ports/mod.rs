//! The ways to a port in a sandbox: by path for programs, by preview for browsers, and raw TCP.

pub mod by_path;
mod preview;
pub mod proxy;

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::{IntoResponse, Response};
use kindling_model::{CreatePreview, ErrorBody, Preview};

pub use self::preview::{Previews, confine_cookies, preview_target};
use crate::State;
use crate::auth::Who;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Id, IdAndName};

/// Make a link by which a browser reaches a port, with no API key
#[utoipa::path(post, path = "/v1/sandboxes/{id}/previews", params(("id" = String, Path)),
    request_body = CreatePreview, responses(
    (status = 201, description = "The link", body = Preview),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn create_preview(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(request, _): Body<CreatePreview>,
) -> Result<(StatusCode, Json<Preview>)> {
    app.runtime.lifecycle.sandboxes.get(&caller, id)?;
    let port = parse_port(&request.port.to_string())?;
    Ok((StatusCode::CREATED, Json(app.previews.issue(id, port, request.ttl_s)?)))
}

/// Open a TCP connection to a port
///
/// Send `Connection: upgrade` and `Upgrade: tcp`.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/tunnels/{port}",
    params(("id" = String, Path), ("port" = u16, Path)), responses(
    (status = 101, description = "The connection now leads to the port"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn tunnel(
    app: State,
    Who(caller): Who,
    IdAndName(id, port): IdAndName,
    mut request: Request,
) -> Result<Response> {
    app.runtime.lifecycle.sandboxes.get(&caller, id)?;
    if request.headers().get(UPGRADE).is_none_or(|wanted| wanted != "tcp") {
        return Err(ApiError::invalid("send the headers `Connection: upgrade` and `Upgrade: tcp`"));
    }
    let guest = proxy::connect(&app, &caller, id, parse_port(&port)?).await?;
    proxy::join(&app, hyper::upgrade::on(&mut request), async { Some(guest) }, None);
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, "tcp")])
        .into_response())
}

fn parse_port(text: &str) -> Result<u16> {
    let port = text.parse().ok().filter(|port| *port > 0);
    port.ok_or_else(|| ApiError::invalid(format!("the port is {text:?}, and must be 1 to 65535")))
}

//! A sandbox's ports, as `PORT-ID.DOMAIN` or by the headers that name them.

use axum::extract::{FromRequest, Request};
use axum::http::header::{CONTENT_LENGTH, HOST};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use kindling_model::{ErrorCode, Pairs, SandboxId};
use serde_json::{Map, Value, json};

use super::envd;
use super::errors::not_running;
use super::names::{self, Purpose};
use crate::error::{ApiError, Result};
use crate::extract::{Body, parse_id};
use crate::ports::{confine_cookies, proxy};
use crate::{State, auth};

/// Where the code interpreter listens.
const INTERPRETER_PORT: u16 = 49999;

pub async fn forward(app: State, mut request: Request) -> Result<Response> {
    let headers = request.headers();
    let (port, id) =
        names::addressed(headers).ok_or_else(|| ApiError::invalid("no port is named"))?;
    let id = parse_id(&id).map_err(not_running)?;
    let view = match envd::find_reachable(&app, id) {
        Err(error) if error.code == ErrorCode::NotRunning => return Ok(not_found(id, error)),
        found => found?,
    };
    let has = |purpose| app.e2b.tokens.holder(purpose, headers) == Some(id);
    // The SDKs send no access token with their calls about contexts.
    let is_exempt =
        request.uri().path().starts_with("/contexts") && names::by_host_name(headers).is_none();
    let runs_code = port == INTERPRETER_PORT && !is_exempt;
    let notes = view.e2b_settings();
    if !has(Purpose::Access) && (runs_code || !(notes.is_public || has(Purpose::Traffic))) {
        let needed = if runs_code { Purpose::Access } else { Purpose::Traffic };
        let message = format!("this port needs the sandbox's token in {}", needed.header());
        return Err(ApiError::new(StatusCode::FORBIDDEN, ErrorCode::Forbidden, message));
    }

    remove_credentials(&app, &mut request);
    let mask = notes.host_mask.map(|mask| mask.replace("${PORT}", &port.to_string()));
    if let Some(mask) = mask.and_then(|mask| HeaderValue::try_from(mask).ok())
        && let Some(host) = request.headers_mut().insert(HOST, mask)
    {
        request.headers_mut().insert("x-forwarded-host", host);
    }
    if runs_code && request.uri().path() == "/execute" {
        request = with_env(&app, request, view.variables()).await?;
    }
    let guest = proxy::connect(&app, &app.runtime.tenants.admin(), id, port).await;
    let guest = guest.map_err(|error| match error.code {
        ErrorCode::GuestError => {
            ApiError { message: format!("The port is not open: {}", error.message), ..error }
        }
        _ => error,
    })?;
    let mut response = proxy::forward(&app, guest, request, None).await?;
    confine_cookies(response.headers_mut(), None);
    Ok(response)
}

/// The reply of E2B's proxy, word for word, and the reason.
fn not_found(id: SandboxId, ApiError { status, message, reroute, .. }: ApiError) -> Response {
    let body = json!({"code": status.as_u16(), "message": "The sandbox was not found", "sandboxId": id.e2b_form(), "reason": message});
    (status, Extension(reroute), Json(body)).into_response()
}

/// Removes Kindling's credentials. Other values stay, as the sandbox's server may use these
/// headers.
fn remove_credentials(app: &State, request: &mut Request) {
    let headers = request.headers_mut();
    for purpose in [Purpose::Access, Purpose::Traffic] {
        if app.e2b.tokens.holder(purpose, headers).is_some() {
            headers.remove(purpose.header());
        }
    }
    if auth::holder(app, headers).is_ok() {
        headers.remove("authorization");
    }
    if headers.get("x-api-key").is_some_and(|key| auth::holder_of(app, key.as_bytes()).is_ok()) {
        headers.remove("x-api-key");
    }
}

/// Adds the sandbox's environment variables to the request, since the interpreter was started
/// before they were set.
async fn with_env(app: &State, request: Request, env: Pairs) -> Result<Request> {
    let (mut head, body) = request.into_parts();
    let Body(mut fields, _reservation) =
        Body::<Map<_, Value>>::from_request(Request::new(body), app).await?;
    fields.insert("sandbox_env".into(), json!(env));
    let body = Value::from(fields).to_string();
    head.headers.insert(CONTENT_LENGTH, body.len().into());
    Ok(Request::from_parts(head, body.into()))
}

//! The routes, and the OpenAPI document that is made from them.

pub mod commands;
mod egress;
mod host;
mod sandboxes;
mod tenants;

use std::sync::Arc;

use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::get;
use axum::{Router, middleware};
use bytes::Bytes;
use kindling_client::model::{Chunk, Decision, Exit, Start};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::error::ApiError;
use crate::{App, auth};

#[derive(OpenApi)]
#[openapi(
    info(title = "Kindling", description = "A microVM for each AI-agent task"),
    components(schemas(Start, Chunk, Exit, Decision)),
    security(("key" = []))
)]
struct Document;

pub fn router(app: App) -> Router {
    let app = Arc::new(app);
    let (router, mut document) = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(host::pools))
        .routes(routes!(host::resize_pool))
        .routes(routes!(host::metrics))
        .routes(routes!(tenants::issue_key, tenants::keys))
        .routes(routes!(tenants::revoke_key))
        .routes(routes!(tenants::set_quota))
        // A layer guards the routes above it.
        .route_layer(middleware::from_fn(auth::require_admin))
        .routes(routes!(sandboxes::create, sandboxes::list))
        .routes(routes!(sandboxes::get, sandboxes::delete))
        .routes(routes!(commands::exec))
        .routes(routes!(commands::run))
        .routes(routes!(egress::set_network))
        .routes(routes!(egress::put_secret, egress::delete_secret))
        .routes(routes!(egress::secrets))
        .routes(routes!(egress::audit))
        .routes(routes!(tenants::tenants))
        .routes(routes!(host::templates))
        .routes(routes!(host::status))
        .route_layer(middleware::from_fn_with_state(app.clone(), auth::require_key))
        .routes(routes!(host::health))
        .split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("key", bearer);
    let document = Bytes::from(document.to_json().expect("the document is plain data"));
    router
        .route("/openapi.json", get(async || ([(CONTENT_TYPE, "application/json")], document)))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .with_state(app)
}

async fn no_route(uri: Uri) -> ApiError {
    let message = format!("there is no route {}; /openapi.json lists them", uri.path());
    ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}

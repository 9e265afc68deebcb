//! The routes, and the OpenAPI document that is made from them.

mod checkpoints;
mod commands;
mod customer_keys;
mod egress;
mod file_system;
mod files;
mod host;
mod lifecycle;
mod metering;
mod nodes;
mod sandboxes;
mod templates;
mod tenants;
mod volumes;

use std::sync::Arc;

use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{any, get};
use axum::{Router, middleware};
use bytes::Bytes;
use kindling_model::ErrorCode;
use kindling_model::{Chunk, Decision, Exit, FileChange, LifeEvent, Lost, Start};
use serde_json::json;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use self::files::download;
pub use self::host::{METRICS_TYPE, health};
pub use self::sandboxes::{Created, server_timing};
use crate::error::ApiError;
use crate::ports::{self, by_path::by_path};
use crate::{App, auth};

#[derive(OpenApi)]
#[openapi(
    info(title = "Kindling", description = "A microVM for each AI-agent task"),
    components(schemas(Start, Chunk, Lost, Exit, Decision, FileChange, LifeEvent)),
    paths(ports::by_path::by_path),
    security(("key" = []))
)]
struct Document;

pub fn router(app: Arc<App>) -> Router {
    let (router, mut document) = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(host::pools))
        .routes(routes!(host::resize_pool))
        .routes(routes!(host::metrics))
        .routes(routes!(host::store_usage))
        .routes(routes!(host::prune_store))
        .routes(routes!(host::drain, host::end_drain))
        .routes(routes!(tenants::issue_key, tenants::keys))
        .routes(routes!(tenants::revoke_key))
        .routes(routes!(tenants::set_quota))
        .routes(routes!(tenants::delete_tenant))
        .routes(routes!(tenants::set_ceiling, tenants::remove_ceiling))
        .routes(routes!(tenants::rotate_admin_key))
        .routes(routes!(customer_keys::set_customer_key))
        .routes(routes!(customer_keys::rotate_customer_key))
        .routes(routes!(host::back_up))
        .routes(routes!(nodes::nodes))
        .routes(routes!(nodes::drain_node, nodes::end_node_drain))
        // A layer applies only to the routes added before it.
        .route_layer(middleware::from_fn(auth::require_admin))
        .routes(routes!(sandboxes::create, sandboxes::list))
        .routes(routes!(sandboxes::get, sandboxes::update, sandboxes::delete))
        .routes(routes!(sandboxes::usage))
        .routes(routes!(lifecycle::pause))
        .routes(routes!(lifecycle::suspend))
        .routes(routes!(lifecycle::wake))
        .routes(routes!(lifecycle::fork))
        .routes(routes!(lifecycle::life_events))
        .routes(routes!(checkpoints::create_checkpoint, checkpoints::checkpoints_of))
        .routes(routes!(checkpoints::checkpoints))
        .routes(routes!(checkpoints::delete_checkpoint))
        .routes(routes!(checkpoints::rollback))
        .routes(routes!(commands::exec, commands::commands))
        .routes(routes!(commands::command))
        .routes(routes!(commands::events))
        .routes(routes!(commands::stdin))
        .routes(routes!(commands::signal))
        .routes(routes!(commands::resize))
        .routes(routes!(commands::run))
        .routes(routes!(egress::set_network))
        .routes(routes!(egress::set_secrets))
        .routes(routes!(metering::metered_usage))
        .routes(routes!(metering::logs))
        .routes(routes!(tenants::ceiling))
        .routes(routes!(egress::put_secret, egress::delete_secret))
        .routes(routes!(egress::secrets))
        .routes(routes!(egress::audit))
        .routes(routes!(tenants::tenants))
        .routes(routes!(customer_keys::customer_key))
        .routes(routes!(volumes::create_volume, volumes::volumes))
        .routes(routes!(volumes::volume, volumes::update_volume, volumes::delete_volume))
        .merge(files())
        .routes(routes!(files::watch))
        .routes(routes!(ports::create_preview))
        .routes(routes!(ports::tunnel))
        .route("/v1/sandboxes/{id}/ports/{port}", any(by_path))
        .route("/v1/sandboxes/{id}/ports/{port}/", any(by_path))
        .route("/v1/sandboxes/{id}/ports/{port}/{*path}", any(by_path))
        .routes(routes!(templates::templates, templates::build_template))
        .routes(routes!(templates::delete_template))
        .routes(routes!(templates::upload))
        .routes(routes!(templates::builds))
        .routes(routes!(templates::build, templates::cancel_build))
        .routes(routes!(templates::build_events))
        .routes(routes!(host::status))
        .route_layer(middleware::from_fn_with_state(app.clone(), auth::require_key))
        .routes(routes!(host::health))
        .split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("key", bearer);
    // `Sandbox` cannot gain a field without breaking programs that use the client crate.
    let (mut document, about) =
        (json!(document), "In a fleet, and for the admin key: the node that has it.");
    document["components"]["schemas"]["Sandbox"]["properties"]["node"] =
        json!({"type": "string", "description": about});
    let document = Bytes::from(document.to_string());
    router
        .route("/openapi.json", get(async || ([(CONTENT_TYPE, "application/json")], document)))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .with_state(app)
}

fn files() -> OpenApiRouter<Arc<App>> {
    let all = [
        routes!(files::read, files::write, files::remove),
        routes!(files::read_tar, files::write_tar),
        routes!(files::stat),
        routes!(files::list),
        routes!(files::make_folder),
        routes!(files::move_file),
    ];
    let both = all.into_iter().flat_map(|it| [file_system::for_volumes(it.clone()), it]);
    both.fold(OpenApiRouter::new(), OpenApiRouter::routes)
}

async fn no_route(uri: Uri) -> ApiError {
    let message = format!("there is no route {}; /openapi.json lists them", uri.path());
    ApiError::new(StatusCode::NOT_FOUND, ErrorCode::NotFound, message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, ErrorCode::MethodNotAllowed, message)
}

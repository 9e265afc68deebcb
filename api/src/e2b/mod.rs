//! E2B's API, as a translation onto the runtime: its control plane, the data plane of its `envd`,
//! and ports by host name. Nothing of E2B's runs in a guest.

mod envd;
mod errors;
mod lifecycle;
mod listing;
mod logs;
mod metrics;
mod names;
mod network;
mod ports;
mod sandboxes;
mod secrets;
mod snapshots;
mod template_names;
mod templates;
mod view;
mod volumes;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post, put};
use kindling_model::{ErrorCode, SandboxId};

pub use self::envd::has_signer;
pub use self::errors::ErrorForm;
use self::errors::unsupported;
pub use self::names::{Plane, named_sandbox};
pub use self::template_names::likely_key as likely_template_key;
use crate::error::{ApiError, Result};
use crate::{App, State, auth};

/// The state of the E2B API. Only the tokens survive a daemon restart.
pub struct Surface {
    tokens: names::Tokens,
    /// What follows `PORT-ID.` in a port's host name.
    domain: String,
    has_tls: bool,
    watchers: envd::Watchers,
    drafts: templates::Drafts,
    /// Allows one search at a time for a signed URL's sandbox, since anyone can trigger a search.
    search_turn: Arc<tokio::sync::Mutex<()>>,
}

impl Surface {
    pub fn new(key: &[u8], domain: String, has_tls: bool) -> Self {
        let (watchers, drafts, search_turn) = Default::default();
        Self { tokens: names::Tokens::new(key), domain, has_tls, watchers, drafts, search_turn }
    }

    /// Ends its links for uploads.
    pub fn forget_tenant(&self, owner: &kindling_runtime::Caller) {
        self.drafts.forget_tenant(owner);
    }

    /// Whether the request has the token for this sandbox's commands and files.
    pub fn gives_access(&self, headers: &HeaderMap, id: SandboxId) -> bool {
        self.tokens.holder(names::Purpose::Access, headers) == Some(id)
    }
}

pub struct Routers {
    control: Router,
    envd: Router,
    ports: Router,
}

impl Routers {
    pub fn new(app: &Arc<App>) -> Self {
        let finish = |router: Router<Arc<App>>| {
            router.fallback(no_route).method_not_allowed_fallback(no_route)
        };
        let (control, ports) = (finish(control(app)), Router::new().fallback(ports::forward));
        let [envd, ports] = [finish(envd::router()), ports]
            .map(|it| it.layer(middleware::from_fn(errors::as_envd)).with_state(app.clone()));
        let control = control.layer(middleware::map_response(errors::as_control));
        Self { control: control.with_state(app.clone()), envd, ports }
    }

    /// Returns the router for an E2B request.
    pub fn pick(&self, uri: &Uri, headers: &HeaderMap) -> Option<&Router> {
        Some(match Plane::of(uri, headers)? {
            Plane::Control => &self.control,
            Plane::Envd => &self.envd,
            Plane::Ports => &self.ports,
        })
    }
}

fn control(app: &Arc<App>) -> Router<Arc<App>> {
    Router::new()
        .route("/sandboxes", post(sandboxes::create).get(listing::running))
        .route("/v2/sandboxes", post(sandboxes::create).get(listing::all))
        .route("/sandboxes/{id}", get(sandboxes::info).delete(sandboxes::kill))
        .route("/sandboxes/metrics", get(no_route))
        .route("/sandboxes/{id}/metrics", get(metrics::history))
        .route("/sandboxes/{id}/logs", get(logs::first_version))
        .route("/v2/sandboxes/{id}/logs", get(logs::second_version))
        .route("/sandboxes/{id}/refreshes", post(lifecycle::refresh))
        .route("/sandboxes/{id}/resume", post(lifecycle::connect))
        .route("/secrets", post(secrets::create).get(secrets::list))
        .route("/secrets/{id}", get(secrets::info).post(secrets::update).delete(secrets::delete))
        .route("/sandboxes/{id}/network", put(network::update))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/paused-retention", put(lifecycle::set_retention))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/fork", post(lifecycle::fork))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(snapshots::list))
        .route("/v3/templates", post(templates::builds::request))
        .route("/templates/{id}/files/{hash}", get(templates::builds::upload_link))
        .route("/v2/templates/{id}/builds/{build}", post(templates::builds::start))
        .route("/templates/{id}/builds/{build}/status", get(templates::status::status))
        .route("/templates/aliases/{name}", get(templates::alias))
        .route("/templates/tags", post(templates::tags::assign).delete(templates::tags::remove))
        .route("/templates/{id}/tags", get(templates::tags::list))
        .route("/templates", get(templates::listing::all))
        .route("/v2/templates", get(templates::listing::page))
        .route("/v2/templates/{id}", get(templates::listing::one))
        .route("/templates/{id}", get(templates::listing::one).delete(templates::remove))
        .route("/volumes", post(volumes::create).get(volumes::list))
        .route("/volumes/{id}", get(volumes::info).delete(volumes::delete))
        // A layer applies only to the routes added before it.
        .route_layer(middleware::from_fn_with_state(app.clone(), require_key))
        .route("/templates/uploads/{tenant}/{ticket}", put(templates::builds::upload))
        .merge(volumes::content::router())
}

async fn require_key(app: State, mut request: Request, next: Next) -> Result<Response> {
    let key = request.headers().get("x-api-key").ok_or_else(|| {
        let message = "the request has no API key; set E2B_API_KEY";
        ApiError::new(StatusCode::UNAUTHORIZED, ErrorCode::Unauthorized, message)
    })?;
    let caller = auth::holder_of(&app, key.as_bytes())?;
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

async fn no_route(method: Method, uri: Uri) -> ApiError {
    unsupported(format!("{method} {}", uri.path()))
}

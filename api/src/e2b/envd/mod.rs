//! The data plane: what E2B's `envd` serves in a guest, here served by the daemon.

mod connect;
mod files;
mod filesystem;
mod form;
mod process;
mod watch;

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use kindling_model::ErrorCode;
use kindling_model::{Pairs, SandboxId};
use kindling_runtime::Caller;
use kindling_runtime::guest::FileRequests;
use kindling_runtime::lifecycle::SandboxDetails;

pub use self::connect::{STREAM, refuse_stream};
pub use self::files::has_signer;
pub use self::watch::Watchers;
use super::errors::not_running;
use super::names::{self, Purpose};
use super::view::View;
use crate::App;
use crate::body::Sender;
use crate::error::{ApiError, Result};
use crate::extract::parse_id;

/// The user for a template that sets none.
pub const DEFAULT_USER: &str = kindling_model::E2B_USER;

const PROCESS: &str = "/process.Process";
const FILESYSTEM: &str = "/filesystem.Filesystem";

pub fn router() -> Router<Arc<App>> {
    let process = [
        ("Start", post(process::start)),
        ("Connect", post(process::connect)),
        ("List", post(process::list)),
        ("Update", post(process::update)),
        ("SendInput", post(process::send_input)),
        ("StreamInput", post(process::stream_input)),
        ("SendSignal", post(process::send_signal)),
        ("CloseStdin", post(process::close_stdin)),
    ];
    let filesystem = [
        ("Stat", post(filesystem::stat)),
        ("MakeDir", post(filesystem::make_dir)),
        ("Move", post(filesystem::rename)),
        ("ListDir", post(filesystem::list)),
        ("Remove", post(filesystem::remove)),
        ("WatchDir", post(watch::stream)),
        ("CreateWatcher", post(watch::create)),
        ("GetWatcherEvents", post(watch::poll)),
        ("RemoveWatcher", post(watch::remove)),
    ];
    let mut router = Router::new()
        .route("/health", get(health))
        .route("/envs", get(envs))
        .route("/files", get(files::download).post(files::upload));
    let calls =
        process.map(|it| (PROCESS, it)).into_iter().chain(filesystem.map(|it| (FILESYSTEM, it)));
    for (service, (method, handler)) in calls {
        router = router.route(&format!("{service}/{method}"), handler);
    }
    router
}

/// Whether the path is one of the Connect protocol's.
pub fn is_call(path: &str) -> bool {
    path.starts_with(PROCESS) || path.starts_with(FILESYSTEM)
}

/// A sandbox that the request is authorized for, and that is running or may be woken.
pub struct Guest {
    app: Arc<App>,
    /// Always the admin, since the sandbox's token has authorized the request already.
    caller: Caller,
    id: SandboxId,
    tenant: Sender,
    user: Option<String>,
    /// Those of E2B's variables that the sandbox does not set itself.
    variables: Pairs,
}

impl FromRequestParts<Arc<App>> for Guest {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let named = names::addressed(&parts.headers).map(|(_, id)| id);
        let id = app.e2b.tokens.holder(Purpose::Access, &parts.headers);
        let id = id.filter(|id| named.is_none_or(|named| parse_id(&named).ok() == Some(*id)));
        let id =
            id.ok_or_else(|| unauthorized("the sandbox's X-Access-Token is missing, or wrong"))?;
        let user =
            names::header(&parts.headers, "authorization").and_then(|it| it.strip_prefix("Basic "));
        let user = user.map(|text| {
            let text = BASE64_STANDARD.decode(text).ok().and_then(|it| String::from_utf8(it).ok());
            let name = text.as_deref().and_then(|text| text.rsplit_once(':')).map(|it| it.0.into());
            name.ok_or_else(|| ApiError::invalid("Authorization names no user"))
        });
        let guest = Self::new(app, id, user.transpose()?)?;
        parts.extensions.insert(guest.tenant.clone());
        Ok(guest)
    }
}

impl Guest {
    fn new(app: &Arc<App>, id: SandboxId, user: Option<String>) -> Result<Self> {
        let SandboxDetails { sandbox, env, .. } = find_reachable(app, id)?.details;
        let is_unset = |(name, _): &(String, _)| env.iter().all(|(own, _)| own != name);
        let variables = kindling_model::e2b_variables(id, &sandbox.template)
            .into_iter()
            .filter(is_unset)
            .collect();
        let tenant = Sender(sandbox.tenant);
        let user = user.filter(|name| !name.is_empty());
        Ok(Self {
            app: app.clone(),
            caller: app.runtime.tenants.admin(),
            id,
            tenant,
            user,
            variables,
        })
    }

    async fn file_requests(&self) -> Result<FileRequests> {
        let file_requests = self.app.runtime.guests.file_requests(
            &self.caller,
            self.id,
            self.user.clone(),
            DEFAULT_USER,
        );
        Ok(file_requests.await?)
    }
}

/// Unlike the native API, a request does not wake a sandbox unless its create asked for that.
pub fn find_reachable(app: &App, id: SandboxId) -> Result<View> {
    let view =
        View::find(app, &app.runtime.tenants.admin(), id).map_err(|it| not_running(it.message))?;
    if view.is_paused && !view.resumes() { Err(not_running("it is paused")) } else { Ok(view) }
}

fn unauthorized(message: &str) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, ErrorCode::Unauthorized, message)
}

/// Does not wake the sandbox.
async fn health(guest: Guest) -> Result<StatusCode> {
    let is_paused = find_reachable(&guest.app, guest.id)?.is_paused;
    if is_paused { Err(not_running("it is paused")) } else { Ok(StatusCode::NO_CONTENT) }
}

async fn envs(guest: Guest) -> Result<Json<Pairs>> {
    Ok(Json(find_reachable(&guest.app, guest.id)?.variables()))
}

//! Timeouts, pausing, resuming and forking. E2B's pause is a suspend, and its timeout a lease.

use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use jiff::Timestamp;
use kindling_model::{self as model, Fork};
use kindling_runtime::{Error, Lease};
use serde::Deserialize;
use serde_json::{Value, json};

use super::errors::{refuse_if_given, refuse_if_off, unsupported};
use super::names::Id;
use super::sandboxes::refuse_resize;
use super::view::{Handle, View};
use crate::State;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::Body;

pub const DEFAULT_TIMEOUT_S: u32 = 300;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Connect {
    timeout: Option<u32>,
    /// If false, a paused sandbox boots from its disk.
    memory: Option<bool>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

/// It never shortens the time of one that runs, and gives none to one that has no timeout.
pub async fn connect(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(request): Body<Connect>,
) -> Result<(StatusCode, Json<Handle>)> {
    let (view, term_s) =
        (View::find(&app, &caller, &id)?, request.timeout.unwrap_or(DEFAULT_TIMEOUT_S));
    let size = (view.dossier.size.vcpus, view.dossier.size.memory_mib);
    refuse_resize((request.cpu_count, request.memory_mb), size)?;
    let end = Timestamp::now() + Duration::from_secs(term_s.into());
    let extend = |lease: &mut Option<Lease>| {
        let short = lease.iter_mut().filter(|it| it.ends_at(model::State::Running) < Some(end));
        short.for_each(|lease| lease.begin(term_s));
    };
    // This comes first, so that no timeout follows the wake.
    app.runtime.amend_lease(&caller, &id, extend).await?;
    let sandbox = app.runtime.wake(&caller, &id, request.memory == Some(false)).await?;
    if view.is_paused {
        let begin = |lease: &mut Option<Lease>| lease.iter_mut().for_each(|it| it.begin(term_s));
        app.runtime.amend_lease(&caller, &id, begin).await?;
    }
    let mut handle = Handle::new(&app, sandbox, view.notes().is_public);
    (handle.cpu_count, handle.memory_mb) = (Some(size.0), Some(size.1));
    Ok((if view.is_paused { StatusCode::CREATED } else { StatusCode::OK }, Json(handle)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timeout {
    timeout: u32,
}

pub async fn set_timeout(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(Timeout { timeout }): Body<Timeout>,
) -> Result<StatusCode> {
    let view = View::find(&app, &caller, &id)?;
    if view.is_paused {
        return Err(Error::NotFound("the sandbox is paused; connect to it first".into()).into());
    }
    let begin =
        |lease: &mut Option<Lease>| lease.get_or_insert_with(|| view.lease()).begin(timeout);
    app.runtime.amend_lease(&caller, &id, begin).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Retention {
    paused_retention_seconds: Option<u32>,
}

pub async fn set_retention(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(request): Body<Retention>,
) -> Result<StatusCode> {
    if View::find(&app, &caller, &id)?.dossier.lease.is_none() {
        return Err(unsupported("a retention for a sandbox that has no timeout"));
    }
    let set = |lease: &mut Option<Lease>| {
        lease.iter_mut().for_each(|it| it.retention_s = request.paused_retention_seconds);
    };
    app.runtime.amend_lease(&caller, &id, set).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Value,
}

pub async fn pause(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(request): Body<Pause>,
) -> Result<StatusCode> {
    refuse_if_off("memory", request.memory)?;
    refuse_if_given([("requireHealthyGuest", &request.require_healthy_guest)])?;
    if View::find(&app, &caller, &id)?.dossier.sandbox.state == model::State::Suspended {
        return Err(Error::Conflict("the sandbox is paused already".into()).into());
    }
    app.runtime.suspend(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Forks {
    timeout: Option<u32>,
    count: Option<usize>,
}

/// All of the forks start, or none does.
pub async fn fork(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(Forks { timeout, count }): Body<Forks>,
) -> Result<(StatusCode, Json<Vec<Value>>)> {
    let view = View::find(&app, &caller, &id)?;
    let (is_public, term_s) = (view.notes().is_public, timeout.unwrap_or(DEFAULT_TIMEOUT_S));
    let lease = Lease { term_s, ..view.lease() };
    let forks = app.runtime.fork(&caller, &id, Fork { count, metadata: None }, Some(lease)).await?;
    let show = |child| json!({"sandbox": Handle::new(&app, child, is_public)});
    Ok((StatusCode::CREATED, Json(forks.into_iter().map(show).collect())))
}

//! Timeouts, pausing, resuming and forking. E2B's pause is a suspend, and its timeout is a
//! [`RunTimeout`].

use axum::Json;
use axum::http::StatusCode;
use kindling_model::{self as model, Fork};
use kindling_runtime::Error;
use kindling_runtime::journal::{RunTimeout, TimeoutChange};
use serde::Deserialize;
use serde_json::{Value, json};

use super::errors::{refuse_if_given, unsupported};
use super::sandboxes::{DEFAULT_TIMEOUT_S, refuse_resize};
use super::view::{Handle, View};
use crate::State;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Id};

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

/// Never shortens a running sandbox's timeout, and does not add one to a sandbox that has none.
pub async fn connect(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(request, _): Body<Connect>,
) -> Result<(StatusCode, Json<Handle>)> {
    let (view, seconds) =
        (View::find(&app, &caller, id)?, request.timeout.unwrap_or(DEFAULT_TIMEOUT_S));
    let size = (view.details.size.vcpus, view.details.size.memory_mib);
    refuse_resize((request.cpu_count, request.memory_mb), size)?;
    let (sandboxes, states) = (&app.runtime.lifecycle.sandboxes, &app.runtime.lifecycle.states);
    // Extend the timeout first, so that the old deadline cannot expire just after the wake.
    sandboxes.change_timeout(&caller, id, TimeoutChange::Extend(seconds)).await?;
    let sandbox = states.wake(&caller, id, request.memory == Some(false)).await?;
    if view.is_paused {
        sandboxes.change_timeout(&caller, id, TimeoutChange::Restart(seconds)).await?;
    }
    let mut handle = Handle::new(&app, sandbox, view.e2b_settings().is_public)?;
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
    Body(Timeout { timeout }, _): Body<Timeout>,
) -> Result<StatusCode> {
    let view = View::find(&app, &caller, id)?;
    if view.is_paused {
        return Err(Error::NotFound("the sandbox is paused; connect to it first".into()).into());
    }
    let change = TimeoutChange::RestartOrSet(RunTimeout { seconds: timeout, ..view.timeout() });
    app.runtime.lifecycle.sandboxes.change_timeout(&caller, id, change).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Refresh {
    duration: Option<u32>,
}

/// It never shortens the timeout.
pub async fn refresh(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(Refresh { duration }, _): Body<Refresh>,
) -> Result<StatusCode> {
    let change = TimeoutChange::Extend(duration.unwrap_or(DEFAULT_TIMEOUT_S));
    app.runtime.lifecycle.sandboxes.change_timeout(&caller, id, change).await?;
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
    Body(request, _): Body<Retention>,
) -> Result<StatusCode> {
    if View::find(&app, &caller, id)?.details.run_timeout.is_none() {
        return Err(unsupported("a retention for a sandbox that has no timeout"));
    }
    let change = TimeoutChange::Retention(request.paused_retention_seconds);
    app.runtime.lifecycle.sandboxes.change_timeout(&caller, id, change).await?;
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
    Body(request, _): Body<Pause>,
) -> Result<StatusCode> {
    refuse_if_given([("requireHealthyGuest", &request.require_healthy_guest)])?;
    let view = View::find(&app, &caller, id)?;
    if view.is_paused && view.details.sandbox.state == model::State::Suspended {
        return Err(Error::Conflict("the sandbox is paused already".into()).into());
    }
    let states = &app.runtime.lifecycle.states;
    match (request.memory, &view.details.run_timeout) {
        (Some(false), None) => {
            return Err(unsupported("a pause without memory for a sandbox that has no timeout"));
        }
        (Some(false), _) => states.suspend_without_memory(&caller, id).await?,
        _ => states.suspend(&caller, id).await?,
    };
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
    Body(Forks { timeout, count }, _): Body<Forks>,
) -> Result<(StatusCode, Json<Vec<Value>>)> {
    let view = View::find(&app, &caller, id)?;
    let (is_public, seconds) =
        (view.e2b_settings().is_public, timeout.unwrap_or(DEFAULT_TIMEOUT_S));
    let (request, timeout) =
        (Fork { count, metadata: None }, RunTimeout { seconds, ..view.timeout() });
    let forks =
        app.runtime.lifecycle.forker.fork(&caller, id, request, Some(timeout), None).await?;
    let show = |child| Ok(json!({"sandbox": Handle::new(&app, child, is_public)?}));
    Ok((StatusCode::CREATED, Json(forks.into_iter().map(show).collect::<Result<_>>()?)))
}

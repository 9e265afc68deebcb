//! E2B's volumes. They are the native API's volumes, known by their ids.

pub mod content;

use axum::Json;
use axum::http::StatusCode;
use kindling_model::{CreateVolume, Volume, VolumeId};
use kindling_runtime::{Caller, Error};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::auth::Who;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Id};
use crate::query::collect_pages;
use crate::{App, State};

/// E2B's volumes have no size. The native API can grow one.
const SIZE_MIB: u32 = 4096;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewVolume {
    name: String,
}

pub async fn create(
    app: State,
    Who(caller): Who,
    Body(NewVolume { name }, _): Body<NewVolume>,
) -> Result<(StatusCode, Json<Value>)> {
    let size_mib = Some(SIZE_MIB.min(app.runtime.config().limits.volume_mib));
    match app.runtime.volumes.create(&caller, CreateVolume { name, size_mib, from: None }).await {
        Err(Error::Conflict(message)) => Err(ApiError::invalid(message)),
        made => Ok((StatusCode::CREATED, with_token(&app, made?)?)),
    }
}

pub async fn list(app: State, Who(caller): Who) -> Result<Json<Vec<Value>>> {
    let (listings, caller) = (&app.runtime.listings, &caller);
    let fetch = |page| async move { listings.volumes(caller, &page).await };
    let show = |it: Volume| Some(json!({"volumeID": it.id, "name": it.name}));
    Ok(Json(collect_pages((None, false), usize::MAX, fetch, show).await?))
}

pub async fn info(app: State, Who(caller): Who, Id(id): Id<VolumeId>) -> Result<Json<Value>> {
    let (owner, name) = locate(&app, &caller, id)?;
    with_token(&app, app.runtime.volumes.get(&owner, &name)?)
}

pub async fn delete(app: State, Who(caller): Who, Id(id): Id<VolumeId>) -> Result<StatusCode> {
    let (owner, name) = locate(&app, &caller, id)?;
    app.runtime.volumes.delete(&owner, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn locate(app: &App, caller: &Caller, id: VolumeId) -> Result<(Caller, String)> {
    let found =
        Some(app.runtime.volumes.locate(id)?).filter(|(owner, _)| caller.sees(owner.tenant()));
    Ok(found.ok_or_else(|| id.unknown())?)
}

fn with_token(app: &App, Volume { id, name, .. }: Volume) -> Result<Json<Value>> {
    let token = app.e2b.tokens.for_volume(id.parse()?);
    Ok(Json(json!({"volumeID": id, "name": name, "token": token})))
}

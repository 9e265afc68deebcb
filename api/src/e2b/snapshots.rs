//! E2B's snapshots are checkpoints. A name is a label on one.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use kindling_model::{Checkpoint, CreateCheckpoint, DEFAULT_TEMPLATE, SnapshotId};
use kindling_runtime::lifecycle::{CheckpointFilter, cursor};
use kindling_runtime::{Caller, Error};
use serde::Deserialize;
use serde_json::{Value, json};

use super::view::View;
use super::{listing, template_names};
use crate::auth::Who;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Id, parse_id};
use crate::query::{Limit, Query, collect_pages};
use crate::{App, State};

const LABEL: &str = "e2b.name";
const MAX_NAME_BYTES: usize = 256;

/// A checkpoint with this label has memory too, and E2B's API boots from its disk. Its id has this tag.
const DISK_ONLY_LABEL: &str = "e2b.disk_only";
const DISK_ONLY_TAG: &str = ":disk";

pub struct Found {
    pub id: SnapshotId,
    pub has_memory: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ListQuery {
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    name: Option<String>,
    next_token: Option<String>,
    limit: Limit,
}

/// Replaces any older snapshot of the same name.
pub async fn create(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(new, _): Body<NewSnapshot>,
) -> Result<(StatusCode, Json<Value>)> {
    let tenant = View::find(&app, &caller, id)?.details.sandbox.tenant;
    let name = new.name.as_deref().map(tagged);
    if let Some(name) = &name {
        if name.len() > MAX_NAME_BYTES || name.starts_with(':') || as_id(name).is_some() {
            return Err(ApiError::invalid("a snapshot's name is 1 to 248 bytes, and unlike an id"));
        }
        if app.runtime.catalog.resolve(&caller, &template_names::key(name)).is_ok() {
            return Err(Error::Conflict(format!("{name} is a template's name")).into());
        }
    }
    let disk_only = (new.memory == Some(false)).then(|| (DISK_ONLY_LABEL.into(), "true".into()));
    let metadata =
        Some(name.clone().map(|name| (LABEL.into(), name)).into_iter().chain(disk_only).collect());
    let (checkpoints, request) =
        (&app.runtime.lifecycle.checkpoints, CreateCheckpoint { ttl_s: None, metadata });
    let made = checkpoints.create(&caller, id, request, None).await?;
    let namesakes = match name {
        Some(name) => named(&app, &caller, &tenant, name).await?,
        None => Vec::new(),
    };
    for old in namesakes.iter().filter(|old| old.created_at < made.created_at) {
        let _ = match &app.runtime.node {
            Some(node) => node.delete(&old.id).await,
            None => checkpoints.delete(&caller, old.id.parse()?).await,
        };
    }
    Ok((StatusCode::CREATED, Json(show(&made))))
}

/// Newest first.
pub async fn list(
    app: State,
    Who(caller): Who,
    Query(query): Query<ListQuery>,
) -> Result<Response> {
    let Ok(sandbox) = query.sandbox_id.as_deref().map(parse_id).transpose() else {
        return Ok(listing::page(Vec::new(), 0));
    };
    let (listings, caller, filter) =
        (&app.runtime.listings, &caller, &CheckpointFilter { sandbox, metadata: None });
    let is_named = |it: &Checkpoint, name: &String| {
        let own = name_of(it).into_iter().flat_map(|own| [Some(&**own), own.split(':').next()]);
        own.flatten().chain([&*it.id]).any(|own| own == name) || id_of(it) == *name
    };
    let select = |it: Checkpoint| {
        let is_wanted = !it.rolling && query.name.as_ref().is_none_or(|name| is_named(&it, name));
        is_wanted.then(|| (show(&it), cursor(it.created_at, &it.id)))
    };
    let fetch = |page| async move { listings.checkpoints(caller, filter, &page).await };
    let found =
        collect_pages((query.next_token.clone(), true), query.limit.0 + 1, fetch, select).await?;
    Ok(listing::page(found, query.limit.0))
}

/// Finds the checkpoint that a template name refers to. A real template of that name takes
/// precedence.
pub async fn find(app: &App, caller: &Caller, name: &str) -> Result<Option<Found>> {
    if name == DEFAULT_TEMPLATE
        || app.runtime.catalog.resolve(caller, &template_names::key(name)).is_ok()
    {
        return Ok(None);
    }
    if let Some(id) = as_id(name) {
        return Ok(Some(id));
    }
    let newest = Box::pin(named(app, caller, caller.tenant().as_str(), tagged(name))).await?.pop();
    Ok(newest.and_then(|it| as_id(&id_of(&it))))
}

/// A tenant's snapshots that have this name, oldest first.
async fn named(app: &App, caller: &Caller, tenant: &str, name: String) -> Result<Vec<Checkpoint>> {
    let filter = &CheckpointFilter { sandbox: None, metadata: Some((LABEL.into(), name)) };
    let fetch = |page| async move { app.runtime.listings.checkpoints(caller, filter, &page).await };
    collect_pages((None, false), usize::MAX, fetch, |it| (it.tenant == tenant).then_some(it)).await
}

fn as_id(name: &str) -> Option<Found> {
    let id = name.strip_suffix(":default").or(name.strip_suffix(DISK_ONLY_TAG)).unwrap_or(name);
    Some(Found { id: id.parse().ok()?, has_memory: !name.ends_with(DISK_ONLY_TAG) })
}

fn id_of(Checkpoint { id, metadata, .. }: &Checkpoint) -> String {
    if metadata.contains_key(DISK_ONLY_LABEL) { format!("{id}{DISK_ONLY_TAG}") } else { id.clone() }
}

fn tagged(name: &str) -> String {
    if name.contains(':') { name.into() } else { format!("{name}:default") }
}

fn name_of(checkpoint: &Checkpoint) -> Option<&String> {
    checkpoint.metadata.get(LABEL)
}

fn show(checkpoint: &Checkpoint) -> Value {
    let name = name_of(checkpoint);
    json!({"snapshotID": name.unwrap_or(&id_of(checkpoint)), "names": name.as_slice()})
}

//! E2B's snapshots are checkpoints. A name is a label on one.

use axum::Json;
use axum::extract::RawQuery;
use axum::http::StatusCode;
use axum::response::Response;
use kindling_model::{Checkpoint, CreateCheckpoint, DEFAULT_TEMPLATE};
use kindling_runtime::{Caller, Error};
use serde::Deserialize;
use serde_json::{Value, json};

use super::errors::refuse_if_off;
use super::names::{Id, inward};
use super::view::View;
use super::{listing, templates};
use crate::auth::Who;
use crate::error::{ApiError, Result};
use crate::extract::Body;
use crate::query::{self, DEFAULT_PAGE};
use crate::{App, State};

const LABEL: &str = "e2b.name";
const MAX_NAME_BYTES: usize = 256;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

/// It replaces an older one of the same name.
pub async fn create(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Body(new): Body<NewSnapshot>,
) -> Result<(StatusCode, Json<Value>)> {
    refuse_if_off("memory", new.memory)?;
    let tenant = View::find(&app, &caller, &id)?.dossier.sandbox.tenant;
    let name = new.name.as_deref().map(tagged);
    if let Some(name) = &name {
        if name.len() > MAX_NAME_BYTES || name.starts_with(':') || is_id(name) {
            return Err(ApiError::invalid("a snapshot's name is 1 to 248 bytes, and unlike an id"));
        }
        if app.runtime.has_template(&caller, &templates::key(name)) {
            return Err(Error::Conflict(format!("{name} is a template's name")).into());
        }
    }
    let metadata = name.clone().map(|name| [(LABEL.into(), name)].into());
    let made =
        app.runtime.checkpoint(&caller, &id, CreateCheckpoint { ttl_s: None, metadata }).await?;
    let is_replaced = |old: &Checkpoint| {
        old.tenant == tenant && old.created_at < made.created_at && name_of(old) == name.as_ref()
    };
    for old in name
        .iter()
        .flat_map(|_| app.runtime.checkpoints_where(&caller, is_replaced))
        .collect::<Vec<_>>()
    {
        let _ = app.runtime.delete_checkpoint(&caller, &old.id).await;
    }
    Ok((StatusCode::CREATED, Json(show(&made))))
}

/// Newest first.
pub async fn list(app: State, Who(caller): Who, RawQuery(query): RawQuery) -> Result<Response> {
    let (mut sandbox, mut name, mut before, mut limit) = (None, None, None, DEFAULT_PAGE);
    query::read(query, |parameter, text| {
        match parameter {
            "sandboxID" => sandbox = Some(inward(&text)),
            "name" => name = Some(text),
            "nextToken" => before = Some(text),
            "limit" => limit = query::page_size(&text)?,
            _ => return Err("expected sandboxID, name, nextToken or limit".into()),
        }
        Ok(())
    })?;
    let token = |it: &Checkpoint| format!("{:018}-{}", it.created_at.as_microsecond(), it.id);
    let is_named = |it: &Checkpoint, name: &String| {
        let own = name_of(it).into_iter().flat_map(|own| [Some(&**own), own.split(':').next()]);
        own.flatten().chain([&*it.id]).any(|own| own == name)
    };
    let found = app.runtime.checkpoints_where(&caller, |it| {
        !it.rolling
            && sandbox.as_ref().is_none_or(|id| *id == it.sandbox_id)
            && name.as_ref().is_none_or(|name| is_named(it, name))
            && before.as_ref().is_none_or(|before| token(it) < *before)
    });
    Ok(listing::page(found.iter().rev().map(|it| (show(it), token(it))), limit))
}

/// The checkpoint that a template's name stands for. A template of that name wins.
pub fn find(app: &App, caller: &Caller, name: &str) -> Option<String> {
    if name == DEFAULT_TEMPLATE || app.runtime.has_template(caller, &templates::key(name)) {
        return None;
    }
    if is_id(name) {
        return name.split(':').next().map(Into::into);
    }
    let name = tagged(name);
    let is_it = |it: &Checkpoint| it.tenant == caller.tenant() && name_of(it) == Some(&name);
    app.runtime.checkpoints_where(caller, is_it).pop().map(|it| it.id)
}

fn is_id(name: &str) -> bool {
    let digits = name.strip_suffix(":default").unwrap_or(name).strip_prefix("cp-");
    digits.is_some_and(|it| it.len() == 16 && it.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn tagged(name: &str) -> String {
    if name.contains(':') { name.into() } else { format!("{name}:default") }
}

fn name_of(checkpoint: &Checkpoint) -> Option<&String> {
    checkpoint.metadata.get(LABEL)
}

fn show(checkpoint: &Checkpoint) -> Value {
    let name = name_of(checkpoint);
    json!({"snapshotID": name.unwrap_or(&checkpoint.id), "names": name.as_slice()})
}

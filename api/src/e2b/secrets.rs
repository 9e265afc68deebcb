//! E2B's secrets. Each is a tenant's secret that has no hosts, so only `network.rules` can send it.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use jiff::Timestamp;
use kindling_model::{Pairs, Secret, SecretValue};
use kindling_runtime::{Caller, Error, Secrets};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::errors::refuse_if_given;
use super::listing::{self, PageQuery};
use crate::auth::Who;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Name};
use crate::query::Query;
use crate::{App, State};

const ID_PREFIX: &str = "sec_";
const MAX_METADATA_BYTES: usize = 8192;

/// What E2B knows of a secret, and the gateway does not.
#[derive(Serialize, Deserialize)]
struct Note {
    version: u64,
    metadata: Pairs,
    created_at: Timestamp,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewSecret {
    name: String,
    value: SecretValue,
    metadata: Option<Pairs>,
    #[serde(default)]
    randomized_placeholder: Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Update {
    value: SecretValue,
    metadata: Option<Pairs>,
}

pub async fn create(
    app: State,
    Who(caller): Who,
    Body(new, _): Body<NewSecret>,
) -> Result<(StatusCode, Json<Value>)> {
    refuse_if_given([("randomizedPlaceholder", &new.randomized_placeholder)])?;
    let name = new.name.to_lowercase();
    if name.starts_with(ID_PREFIX) {
        return Err(ApiError::invalid(format!("a secret's name cannot begin with {ID_PREFIX}")));
    }
    if find(&app, &caller, &name).is_ok() {
        return Err(Error::Conflict(format!("there is a secret {name:?} already")).into());
    }
    Ok((
        StatusCode::CREATED,
        store(&app, &caller, &name, Update { value: new.value, metadata: new.metadata }).await?,
    ))
}

pub async fn update(
    app: State,
    Who(caller): Who,
    Name(id): Name,
    Body(update, _): Body<Update>,
) -> Result<Json<Value>> {
    store(&app, &caller, &find(&app, &caller, &id)?.name, update).await
}

pub async fn info(app: State, Who(caller): Who, Name(id): Name) -> Result<Json<Value>> {
    Ok(Json(describe(&app, &caller, &find(&app, &caller, &id)?)))
}

pub async fn list(app: State, Who(caller): Who, Query(query): Query<PageQuery>) -> Response {
    let all = app.runtime.secrets.values(&caller).into_iter();
    let rest = all.filter(|it| query.next_token.as_ref().is_none_or(|last| it.name > *last));
    listing::page(
        rest.take(query.limit.0 + 1).map(|it| (describe(&app, &caller, &it), it.name)).collect(),
        query.limit.0,
    )
}

pub async fn delete(app: State, Who(caller): Who, Name(id): Name) -> Result<StatusCode> {
    app.runtime.secrets.delete(&caller, &find(&app, &caller, &id)?.name, None).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn store(
    app: &App,
    caller: &Caller,
    name: &str,
    Update { value, metadata }: Update,
) -> Result<Json<Value>> {
    if json!(metadata).to_string().len() > MAX_METADATA_BYTES {
        return Err(ApiError::invalid(format!("metadata is over {MAX_METADATA_BYTES} bytes")));
    }
    app.runtime.secrets.put_value(caller, name, value).await?;
    let next = |old: Option<Note>| {
        let old = old.unwrap_or_else(|| Note {
            version: 0,
            metadata: Pairs::new(),
            created_at: Timestamp::now(),
        });
        Some(Note { version: old.version + 1, metadata: metadata.unwrap_or(old.metadata), ..old })
    };
    app.runtime.tenants.notes.update(caller.tenant(), &Secrets::note_name(name), next).await?;
    Ok(Json(describe(app, caller, &find(app, caller, name)?)))
}

/// By its id or its name.
fn find(app: &App, caller: &Caller, id: &str) -> Result<Secret> {
    let name = id.strip_prefix(ID_PREFIX).unwrap_or(id).to_lowercase();
    let found = app.runtime.secrets.values(caller).into_iter().find(|it| it.name == name);
    Ok(found.ok_or_else(|| Error::NotFound(format!("there is no secret {id:?}")))?)
}

fn describe(app: &App, caller: &Caller, Secret { name, updated_at, .. }: &Secret) -> Value {
    let note = app.runtime.tenants.notes.get(caller.tenant(), &Secrets::note_name(name));
    let Note { version, metadata, created_at } =
        note.unwrap_or(Note { version: 1, metadata: Pairs::new(), created_at: *updated_at });
    json!({
        "secretID": format!("{ID_PREFIX}{name}"),
        "name": name,
        "currentVersion": version,
        "metadata": metadata,
        "createdAt": created_at.min(*updated_at),
        "updatedAt": updated_at,
    })
}

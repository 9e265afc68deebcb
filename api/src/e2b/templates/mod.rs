//! E2B's templates: their builds, their tags, their listing, and finding and deleting one.

pub mod builds;
mod drafts;
pub mod listing;
pub mod status;
mod steps;
pub mod tags;

use axum::Json;
use axum::http::StatusCode;
use serde_json::{Value, json};

pub use self::drafts::Drafts;
use super::snapshots;
use super::template_names::{self, key, tags_of, untagged};
use crate::State;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::Name;

/// A bare name exists if it has any tag.
pub async fn alias(app: State, Who(caller): Who, Name(name): Name) -> Result<Json<Value>> {
    let name = template_names::resolve(&app, &caller, &name)?;
    let id = match snapshots::find(&app, &caller, &name).await? {
        Some(snapshot) => snapshot.id.to_string(),
        None if name == untagged(&name) && !tags_of(&app, &caller, &name).is_empty() => name,
        None => app.runtime.catalog.resolve(&caller, &key(&name)).map(|_| key(&name))?,
    };
    Ok(Json(json!({"templateID": id, "public": false})))
}

/// To E2B a snapshot is a template too. A bare name takes the tags with it that this API has made.
pub async fn remove(app: State, Who(caller): Who, Name(name): Name) -> Result<StatusCode> {
    if let Some(snapshot) = snapshots::find(&app, &caller, &name).await? {
        let _stay = app.runtime.keep_here(&snapshot.id.to_string()).await?;
        app.runtime.lifecycle.checkpoints.delete(&caller, snapshot.id).await?;
        return Ok(StatusCode::NO_CONTENT);
    }
    if let Some(node) = &app.runtime.node {
        node.routing.require_home(caller.tenant().as_str()).await?;
    }
    let mut tags = tags_of(&app, &caller, &name);
    tags.retain(|it| caller.is_admin() || it.template.tenant.is_some());
    tags.retain(|it| it.template.name == name || (it.name == name && it.is_built_here()));
    let mut keys: Vec<_> = tags.into_iter().map(|it| it.template.name).collect();
    keys.extend(keys.is_empty().then(|| key(&name)));
    for key in keys {
        app.runtime.catalog.delete(&caller, &key).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

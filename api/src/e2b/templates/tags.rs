//! Assigning, listing and removing a template's tags.

use axum::Json;
use axum::http::StatusCode;
use kindling_runtime::Error;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::State;
use crate::auth::Who;
use crate::e2b::template_names::{self, key, new_key, require_tags_of, untagged};
use crate::error::{ApiError, Result};
use crate::extract::{Body, Name};

const MAX_TAGS: usize = 16;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tags {
    #[serde(alias = "target")]
    name: String,
    tags: Vec<String>,
}

/// The native names for these tags of a template.
pub fn keys<'a>(name: &str, tags: impl IntoIterator<Item = &'a str>) -> Result<Vec<String>> {
    let mut keys = Vec::new();
    for tag in tags {
        // A tag may repeat its template's name.
        let key = new_key(
            name,
            tag.strip_prefix(name).and_then(|it| it.strip_prefix(':')).unwrap_or(tag),
        )?;
        keys.extend(Some(key).filter(|key| !keys.contains(key)));
        if keys.len() > MAX_TAGS {
            return Err(ApiError::invalid(format!("a request may have {MAX_TAGS} tags")));
        }
    }
    if keys.is_empty() { Err(ApiError::invalid("tags is empty")) } else { Ok(keys) }
}

pub async fn assign(
    app: State,
    Who(caller): Who,
    Body(Tags { name, tags }, _): Body<Tags>,
) -> Result<(StatusCode, Json<Value>)> {
    let (from, copies) = (
        key(&template_names::resolve(&app, &caller, &name)?),
        keys(untagged(&name), tags.iter().map(String::as_str))?,
    );
    let original =
        require_tags_of(&app, &caller, &name)?.into_iter().find(|it| it.template.name == from);
    let original =
        original.ok_or_else(|| Error::NotFound(format!("there is no template {name:?}")))?;
    for copy in copies {
        app.builder.copy_template(&caller, &from, &copy).await?;
    }
    Ok((StatusCode::CREATED, Json(json!({"tags": tags, "buildID": original.build_id()}))))
}

pub async fn list(app: State, Who(caller): Who, Name(name): Name) -> Result<Json<Value>> {
    let tags = require_tags_of(&app, &caller, &name)?.into_iter();
    Ok(Json(
        tags.map(|it| json!({"tag": it.tag, "buildID": it.build_id(), "createdAt": it.built_at()}))
            .collect(),
    ))
}

/// A tag that the template does not have is no error.
pub async fn remove(
    app: State,
    Who(caller): Who,
    Body(Tags { name, tags }, _): Body<Tags>,
) -> Result<StatusCode> {
    let (existing, keys) = (
        require_tags_of(&app, &caller, &name)?,
        keys(untagged(&name), tags.iter().map(String::as_str))?,
    );
    for tagged in existing.iter().filter(|it| keys.contains(&it.template.name)) {
        app.runtime.catalog.delete(&caller, &tagged.template.name).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

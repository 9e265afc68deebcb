//! Listing templates. One form has the fields of both versions of the routes.

use axum::Json;
use axum::response::Response;
use serde_json::{Value, json};

use crate::State;
use crate::auth::Who;
use crate::e2b::listing::{self, PageQuery};
use crate::e2b::template_names::{DEFAULT_TAG, Tagged, all_tags, require_tags_of};
use crate::e2b::view::ENVD_VERSION;
use crate::error::Result;
use crate::extract::Name;
use crate::query::Query;

pub async fn all(app: State, Who(caller): Who, _: Query<PageQuery>) -> Json<Value> {
    Json(
        all_tags(&app, &caller)
            .chunk_by(|one, other| one.name == other.name)
            .map(describe)
            .collect(),
    )
}

pub async fn page(app: State, Who(caller): Who, Query(query): Query<PageQuery>) -> Response {
    let mut all = all_tags(&app, &caller);
    all.retain(|it| query.next_token.as_ref().is_none_or(|last| it.name > *last));
    let templates = all
        .chunk_by(|one, other| one.name == other.name)
        .map(|tags| (describe(tags), tags[0].name.clone()));
    listing::page(templates.take(query.limit.0 + 1).collect(), query.limit.0)
}

pub async fn one(
    app: State,
    Who(caller): Who,
    Name(name): Name,
    _: Query<PageQuery>,
) -> Result<Json<Value>> {
    Ok(Json(describe(&require_tags_of(&app, &caller, &name)?)))
}

/// Takes all tags of one template. How often it was used is not counted.
fn describe(tags: &[Tagged]) -> Value {
    let default = tags.iter().find(|it| it.tag == DEFAULT_TAG);
    let (main, times) = (default.unwrap_or(&tags[0]), tags.iter().map(Tagged::built_at));
    let mut builds: Vec<_> = tags.iter().map(build).collect();
    builds.sort_by_key(|it| it["buildID"].to_string());
    builds.dedup_by_key(|it| it["buildID"].clone());
    let mut template = json!({
        "templateID": main.name,
        "buildID": main.build_id(),
        "names": [main.name],
        "aliases": [main.name],
        "public": false,
        "isDefault": main.name == kindling_model::DEFAULT_TEMPLATE,
        "cpuCount": main.template.vcpus,
        "memoryMB": main.template.memory_mib,
        "diskSizeMB": main.template.disk_mib,
        "envdVersion": ENVD_VERSION,
        "createdAt": times.clone().min(),
        "updatedAt": times.max(),
        "createdBy": null,
        "lastSpawnedAt": null,
        "spawnCount": 0,
        "buildCount": builds.len(),
        "buildStatus": build(main)["status"],
        "builds": builds,
    });
    if let Some(default) = default {
        template["defaultBuild"] = build(default);
    }
    template
}

fn build(tagged: &Tagged) -> Value {
    json!({
        "buildID": tagged.build_id(),
        "status": if tagged.template.error.is_some() { "error" } else { "ready" },
        "createdAt": tagged.built_at(),
        "updatedAt": tagged.built_at(),
        "cpuCount": tagged.template.vcpus,
        "memoryMB": tagged.template.memory_mib,
        "diskSizeMB": tagged.template.disk_mib,
        "envdVersion": ENVD_VERSION,
    })
}

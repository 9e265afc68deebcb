//! Template builds. An SDK requests a build, uploads the files that each step copies, starts the
//! build, and then polls its status.

mod drafts;
mod steps;

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use kindling_builder::Extras;
use kindling_model::{
    BuildSpec, BuildState, DEFAULT_TEMPLATE, Network, RegistryAuth, SecretValue, TemplateName,
};
use kindling_runtime::Record;
use kindling_runtime::catalog::archive::open_pool;
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::drafts::Drafts;
use self::steps::Step;
use super::errors::{refuse_if_given, unsupported};
use super::names::header;
use super::snapshots;
use crate::auth::Who;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Name, Names};
use crate::query::{Limit, Query};
use crate::{State, streams};

const DEFAULT_TAG: &str = "default";
const READY_TIMEOUT_S: u32 = 600;

/// Kindling has no tags, so each tag becomes a separate template.
pub fn key(name: &str) -> String {
    match name.split_once(':') {
        Some((name, DEFAULT_TAG)) => name.into(),
        Some((name, tag)) => format!("{name}--{tag}"),
        None => name.into(),
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NewBuild {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    max_cpu_count: Value,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Value,
    min_free_disk_mb: Value,
}

pub async fn request(
    app: State,
    Who(caller): Who,
    Body(new, _): Body<NewBuild>,
) -> Result<(StatusCode, Json<Value>)> {
    refuse_if_given([
        ("maxCpuCount", &new.max_cpu_count),
        ("maxMemoryMB", &new.max_memory_mb),
        ("minFreeDiskMb", &new.min_free_disk_mb),
    ])?;
    let mut words = new.name.split(':').chain(new.tags.iter().flatten().map(|tag| &**tag));
    let (name, tag) = (words.next().unwrap_or_default(), words.next().unwrap_or(DEFAULT_TAG));
    if words.any(|other| other != tag) {
        return Err(unsupported("more than one tag for a build"));
    }
    if name.contains("--") {
        return Err(ApiError::invalid("a name cannot hold \"--\", which sets off its tag"));
    }
    let key = key(&format!("{name}:{tag}"));
    key.parse::<TemplateName>()?;
    let (vcpus, memory_mib) = (new.cpu_count, new.memory_mb);
    let request = BuildSpec { name: key.clone(), vcpus, memory_mib, ..Default::default() };
    let id = app.e2b.drafts.open(&caller, request);
    let reply = json!({
        "templateID": key, "buildID": id, "public": false,
        "names": [name], "aliases": [name], "tags": [tag],
    });
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

/// The SDK is always told to upload the files. Steps are still cached by the files' contents.
pub async fn upload_link(
    app: State,
    Who(caller): Who,
    Names(_, hash): Names,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Value>)> {
    let host = header(&headers, "host").ok_or_else(|| ApiError::invalid("Host is missing"))?;
    let has_tls = app.e2b.has_tls || header(&headers, "x-forwarded-proto") == Some("https");
    let (scheme, ticket) =
        (if has_tls { "https" } else { "http" }, app.e2b.drafts.issue_ticket(&caller, &hash));
    let url = format!("{scheme}://{host}/templates/uploads/{}/{ticket}", caller.tenant());
    Ok((StatusCode::CREATED, Json(json!({"present": false, "url": url}))))
}

/// The ticket stands in for the API key, which the SDKs do not send here.
pub async fn upload(
    app: State,
    Names(tenant, ticket): Names,
    body: axum::body::Body,
) -> Result<()> {
    let (pieces, drafts) = (streams::pieces(body), &app.e2b.drafts);
    let (caller, hash) = drafts.redeem(&tenant, &ticket)?;
    let _turn = drafts.upload_permit(&caller).await;
    drafts.note_upload(&caller, hash, app.builder.upload(&caller, pieces).await?.id);
    Ok(())
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Start {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Value>,
    force: bool,
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

pub async fn start(
    app: State,
    Who(caller): Who,
    Names(_, id): Names,
    Body(start, _): Body<Start>,
) -> Result<StatusCode> {
    let drafts = &app.e2b.drafts;
    let asked = drafts.with(&caller, &id, |draft| draft.request.clone())?;
    // In a Dockerfile, a bare name refers to a template if one exists, unless that template is the
    // one being built.
    let (base, user) = match (start.from_image, start.from_template.as_deref().map(key)) {
        (Some(image), None) if image.contains([':', '/']) => (image, None),
        (Some(image), None) => (format!("{image}:latest"), None),
        (None, Some(name)) if name == asked.name && name != DEFAULT_TEMPLATE => {
            return Err(unsupported("a build from the template that it replaces"));
        }
        (None, Some(name)) => {
            let user =
                open_pool(&app.runtime.catalog, &caller, &name).await?.recipe.defaults.user.clone();
            (name, user)
        }
        _ => return Err(ApiError::invalid("give exactly one of fromImage and fromTemplate")),
    };
    let plan = steps::translate(&base, user, &start.steps)?;
    let context_parts =
        plan.uploads.iter().map(|hash| drafts.upload(&caller, hash)).collect::<Result<_>>()?;
    let request = BuildSpec {
        dockerfile: Some(plan.dockerfile),
        build_args: plan.arguments,
        registry_auth: start.from_image_registry.map(credentials).transpose()?,
        network: Network { passthrough: vec!["*".into()], ..Network::default() },
        no_cache: start.force || start.steps.iter().any(|step| step.force),
        start: start.start_cmd,
        ready: start.ready_cmd,
        ready_timeout_s: Some(READY_TIMEOUT_S),
        ..asked
    };
    app.builder.start(&caller, request, Extras { context_parts, alias: Some(id.clone()) }).await?;
    drafts.with(&caller, &id, |draft| draft.log_position = (0, 0))?;
    Ok(StatusCode::ACCEPTED)
}

fn credentials(registry: Value) -> Result<RegistryAuth> {
    let text = |field: &str| registry[field].as_str().map(String::from);
    if text("type").as_deref() != Some("registry") {
        return Err(unsupported(
            "a cloud's own credentials for a registry; give a username and a password",
        ));
    }
    Ok(RegistryAuth {
        username: text("username"),
        password: text("password").map(SecretValue),
        identity_token: None,
    })
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct LogQuery {
    logs_offset: usize,
    limit: Limit,
}

pub async fn status(
    app: State,
    Who(caller): Who,
    Names(template, id): Names,
    Query(LogQuery { logs_offset: offset, limit: Limit(limit) }): Query<LogQuery>,
) -> Result<Json<Value>> {
    let mut reply = json!({"templateID": template, "buildID": id, "status": "waiting", "logs": [], "logEntries": []});
    // After a restart the build is still known, and its draft is not.
    let drafts = &app.e2b.drafts;
    let position = drafts.with(&caller, &id, |draft| draft.log_position);
    let Some(build) = app.builder.find_named(&caller, &id).await? else {
        return position.map(|_| Json(reply));
    };
    let position = position.unwrap_or_default();
    let about = build.describe(&caller);
    reply["status"] = json!(match about.state {
        BuildState::Queued => "waiting",
        BuildState::Building => "building",
        BuildState::Succeeded => "ready",
        BuildState::Failed => "error",
    });
    if let Some(message) = about.error {
        reply["reason"] = json!({"message": message});
    }

    // A log drops its oldest records, so an offset is valid only relative to the previous reply.
    let (skipped, mut last) =
        if offset >= position.0 { (offset - position.0, position.1) } else { (offset, 0) };
    let reader = build.log.reader(last);
    let texts = std::iter::from_fn(|| {
        let (id, text) = match reader.try_next()? {
            (id, Record::Output(_, bytes)) => {
                (id, String::from_utf8_lossy(&bytes).trim_end().into())
            }
            (id, Record::Lost(count)) => (id, format!("({count} pieces of the log are lost)")),
            (_, Record::End(_)) => return None,
        };
        last = id;
        Some(text)
    });
    let texts: Vec<String> = texts.skip(skipped).take(limit).collect();
    if !texts.is_empty() {
        let _ =
            drafts.with(&caller, &id, |draft| draft.log_position = (offset + texts.len(), last));
    }
    let entry = |text| json!({"timestamp": Timestamp::now(), "level": "info", "message": text});
    reply["logEntries"] = texts.iter().map(entry).collect();
    Ok(Json(reply))
}

pub async fn alias(app: State, Who(caller): Who, Name(name): Name) -> Result<Json<Value>> {
    let id = match snapshots::find(&app, &caller, &name).await? {
        Some(checkpoint) => checkpoint.to_string(),
        None => app.runtime.catalog.resolve(&caller, &key(&name)).map(|_| key(&name))?,
    };
    Ok(Json(json!({"templateID": id, "public": false})))
}

/// To E2B a snapshot is a template too.
pub async fn remove(app: State, Who(caller): Who, Name(name): Name) -> Result<StatusCode> {
    let removed = match snapshots::find(&app, &caller, &name).await? {
        Some(checkpoint) => {
            let _stay = app.runtime.keep_here(&checkpoint.to_string()).await?;
            app.runtime.lifecycle.checkpoints.delete(&caller, checkpoint).await
        }
        None => {
            if let Some(node) = &app.runtime.node {
                node.routing.require_home(caller.tenant().as_str()).await?;
            }
            app.runtime.catalog.delete(&caller, &key(&name)).await
        }
    };
    Ok(removed.map(|()| StatusCode::NO_CONTENT)?)
}

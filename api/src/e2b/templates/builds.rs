//! Starting a build. An SDK requests a build, uploads the files that each step copies, and then starts it.
//!
//! A build that asks for the same as one under way shares that one. If its template is the result of such
//! a build already, it is ready at once.

use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use kindling_builder::{Build, Extras};
use kindling_model::{BuildSpec, DEFAULT_TEMPLATE, Network, RegistryAuth, SecretValue, Template};
use kindling_runtime::catalog::archive::open_pool;
use kindling_runtime::{Caller, Error};
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::drafts::Draft;
use super::steps::{self, Step};
use super::tags;
use crate::auth::Who;
use crate::e2b::errors::{refuse_if_given, unsupported};
use crate::e2b::names::header;
use crate::e2b::template_names::{self, DEFAULT_TAG, key};
use crate::error::{ApiError, Result};
use crate::extract::{Body, Names};
use crate::{App, State, streams};

const READY_TIMEOUT_S: u32 = 600;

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
    let (name, mut tags) = (words.next().unwrap_or_default(), words.collect::<Vec<_>>());
    tags.extend(tags.is_empty().then_some(DEFAULT_TAG));
    tags.dedup();
    let names = tags::keys(name, tags.iter().copied())?;
    let (key, draft) = (
        names[0].clone(),
        Draft { names, vcpus: new.cpu_count, memory_mib: new.memory_mb, ..Draft::default() },
    );
    let reply = json!({
        "templateID": key, "buildID": app.e2b.drafts.open(&caller, draft), "public": false,
        "names": [name], "aliases": [name], "tags": tags,
    });
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

/// The SDK skips the upload if the files are `present`, unless its step forces one.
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
    let is_present = match app.e2b.drafts.upload(&caller, &hash) {
        Ok(id) => app.builder.has_upload(&caller, &id).await?,
        Err(_) => false,
    };
    Ok((StatusCode::CREATED, Json(json!({"present": is_present, "url": url}))))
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
    let Draft { names, vcpus, memory_mib, .. } =
        drafts.with(&caller, &id, |draft| draft.clone())?;
    let base = find_base(&app, &caller, &start, &names[0]).await?;
    let plan = steps::translate(&base.name, base.user, &start.steps)?;
    let context_parts =
        plan.uploads.iter().map(|hash| drafts.upload(&caller, hash)).collect::<Result<_>>()?;
    let asked = json!([
        plan.dockerfile,
        plan.uploads,
        base.template_id,
        start.start_cmd,
        start.ready_cmd,
        vcpus,
        memory_mib
    ]);
    let fingerprint = Some(hex::encode(Sha256::digest(asked.to_string())));
    let request = BuildSpec {
        name: names[0].clone(),
        dockerfile: Some(plan.dockerfile),
        build_args: plan.arguments,
        registry_auth: start.from_image_registry.map(credentials).transpose()?,
        network: Network { passthrough: vec!["*".into()], ..Network::default() },
        no_cache: start.force || start.steps.iter().any(|step| step.force),
        start: start.start_cmd,
        ready: start.ready_cmd,
        ready_timeout_s: Some(READY_TIMEOUT_S),
        vcpus,
        memory_mib,
        ..BuildSpec::default()
    };
    let extras = Extras { context_parts, alias: Some(id.clone()), fingerprint };
    // A build that has started must get its outcome, even if the client leaves.
    tokio::spawn(begin(app.0, caller, id, request, extras)).await.map_err(Error::from)??;
    Ok(StatusCode::ACCEPTED)
}

struct Base {
    name: String,
    /// These two are a template's.
    user: Option<String>,
    template_id: Option<String>,
}

async fn find_base(app: &App, caller: &Caller, start: &Start, built: &str) -> Result<Base> {
    let image = |name| Ok(Base { name, user: None, template_id: None });
    let name = match (&start.from_image, &start.from_template) {
        (Some(name), None) if name.contains([':', '/']) => return image(name.clone()),
        // In the Dockerfile that this becomes, a bare name would be a template's if there is one.
        (Some(name), None) if name != DEFAULT_TEMPLATE => return image(format!("{name}:latest")),
        (Some(name), None) | (None, Some(name)) => {
            key(&template_names::resolve(app, caller, name)?)
        }
        _ => return Err(ApiError::invalid("give exactly one of fromImage and fromTemplate")),
    };
    // A tenant's first build of a name may start from the shared template of that name.
    if app.runtime.catalog.resolve(caller, &name)? == caller.template_key(built.parse()?) {
        return Err(unsupported("a build from the template that it replaces"));
    }
    let pool = open_pool(&app.runtime.catalog, caller, &name).await?;
    Ok(Base { name, user: pool.recipe.defaults.user.clone(), template_id: pool.template_id() })
}

async fn begin(
    app: Arc<App>,
    caller: Caller,
    id: String,
    request: BuildSpec,
    extras: Extras,
) -> Result<()> {
    let (drafts, fingerprint) = (&app.e2b.drafts, extras.fingerprint.clone().unwrap_or_default());
    let turn = drafts.start_turn(&caller).await;
    // This may be a retry.
    if drafts.with(&caller, &id, |draft| draft.fingerprint.is_some() && draft.outcome.is_none())? {
        return Ok(());
    }
    let build = match drafts.last_running(&caller, &request.name) {
        Some(running)
            if running.fingerprint.as_ref() == Some(&fingerprint) && !request.no_cache =>
        {
            running.build
        }
        None if is_built(&app, &caller, &request.name, &fingerprint) && !request.no_cache => None,
        _ => app.builder.start(&caller, request, extras).await.map(|_| Some(id.clone()))?,
    };
    let work = build.as_ref().and_then(|id| app.builder.find_own(&caller, id));
    let draft = drafts.with(&caller, &id, |draft| {
        *draft = Draft {
            fingerprint: Some(fingerprint),
            started_at: Some(Instant::now()),
            build,
            outcome: None,
            log_position: (0, 0),
            ..draft.clone()
        };
        draft.clone()
    })?;
    let is_ready = work.is_none();
    let end = end(app.clone(), caller, id, draft, work);
    drop(turn);
    if is_ready {
        end.await
    } else {
        drop(tokio::spawn(end))
    }
    Ok(())
}

/// Whether the caller has a usable template of this name that has this fingerprint.
fn is_built(app: &App, caller: &Caller, name: &str, fingerprint: &str) -> bool {
    let (catalog, Ok(key)) =
        (&app.runtime.catalog, name.parse().map(|name| caller.template_key(name)))
    else {
        return false;
    };
    let is_usable = |it: &Template| {
        it.name == name && it.tenant.is_some() == key.tenant.is_some() && it.error.is_none()
    };
    catalog.build_note(&key).is_some_and(|it| it.fingerprint == fingerprint)
        && catalog.list(caller).iter().any(is_usable)
}

async fn end(
    app: Arc<App>,
    caller: Caller,
    id: String,
    Draft { names, fingerprint, build, .. }: Draft,
    work: Option<Arc<Build>>,
) {
    let name_it = async {
        let (catalog, fingerprint) = (&app.runtime.catalog, fingerprint.unwrap_or_default());
        let is_own_build = build.as_ref() == Some(&id);
        for name in &names {
            if *name != names[0] {
                // Of the drafts that share a build, the first copies a tag and the others find it.
                let _turn = app.e2b.drafts.copy_turn(&caller, name).await;
                if is_own_build || !is_built(&app, &caller, name, &fingerprint) {
                    app.builder.copy_template(&caller, &names[0], name).await?;
                }
            }
            catalog
                .add_build_id(&caller.template_key(name.parse()?), fingerprint.clone(), id.clone())
                .await?;
        }
        kindling_runtime::Result::Ok(())
    };
    let outcome = match futures_util::future::OptionFuture::from(work.as_ref().map(|it| it.wait()))
        .await
        .flatten()
    {
        Some(error) => Err(error),
        None => name_it.await.map_err(|error| error.to_string()),
    };
    let _ = app.e2b.drafts.with(&caller, &id, |draft| draft.outcome = Some(outcome));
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

//! Creating, showing and killing a sandbox.

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use kindling_runtime::{Caller, HeaderRule};

use kindling_model::{DEFAULT_TEMPLATE, Pairs, SandboxId, SandboxSpec, VolumeMount};
use kindling_runtime::journal::RunTimeout;
use kindling_runtime::request::Lifetime;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::errors::{refuse_if_given, unsupported};
use super::snapshots::Found;
use super::view::{E2bSettings, Handle, View};
use super::{network, snapshots, template_names};
use crate::auth::Who;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Id, Key};
use crate::{App, State};

use crate::routes::{Created, server_timing};

pub const DEFAULT_TIMEOUT_S: u32 = 300;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u32>,
    metadata: Option<Pairs>,
    env_vars: Option<Pairs>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Option<network::Settings>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: Option<u32>,
    /// Every sandbox has a token, which the SDKs use whatever they asked for.
    secure: Option<bool>,
    mcp: Value,
    iam: Value,
    volume_mounts: Option<Vec<Mount>>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Mount {
    name: String,
    path: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

pub async fn create(
    app: State,
    Who(caller): Who,
    key: Key,
    Body(new, _): Body<NewSandbox>,
) -> Result<impl IntoResponse> {
    let key = key.for_request(&new);
    refuse_if_given([("iam", &new.iam)])?;
    // With `mcp`, the SDKs start a gateway in the guest, by default from this template of E2B's.
    if new.template.as_deref() == Some("mcp-gateway") {
        refuse_if_given([("mcp", &new.mcp)])?;
    }
    let name = template_names::resolve(
        &app,
        &caller,
        new.template.as_deref().unwrap_or(DEFAULT_TEMPLATE),
    )?;
    let (template, checkpoint, disk_only) = match snapshots::find(&app, &caller, &name).await? {
        Some(Found { id, has_memory }) => {
            (None, Some(id.to_string()), (!has_memory).then_some(true))
        }
        None => (Some(template_names::key(&name)), None, None),
    };
    let (resumes, drops_memory) =
        (new.auto_resume.is_some_and(|it| it.enabled), new.auto_pause_memory == Some(false));
    if resumes && drops_memory {
        return Err(ApiError::invalid(
            "autoResume needs autoPauseMemory, since traffic expects the sandbox's processes",
        ));
    }
    let mut notes = E2bSettings { resumes, is_public: true, ..E2bSettings::default() };
    let (network, rules) =
        new.network.unwrap_or_default().translate(&app, &caller, new.internet, &mut notes)?;
    let timeout = RunTimeout {
        seconds: new.timeout.unwrap_or(DEFAULT_TIMEOUT_S),
        suspends: new.auto_pause == Some(true),
        retention_s: new.paused_retention_seconds,
        drops_memory,
        notes: json!(notes),
        ..RunTimeout::default()
    };
    let to_native = |Mount { name, path }| VolumeMount { name, path, read_only: false };
    let request = SandboxSpec {
        volumes: new.volume_mounts.map(|mounts| mounts.into_iter().map(to_native).collect()),
        template,
        checkpoint,
        disk_only,
        env: new.env_vars,
        metadata: new.metadata,
        network: Some(network),
        idle_timeout_s: Some(0),
        vcpus: new.cpu_count,
        memory_mib: new.memory_mb,
        disk_mib: new.disk_size_mb,
        ..SandboxSpec::default()
    };
    let (creator, lifetime) = (&app.runtime.lifecycle.creator, Lifetime::WithTimeout(timeout));
    let (sandbox, phases) = creator.create(&caller, request, lifetime, key).await?;
    if !rules.is_empty() {
        Box::pin(set_first_rules(&app, &caller, sandbox.id.parse()?, &rules)).await?;
    }
    let created = Created::note(&app, &sandbox);
    let mut handle = Handle::new(&app, sandbox, notes.is_public)?;
    (handle.cpu_count, handle.memory_mb) = (new.cpu_count, new.memory_mb);
    Ok((StatusCode::CREATED, server_timing(&phases), created, Json(handle)))
}

/// No sandbox may stay without the rules that its create asked for.
async fn set_first_rules(
    app: &App,
    caller: &Caller,
    id: SandboxId,
    rules: &[HeaderRule],
) -> Result<()> {
    let outcome = app.runtime.secrets.set_header_rules(caller, id, rules).await;
    if outcome.is_err() {
        app.runtime.lifecycle.deleter.discard(id).await;
    }
    Ok(outcome?)
}

/// A sandbox keeps the size that it was created with.
pub fn refuse_resize(wanted: (Option<u8>, Option<u32>), (vcpus, mib): (u8, u32)) -> Result<()> {
    if (wanted.0.unwrap_or(vcpus), wanted.1.unwrap_or(mib)) == (vcpus, mib) {
        return Ok(());
    }
    Err(unsupported(format!(
        "another size than the sandbox's cpuCount of {vcpus} and memoryMB of {mib}; create a new one"
    )))
}

pub async fn info(app: State, Who(caller): Who, Id(id): Id) -> Result<Json<Value>> {
    Ok(Json(View::find(&app, &caller, id)?.detail(&app)))
}

pub async fn kill(app: State, Who(caller): Who, Id(id): Id) -> Result<StatusCode> {
    app.runtime.lifecycle.deleter.delete(&caller, id)?.await?;
    Ok(StatusCode::NO_CONTENT)
}

//! Creating, showing, measuring and killing a sandbox.

use std::time::{Duration, Instant};

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use jiff::Timestamp;
use kindling_model::{DEFAULT_TEMPLATE, Pairs, SandboxSpec, VolumeMount};
use kindling_runtime::journal::RunTimeout;
use kindling_runtime::request::Lifetime;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::errors::{refuse_if_given, refuse_if_off, unsupported};
use super::view::{E2bSettings, Handle, View};
use super::{network, snapshots, templates};
use crate::State;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Id, Key};
use crate::query::Query;
use crate::routes::{Created, server_timing};

pub const DEFAULT_TIMEOUT_S: u32 = 300;

/// CPU usage is averaged over this interval.
const SAMPLE_TIME: Duration = Duration::from_millis(250);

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
    refuse_if_given([("mcp", &new.mcp), ("iam", &new.iam)])?;
    refuse_if_off("autoPauseMemory", new.auto_pause_memory)?;
    let name = new.template.as_deref().unwrap_or(DEFAULT_TEMPLATE);
    let (template, checkpoint) = match snapshots::find(&app, &caller, name).await? {
        Some(checkpoint) => (None, Some(checkpoint.to_string())),
        None => (Some(templates::key(name)), None),
    };

    let resumes = new.auto_resume.is_some_and(|it| it.enabled);
    let mut notes = E2bSettings { resumes, is_public: true, ..E2bSettings::default() };
    let network = new.network.unwrap_or_default().translate(&app, new.internet, &mut notes)?;
    let timeout = RunTimeout {
        seconds: new.timeout.unwrap_or(DEFAULT_TIMEOUT_S),
        suspends: new.auto_pause == Some(true),
        retention_s: new.paused_retention_seconds,
        notes: json!(notes),
        ..RunTimeout::default()
    };
    let to_native = |Mount { name, path }| VolumeMount { name, path, read_only: false };
    let request = SandboxSpec {
        volumes: new.volume_mounts.map(|mounts| mounts.into_iter().map(to_native).collect()),
        template,
        checkpoint,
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
    let created = Created::note(&app, &sandbox);
    let mut handle = Handle::new(&app, sandbox, notes.is_public)?;
    (handle.cpu_count, handle.memory_mb) = (new.cpu_count, new.memory_mb);
    Ok((StatusCode::CREATED, server_timing(&phases), created, Json(handle)))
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Period {
    /// Unix times.
    start: Option<i64>,
    end: Option<i64>,
}

/// No history is kept, so the reply has one sample, taken now, or none.
pub async fn metrics(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Query(Period { start, end }): Query<Period>,
) -> Result<Json<Vec<Value>>> {
    let (now, start, end) = (Timestamp::now(), start.unwrap_or(i64::MIN), end.unwrap_or(i64::MAX));
    // A client's `end` of "now" is rounded down to a second, and is a little old on arrival.
    let second = now.as_second().min(end);
    if View::find(&app, &caller, id)?.is_paused || second < start.max(now.as_second() - 2) {
        return Ok(Json(Vec::new()));
    }
    let (before, began) = (app.runtime.storage.sandbox_usage(&caller, id).await?, Instant::now());
    tokio::time::sleep(SAMPLE_TIME).await;
    let used = app.runtime.storage.sandbox_usage(&caller, id).await?;
    let available_ms = began.elapsed().as_secs_f64() * 1e3 * f64::from(used.vcpus);
    let busy = used.cpu_ms.saturating_sub(before.cpu_ms) as f64 / available_ms;
    let (memory, disk) = (u64::from(used.memory_mib) << 20, u64::from(used.disk_mib) << 20);
    Ok(Json(vec![json!({
        "timestamp": Timestamp::from_second(second).unwrap_or(now),
        "timestampUnix": second,
        "cpuCount": used.vcpus,
        "cpuUsedPct": busy.min(1.0) * 100.0,
        "memUsed": used.memory_bytes.min(memory),
        "memTotal": memory,
        "memCache": 0,
        "diskUsed": used.disk_bytes.min(disk),
        "diskTotal": disk,
    })]))
}

//! A sandbox's metrics: the host's samples of the last hour, and one from now.

use std::time::{Duration, Instant};

use axum::Json;
use jiff::Timestamp;
use kindling_model::{SandboxId, Size};
use kindling_runtime::{Caller, Sample};
use serde::Deserialize;
use serde_json::{Value, json};

use super::view::View;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::Id;
use crate::query::Query;
use crate::{App, State};

/// The CPU usage of the last sample is averaged over this interval.
const SAMPLE_TIME: Duration = Duration::from_millis(250);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Period {
    /// Unix times.
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn history(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Query(Period { start, end }): Query<Period>,
) -> Result<Json<Vec<Value>>> {
    let (view, now) = (View::find(&app, &caller, id)?, Timestamp::now().as_second());
    let range = start.unwrap_or(i64::MIN)..=end.unwrap_or(i64::MAX);
    let mut samples: Vec<_> =
        app.runtime.metering.samples(id).into_iter().map(|it| (it.at_us / 1_000_000, it)).collect();
    // A client's `end` of "now" is rounded down to a second, and is a little old on arrival.
    let latest = now.min(*range.end());
    if !view.is_paused && latest >= now - 2 {
        samples.retain(|(second, _)| *second < latest);
        samples.push((latest, sample_now(&app, &caller, id).await?));
    }
    samples.retain(|(second, _)| range.contains(second));
    Ok(Json(samples.into_iter().map(|it| describe(it, view.details.size)).collect()))
}

async fn sample_now(app: &App, caller: &Caller, id: SandboxId) -> Result<Sample> {
    let (before, began) = (app.runtime.storage.sandbox_usage(caller, id).await?, Instant::now());
    tokio::time::sleep(SAMPLE_TIME).await;
    let used = app.runtime.storage.sandbox_usage(caller, id).await?;
    let busy_cpus =
        used.cpu_ms.saturating_sub(before.cpu_ms) as f32 / 1e3 / began.elapsed().as_secs_f32();
    Ok(Sample { at_us: 0, busy_cpus, memory_bytes: used.memory_bytes, disk_bytes: used.disk_bytes })
}

fn describe((second, sample): (i64, Sample), size: Size) -> Value {
    let (memory, disk) = (u64::from(size.memory_mib) << 20, u64::from(size.disk_mib) << 20);
    json!({
        "timestamp": Timestamp::from_second(second).unwrap_or_default(),
        "timestampUnix": second,
        "cpuCount": size.vcpus,
        "cpuUsedPct": (sample.busy_cpus / f32::from(size.vcpus)).min(1.0) * 100.0,
        "memUsed": sample.memory_bytes.min(memory),
        "memTotal": memory,
        "memCache": 0,
        "diskUsed": sample.disk_bytes.min(disk),
        "diskTotal": disk,
    })
}

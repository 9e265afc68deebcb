//! A sandbox's log, in both versions of E2B's route.

use axum::Json;
use kindling_model::LogLine;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::State;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::Id;
use crate::query::Query;

const DEFAULT_LIMIT: usize = 1000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogQuery {
    /// A Unix time in milliseconds.
    #[serde(alias = "start")]
    cursor: Option<i64>,
    limit: Option<usize>,
    direction: Direction,
    level: Option<Level>,
    search: String,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Direction {
    #[default]
    Forward,
    Backward,
}

#[derive(PartialEq, PartialOrd, Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

pub async fn first_version(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Query(query): Query<LogQuery>,
) -> Result<Json<Value>> {
    let lines = query.select(app.runtime.metering.logs(&caller, id).await?);
    let plain = lines.iter().map(|it| json!({"timestamp": it.at, "line": it.message}));
    Ok(Json(
        json!({"logs": Value::from_iter(plain), "logEntries": Value::from_iter(lines.iter().map(entry))}),
    ))
}

pub async fn second_version(
    app: State,
    Who(caller): Who,
    Id(id): Id,
    Query(query): Query<LogQuery>,
) -> Result<Json<Value>> {
    let lines = query.select(app.runtime.metering.logs(&caller, id).await?);
    Ok(Json(json!({"logs": Value::from_iter(lines.iter().map(entry))})))
}

impl LogQuery {
    fn select(&self, mut lines: Vec<LogLine>) -> Vec<LogLine> {
        let is_backward = self.direction == Direction::Backward;
        let is_past = |line: &LogLine, ms| {
            if is_backward {
                line.at.as_millisecond() <= ms
            } else {
                line.at.as_millisecond() >= ms
            }
        };
        lines.retain(|line| {
            self.cursor.is_none_or(|ms| is_past(line, ms))
                && self.level.as_ref().is_none_or(|least| level(line) >= *least)
                && line.message.contains(&self.search)
        });
        if is_backward {
            lines.reverse();
        }
        lines.truncate(self.limit.unwrap_or(DEFAULT_LIMIT));
        lines
    }
}

fn level(line: &LogLine) -> Level {
    match (&*line.source, line.message.split(':').next()) {
        ("lifecycle", Some("failed")) => Level::Error,
        ("lifecycle", Some("warning")) => Level::Warn,
        _ => Level::Info,
    }
}

fn entry(line: &LogLine) -> Value {
    json!({"timestamp": line.at, "message": line.message, "level": level(line), "fields": {"source": line.source}})
}

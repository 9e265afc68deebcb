//! What sandboxes have used over time, and their logs.

use axum::Json;
use axum::http::HeaderMap;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use kindling_model::{ErrorBody, List, LogLine, MeteredUsage};
use kindling_runtime::UsageQuery;
use serde::Deserialize;

use crate::State;
use crate::auth::Who;
use crate::error::{ApiError, Result};
use crate::extract::Id;
use crate::query::Parameters;

const MAX_PAGE: usize = 10_000;
const MAX_FILTERS: usize = 16;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    from: Option<Timestamp>,
    to: Option<Timestamp>,
    tenant: Option<String>,
    format: Option<Format>,
    limit: Option<usize>,
    cursor: Option<String>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Json,
    Csv,
}

/// Sum up what sandboxes have used in a range of time, deleted ones too
///
/// Any number of `metadata.KEY=VALUE` parameters filter by metadata. In CSV, the header `Next-Cursor`
/// says that there is another page.
#[utoipa::path(get, path = "/v1/usage", params(
    ("from" = Option<String>, Query, description = "A time in RFC 3339; all that is kept unless given"),
    ("to" = Option<String>, Query, description = "A time in RFC 3339; now unless given"),
    ("tenant" = Option<String>, Query),
    ("group_by" = Option<String>, Query, description = "Any of `tenant`, `metadata` and `metadata.KEY`, with commas"),
    ("format" = Option<String>, Query, description = "`json` or `csv`; `Accept: text/csv` works too"),
    ("limit" = Option<usize>, Query, description = "1 to 10000 sandboxes, and 10000 unless given"),
    ("cursor" = Option<String>, Query, description = "The last page's `next_cursor`"),
), responses(
    (status = 200, description = "A row for each sandbox or group", content((List<MeteredUsage> = "application/json"), (String = "text/csv"))),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn metered_usage(
    app: State,
    Who(caller): Who,
    headers: HeaderMap,
    mut parameters: Parameters,
) -> Result<Response> {
    let (metadata, lists) =
        (parameters.take_prefixed("metadata."), parameters.take_all("group_by"));
    let group_by: Vec<_> = lists
        .iter()
        .flat_map(|list| list.split(','))
        .map(str::parse)
        .collect::<kindling_runtime::Result<_>>()?;
    let Options { from, to, tenant, format, limit, cursor } = parameters.parse()?;
    let limit = limit.unwrap_or(MAX_PAGE);
    if !(1..=MAX_PAGE).contains(&limit) {
        return Err(ApiError::invalid(format!(
            "the parameter \"limit\": it must be 1 to {MAX_PAGE}"
        )));
    }
    if metadata.len().max(group_by.len()) > MAX_FILTERS
        || tenant.iter().chain(&cursor).any(|it| it.contains('\0'))
    {
        return Err(ApiError::invalid(format!(
            "a report takes {MAX_FILTERS} labels, and no NUL character"
        )));
    }
    let (from, to) = (from.unwrap_or(Timestamp::UNIX_EPOCH), to.unwrap_or(Timestamp::MAX));
    let query = UsageQuery { from, to, tenant, metadata, group_by, cursor, limit };
    let page = app.runtime.metering.usage(&caller, query).await?;
    let accepts_csv =
        || headers.get(ACCEPT).is_some_and(|it| it.as_bytes().starts_with(b"text/csv"));
    if !format.map_or_else(accepts_csv, |it| it == Format::Csv) {
        return Ok(Json(page).into_response());
    }
    let next = page.next_cursor.map(|cursor| [("next-cursor", cursor)]);
    Ok(([(CONTENT_TYPE, "text/csv; charset=utf-8")], next, kindling_model::usage_csv(&page.data))
        .into_response())
}

/// Show a sandbox's lifecycle events, and what its kernel and its agent have said
///
/// It does not wake the sandbox, and works for three days after a delete.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/logs", params(("id" = String, Path)), responses(
    (status = 200, description = "The latest lines, oldest first", body = List<LogLine>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn logs(app: State, Who(caller): Who, Id(id): Id) -> Result<Json<List<LogLine>>> {
    Ok(Json(app.runtime.metering.logs(&caller, id).await?.into()))
}

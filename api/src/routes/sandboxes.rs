//! Creating, listing, showing, changing and deleting sandboxes.

use axum::Json;
use axum::extract::RawQuery;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use kindling_model::{self, ErrorBody, List, Sandbox, SandboxSpec, SandboxUsage, UpdateSandbox};
use kindling_runtime::{Filter, Phases, Tenure};

use crate::State;
use crate::auth::Who;
use crate::error::Result;
use crate::extract::{Body, Name};
use crate::idempotency::Key;
use crate::query::{self, DEFAULT_PAGE};

/// Create a sandbox
#[utoipa::path(post, path = "/v1/sandboxes", operation_id = "create_sandbox",
    params(Key),
    request_body = SandboxSpec, responses(
    (status = 201, description = "The sandbox, ready for commands", body = Sandbox,
        headers(("Server-Timing" = String, description = "Each phase, in milliseconds"))),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn create(
    app: State,
    Who(caller): Who,
    key: Key,
    Body(request): Body<SandboxSpec>,
) -> Result<impl IntoResponse> {
    let claim = app.replies.claim(&caller, key, &request)?;
    let create = async move { app.runtime.create(&caller, request, Tenure::Lasting).await };
    let (sandbox, phases) = claim.once(create).await?;
    Ok((StatusCode::CREATED, server_timing(&phases), Json(sandbox)))
}

pub fn server_timing(phases: &Phases) -> [(&'static str, String); 1] {
    let metrics = phases.iter().map(|(name, time)| {
        let micros = time.as_micros();
        format!("{name};dur={}.{:03}", micros / 1000, micros % 1000)
    });
    [("server-timing", metrics.collect::<Vec<_>>().join(", "))]
}

/// List sandboxes, oldest first
///
/// Any number of `metadata.KEY=VALUE` parameters filter by metadata.
#[utoipa::path(get, path = "/v1/sandboxes", operation_id = "list_sandboxes", params(
    ("state" = Option<model::State>, Query),
    ("limit" = Option<usize>, Query, description = "1 to 1000, and 100 unless given"),
    ("cursor" = Option<String>, Query, description = "The last page's `next_cursor`"),
), responses(
    (status = 200, description = "One page", body = List<Sandbox>),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn list(
    app: State,
    Who(caller): Who,
    RawQuery(query): RawQuery,
) -> Result<Json<List<Sandbox>>> {
    Ok(Json(app.runtime.sandboxes(&caller, &filter(query)?)))
}

fn filter(query: Option<String>) -> Result<Filter> {
    let mut filter =
        Filter { state: None, metadata: Vec::new(), cursor: None, limit: DEFAULT_PAGE };
    query::read(query, |name, text| {
        match (name, name.strip_prefix("metadata.")) {
            (_, Some(key)) => filter.metadata.push((key.into(), text)),
            ("cursor", _) => filter.cursor = Some(text),
            ("state", _) => filter.state = Some(query::parse(&text)?),
            ("limit", _) => filter.limit = query::page_size(&text)?,
            _ => return Err("expected state, metadata.KEY, limit or cursor".into()),
        }
        Ok(())
    })?;
    Ok(filter)
}

/// Show a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{id}", operation_id = "get_sandbox",
    params(("id" = String, Path)), responses(
    (status = 200, description = "The sandbox", body = Sandbox),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn get(app: State, Who(caller): Who, Name(id): Name) -> Result<Json<Sandbox>> {
    Ok(Json(app.runtime.sandbox(&caller, &id)?))
}

/// Change a sandbox's timers or labels, without waking it
#[utoipa::path(patch, path = "/v1/sandboxes/{id}", operation_id = "update_sandbox",
    params(("id" = String, Path)), request_body = UpdateSandbox, responses(
    (status = 200, description = "The sandbox", body = Sandbox),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn update(
    app: State,
    Who(caller): Who,
    Name(id): Name,
    Body(request): Body<UpdateSandbox>,
) -> Result<Json<Sandbox>> {
    Ok(Json(app.runtime.update(&caller, &id, request).await?))
}

/// Show what a sandbox costs the host, without waking it
#[utoipa::path(get, path = "/v1/sandboxes/{id}/usage", params(("id" = String, Path)), responses(
    (status = 200, description = "Its use of processor, memory and disk", body = SandboxUsage),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn usage(app: State, Who(caller): Who, Name(id): Name) -> Result<Json<SandboxUsage>> {
    Ok(Json(app.runtime.usage(&caller, &id).await?))
}

/// Delete a sandbox, with its processes and files
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", operation_id = "delete_sandbox",
    params(("id" = String, Path)), responses(
    (status = 204, description = "It is gone"),
    (status = "default", description = "An error", body = ErrorBody),
))]
pub async fn delete(app: State, Who(caller): Who, Name(id): Name) -> Result<StatusCode> {
    app.runtime.delete(&caller, &id)?.await;
    Ok(StatusCode::NO_CONTENT)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_text_can_be_filtered_by(key: String, text: String) {
            let query = form_urlencoded::Serializer::new(String::new())
                .append_pair(&format!("metadata.{key}"), &text)
                .finish();
            prop_assert_eq!(filter(Some(query)).unwrap().metadata, [(key, text)]);
        }
    }
}

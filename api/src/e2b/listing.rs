//! Listing sandboxes, with filters and pagination.

use axum::Json;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use kindling_runtime::Caller;
use kindling_runtime::lifecycle::SandboxFilter;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;

use super::template_names;
use super::view::View;
use crate::auth::Who;
use crate::error::{ApiError, Result};
use crate::query::{Limit, Parameters, collect_pages};
use crate::{App, State};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Filter {
    /// This parameter and the next can be repeated.
    #[serde(skip)]
    states: Vec<String>,
    #[serde(skip)]
    metadata: Vec<(String, String)>,
    template: Option<String>,
    started_after: Option<Timestamp>,
    order: Order,
    next_token: Option<String>,
    limit: Limit,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    #[default]
    Desc,
}

/// The query of a listing that has no filters.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PageQuery {
    pub next_token: Option<String>,
    pub limit: Limit,
    /// A key has only one team.
    #[serde(rename = "teamID")]
    _team: Option<String>,
}

pub async fn all(app: State, Who(caller): Who, parameters: Parameters) -> Result<Response> {
    list(&app, &caller, Filter::parse(parameters)?).await
}

/// Version 1 of the route, which is not paginated.
pub async fn running(app: State, Who(caller): Who, parameters: Parameters) -> Result<Response> {
    let (states, limit) = (vec!["running".into()], Limit(usize::MAX));
    list(&app, &caller, Filter { states, limit, ..Filter::parse(parameters)? }).await
}

async fn list(app: &App, caller: &Caller, filter: Filter) -> Result<Response> {
    let native = &SandboxFilter { metadata: filter.metadata.clone(), ..SandboxFilter::default() };
    let fetch = |page| async move { app.runtime.listings.sandboxes(caller, native, &page).await };
    let select = |details| {
        let view = View::of(details).filter(|view| filter.passes(view))?;
        Some((view.listed(), view.details.cursor))
    };
    let (start, Limit(limit)) =
        ((filter.next_token.clone(), filter.order == Order::Desc), filter.limit);
    Ok(page(collect_pages(start, limit.saturating_add(1), fetch, select).await?, limit))
}

/// Each item comes with the token of the page that would follow it.
pub fn page(items: Vec<(Value, String)>, limit: usize) -> Response {
    let mut items = items.into_iter();
    let (page, mut tokens): (Vec<_>, Vec<_>) = items.by_ref().take(limit).unzip();
    let next = items.next().and(tokens.pop()).map(|token| [("x-next-token", token)]);
    (next, Json(page)).into_response()
}

impl Filter {
    fn parse(mut parameters: Parameters) -> Result<Self> {
        let states = parameters.take_all("state");
        let states: Vec<String> =
            states.iter().flat_map(|it| it.split(',')).map(Into::into).collect();
        if !states.iter().all(|state| matches!(&**state, "running" | "paused")) {
            return Err(ApiError::invalid("the parameter \"state\": it must be running or paused"));
        }
        // The SDKs percent-encode each key and value twice.
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into();
        let forms = parameters.take_all("metadata");
        let pairs = forms.iter().flat_map(|form| form_urlencoded::parse(form.as_bytes()));
        let metadata = pairs.map(|(key, text)| (decode(&key), decode(&text))).collect();
        Ok(Self { states, metadata, ..parameters.parse()? })
    }

    fn passes(&self, view: &View) -> bool {
        let sandbox = &view.details.sandbox;
        (self.states.is_empty() || self.states.iter().any(|state| state == view.state()))
            && self
                .template
                .as_ref()
                .is_none_or(|name| template_names::key(name) == sandbox.template)
            && self.started_after.is_none_or(|time| sandbox.created_at >= time)
    }
}

#[cfg(test)]
mod tests {
    use form_urlencoded::Serializer;
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_text_survives_three_encodings(key in ".+", text: String) {
            let quote = |text| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
            let form = |a: &str, b: &str| Serializer::new(String::new()).append_pair(a, b).finish();
            let query = form("metadata", &form(&quote(&key), &quote(&text)));
            prop_assert_eq!(Filter::parse(Parameters::decode(&query)).unwrap().metadata, [(key.clone(), text.clone())]);
        }
    }
}

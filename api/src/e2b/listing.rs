//! Listing sandboxes: the filters, and the pages.

use axum::Json;
use axum::extract::RawQuery;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use kindling_runtime::{Caller, Dossier};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::templates;
use super::view::View;
use crate::auth::Who;
use crate::error::Result;
use crate::query::{self, DEFAULT_PAGE};
use crate::{App, State};

#[derive(Default)]
struct Filter {
    states: Vec<String>,
    metadata: Vec<(String, String)>,
    template: Option<String>,
    started_after: Option<Timestamp>,
    is_ascending: bool,
    after: Option<String>,
    limit: Option<usize>,
}

pub async fn all(app: State, Who(caller): Who, RawQuery(query): RawQuery) -> Result<Response> {
    Ok(list(&app, &caller, Filter::parse(query)?))
}

/// The first version of the route.
pub async fn running(app: State, Who(caller): Who, RawQuery(query): RawQuery) -> Result<Response> {
    let (states, limit) = (vec!["running".into()], Some(usize::MAX - 1));
    Ok(list(&app, &caller, Filter { states, limit, ..Filter::parse(query)? }))
}

fn list(app: &App, caller: &Caller, filter: Filter) -> Response {
    let mut all = app.runtime.dossiers(caller);
    let in_order =
        std::iter::from_fn(|| if filter.is_ascending { all.next() } else { all.next_back() });
    let found = in_order.filter_map(View::of).filter(|view| filter.takes(view));
    let limit = filter.limit.unwrap_or(DEFAULT_PAGE);
    page(found.map(|view| (view.listed(), view.dossier.cursor)), limit)
}

/// Each item comes with the token of the page that would follow it.
pub fn page(mut items: impl Iterator<Item = (Value, String)>, limit: usize) -> Response {
    let (page, mut tokens): (Vec<_>, Vec<_>) = items.by_ref().take(limit).unzip();
    let next = items.next().and(tokens.pop()).map(|token| [("x-next-token", token)]);
    (next, Json(page)).into_response()
}

impl Filter {
    fn parse(query: Option<String>) -> Result<Self> {
        let mut filter = Self::default();
        query::read(query, |name, text| {
            match (name, &*text) {
                ("state", states)
                    if states.split(',').all(|it| matches!(it, "running" | "paused")) =>
                {
                    filter.states.extend(states.split(',').map(Into::into));
                }
                ("state", _) => return Err("it must be running or paused".into()),
                // The SDKs encode each side once more than a form does.
                ("metadata", pairs) => {
                    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into();
                    let pairs = form_urlencoded::parse(pairs.as_bytes());
                    filter.metadata.extend(pairs.map(|(key, text)| (decode(&key), decode(&text))));
                }
                ("template", name) => filter.template = Some(templates::key(name)),
                ("startedAfter", time) => filter.started_after = Some(query::parse(time)?),
                ("order", "asc" | "desc") => filter.is_ascending = text == "asc",
                ("order", _) => return Err("it must be asc or desc".into()),
                ("nextToken", _) => filter.after = Some(text),
                ("limit", _) => filter.limit = Some(query::page_size(&text)?),
                _ => return Err("Kindling has no such filter".into()),
            }
            Ok(())
        })?;
        Ok(filter)
    }

    fn takes(&self, view: &View) -> bool {
        let Dossier { sandbox, cursor, .. } = &view.dossier;
        let is_later = |last| if self.is_ascending { cursor > last } else { cursor < last };
        (self.states.is_empty() || self.states.iter().any(|state| state == view.state()))
            && self.metadata.iter().all(|(key, text)| sandbox.metadata.get(key) == Some(text))
            && self.template.as_ref().is_none_or(|name| *name == sandbox.template)
            && self.started_after.is_none_or(|time| sandbox.created_at >= time)
            && self.after.as_ref().is_none_or(is_later)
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
            prop_assert_eq!(Filter::parse(Some(query)).unwrap().metadata, [(key.clone(), text.clone())]);
        }
    }
}

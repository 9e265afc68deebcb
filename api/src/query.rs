//! Reads a query string into a struct, with errors that name the parameter.

use std::collections::BTreeMap;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use kindling_model::List;
use kindling_runtime::lifecycle::Page;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{ApiError, Result};

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

/// The whole query. If a parameter is repeated, its last value counts.
pub struct Query<T>(pub T);

/// The decoded parameters, for a route where some may be repeated or have free-form names.
#[derive(Default)]
pub struct Parameters(Vec<(String, String)>);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        Parameters::from_request_parts(parts, state).await?.parse().map(Self)
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Parameters {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Ok(Self::decode(parts.uri.query().unwrap_or_default()))
    }
}

impl Parameters {
    /// The form libraries replace bytes that are not UTF-8. A file's name may have such bytes, so
    /// here they are escaped instead.
    pub fn decode(query: &str) -> Self {
        let decode = |text: &str| {
            let bytes: Vec<u8> = percent_decode_str(&text.replace('+', " ")).collect();
            kindling_wire::path::escape_invalid(&bytes)
        };
        let pairs = query.split('&').filter(|pair| !pair.is_empty());
        let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        Self(pairs.map(|(name, value)| (decode(name), decode(value))).collect())
    }

    /// Removes all parameters of this name, and returns their values.
    pub fn take_all(&mut self, wanted: &str) -> Vec<String> {
        self.0.extract_if(.., |(name, _)| name == wanted).map(|(_, value)| value).collect()
    }

    /// Removes the parameters whose names have this prefix, and returns them without it.
    pub fn take_prefixed(&mut self, prefix: &str) -> Vec<(String, String)> {
        let taken = self.0.extract_if(.., |(name, _)| name.starts_with(prefix));
        taken.map(|(name, value)| (name[prefix.len()..].into(), value)).collect()
    }

    pub fn parse<T: DeserializeOwned>(self) -> Result<T> {
        let mut form = form_urlencoded::Serializer::new(String::new());
        let form = form.extend_pairs(BTreeMap::from_iter(self.0)).finish();
        let pairs = serde_urlencoded::Deserializer::new(form_urlencoded::parse(form.as_bytes()));
        serde_path_to_error::deserialize(pairs).map_err(|error| {
            ApiError::invalid(format!("the parameter \"{}\": {}", error.path(), error.inner()))
        })
    }
}

/// The query of a listing that has no filters.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PageQuery {
    pub limit: Limit,
    pub cursor: Option<String>,
}

/// The maximum number of items in a page.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Limit(pub usize);

impl Default for Limit {
    fn default() -> Self {
        Self(DEFAULT_PAGE)
    }
}

impl TryFrom<String> for Limit {
    type Error = String;

    fn try_from(text: String) -> std::result::Result<Self, String> {
        let size = text.parse().ok().filter(|size| (1..=MAX_PAGE).contains(size));
        size.map(Self).ok_or_else(|| format!("it must be 1 to {MAX_PAGE}"))
    }
}

impl Limit {
    /// Oldest first.
    pub fn page_after(self, cursor: Option<String>) -> Page {
        Page { cursor, limit: self.0, is_newest_first: false }
    }
}

/// `true` or `false`, in any case, as Python writes them with a capital.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Flag(pub bool);

impl TryFrom<String> for Flag {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, &'static str> {
        text.to_lowercase().parse().map(Self).map_err(|_| "it must be true or false")
    }
}

/// Up to `most` of the items from `cursor` on that `select` gives. It fetches no more pages than it
/// needs for those.
pub async fn collect_pages<T, U, F: Future<Output = kindling_runtime::Result<List<T>>>>(
    (cursor, is_newest_first): (Option<String>, bool),
    most: usize,
    fetch: impl Fn(Page) -> F,
    select: impl Fn(T) -> Option<U>,
) -> Result<Vec<U>> {
    let (mut page, mut found) =
        (Page { cursor, limit: most.clamp(DEFAULT_PAGE, MAX_PAGE), is_newest_first }, Vec::new());
    loop {
        let List { data, next_cursor } = fetch(page.clone()).await?;
        found.extend(data.into_iter().filter_map(&select).take(most - found.len()));
        if next_cursor.is_none() || found.len() == most {
            return Ok(found);
        }
        page.cursor = next_cursor;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Example {
        text: String,
        limit: Limit,
        flag: Flag,
    }

    #[test]
    fn an_error_names_its_parameter() {
        for (query, name) in [("limit=0", "limit"), ("flag=1", "flag"), ("colour", "colour")] {
            let error = Parameters::decode(query).parse::<Example>().err().unwrap();
            assert!(error.message.contains(&format!("{name:?}")), "{}", error.message);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_text_survives_and_the_last_value_counts(key: String, text: String) {
            let mut form = form_urlencoded::Serializer::new("flag=True&text=old&&".to_owned());
            form.append_pair(&format!("metadata.{key}"), &text).append_pair("text", &text);
            let mut parameters = Parameters::decode(&form.finish());
            prop_assert_eq!(parameters.take_prefixed("metadata."), [(key, text.clone())]);
            let parsed: Example = parameters.parse().unwrap();
            prop_assert_eq!((parsed.text, parsed.limit.0, parsed.flag.0), (text, 100, true));
        }
    }
}

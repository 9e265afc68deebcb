//! Reads a query's parameters, with errors that name them.

use serde::de::DeserializeOwned;
use serde::de::value::{self, StrDeserializer};

use crate::error::{ApiError, Result};

pub const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

/// Says what is wrong with one parameter.
type Verdict<T> = std::result::Result<T, String>;

pub fn read(
    query: Option<String>,
    mut take: impl FnMut(&str, String) -> Verdict<()>,
) -> Result<()> {
    form_urlencoded::parse(query.unwrap_or_default().as_bytes()).try_for_each(|(name, text)| {
        let invalid = |why| ApiError::invalid(format!("the parameter {name:?}: {why}"));
        take(&name, text.into()).map_err(invalid)
    })
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Verdict<T> {
    T::deserialize(StrDeserializer::<value::Error>::new(text)).map_err(|error| error.to_string())
}

pub fn page_size(text: &str) -> Verdict<usize> {
    let size = text.parse().ok().filter(|size| (1..=MAX_PAGE).contains(size));
    size.ok_or_else(|| format!("it must be 1 to {MAX_PAGE}"))
}

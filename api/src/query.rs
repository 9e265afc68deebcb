//! Reads a query's parameters, with errors that name them.

use percent_encoding::percent_decode_str;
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
    let query = query.unwrap_or_default();
    query.split('&').filter(|pair| !pair.is_empty()).try_for_each(|pair| {
        let (name, text) = pair.split_once('=').unwrap_or((pair, ""));
        let name = decode(name);
        let invalid = |why| ApiError::invalid(format!("the parameter {name:?}: {why}"));
        take(&name, decode(text)).map_err(invalid)
    })
}

/// Bytes that are not UTF-8 are kept, since a file's name may have them.
fn decode(text: &str) -> String {
    let bytes: Vec<u8> = percent_decode_str(&text.replace('+', " ")).collect();
    kindling_wire::path::escape_invalid(&bytes)
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Verdict<T> {
    T::deserialize(StrDeserializer::<value::Error>::new(text)).map_err(|error| error.to_string())
}

pub fn page_size(text: &str) -> Verdict<usize> {
    let size = text.parse().ok().filter(|size| (1..=MAX_PAGE).contains(size));
    size.ok_or_else(|| format!("it must be 1 to {MAX_PAGE}"))
}

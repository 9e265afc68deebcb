//! The admin key: from the environment, or from a file that only root can read.

use std::fs;

use anyhow::{Context, Result, ensure};
use kindling_api::AdminKey;
use kindling_snapfs::{StateDir, write_private};

pub fn from_env() -> Result<Option<String>> {
    from_variable("KINDLING_API_KEY")
}

fn from_variable(name: &'static str) -> Result<Option<String>> {
    let text = std::env::var_os(name).filter(|text| !text.is_empty());
    text.map(|text| clean(&text.to_string_lossy()).context(name)).transpose()
}

/// For a server whose key is in its environment.
pub fn with_previous(key: String) -> Result<AdminKey> {
    Ok(AdminKey::new(key, from_variable("KINDLING_PREVIOUS_API_KEY")?, None))
}

pub fn from_file(state: &StateDir) -> Result<String> {
    let path = state.api_key();
    let text = fs::read_to_string(&path).map_err(Into::into);
    text.and_then(|text| clean(&text)).with_context(|| format!("cannot read {}", path.display()))
}

/// The daemon's key, which is made on its first start.
pub fn for_daemon(state: &StateDir) -> Result<AdminKey> {
    if let Some(key) = from_env()? {
        return with_previous(key);
    }
    if !state.api_key().exists() {
        write_private(&state.api_key(), &format!("{}\n", kindling_keys::new_api_key()))?;
    }
    Ok(AdminKey::new(from_file(state)?, None, Some(state.api_key())))
}

fn clean(text: &str) -> Result<String> {
    let key = text.trim_start_matches('\u{feff}').trim();
    let fits_a_header = !key.is_empty() && key.chars().all(|c| c.is_ascii_graphic());
    ensure!(fits_a_header, "a key is one word of ASCII letters, digits and punctuation");
    Ok(key.into())
}

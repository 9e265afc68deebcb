//! What a control and a node both take from their environment.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kindling_metastore::Metastore;
use kindling_peer::Credential;
use kindling_runtime::Config;

use crate::key;

const DATABASE_URL: &str = "KINDLING_DATABASE_URL";
const FLEET_KEY: &str = "KINDLING_FLEET_KEY";
const MAX_ID_LEN: usize = 253;

pub fn admin_key() -> Result<kindling_api::AdminKey> {
    key::with_previous(key::from_env()?.context("set KINDLING_API_KEY to the fleet's admin key")?)
}

/// It opens connections only as it needs them.
pub fn metastore(connections: usize, config: &Config) -> Result<Metastore> {
    Metastore::open_for_lease(
        &variable(DATABASE_URL, "the URL of the fleet's PostgreSQL database")?,
        connections,
        config.fleet.lease(),
    )
    .context(DATABASE_URL)
}

pub fn credential() -> Result<Arc<Credential>> {
    Ok(Credential::new(&variable(FLEET_KEY, "the fleet's key")?).context(FLEET_KEY)?.into())
}

pub fn id(flag: Option<String>) -> Result<String> {
    let id = flag.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into());
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    ensure!(
        id.len() <= MAX_ID_LEN
            && id.starts_with(|c: char| c.is_ascii_alphanumeric())
            && id.chars().all(is_allowed),
        r#"the id is {id:?}; pass --id with a letter or a digit, and up to 252 more of these, "-", "_" or ".""#
    );
    Ok(id)
}

/// A value that comes from a file may have that file's byte order mark and line ending.
fn variable(name: &str, what: &str) -> Result<String> {
    let text = std::env::var(name).unwrap_or_default();
    let text = text.trim_start_matches('\u{feff}').trim();
    ensure!(!text.is_empty(), "set {name} to {what}");
    Ok(text.into())
}

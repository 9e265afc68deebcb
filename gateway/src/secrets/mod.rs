//! Credentials that the gateway adds to a guest's requests, and that the guest never holds.

mod redact;
mod references;
mod secret;
mod vault;

use std::fmt;
use std::str::FromStr;

pub use redact::{Needle, Redactor, needle};
pub use secret::Secret;
pub use vault::{RotationError, SharedSecret, Vault};

/// Who can use a secret. The order is from narrow to wide.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Sandbox(String),
    Tenant(String),
    Installation,
}

impl FromStr for Scope {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            Some(("sandbox", id)) => Ok(Self::Sandbox(id.into())),
            Some(("tenant", name)) => Ok(Self::Tenant(name.into())),
            None if text == "installation" => Ok(Self::Installation),
            _ => Err(format!(
                "scope is {text:?}, and must be tenant, sandbox:ID, tenant:NAME or installation"
            )),
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Sandbox(id) => write!(out, "sandbox:{id}"),
            Self::Tenant(name) => write!(out, "tenant:{name}"),
            Self::Installation => out.write_str("installation"),
        }
    }
}

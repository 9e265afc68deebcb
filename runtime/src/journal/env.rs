//! A sandbox's variables as its record holds them: sealed, if its tenant has a key of its own.

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::tenants::Caller;

const PURPOSE: &[u8] = b"env";

pub type Variables = Vec<(String, String)>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Env {
    Clear(Variables),
    /// The variables as JSON, encrypted, in base64.
    Sealed(String),
}

impl Default for Env {
    fn default() -> Self {
        Self::Clear(Vec::new())
    }
}

impl Env {
    pub fn new(variables: Variables, owner: &Caller) -> Result<Self> {
        let Some(key) = owner.data_key()?.filter(|_| !variables.is_empty()) else {
            return Ok(Self::Clear(variables));
        };
        let json = serde_json::to_vec(&variables).expect("they are plain data");
        Ok(Self::Sealed(BASE64_STANDARD.encode(key.sealing().seal(&json, PURPOSE)?)))
    }

    pub fn open(&self, owner: &Caller) -> Result<Variables> {
        let text = match self {
            Self::Clear(variables) => return Ok(variables.clone()),
            Self::Sealed(text) => text,
        };
        let key = owner.data_key()?.context("the env is sealed, and its tenant has no key")?;
        let open = || {
            anyhow::Ok(serde_json::from_slice(
                &key.sealing().unseal(&BASE64_STANDARD.decode(text)?, PURPOSE)?,
            )?)
        };
        Ok(open().context("cannot open the sandbox's env")?)
    }

    /// The sealed form, if these are variables in the clear.
    pub fn sealed(&self, owner: &Caller) -> Result<Option<Self>> {
        match self {
            Self::Clear(variables) if !variables.is_empty() => {
                Self::new(variables.clone(), owner).map(Some)
            }
            _ => Ok(None),
        }
    }
}

//! The admin key, and its rotation.

use std::path::PathBuf;

use kindling_runtime::{Error, Result};
use parking_lot::{Mutex, RwLock};
use subtle::ConstantTimeEq;

pub struct AdminKey {
    current: RwLock<String>,
    /// It works too, so that the members of a fleet can be given a new key one at a time.
    previous: Option<String>,
    /// `None` if the key comes from the environment.
    file: Option<Mutex<PathBuf>>,
}

impl AdminKey {
    pub fn new(current: String, previous: Option<String>, file: Option<PathBuf>) -> Self {
        Self { current: current.into(), previous, file: file.map(Mutex::new) }
    }

    pub(crate) fn matches(&self, key: &[u8]) -> bool {
        let current = self.current.read();
        [&*current].into_iter().chain(&self.previous).any(|own| key.ct_eq(own.as_bytes()).into())
    }

    pub(crate) fn current(&self) -> String {
        self.current.read().clone()
    }

    /// Returns the new key. The old one is refused from now on. This blocks.
    pub(crate) fn rotate(&self) -> Result<String> {
        let remedy = "the admin key comes from KINDLING_API_KEY; restart with a new one there, and for as long as clients need it, with the old one in KINDLING_PREVIOUS_API_KEY";
        let file = self.file.as_ref().ok_or_else(|| Error::Conflict(remedy.into()))?.lock();
        let key = kindling_keys::new_api_key();
        kindling_snapfs::write_private(&file, &format!("{key}\n"))?;
        *self.current.write() = key.clone();
        Ok(key)
    }
}

//! Random tokens, API keys, the keys that seal and sign, and the services that wrap customers' keys.

#![forbid(unsafe_code)]

mod data_key;
mod file;
mod http;
mod sealing;
mod service;

use std::path::Path;

use anyhow::{Context, Result};
pub use data_key::DataKey;
pub use http::{Connector, hide};
pub use sealing::SealingKey;
pub use service::{KeyService, ServiceError};
use sha2::{Digest, Sha256};

/// Names the algorithm, and is the key file's version.
const SIGNING_PREFIX: &str = "hmac-sha256-v1:";

/// Bytes from the kernel's random generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("getrandom cannot fail on a booted Linux");
    bytes
}

/// `N` random bytes, in hexadecimal.
pub fn random_hex<const N: usize>() -> String {
    hex::encode(random::<N>())
}

/// E2B's SDKs refuse an API key of any other form.
pub fn new_api_key() -> String {
    format!("e2b_{}", random_hex::<20>())
}

/// What is stored in place of an API key. A key is 160 random bits, so it needs no salt.
pub fn hash_api_key(key: &[u8]) -> [u8; 32] {
    Sha256::digest(key).into()
}

/// The key that signs preview links and E2B's tokens. The file is created if it is missing.
pub fn signing_key(path: &Path) -> Result<[u8; 32]> {
    file::create_if_missing(path, SIGNING_PREFIX)?;
    file::read(path, SIGNING_PREFIX).with_context(|| {
        format!("cannot use {}; removing it invalidates every preview link", path.display())
    })
}

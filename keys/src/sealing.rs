//! Authenticated encryption of stored values, with XChaCha20-Poly1305.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use chacha20poly1305::XChaCha20Poly1305;
use chacha20poly1305::aead::{Aead, KeyInit, Payload};

use crate::{file, random};

/// Names the cipher, and is the key file's version.
const PREFIX: &str = "xchacha20poly1305-v1:";
const NONCE_BYTES: usize = 24;

pub struct SealingKey(XChaCha20Poly1305);

impl SealingKey {
    pub fn create_if_missing(path: &Path) -> Result<()> {
        file::create_if_missing(path, PREFIX)
    }

    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self::new(&file::read(path, PREFIX)?))
    }

    pub(crate) fn new(bytes: &[u8; 32]) -> Self {
        Self(XChaCha20Poly1305::new(bytes.into()))
    }

    /// Returns a nonce followed by the ciphertext. Unsealing needs the same `associated` data.
    pub fn seal(&self, value: &[u8], associated: &[u8]) -> Result<Vec<u8>> {
        let nonce = random::<NONCE_BYTES>();
        let ciphertext = self.0.encrypt(&nonce.into(), Payload { msg: value, aad: associated });
        Ok([&nonce[..], &ciphertext.map_err(|_| anyhow!("cannot encrypt the value"))?].concat())
    }

    pub fn unseal(&self, sealed: &[u8], associated: &[u8]) -> Result<Vec<u8>> {
        let (nonce, msg) = sealed.split_at_checked(NONCE_BYTES).context("a value is damaged")?;
        let value = self.0.decrypt(nonce.try_into()?, Payload { msg, aad: associated });
        value.map_err(|_| anyhow!("the key is a different one, or a value is damaged"))
    }
}

//! The key that seals one tenant's data, or one backup's secrets. Dropping it wipes it.

use std::num::NonZeroU32;

use aws_lc_rs::pbkdf2;
use zeroize::Zeroizing;

use crate::{SealingKey, random};

/// Stored data depends on these three, so never change them.
const NAMING_CONTEXT: &str = "kindling 2026-12 chunk names v1";
const SEALING_CONTEXT: &str = "kindling 2026-12 sealing v1";
const PASSPHRASE_ROUNDS: NonZeroU32 = NonZeroU32::new(600_000).unwrap();

pub struct DataKey {
    secret: Zeroizing<[u8; 32]>,
    naming: Zeroizing<[u8; 32]>,
    sealing: SealingKey,
}

impl DataKey {
    pub fn generate() -> Self {
        Self::new(random().into())
    }

    /// This takes a good part of a second.
    pub fn from_passphrase(passphrase: &str, salt: &[u8]) -> Self {
        let (mut secret, hash) = (Zeroizing::new([0; 32]), pbkdf2::PBKDF2_HMAC_SHA256);
        pbkdf2::derive(hash, PASSPHRASE_ROUNDS, salt, passphrase.as_bytes(), &mut *secret);
        Self::new(secret)
    }

    pub(crate) fn new(secret: Zeroizing<[u8; 32]>) -> Self {
        let derive = |context| Zeroizing::new(blake3::derive_key(context, &*secret));
        let (naming, sealing) = (derive(NAMING_CONTEXT), SealingKey::new(&derive(SEALING_CONTEXT)));
        Self { secret, naming, sealing }
    }

    pub(crate) fn secret(&self) -> &[u8; 32] {
        &self.secret
    }

    /// A hash that only a holder of this key can compute or check.
    pub fn hash(&self, bytes: &[u8]) -> [u8; 32] {
        blake3::keyed_hash(&self.naming, bytes).into()
    }

    pub fn sealing(&self) -> &SealingKey {
        &self.sealing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stored chunks have names like this one.
    #[test]
    fn a_key_names_data_as_it_always_has_and_opens_only_its_own() {
        let (key, other) = (DataKey::new([7; 32].into()), DataKey::generate());
        assert_eq!(hex::encode(&key.hash(b"data")[..8]), "22a7c29b2e5859d7");
        assert_ne!(key.hash(b"data"), other.hash(b"data"));
        let sealed = key.sealing().seal(b"data", b"name").unwrap();
        assert_eq!(key.sealing().unseal(&sealed, b"name").unwrap(), b"data");
        assert!(key.sealing().unseal(&sealed, b"other name").is_err());
        assert!(other.sealing().unseal(&sealed, b"name").is_err());
    }
}

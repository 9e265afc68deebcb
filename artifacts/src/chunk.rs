//! A chunk: a part of an artifact's data, stored as one object that is named by its hash.
//!
//! The object is a zstd frame. For a sealed chunk the hash is keyed, and the frame is encrypted.

use std::fmt;

use anyhow::{Context, Result};
use kindling_keys::DataKey;
use serde::{Deserialize, Serialize};

use crate::{Bucket, Fault};

pub const MAX_CHUNK_BYTES: usize = 512 * 1024;

/// A guest may be paused while its chunks are compressed, so this is the fastest level.
const ZSTD_LEVEL: i32 = 1;

/// A BLAKE3 hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(pub(crate) [u8; 32]);

impl Digest {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }

    /// The name of each chunk and each manifest in a bucket ends with its digest.
    pub(crate) fn in_name(name: &str) -> Option<Self> {
        let digits = name.get(name.len().checked_sub(64)?..)?;
        hex::FromHex::from_hex(digits).ok().map(Self)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&hex::encode(self.0))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// Of a template that all tenants share. It is in the clear, even in a sealed artifact.
    Shared,
    Clear,
    Sealed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub id: Digest,
    pub len: u32,
    pub kind: Kind,
}

impl Chunk {
    /// `key` is needed, and used, only for a sealed chunk.
    pub fn describe(data: &[u8], kind: Kind, key: Option<&DataKey>) -> Self {
        let id = key
            .filter(|_| kind == Kind::Sealed)
            .map_or_else(|| Digest::of(data), |key| Digest(key.hash(data)));
        Self { id, len: data.len() as u32, kind }
    }

    pub fn name(&self) -> String {
        format!("chunks/{:02x}/{}", self.id.0[0], self.id)
    }

    pub fn encode(&self, data: &[u8], key: Option<&DataKey>) -> Result<Vec<u8>> {
        let frame = zstd::bulk::compress(data, ZSTD_LEVEL)?;
        match self.key(key)? {
            Some(key) => key.sealing().seal(&frame, &self.id.0),
            None => Ok(frame),
        }
    }

    /// The object as it is stored.
    pub fn fetch(&self, bucket: &Bucket) -> Result<bytes::Bytes> {
        let stored = bucket.get(&self.name(), 2 * MAX_CHUNK_BYTES as u64)?;
        stored.ok_or_else(|| self.damaged(bucket, "is missing"))
    }

    /// Returns the data only if it has the chunk's hash.
    pub fn decode(&self, stored: &[u8], key: Option<&DataKey>, bucket: &Bucket) -> Result<Vec<u8>> {
        let (key, len) = (self.key(key)?, self.len as usize);
        let data = match key.map(|key| key.sealing().unseal(stored, &self.id.0)) {
            Some(frame) => frame.ok().and_then(|frame| zstd::bulk::decompress(&frame, len).ok()),
            None => zstd::bulk::decompress(stored, len).ok(),
        };
        let data = data.filter(|data| Self::describe(data, self.kind, key) == *self);
        data.ok_or_else(|| self.damaged(bucket, "is cut or altered"))
    }

    pub fn read(&self, bucket: &Bucket, key: Option<&DataKey>) -> Result<Vec<u8>> {
        self.decode(&self.fetch(bucket)?, key, bucket)
    }

    fn key<'a>(&self, key: Option<&'a DataKey>) -> Result<Option<&'a DataKey>> {
        (self.kind == Kind::Sealed)
            .then(|| key.context("it is sealed, and its key is not known"))
            .transpose()
    }

    fn damaged(&self, bucket: &Bucket, how: &str) -> anyhow::Error {
        Fault::Damaged(format!("the chunk {}/{} {how}", bucket.location, self.name())).into()
    }
}

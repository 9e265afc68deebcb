//! The object `index.json`, which says what a backup holds. It is written last, so a backup that
//! fails leaves the one before it whole.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kindling_artifacts::{Bucket, Digest, Location, Repository, Variables};
use kindling_keys::{DataKey, random_hex};
use kindling_model::Backup;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::template::ArchiveNote;

const FORMAT: u32 = 1;
const NAME: &str = "index.json";
const MAX_BYTES: u64 = 1 << 30;

/// The artifacts that have the host's databases and keys, and its guest kernel and VMMs.
pub const STATE: &str = "state";
pub const SYSTEM: &str = "system";

#[derive(Serialize, Deserialize)]
struct Envelope {
    format: u32,
    salt: String,
    /// An [`Index`] as JSON, encrypted, in base64.
    sealed: String,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Index {
    /// The host's CA. A host that is restored from the backup has it too, and no other does.
    pub certificate: String,
    /// Each one's digest vouches for all of its bytes.
    pub artifacts: BTreeMap<String, Digest>,
    /// With each one's version.
    pub templates: BTreeMap<String, (u64, ArchiveNote)>,
    /// The directory of the Firecracker that is in use.
    pub firecracker: Option<PathBuf>,
    pub summary: Backup,
}

/// The place of a backup, and the key that its passphrase gives.
pub struct Target {
    pub repository: Repository,
    pub key: DataKey,
    salt: String,
}

impl Target {
    /// Also returns what the backup holds, if there is one. `scratch` gets the manifests that are
    /// imported. This blocks.
    pub fn open(
        url: &Location,
        variables: &Variables,
        passphrase: &str,
        scratch: PathBuf,
    ) -> Result<(Self, Option<Index>)> {
        let bucket = Bucket::open(url.join("backup"), variables)
            .map_err(|error| Error::Invalid(format!("{error:#}")))?;
        let damaged = || format!("{}/{NAME} is damaged", bucket.location);
        let envelope = bucket.get(NAME, MAX_BYTES)?.map(|bytes| parse(&bytes)).transpose();
        let envelope = envelope.map_err(|error| {
            Error::Unusable(format!("cannot use {}/{NAME}: {error:#}", bucket.location))
        })?;
        let salt = envelope.as_ref().map_or_else(random_hex::<16>, |it| it.salt.clone());
        let key = DataKey::from_passphrase(passphrase, salt.as_bytes());
        let open = |Envelope { sealed, .. }| -> Result<Index> {
            let json = key
                .sealing()
                .unseal(&BASE64_STANDARD.decode(sealed).with_context(damaged)?, NAME.as_bytes());
            let wrong = |_| {
                Error::Conflict(format!(
                    "the backup at {url} has another passphrase or admin key, or is altered"
                ))
            };
            serde_json::from_slice(&json.map_err(wrong)?).with_context(damaged)
        };
        let index = envelope.map(open).transpose()?;
        Ok((Self { repository: Repository::open(bucket, scratch)?, key, salt }, index))
    }

    /// This blocks.
    pub fn commit(&self, index: &Index) -> Result<()> {
        let sealed = self.key.sealing().seal(&serde_json::to_vec(index)?, NAME.as_bytes())?;
        let envelope = Envelope {
            format: FORMAT,
            salt: self.salt.clone(),
            sealed: BASE64_STANDARD.encode(sealed),
        };
        self.repository.bucket.put(NAME, serde_json::to_vec(&envelope)?)
    }
}

fn parse(bytes: &[u8]) -> Result<Envelope> {
    let json: serde_json::Value = serde_json::from_slice(bytes).context("it is damaged")?;
    let format = &json["format"];
    ensure!(*format == FORMAT, "it has format {format}, and needs a newer kindling");
    serde_json::from_value(json).context("it is damaged")
}

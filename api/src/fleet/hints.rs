//! What a control reads of a create's body, in either API, to choose a node. Only the node checks it.

use axum::http::HeaderValue;
use kindling_model::{DEFAULT_TEMPLATE, SnapshotId};
use serde::Deserialize;

use crate::{e2b, extract};

/// More than a sandbox can mount.
const MAX_VOLUMES: usize = 8;
const MAX_NAME_BYTES: usize = 256;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Hints {
    #[serde(alias = "templateID")]
    template: Option<String>,
    checkpoint: Option<String>,
    #[serde(alias = "volumeMounts")]
    volumes: Option<Vec<Mount>>,
    /// The volume that a new one is a clone of.
    from: Option<String>,
}

#[derive(Deserialize)]
struct Mount {
    name: String,
}

impl Hints {
    pub fn of(body: &[u8]) -> Self {
        extract::parse(body).unwrap_or_default()
    }

    /// As nodes name it in their reports.
    pub fn template(&self) -> String {
        let name = self
            .template
            .as_deref()
            .filter(|it| it.len() <= MAX_NAME_BYTES)
            .unwrap_or(DEFAULT_TEMPLATE);
        e2b::likely_template_key(name.split('@').next().unwrap_or(name))
    }

    pub fn checkpoint(&self) -> Option<SnapshotId> {
        self.checkpoint.as_ref().or(self.template.as_ref())?.parse().ok()
    }

    /// The value of the header [`kindling_peer::protocol::VOLUMES`].
    pub fn volumes(&self) -> Option<HeaderValue> {
        let names = self.volumes.iter().flatten().map(|it| &it.name).chain(&self.from);
        let is_name = |it: &&str| {
            it.len() <= MAX_NAME_BYTES
                && it.bytes().all(|byte| byte.is_ascii_graphic() && byte != b',')
        };
        let names: Vec<_> = names.map(String::as_str).filter(is_name).take(MAX_VOLUMES).collect();
        names.join(",").parse().ok().filter(|_| !names.is_empty())
    }
}

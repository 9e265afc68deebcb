//! What every stage of one build uses: its request, its tenant's cache, and its network policy.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use kindling_gateway::{Egress, Owner, Policy};
use kindling_image::{Blob, decompress};
use kindling_runtime::catalog::Catalog;
use kindling_runtime::{Caller, Host};
use kindling_snapfs::Cache;

use crate::build::Build;
use crate::cache;
use crate::progress::{Metered, Progress};
use crate::request::BuildRequest;

pub struct BuildContext {
    pub host: Arc<Host>,
    pub catalog: Arc<Catalog>,
    pub admin: Caller,
    pub caller: Caller,
    pub build: Arc<Build>,
    pub request: BuildRequest,
    /// Set for a build of E2B's API.
    pub fingerprint: Option<String>,
    /// That of its VM, once it is known.
    pub size: std::sync::OnceLock<kindling_model::Size>,
}

impl BuildContext {
    pub fn cache(&self) -> Cache {
        self.host.store.cache(self.caller.tenant().as_str())
    }

    /// See [`cache::insert`].
    pub fn add_to_cache(
        &self,
        file: File,
        draft: &Path,
        name: &str,
        shared_bytes: u64,
    ) -> Result<()> {
        cache::insert(&self.host, self.caller.tenant(), (&file, draft), name, shared_bytes)
    }

    /// To the gateway and its audit log, the build is a sandbox with the build's id.
    pub fn open_network(&self, egress: &Egress) -> Result<()> {
        let (tenant, sandbox) =
            (self.caller.tenant().to_string(), self.build.record.id.to_string());
        let secrets = &self.request.spec.secrets;
        self.policy().map(|policy| egress.claim(Owner { tenant, sandbox }, secrets, policy))
    }

    pub fn policy(&self) -> Result<Policy> {
        Ok(kindling_runtime::request::policy(&self.request.spec.network, &self.host.config.limits)?)
    }

    /// The blob itself, or if it is compressed, a decompressed copy in `scratch`.
    pub fn decompressed(&self, blob: &Blob, scratch: &Path) -> Result<Blob> {
        if !blob.is_compressed() {
            return Ok(blob.clone());
        }
        self.build.log_line("Decompressing the upload");
        let path = scratch.join("plain");
        let file = new_file(&path)?;
        std::fs::remove_file(path)?;
        decompress(blob, &mut self.metered(&file))?;
        Ok(Blob::new(file)?)
    }

    pub fn metered<'a>(&'a self, file: &'a File) -> Metered<'a> {
        Metered { file, host: &self.host, progress: Progress::new(self.build.clone()) }
    }
}

pub fn new_file(path: &Path) -> Result<File> {
    File::create_new(path).context("cannot write to the store")
}

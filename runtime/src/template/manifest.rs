//! A template's manifest: how it is made, and for which host its snapshot is good.

use std::fs;

use anyhow::{Context, Result, ensure};
use kindling_snapfs::{TemplateFile, TemplateVersion};
use kindling_vmm::{Kind, Shape};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Kernel;
use crate::Workshop;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recipe {
    pub shape: Shape,
    /// Shell commands run once, before the snapshot, so that all clones find its files cached.
    pub preload: Vec<String>,
    /// Shell commands that each pooled VM rehearses.
    pub warm_up: Vec<String>,
}

impl Recipe {
    pub fn of(version: &TemplateVersion) -> Result<Self> {
        Ok(Manifest::read(version)?.recipe)
    }
}

/// All that a snapshot depends on. If any of it changes, the snapshot is made again.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Platform {
    vmm: Kind,
    vmm_version: String,
    machine_version: u32,
    cpu: String,
    /// An emulated guest does not depend on it.
    host_kernel: Option<String>,
    guest_kernel_sha256: String,
    agent_sha256: String,
    #[serde(default)]
    authority_sha256: String,
    has_working_set: bool,
}

impl Platform {
    pub fn of(workshop: &Workshop) -> Result<Self> {
        let (program, host) = (workshop.program(), rustix::system::uname());
        let host_kernel = host.release().to_string_lossy().into();
        Ok(Self {
            vmm: program.kind,
            vmm_version: program.version.clone(),
            machine_version: kindling_vmm::MACHINE_VERSION,
            cpu: kindling_vmm::cpu_model(),
            host_kernel: (program.kind == Kind::Firecracker).then_some(host_kernel),
            guest_kernel_sha256: Kernel::of(&workshop.store).digest()?,
            agent_sha256: hex::encode(Sha256::digest(workshop.agent)),
            authority_sha256: hex::encode(Sha256::digest(workshop.gateway.certificate())),
            has_working_set: workshop.is_paged(),
        })
    }

    /// A working set that is not needed does no harm.
    pub fn suits(self, host: &Self) -> bool {
        Self { has_working_set: self.has_working_set && host.has_working_set, ..self } == *host
    }
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub recipe: Recipe,
    pub platform: Platform,
}

impl Manifest {
    pub fn new(recipe: Recipe, platform: Platform) -> Self {
        Self { format: FORMAT, recipe, platform }
    }

    pub fn read(version: &TemplateVersion) -> Result<Self> {
        let path = version.file(TemplateFile::Manifest);
        let read = || -> Result<Self> {
            let json: serde_json::Value = serde_json::from_slice(&fs::read(&path)?)?;
            let format = &json["format"];
            ensure!(*format == FORMAT, "it has format {format}, and needs a newer kindling");
            Ok(serde_json::from_value(json)?)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn write(&self, version: &TemplateVersion) -> Result<()> {
        fs::write(version.file(TemplateFile::Manifest), serde_json::to_vec_pretty(self)?)
            .context("cannot write the manifest")
    }
}

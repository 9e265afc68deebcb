//! A template's manifest: how the template is built, and on which hosts its snapshot is valid.

use std::fs;

use anyhow::{Context, Result, ensure};
use kindling_image::{BuildSettings, Defaults};
use kindling_keys::random_hex;
use kindling_model::PoolName;
use kindling_snapfs::{TemplateFile, TemplateVersion};
use kindling_vmm::{Kind, Shape};
use kindling_wire::{Program, Spawn};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Kernel, Service};
use crate::host::Host;

/// Format 1 lacks a recipe's defaults and service, format 2 the fields after those, and format 3
/// the id.
const FORMAT: u32 = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recipe {
    pub shape: Shape,
    /// Shell commands run once, before the snapshot, so that the files they read are cached in
    /// every clone.
    pub preload: Vec<String>,
    /// Shell commands that each pooled VM runs to warm up.
    pub warm_up: Vec<String>,
    #[serde(default)]
    pub defaults: Defaults,
    #[serde(default)]
    pub service: Service,
    #[serde(default)]
    pub for_builds: BuildSettings,
    /// For a resized template, the version of the original that it was made from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resized_from: Option<u64>,
}

impl Recipe {
    pub(crate) fn empty(shape: Shape) -> Self {
        let (preload, warm_up, defaults, service, for_builds, resized_from) = Default::default();
        Self { shape, preload, warm_up, defaults, service, for_builds, resized_from }
    }

    /// The request that runs one of the template's own shell commands.
    pub(crate) fn spawn(&self, script: &str) -> Spawn {
        let Defaults { env, workdir, user } = self.defaults.clone();
        Spawn { env, cwd: workdir, user, ..Spawn::new(Program::Shell(script.into())) }
    }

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
    /// The host kernel's release. An emulated guest does not depend on it.
    host_kernel: Option<String>,
    guest_kernel_sha256: String,
    agent_sha256: String,
    #[serde(default)]
    authority_sha256: String,
    has_working_set: bool,
}

impl Platform {
    pub fn of(host: &Host) -> Result<Self> {
        let program = host.program();
        Ok(Self {
            vmm: program.kind,
            vmm_version: program.version.clone(),
            machine_version: kindling_vmm::MACHINE_VERSION,
            cpu: host.cpu.clone(),
            host_kernel: host_kernel(program.kind),
            guest_kernel_sha256: Kernel::of(&host.store).digest()?,
            agent_sha256: hex::encode(Sha256::digest(host.agent)),
            authority_sha256: hex::encode(Sha256::digest(host.gateway.certificate())),
            has_working_set: host.is_paged(),
        })
    }

    /// Whether the snapshot is usable on `host`. A working set that is not needed does no harm.
    pub fn suits(self, host: &Self) -> bool {
        Self { has_working_set: self.has_working_set && host.has_working_set, ..self } == *host
    }
}

/// The host kernel's release, if this VMM's guests depend on it.
pub fn host_kernel(vmm: Kind) -> Option<String> {
    (vmm == Kind::Firecracker).then(|| rustix::system::uname().release().to_string_lossy().into())
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    /// Differs for each snapshot that is built, and names its artifact.
    #[serde(default)]
    pub template_id: Option<String>,
    pub recipe: Recipe,
    pub platform: Platform,
}

impl Manifest {
    pub fn new(name: &PoolName, recipe: Recipe, platform: Platform) -> Self {
        let template_id = Some(format!("{name}={}", random_hex::<8>()));
        Self { format: FORMAT, template_id, recipe, platform }
    }

    pub fn read(version: &TemplateVersion) -> Result<Self> {
        let path = version.file(TemplateFile::Manifest);
        let read = || Self::parse(&fs::read(&path)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let json: serde_json::Value = serde_json::from_slice(bytes)?;
        let format = &json["format"];
        ensure!(
            (1..=FORMAT).any(|known| *format == known),
            "it has format {format}, and needs a newer kindling"
        );
        Ok(serde_json::from_value(json)?)
    }

    pub fn write(&self, version: &TemplateVersion) -> Result<()> {
        fs::write(version.file(TemplateFile::Manifest), serde_json::to_vec_pretty(self)?)
            .context("cannot write the manifest")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = r#"{"format": 1,
        "recipe": {"shape": {"vcpus": 1, "memory_mib": 512}, "preload": [], "warm_up": ["ls /"]},
        "platform": {"vmm": "qemu", "vmm_version": "10.0.2", "machine_version": 2, "cpu": "x",
            "host_kernel": null, "guest_kernel_sha256": "", "agent_sha256": "",
            "has_working_set": false}}"#;

    #[test]
    fn the_first_format_opens_and_a_later_one_is_refused() {
        let recipe = Manifest::parse(FIRST.as_bytes()).unwrap().recipe;
        assert_eq!((recipe.warm_up, recipe.defaults), (vec!["ls /".into()], Defaults::default()));
        let later = Manifest::parse(FIRST.replacen('1', "5", 1).as_bytes());
        assert!(later.is_err_and(|error| error.to_string().contains("newer")));
    }
}

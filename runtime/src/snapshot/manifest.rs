//! A snapshot's manifest: what its guest is, which hosts can load it, and what its files must be.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kindling_snapfs::Snapshot;
use kindling_vmm::{Kind, MACHINE_VERSION, Program};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::template::Recipe;

const FORMAT: u32 = 1;

/// What a VM passes on to its snapshots. A template's manifest holds one too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blueprint {
    pub recipe: Recipe,
    pub platform: Needs,
}

/// The host's kernel is not among them, since a reboot into a new one must strand nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Needs {
    pub vmm: Kind,
    pub vmm_version: String,
    machine_version: u32,
    cpu: String,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    #[serde(flatten)]
    pub blueprint: Blueprint,
    disk: Seal,
    /// By name.
    others: std::collections::BTreeMap<String, Seal>,
    /// Of all but the platform, which is compared with the host's anyway.
    crc32: u32,
}

/// Memory and disks are loaded lazily, so their pages are left to btrfs's checksums.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Seal {
    bytes: u64,
    crc32: Option<u32>,
}

impl Blueprint {
    pub fn read(manifest: &Path) -> Result<Self> {
        let read = || Ok::<_, anyhow::Error>(serde_json::from_slice(&fs::read(manifest)?)?);
        read().with_context(|| format!("cannot read {}", manifest.display()))
    }
}

impl Needs {
    /// For a guest that boots here.
    pub fn of(program: &Program, cpu: &str) -> Self {
        let (vmm, vmm_version) = (program.kind, program.version.clone());
        Self { vmm, vmm_version, machine_version: MACHINE_VERSION, cpu: cpu.into() }
    }

    /// The VMM that loads it, if this host has one.
    pub fn program(&self, own: &Program, cpu: &str, vmm_dir: &Path) -> Result<Program> {
        let (theirs, ours) = (self.vmm.name(), own.kind.name());
        ensure!(self.vmm == own.kind, "it was made by {theirs}, and this daemon runs {ours}");
        ensure!(self.cpu == cpu, "it was made on the CPU {:?}, and this is {cpu:?}", self.cpu);
        // Firecracker's state says what devices there are, and QEMU's does not.
        let has_devices = self.vmm == Kind::Firecracker || self.machine_version == MACHINE_VERSION;
        ensure!(has_devices, "its guest has the devices of another version of kindling");
        own.for_snapshot(&self.vmm_version, vmm_dir)
    }
}

impl Manifest {
    pub fn write(blueprint: Blueprint, files: &Snapshot) -> Result<()> {
        let others = others(files).into_iter().filter(|(path, _)| path.exists());
        let others = others.map(|(path, is_summed)| Ok((name(path), Seal::of(path, is_summed)?)));
        let (disk, others) = (Seal::of(&files.disk, false)?, others.collect::<Result<_>>()?);
        let mut json = json!(Self { format: FORMAT, blueprint, disk, others, crc32: 0 });
        json["crc32"] = checksum(&json).into();
        fs::write(&files.manifest, serde_json::to_vec_pretty(&json)?)
            .context("cannot write the manifest")
    }

    /// Also checks the disk.
    pub fn read(files: &Snapshot) -> Result<Self> {
        let manifest = Self::parse(&fs::read(&files.manifest).context("it has no manifest")?)?;
        manifest.disk.check(&files.disk).map(|()| manifest)
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        const DAMAGED: &str = "its manifest is damaged";
        let json: Value = serde_json::from_slice(bytes).context(DAMAGED)?;
        let format = json["format"].as_u64().context(DAMAGED)?;
        ensure!(format <= FORMAT.into(), "it has format {format}, and needs a newer kindling");
        ensure!(json["crc32"] == checksum(&json), DAMAGED);
        serde_json::from_value(json).context(DAMAGED)
    }

    /// Checks all that a boot from the disk can do without.
    pub fn check_memory(&self, files: &Snapshot) -> Result<()> {
        others(files).into_iter().try_for_each(|(path, _)| {
            self.others.get(&name(path)).map_or(Ok(()), |seal| seal.check(path))
        })
    }
}

/// Each with whether it is summed.
fn others(files: &Snapshot) -> [(&Path, bool); 3] {
    [(&files.vm_state, true), (&files.working_set, true), (&files.memory, false)]
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// It goes by the JSON as it was written, so fields that a later version adds do not change it.
fn checksum(json: &Value) -> u32 {
    let mut parts = json!(["format", "recipe", "disk", "others"].map(|name| &json[name]));
    parts.sort_all_objects();
    crc32fast::hash(parts.to_string().as_bytes())
}

impl Seal {
    fn of(path: &Path, is_summed: bool) -> Result<Self> {
        let read = || -> std::io::Result<Self> {
            let file = File::open(path)?;
            let (bytes, mut sum) = (file.metadata()?.len(), crc32fast::Hasher::new());
            let mut reader = BufReader::with_capacity(1 << 18, file);
            while is_summed && !reader.fill_buf()?.is_empty() {
                sum.update(reader.buffer());
                reader.consume(reader.buffer().len());
            }
            Ok(Self { bytes, crc32: is_summed.then(|| sum.finalize()) })
        };
        read().with_context(|| format!("its file {} cannot be read", name(path)))
    }

    fn check(&self, path: &Path) -> Result<()> {
        let (found, name) = (Self::of(path, self.crc32.is_some())?, name(path));
        let (has, had) = (found.bytes, self.bytes);
        ensure!(has == had, "its file {name} is damaged: it has {has} bytes, not {had}");
        ensure!(found == *self, "its file {name} is damaged: the checksum is wrong");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Stored snapshots have exactly this form.
    const FIRST: &str = r#"{"format":1,"crc32":2575821982,"disk":{"bytes":4096,"crc32":null},
"others":{"vmstate":{"bytes":5,"crc32":907060870}},
"platform":{"cpu":"x","machine_version":2,"vmm":"qemu","vmm_version":"10.0.2"},
"recipe":{"preload":[],"shape":{"memory_mib":512,"vcpus":1},"warm_up":["ls"]}}"#;

    #[test]
    fn the_first_format_opens_and_a_later_one_is_refused() {
        assert_eq!(Manifest::parse(FIRST.as_bytes()).unwrap().blueprint.recipe.warm_up, ["ls"]);
        let later = Manifest::parse(FIRST.replacen('1', "2", 1).as_bytes());
        assert!(later.is_err_and(|error| error.to_string().contains("newer")));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_changed_byte_is_refused_or_changes_the_platform(at in 0..FIRST.len(), byte in 33..127u8) {
            let (mut bytes, whole) = (FIRST.as_bytes().to_vec(), Manifest::parse(FIRST.as_bytes()));
            prop_assume!(std::mem::replace(&mut bytes[at], byte) != byte);
            if let Ok(changed) = Manifest::parse(&bytes) {
                prop_assert_ne!(changed.blueprint.platform, whole.unwrap().blueprint.platform);
            }
        }
    }
}

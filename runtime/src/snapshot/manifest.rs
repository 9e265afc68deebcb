//! A snapshot's manifest: its VM's specification, which hosts can load it, and its files' checks.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kindling_snapfs::Snapshot;
use kindling_vmm::{Kind, MACHINE_VERSION, OLDEST_QEMU_MACHINE, Program, VOLUMES_MACHINE};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::template::{Recipe, host_kernel};

/// Format 1 has no disk of modules, and does not record the host's kernel. Format 2 has no volumes.
const FORMAT: u32 = 3;

/// What a VM passes on to its snapshots. A template's manifest holds one too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VmSpec {
    pub recipe: Recipe,
    pub platform: Requirements,
    /// The id of the template's version that the guest first started from.
    #[serde(default)]
    pub template_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Requirements {
    pub vmm: Kind,
    pub vmm_version: String,
    machine_version: u32,
    cpu: String,
    /// The host kernel's release. An emulated guest does not depend on it.
    #[serde(default)]
    host_kernel: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    #[serde(flatten)]
    pub spec: VmSpec,
    disk: FileCheck,
    /// Checks for the files other than the disk, by file name.
    others: std::collections::BTreeMap<String, FileCheck>,
    /// Covers every field but the platform, which is compared with the host's anyway.
    crc32: u32,
}

/// What a file must match. Memory and disks are loaded lazily, so their contents are left to
/// btrfs's checksums.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct FileCheck {
    bytes: u64,
    crc32: Option<u32>,
}

impl VmSpec {
    pub fn read(manifest: &Path) -> Result<Self> {
        let read = || Ok::<_, anyhow::Error>(serde_json::from_slice(&fs::read(manifest)?)?);
        read().with_context(|| format!("cannot read {}", manifest.display()))
    }
}

impl Requirements {
    /// The platform of a guest that boots on this host.
    pub fn of(program: &Program, cpu: &str) -> Self {
        let (vmm, vmm_version) = (program.kind, program.version.clone());
        let (machine_version, host_kernel) = (MACHINE_VERSION, host_kernel(vmm));
        Self { vmm, vmm_version, machine_version, cpu: cpu.into(), host_kernel }
    }

    /// The same for hosts that can load each other's snapshots, as far as their VMMs' versions allow.
    pub fn platform(&self) -> String {
        let kernel = self.host_kernel.iter().map(|release| format!(", Linux {}", series(release)));
        format!("{}, {}{}", self.vmm.name(), self.cpu, kernel.collect::<String>())
    }

    pub fn has_volume_drives(&self) -> bool {
        self.machine_version >= VOLUMES_MACHINE
    }

    /// The VMM that can load the snapshot, if this host has one.
    pub fn program(&self, own: &Program, cpu: &str, vmm_dir: &Path) -> Result<Program> {
        let (theirs, ours) = (self.vmm.name(), own.kind.name());
        ensure!(self.vmm == own.kind, "it was made by {theirs}, and this daemon runs {ours}");
        ensure!(self.cpu == cpu, "it was made on the CPU {:?}, and this is {cpu:?}", self.cpu);
        // Firecracker's saved state lists the VM's devices, but QEMU's does not.
        let has_devices = self.vmm == Kind::Firecracker
            || (OLDEST_QEMU_MACHINE..=MACHINE_VERSION).contains(&self.machine_version);
        ensure!(has_devices, "its guest has the devices of another version of kindling");
        self.check_host_kernel(host_kernel(self.vmm).as_deref())?;
        own.for_snapshot(&self.vmm_version, vmm_dir)
    }

    /// KVM's saved state can differ between two series of Linux, such as 6.1 and 6.12. Snapshots
    /// stay loadable after an update within a series.
    fn check_host_kernel(&self, own: Option<&str>) -> Result<()> {
        let Some((theirs, own)) = self.host_kernel.as_deref().zip(own) else { return Ok(()) };
        ensure!(
            series(theirs) == series(own),
            "it was made on the host kernel {theirs}, and this host runs {own}"
        );
        Ok(())
    }
}

impl Manifest {
    pub fn write(mut spec: VmSpec, files: &Snapshot) -> Result<()> {
        spec.platform.host_kernel = host_kernel(spec.platform.vmm);
        let others = others(files).into_iter().filter(|(path, _)| path.exists());
        let others =
            others.map(|(path, is_summed)| Ok((name(path), FileCheck::of(path, is_summed)?)));
        let (disk, others) = (FileCheck::of(&files.disk, false)?, others.collect::<Result<_>>()?);
        let mut json = json!(Self { format: FORMAT, spec, disk, others, crc32: 0 });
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

    pub fn has_memory(&self, files: &Snapshot) -> bool {
        self.others.contains_key(&name(&files.vm_state))
    }

    /// Checks the files that a restore needs but a boot from the disk does not.
    pub fn check_memory(&self, files: &Snapshot) -> Result<()> {
        others(files).into_iter().try_for_each(|(path, _)| {
            self.others.get(&name(path)).map_or(Ok(()), |expected| expected.check(path))
        })
    }
}

/// The files other than the disk, each with whether its contents are checksummed.
fn others(files: &Snapshot) -> Vec<(&Path, bool)> {
    let Snapshot { vm_state, working_set, memory, modules, volumes, .. } = files;
    let fixed = [(vm_state, true), (working_set, true), (memory, false), (modules, false)];
    let all = fixed.into_iter().chain(volumes.iter().map(|volume| (volume, false)));
    all.map(|(path, is_summed)| (path.as_path(), is_summed)).collect()
}

fn series(kernel_release: &str) -> String {
    kernel_release.split(['.', '-']).take(2).collect::<Vec<_>>().join(".")
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// Computed from the JSON as it was written, so it still matches if a later version added fields.
fn checksum(json: &Value) -> u32 {
    let mut parts = json!(["format", "recipe", "disk", "others"].map(|name| &json[name]));
    parts.sort_all_objects();
    crc32fast::hash(parts.to_string().as_bytes())
}

impl FileCheck {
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
        assert_eq!(Manifest::parse(FIRST.as_bytes()).unwrap().spec.recipe.warm_up, ["ls"]);
        let later = Manifest::parse(FIRST.replacen('1', "4", 1).as_bytes());
        assert!(later.is_err_and(|error| error.to_string().contains("newer")));
    }

    #[test]
    fn a_snapshot_needs_the_series_of_its_host_kernel() {
        let mut needs = Manifest::parse(FIRST.as_bytes()).unwrap().spec.platform;
        assert!(needs.check_host_kernel(Some("6.12.1")).is_ok());
        needs.host_kernel = Some("6.1.0-37-amd64".into());
        assert!(needs.check_host_kernel(Some("6.1.0-40-amd64")).is_ok());
        let error = needs.check_host_kernel(Some("6.12.1")).unwrap_err().to_string();
        assert!(error.contains("6.1.0-37-amd64") && error.contains("6.12.1"), "{error}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_changed_byte_is_refused_or_changes_the_platform(at in 0..FIRST.len(), byte in 33..127u8) {
            let (mut bytes, whole) = (FIRST.as_bytes().to_vec(), Manifest::parse(FIRST.as_bytes()));
            prop_assume!(std::mem::replace(&mut bytes[at], byte) != byte);
            if let Ok(changed) = Manifest::parse(&bytes) {
                prop_assert_ne!(changed.spec.platform, whole.unwrap().spec.platform);
            }
        }
    }
}

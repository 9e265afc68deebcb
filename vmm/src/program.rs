//! Which VMM this host can run, and where its program is.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use kindling_snapfs::{entries, remove_tree, run_tool};
use procfs::{CpuInfo, Current};
use serde::{Deserialize, Serialize};

const QEMU: &str = "qemu-system-x86_64";

/// Each installed Firecracker has a directory named with this prefix and its version.
const FOLDER_PREFIX: &str = "firecracker-";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Firecracker,
    Qemu,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu",
        }
    }
}

/// A VMM, and why it was chosen.
#[derive(Clone)]
pub struct VmmChoice {
    pub kind: Kind,
    pub reason: String,
}

impl VmmChoice {
    pub fn new(asked: Option<Kind>) -> Self {
        let (kind, reason) = match (asked, why_kvm_is_unusable()) {
            (Some(kind), _) => (kind, "it was asked for".into()),
            (None, Some(reason)) => (Kind::Qemu, reason),
            (None, None) => (Kind::Firecracker, "KVM is usable".into()),
        };
        Self { kind, reason }
    }

    /// `kvm`, `kvm-emulated` (KVM on a CPU that QEMU emulates) or `tcg`.
    pub fn accelerator(&self) -> &'static str {
        const TCG: &[u8; 4] = b"TCGT";
        let hypervisor = std::arch::x86_64::__cpuid(0x4000_0000).ebx.to_le_bytes();
        match self.kind {
            Kind::Firecracker if &hypervisor == TCG => "kvm-emulated",
            Kind::Firecracker => "kvm",
            Kind::Qemu => "tcg",
        }
    }
}

/// Why KVM cannot be used, if it cannot. Some clouds offer a `/dev/kvm` with no hardware support,
/// on which a stock kernel never boots.
fn why_kvm_is_unusable() -> Option<String> {
    if let Err(error) = File::options().read(true).write(true).open("/dev/kvm") {
        return Some(format!("/dev/kvm does not open: {error}"));
    }
    let has_hardware = cpu_field("flags").split(' ').any(|flag| flag == "vmx" || flag == "svm");
    (!has_hardware).then(|| "the CPU has neither vmx nor svm, so KVM is not usable".into())
}

pub fn cpu_model() -> String {
    let (family, model) = (cpu_field("cpu family"), cpu_field("model"));
    format!("{} (family {family}, model {model})", cpu_field("model name"))
}

fn cpu_field(name: &str) -> String {
    let info = CpuInfo::current().ok();
    info.as_ref().and_then(|info| info.get_field(0, name)).unwrap_or_default().into()
}

/// An installed VMM of a version that works.
#[derive(Clone)]
pub struct Program {
    pub kind: Kind,
    pub version: String,
    pub(crate) path: PathBuf,
    pub(crate) release: Release,
}

/// A version's major, minor and patch numbers. The predicates name known Firecracker bugs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Release(u32, u32, u32);

impl Release {
    pub fn parse(text: &str) -> Option<Self> {
        parse_version(text).map(|(_, release)| release)
    }

    pub fn series(self) -> (u32, u32) {
        (self.0, self.1)
    }

    /// Before 1.13, a receive buffer is marked dirty when the guest offers it, not when a packet
    /// fills it. So a diff misses packets that arrive in buffers offered before the last snapshot.
    pub fn diffs_miss_packets(self) -> bool {
        self.series() < (1, 13)
    }

    /// A guest over 3 GiB has two memory regions, and these releases corrupt the second one's diff.
    pub fn corrupts_diffs(self, memory_mib: u32) -> bool {
        matches!(self, Self(1, 14, 0 | 1)) && memory_mib > 3 * 1024
    }

    pub fn reports_free_pages(self) -> bool {
        self.series() >= (1, 14)
    }

    /// Whether this release leaves the `IA32_XSS` register out of snapshots.
    pub fn loses_xss(self) -> bool {
        self < Self(1, 16, 1)
    }
}

impl Program {
    /// Looks for Firecracker in the store's `vmm_dir`, and for QEMU on `PATH`.
    pub fn find(kind: Kind, vmm_dir: &Path) -> Result<Self> {
        let path = match kind {
            Kind::Firecracker => fs::canonicalize(vmm_dir.join("firecracker/firecracker"))
                .context("Firecracker is not installed; run `kindling setup --vmm firecracker`")?,
            Kind::Qemu => QEMU.into(),
        };
        Self::at(kind, path)
    }

    /// Finds the program that can load a snapshot saved by `version` of this kind of VMM.
    pub fn for_snapshot(&self, version: &str, vmm_dir: &Path) -> Result<Self> {
        let series = Release::parse(version).map(Release::series);
        match self.kind {
            _ if version == self.version => Ok(self.clone()),
            Kind::Qemu if series == Some(self.release.series()) => Ok(self.clone()),
            Kind::Qemu => bail!("it needs QEMU {version}, and this host has {}", self.version),
            Kind::Firecracker => {
                let path = vmm_dir.join(format!("{FOLDER_PREFIX}{version}/firecracker"));
                let is_installed = !version.contains('/') && path.exists();
                ensure!(is_installed, "it needs Firecracker {version}, which is not in the store");
                Self::at(self.kind, fs::canonicalize(path)?)
            }
        }
    }

    fn at(kind: Kind, path: PathBuf) -> Result<Self> {
        let (version, release) = version_of(&path)?;
        match (kind, release.series()) {
            (Kind::Firecracker, (1, 16)) => {
                bail!("Firecracker {version} hangs its guests after a pause; use 1.17")
            }
            (Kind::Qemu, series) if series < (8, 2) => bail!(
                "QEMU {version} corrupts emulated guests; `kindling setup` installs 8.2 or newer"
            ),
            _ => Ok(Self { kind, version, path, release }),
        }
    }

    pub fn warning(&self) -> Option<String> {
        if self.kind == Kind::Qemu {
            return Some("emulation is for development, not for hostile code".into());
        }
        let faults = [
            (
                !matches!(self.release.series(), (1, 12 | 17)),
                "is a version that Kindling is not written for",
            ),
            (
                self.release.corrupts_diffs(u32::MAX),
                "corrupts diff snapshots of guests over 3 GiB, so those get slower, full ones",
            ),
            (
                self.release.loses_xss(),
                "leaves the IA32_XSS register out of snapshots, so its guests boot without XSAVES, \
                 AMX and shadow stacks",
            ),
        ];
        let faults: Vec<_> = faults.iter().filter(|(has, _)| *has).map(|(_, text)| *text).collect();
        let version = &self.version;
        (!faults.is_empty())
            .then(|| format!("Firecracker {version} {}; use 1.17", faults.join(", and ")))
    }
}

/// Copies Firecracker and its jailer into `vmm_dir`, and makes them the ones in use. Earlier
/// versions stay, since a snapshot loads only in the version that made it.
pub fn install_firecracker(vmm_dir: &Path, firecracker: &Path, jailer: &Path) -> Result<()> {
    let draft = vmm_dir.join(".new");
    remove_tree(&draft)?;
    fs::create_dir_all(&draft)?;
    for (from, name) in [(firecracker, "firecracker"), (jailer, "jailer")] {
        fs::copy(from, draft.join(name))
            .with_context(|| format!("cannot copy {name} from {}", from.display()))?;
        fs::set_permissions(draft.join(name), Permissions::from_mode(0o755))?;
    }
    let version = Program::at(Kind::Firecracker, draft.join("firecracker"))?.version;
    let (jailer_version, _) = version_of(&draft.join("jailer"))?;
    ensure!(version == jailer_version, "Firecracker is {version}, but its jailer {jailer_version}");
    let name = format!("{FOLDER_PREFIX}{version}");
    remove_tree(&vmm_dir.join(&name))?;
    fs::rename(&draft, vmm_dir.join(&name))?;
    symlink(name, &draft)?;
    Ok(fs::rename(draft, vmm_dir.join("firecracker"))?)
}

/// Removes the versions that are neither in use nor `needed`.
pub fn prune_firecrackers(vmm_dir: &Path, needed: impl Fn(&str) -> bool) -> Result<()> {
    let in_use = fs::read_link(vmm_dir.join("firecracker")).unwrap_or_default();
    let is_unused = |folder: &PathBuf| {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        in_use != Path::new(&*name)
            && name.strip_prefix(FOLDER_PREFIX).is_some_and(|it| !needed(it))
    };
    entries(vmm_dir).filter(is_unused).try_for_each(|folder| remove_tree(&folder))
}

fn version_of(path: &Path) -> Result<(String, Release)> {
    let output = run_tool(Command::new(path).arg("--version"))?;
    parse_version(&String::from_utf8_lossy(&output))
        .with_context(|| format!("{} does not report its version", path.display()))
}

fn parse_version(text: &str) -> Option<(String, Release)> {
    text.split_whitespace().find_map(|word| {
        let version = word.trim_start_matches('v');
        let mut numbers = version.split(['.', '-']).map(|number| number.parse().ok());
        let release =
            Release(numbers.next()??, numbers.next()??, numbers.next().flatten().unwrap_or(0));
        (!version.contains('/')).then(|| (version.into(), release))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn each_known_fault_is_named_for_its_versions() {
        let warning = |version: &str| {
            let (release, path) = (Release::parse(version).unwrap(), PathBuf::new());
            let program =
                Program { kind: Kind::Firecracker, version: version.into(), path, release };
            let text = program.warning().unwrap_or_default();
            ["not written for", "corrupts diff", "IA32_XSS"].map(|words| text.contains(words))
        };
        assert_eq!(warning("1.12.1"), [false, false, true]);
        assert_eq!(warning("1.14.1"), [true, true, true]);
        assert_eq!(warning("1.14.2-dev"), [true, false, true]);
        assert_eq!(warning("1.17.0"), [false; 3]);
        assert_eq!([3072, 3073].map(|mib| Release(1, 14, 0).corrupts_diffs(mib)), [false, true]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_version_is_found_in_either_banner(major: u32, minor: u32, rest in "\\PC*") {
            for start in ["Firecracker v", "QEMU emulator version "] {
                let found = parse_version(&format!("{start}{major}.{minor}.1 {rest}"));
                prop_assert_eq!(found, Some((format!("{major}.{minor}.1"), Release(major, minor, 1))));
            }
        }
    }
}

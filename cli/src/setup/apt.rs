//! The host's packages, and the mirrors that they come from.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kindling_snapfs::{StateDir, run_tool};
use kindling_vmm::{Kind, Program};

use crate::progress::step;

pub const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const QEMU_PACKAGE: &str = "qemu-system-x86";
const BACKPORTS: &str = "bookworm-backports";
const BACKPORTS_SOURCE: &str = "/etc/apt/sources.list.d/kindling-backports.sources";

/// Each package, with a program or a file that shows it to be installed.
const PACKAGES: [(&str, &str); 12] = [
    ("btrfs-progs", "mkfs.btrfs"),
    ("curl", "curl"),
    ("debian-archive-keyring", DEBIAN_KEYRING),
    ("e2fsprogs", "mkfs.ext4"),
    ("iproute2", "ip"),
    ("kmod", "depmod"),
    ("libnss3-tools", "certutil"),
    ("mmdebstrap", "mmdebstrap"),
    ("mount", "mount"),
    ("nftables", "nft"),
    ("xz-utils", "xz"),
    ("zstd", "zstd"),
];

pub fn missing_packages() -> Vec<&'static str> {
    PACKAGES.iter().filter(|(_, sign)| !is_installed(sign)).map(|(name, _)| *name).collect()
}

fn is_installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(program).exists())
}

pub fn install_missing(state: &StateDir, vmm: Kind, only_name_them: bool) -> Result<()> {
    let packages = missing_packages();
    let needs_qemu = vmm == Kind::Qemu && Program::find(vmm, &state.vmm_dir()).is_err();
    let names = [&packages[..], needs_qemu.then_some(QEMU_PACKAGE).as_slice()].concat().join(", ");
    if names.is_empty() {
        return Ok(());
    }
    ensure!(!only_name_them && is_installed("apt-get"), "this host needs the packages {names}");
    step(&format!("Installing {names}"), || {
        update()?;
        install(&packages)?;
        if needs_qemu { install_qemu() } else { Ok(()) }
    })
}

/// Debian 12's own QEMU corrupts emulated guests, so there it comes from backports.
fn install_qemu() -> Result<()> {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    if !release.lines().any(|line| line == "VERSION_CODENAME=bookworm") {
        return install(&[QEMU_PACKAGE]);
    }
    if !indexes().iter().any(|[_, _, suite]| suite == BACKPORTS) {
        let debian = indexes().into_iter().find(|[label, _, _]| label == "Debian");
        let [_, uri, _] = debian.context("apt's sources name no Debian mirror")?;
        // Cloud images name a file that lists mirrors, and apt shows it with a slash added.
        let mirror = uri.trim_end_matches('/');
        let source = format!(
            "Types: deb\nURIs: {mirror}\nSuites: {BACKPORTS}\nComponents: main\n\
             Signed-By: {DEBIAN_KEYRING}\n"
        );
        fs::write(Path::new(BACKPORTS_SOURCE), source).context("cannot add backports")?;
        update()?;
    }
    install(&["--target-release", BACKPORTS, QEMU_PACKAGE])
}

/// The address of the archive with this label, such as `Debian-Security`, if the host uses it.
pub fn mirror(label: &str) -> Option<String> {
    let mut known = indexes();
    // A container image comes without apt's package lists.
    if known.is_empty() && update().is_ok() {
        known = indexes();
    }
    let is_wanted = |[found, uri, _]: &[String; 3]| found == label && uri.starts_with("http");
    known.into_iter().find(is_wanted).map(|[_, uri, _]| uri)
}

/// The label, the address and the suite of each index that apt has.
fn indexes() -> Vec<[String; 3]> {
    let listing = apt_get(&["indextargets", "--format", "$(LABEL)|$(REPO_URI)|$(RELEASE)"]);
    let fields = |line: &str| line.split('|').map(String::from).collect::<Vec<_>>().try_into().ok();
    String::from_utf8_lossy(&listing.unwrap_or_default()).lines().filter_map(fields).collect()
}

fn update() -> Result<()> {
    apt_get(&["update"]).map(drop)
}

fn install(arguments: &[&str]) -> Result<()> {
    let options = ["install", "--yes", "--no-install-recommends", "-oDPkg::Lock::Timeout=300"];
    apt_get(&[&options, arguments].concat()).map(drop)
}

fn apt_get(arguments: &[&str]) -> Result<Vec<u8>> {
    run_tool(Command::new("apt-get").args(arguments).env("DEBIAN_FRONTEND", "noninteractive"))
}

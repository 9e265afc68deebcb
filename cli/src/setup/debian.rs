//! What comes from Debian 13: the guest kernel, and the root of the `base` template.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use kindling_runtime::template::{Kernel, Recipe};
use kindling_snapfs::{Store, make_disk, run_tool};
use kindling_vmm::Shape;

use super::apt;

pub const DEFAULT_DISK_MIB: u64 = 4096;

const SUITE: &str = "trixie";
const PACKAGES: &str = "bash,ca-certificates,curl,git,passwd,procps,sudo,\
                        python3,python3-pip,python3-venv,python-is-python3";

/// An apt pattern for the one kernel that the metapackage stands for, without its own depends.
const KERNEL: &str = "?and(?name(^linux-image-[0-9].*-cloud-amd64$),\
                      ?reverse-depends(?exact-name(linux-image-cloud-amd64)))";

const FETCH_FAILED: &str = "mmdebstrap could not install Debian (--mirror picks another mirror)";

/// Runs inside the new root.
const CUSTOMIZE: &str = r#"chroot "$1" sh -ec '
    useradd --create-home --shell /bin/bash user
    echo "user ALL=(ALL:ALL) NOPASSWD: ALL" > /etc/sudoers.d/user
    chmod 440 /etc/sudoers.d/user
    # The whole machine is disposable, so pip may install into the system.
    printf "[global]\nbreak-system-packages = true\n" > /etc/pip.conf
'"#;

/// A mirror's address may hold a password, which guests must not learn.
const FORGET_PASSWORDS: &str = r#"sed -i 's,://[^/ ]*@,://,' "$1/etc/apt/sources.list""#;

pub fn recipe() -> Recipe {
    Recipe {
        shape: Shape { vcpus: 1, memory_mib: 512 },
        preload: vec!["cat /usr/bin/* > /dev/null 2>&1; python3 -c pass".into()],
        warm_up: vec!["ls /".into()],
        defaults: Default::default(),
        service: Default::default(),
    }
}

pub fn fetch_kernel(store: &Store, mirror: Option<&str>) -> Result<()> {
    let scratch = store.scratch("debian")?;
    let tree = scratch.path().join("tree");
    let mut command = mmdebstrap("extract", KERNEL, &tree);
    run_tool(command.args(main_mirror(mirror))).context(FETCH_FAILED)?;
    let mut images = fs::read_dir(tree.join("boot"))?.flatten();
    let image = images.find(|file| file.file_name().to_string_lossy().starts_with("vmlinuz-"));
    let image = image.context("Debian's kernel package holds no kernel")?.path();
    Kernel::install(store, &image, Some(&tree.join("usr/lib/modules")))
}

/// Returns an ext4 image, which it makes in `scratch`.
pub fn build_root(scratch: &Path, disk_mib: u64, mirror: Option<&str>) -> Result<PathBuf> {
    let (tree, image) = (scratch.join("tree"), scratch.join("root.ext4"));
    let security = apt::mirror("Debian-Security").filter(|_| mirror.is_none());
    let mut command = mmdebstrap("apt", PACKAGES, &tree);
    command.args([CUSTOMIZE, FORGET_PASSWORDS].map(|hook| format!("--customize-hook={hook}")));
    if let Some(main) = main_mirror(mirror) {
        command.arg(main).args(security.map(|uri| format!("deb {uri} {SUITE}-security main")));
    }
    run_tool(&mut command).context(FETCH_FAILED)?;
    make_disk(&image, disk_mib << 20, Some(&tree)).map(|()| image)
}

/// With none, as on Ubuntu, mmdebstrap picks Debian's own.
fn main_mirror(given: Option<&str>) -> Option<String> {
    given.map(Into::into).or_else(|| apt::mirror("Debian"))
}

/// It runs in a mount namespace of its own, so however it ends, no `/proc` or `/dev` stays
/// mounted in a tree that is about to be removed.
fn mmdebstrap(variant: &str, include: &str, tree: &Path) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "--", "sh", "-c", r#"umask 022 && exec "$0" "$@""#, "mmdebstrap"]);
    command.args(["--mode=root", "--format=directory", "--architectures=amd64"]);
    command.args(["--keyring", apt::DEBIAN_KEYRING]);
    command.args(["--variant", variant, "--include", include, SUITE]).arg(tree);
    command
}

//! What comes from Debian 13: the guest kernel, and the root of the `base` template.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kindling_runtime::template::{Kernel, Recipe};
use kindling_snapfs::{Store, entries, make_disk, run_tool};
use kindling_vmm::Shape;

use super::archive::{Archives, FETCH_FAILED, mmdebstrap};

pub const DEFAULT_DISK_MIB: u64 = 4096;

const PACKAGES: &str = "adduser,bash,bzip2,ca-certificates,curl,file,git,iproute2,iputils-ping,jq,\
                        kmod,less,mount,netbase,openssh-client,passwd,patch,procps,python3,\
                        python3-pip,python3-venv,python-is-python3,rsync,sudo,unzip,wget,xz-utils";

const KERNEL: &str = "linux-image-cloud-amd64";

/// Runs inside the new root.
const CUSTOMIZE: &str = r#"chroot "$1" sh -ec '
    useradd --create-home --shell /bin/bash user
    echo "user ALL=(ALL:ALL) NOPASSWD: ALL" > /etc/sudoers.d/user
    chmod 440 /etc/sudoers.d/user
    # The whole machine is disposable, so pip may install into the system.
    printf "[global]\nbreak-system-packages = true\n" > /etc/pip.conf
'"#;

/// pip will not install a newer version of a module that dpkg installed, since that has no `RECORD`.
/// With an empty one, pip leaves dpkg's files alone and installs its own in front of them. The hook
/// also removes the `RECORD` of a package that is gone.
const LET_PIP_UPGRADE: &str = r#"chroot "$1" sh -ec '
    hook="for it in /usr/lib/python3/dist-packages/*.dist-info; do"
    hook="$hook if test -e \$it/METADATA; then touch \$it/RECORD; else rm -rf \$it; fi; done"
    echo "DPkg::Post-Invoke { \"$hook\"; };" > /etc/apt/apt.conf.d/50-pip-records
    sh -c "$hook"
'"#;

/// A mirror's address may hold a password, which guests must not learn.
const FORGET_PASSWORDS: &str = r#"sed -i 's,://[^/ ]*@,://,' "$1/etc/apt/sources.list""#;

pub fn recipe() -> Recipe {
    Recipe {
        shape: Shape { vcpus: 1, memory_mib: 512 },
        preload: vec!["cat /usr/bin/* > /dev/null 2>&1; python3 -c pass".into()],
        warm_up: Vec::new(),
        defaults: Default::default(),
        service: Default::default(),
        for_builds: Default::default(),
        resized_from: None,
    }
}

/// The kernel and its modules come from one package.
pub fn fetch_kernel(store: &Store, archives: &Archives) -> Result<()> {
    let scratch = store.scratch("debian")?;
    let tree = archives.unpack_package(KERNEL, scratch.path()).context(FETCH_FAILED)?;
    let is_kernel = |file: &PathBuf| file.to_string_lossy().contains("/boot/vmlinuz-");
    let image = entries(&tree.join("boot")).find(is_kernel);
    Kernel::install(store, &image.context("Debian's kernel package holds no kernel")?, Some(&tree))
}

/// Whether the store has Debian's kernel with only its drivers, which may not even be its own.
pub fn kernel_is_outdated(store: &Store) -> bool {
    Kernel::of(store).outdated_release().is_some_and(|release| release.ends_with("-cloud-amd64"))
}

/// Returns an ext4 image, which it makes in `scratch`.
pub fn build_root(scratch: &Path, disk_mib: u64, archives: &Archives) -> Result<PathBuf> {
    let (tree, image) = (scratch.join("tree"), scratch.join("root.ext4"));
    let mut command = mmdebstrap("apt", &tree);
    command.args(["--include", PACKAGES]).args(archives.sources());
    command.args(
        [CUSTOMIZE, LET_PIP_UPGRADE, FORGET_PASSWORDS]
            .map(|hook| format!("--customize-hook={hook}")),
    );
    run_tool(&mut command).context(FETCH_FAILED)?;
    make_disk(&image, disk_mib << 20, Some(&tree)).map(|()| image)
}

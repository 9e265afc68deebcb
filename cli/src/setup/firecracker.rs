//! Gets Firecracker and its jailer into the store.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kindling_snapfs::{Store, run_tool};
use kindling_vmm::install_firecracker;
use sha2::{Digest, Sha256};

const RELEASES: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";
const VERSION: &str = "v1.17.0";
const SHA256: &str = "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558";

pub fn fetch(store: &Store) -> Result<()> {
    let scratch = store.scratch("firecracker")?;
    let url = format!("{RELEASES}/{VERSION}/firecracker-{VERSION}-x86_64.tgz");
    let binary = download(&url, SHA256, scratch.path()).with_context(|| {
        format!("cannot fetch {url} (--firecracker takes a binary that you have)")
    })?;
    install_local(store, &binary, None)
}

/// The jailer's default name follows Firecracker's, as in upstream's releases.
pub fn install_local(store: &Store, binary: &Path, jailer: Option<&Path>) -> Result<()> {
    let name = binary.file_name().unwrap_or_default().to_string_lossy();
    let suffix = name.strip_prefix("firecracker").unwrap_or_default();
    let beside = binary.with_file_name(format!("jailer{suffix}"));
    install_firecracker(&store.vmm_dir(), binary, jailer.unwrap_or(&beside))
}

/// Unpacks a release into `folder`, and returns its Firecracker.
fn download(url: &str, sha256: &str, folder: &Path) -> Result<PathBuf> {
    let archive = folder.join("release.tgz");
    let mut curl = Command::new("curl");
    curl.args(["--fail", "--silent", "--show-error", "--location", "--retry", "3"]);
    run_tool(curl.args(["--connect-timeout", "20", "--output"]).arg(&archive).arg(url))?;
    let found = hex::encode(Sha256::digest(std::fs::read(&archive)?));
    ensure!(found == sha256, "its SHA-256 is {found}, and should be {sha256}");
    run_tool(Command::new("tar").arg("-xzf").arg(archive).arg("-C").arg(folder))?;
    Ok(folder.join(format!("release-{VERSION}-x86_64/firecracker-{VERSION}-x86_64")))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_release_is_unpacked_only_if_its_sum_is_right() {
        let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let release = from.path().join("release-v1.17.0-x86_64");
        fs::create_dir(&release).unwrap();
        fs::write(release.join("firecracker-v1.17.0-x86_64"), "the program").unwrap();
        let mut tar = Command::new("tar");
        run_tool(tar.current_dir(&from).args(["-czf", "a.tgz", "release-v1.17.0-x86_64"])).unwrap();
        let archive = from.path().join("a.tgz");
        let url = format!("file://{}", archive.display());

        let error = download(&url, SHA256, to.path()).unwrap_err();
        assert!(error.to_string().contains("SHA-256"));
        let sum = hex::encode(Sha256::digest(fs::read(archive).unwrap()));
        assert_eq!(fs::read(download(&url, &sum, to.path()).unwrap()).unwrap(), b"the program");
    }
}

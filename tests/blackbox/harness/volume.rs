//! A btrfs volume of a test's own, whose power can fail.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::program::printed;
use super::setting;

pub struct Volume {
    folder: TempDir,
    mount: PathBuf,
}

impl Volume {
    pub fn new() -> Self {
        let state = PathBuf::from(setting("KINDLING_STATE_DIR"));
        let folder = TempDir::with_prefix_in("volume-", state.parent().unwrap()).unwrap();
        let this = Self { mount: folder.path().join("mount"), folder };
        this.run("truncate --size 5G image && mkfs.btrfs -q image && mkdir mount");
        this.run("mount -o loop image mount");
        this
    }

    pub fn path(&self) -> &Path {
        &self.mount
    }

    /// Copies what the device has been given, at one instant, without what is only cached above it.
    pub fn as_written(&self) -> &'static str {
        self.run("cp --reflink=always image written");
        "written"
    }

    pub fn go_back_to(&self, copy: &str) {
        // A process that was killed may hold a file for a moment more.
        self.run("for _ in $(seq 100); do umount mount && break; sleep 0.1; done");
        self.run(&format!("mv {copy} image && mount -o loop image mount"));
    }

    fn run(&self, script: &str) {
        printed(Command::new("sh").current_dir(self.folder.path()).args(["-c", script]));
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.mount).status();
    }
}

//! Real programs: Docker, a JDK, and a project that is built and tested.
//!
//! A guest here has no way out, so `scripts/fetch-workloads` installs their packages beforehand.

mod docker;
mod java;
mod project;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use kindling_client::model::Template;

use crate::harness::internet::Internet;
use crate::harness::program::printed;
use crate::harness::{Daemon, eventually, setting};

fn fetched(name: &str) -> PathBuf {
    Path::new(&setting("KINDLING_STATE_DIR")).with_file_name("workloads").join(name)
}

/// A daemon with the template `stocked`, which is `base` and those packages.
pub async fn stocked_daemon(internet: &Internet) -> Daemon {
    let mut daemon = Daemon::stopped();
    let templates = daemon.state().join("store/templates");
    let base = fs::read_dir(templates.join("base")).unwrap().flatten().map(|it| it.path());
    let manifest = base.filter_map(|it| fs::read_to_string(it.join("manifest.json")).ok()).next();
    // As after an upgrade, the daemon finds a root disk, and takes a new snapshot of it.
    let manifest = manifest.unwrap().replace("agent_sha256\": \"", "agent_sha256\": \"0");
    let mut manifest: serde_json::Value = serde_json::from_str(&manifest).unwrap();
    manifest["recipe"]["preload"] = serde_json::json!([]);
    let version = templates.join("stocked/1");
    fs::create_dir_all(&version).unwrap();
    fs::write(version.join("manifest.json"), manifest.to_string()).unwrap();
    printed(Command::new("cp").arg("--reflink=always").arg(fetched("root.ext4")).arg(version));
    internet.serve(&mut daemon, "").await;
    let is_made = |template: &Template| template.name == "stocked" && template.version == 2;
    eventually(true, async || daemon.templates().await.unwrap().iter().any(is_made)).await;
    daemon
}

/// The preset's own steps run, and find its packages installed.
fn build_preset(daemon: &Daemon, name: &str) {
    let build = ["template", "build", name, "--preset", "--build-arg=BASE=stocked"];
    printed(&mut daemon.kindling(&build));
}

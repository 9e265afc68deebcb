//! Gets a delegated cgroup from systemd, which owns the root of the cgroup tree.
//!
//! The group is that of a transient scope, and not the daemon's own. The VMs must outlive the
//! daemon, which may also be run from a terminal, and systemd before 254 cannot restart a service
//! whose group still has children with controllers. Unlike a service, a scope lasts for as long as
//! any process in it does, and nothing restarts it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kindling_snapfs::run_tool;

/// With no default dependencies, a shutdown leaves the VMs for the daemon to suspend.
const PROPERTIES: [&str; 4] = [
    "Description=Kindling's microVMs",
    "DefaultDependencies=no",
    "Delegate=yes",
    "TasksMax=infinity",
];

pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// Starts the unit `name` if needed. Returns its cgroup, which holds no process directly.
pub fn delegated_group(name: &str, mount: &Path) -> Result<PathBuf> {
    let unit = format!("{name}.scope");
    if group_of(&unit)?.is_empty() {
        let mut start = Command::new("systemd-run");
        start.args(["--quiet", "--collect", "--scope", "--unit", &unit]);
        start.args(PROPERTIES.map(|property| format!("--property={property}")));
        // This process keeps the scope alive while there is no VM in it.
        let holder = "setsid sleep infinity </dev/null >/dev/null 2>&1 &";
        run_tool(start.args(["sh", "-c", holder]).current_dir("/"))?;
    }
    let path = group_of(&unit)?;
    ensure!(!path.is_empty(), "systemd gave {unit} no cgroup");
    let group = mount.join(path);
    let leaf = group.join("holder");
    fs::create_dir_all(&leaf).with_context(|| format!("cannot make {}", leaf.display()))?;
    for pid in fs::read_to_string(group.join("cgroup.procs"))?.lines() {
        fs::write(leaf.join("cgroup.procs"), pid).context("cannot empty the delegated cgroup")?;
    }
    Ok(group)
}

/// Stops the unit that `group` belongs to, if [`delegated_group`] started it.
pub fn release(group: &Path) {
    let unit = group.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    if unit.starts_with("kindling-") && unit.ends_with(".scope") && group.join("holder").exists() {
        let _ = run_tool(Command::new("systemctl").args(["stop", unit]));
    }
}

/// The unit's cgroup path below the root, which is empty if the unit is not running.
fn group_of(unit: &str) -> Result<String> {
    let shown = run_tool(Command::new("systemctl").args(["show", "-P", "ControlGroup", unit]))?;
    Ok(String::from_utf8(shown)?.trim().trim_start_matches('/').into())
}

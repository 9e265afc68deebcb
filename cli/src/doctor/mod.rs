//! `kindling doctor`: checks the host and changes nothing. Each finding names its remedy.

mod finding;
mod fleet;

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use kindling_client::model::DEFAULT_TEMPLATE;
use kindling_client::tls::Trust;
use kindling_runtime::{Config, MemoryBackend};
use kindling_snapfs::StateDir;
use kindling_vmm::{Kind, Program, VmmChoice, cgroup_version};
use procfs::{Current, Meminfo};

use self::finding::Finding::{self, Bad, Good, Warning};
use crate::fleet_args::Role;
use crate::setup::missing_packages;

/// Returns the exit status, which is 1 if anything would keep sandboxes from running.
pub async fn run(state: &StateDir, config: &Config, role: Option<Role>) -> Result<u8> {
    let mut findings =
        if role == Some(Role::Control) { Vec::new() } else { of_host(state, config) };
    if let Some(role) = role {
        findings.extend(fleet::findings(role, config).await);
    }
    for (subject, finding) in &findings {
        let (mark, text) = match finding {
            Good(text) => ("ok", text),
            Warning(text) => ("warn", text),
            Bad(text) => ("FAIL", text),
        };
        writeln!(io::stdout(), "{mark:<5} {subject:<10} {text}")?;
    }
    Ok(findings.iter().any(|(_, finding)| matches!(finding, Bad(_))).into())
}

fn of_host(state: &StateDir, config: &Config) -> Vec<(&'static str, Finding)> {
    let choice = VmmChoice::new(config.vmm.kind());
    let mut findings = vec![
        ("user", user()),
        ("kvm", kvm(choice.kind)),
        ("vmm", vmm(state, &choice)),
        ("packages", packages()),
        ("cgroups", cgroups()),
        ("network", network()),
        ("trust", trust()),
        ("store", store(state, config)),
    ];
    if choice.kind == Kind::Firecracker {
        findings.extend([("memory", memory(config)), ("isolation", isolation())]);
    }
    findings
}

fn user() -> Finding {
    match rustix::process::geteuid().is_root() {
        true => Good("root".into()),
        false => Bad("not root, so other findings may be wrong; run this with sudo".into()),
    }
}

fn kvm(kind: Kind) -> Finding {
    let automatic = VmmChoice::new(None);
    let remedy = "use a bare-metal host, or turn on nested virtualization";
    match (automatic.kind, kind) {
        (Kind::Firecracker, _) => Good(automatic.reason),
        (Kind::Qemu, Kind::Qemu) => Warning(format!("{}; for speed, {remedy}", automatic.reason)),
        (Kind::Qemu, _) => Bad(format!("{}; pass --vmm qemu, or {remedy}", automatic.reason)),
    }
}

fn vmm(state: &StateDir, choice: &VmmChoice) -> Finding {
    if choice.kind == Kind::Firecracker && state.is_unmounted() {
        return Warning("it is in the store, which is not mounted".into());
    }
    match Program::find(choice.kind, &state.vmm_dir()) {
        Err(error) => Bad(format!("{error:#}")),
        Ok(program) => {
            let name = format!("{} {}", choice.kind.name(), program.version);
            program.warning().map_or(Good(name.clone()), |why| Warning(format!("{name}: {why}")))
        }
    }
}

fn packages() -> Finding {
    match missing_packages().join(", ") {
        missing if missing.is_empty() => Good("all installed".into()),
        missing => Bad(format!("{missing} missing; run `kindling setup`")),
    }
}

fn cgroups() -> Finding {
    match cgroup_version() {
        Ok(version) => Good(format!("version {version}")),
        Err(error) => Bad(format!("{error}; mount cgroup2 there, or run outside a container")),
    }
}

fn network() -> Finding {
    match Path::new("/dev/net/tun").exists() {
        true => Good("TAP devices can be made".into()),
        false => Bad("there is no /dev/net/tun; run `modprobe tun`".into()),
    }
}

fn trust() -> Finding {
    match Trust::of_host() {
        Ok(_) => Good("the gateway can verify servers".into()),
        Err(error) => Warning(format!("guests will reach no HTTPS site, as {error}")),
    }
}

fn store(state: &StateDir, config: &Config) -> Finding {
    let shown = state.path().display();
    if state.is_unmounted() {
        return Warning(format!("the image in {shown} is not mounted; `kindling serve` mounts it"));
    }
    if !state.has_template(DEFAULT_TEMPLATE) {
        return Bad(format!("{shown} holds no template; run `kindling setup`"));
    }
    match state.free_bytes().map(|bytes| bytes >> 20) {
        Err(error) => Bad(format!("{error:#}")),
        Ok(free) if free < config.limits.store_reserve_mib.into() => {
            Bad(format!("only {free} MiB are free in {shown}; delete sandboxes or free disk space"))
        }
        Ok(_) if !state.has_reflinks() => {
            Warning(format!("{shown} has no reflinks, so disks are copied; put it on btrfs"))
        }
        Ok(free) => Good(format!("btrfs in {shown}, {free} MiB free")),
    }
}

fn memory(config: &Config) -> Finding {
    let has_userfaultfd =
        Path::new("/dev/userfaultfd").exists() || is_on("/proc/sys/vm/unprivileged_userfaultfd");
    match config.memory {
        MemoryBackend::File => Good("mapped from a file".into()),
        MemoryBackend::Uffd if has_userfaultfd => Good("served through userfaultfd".into()),
        MemoryBackend::Uffd => {
            Bad("there is no /dev/userfaultfd; use Linux 6.1 or later, or memory = \"file\"".into())
        }
    }
}

fn isolation() -> Finding {
    let has_swap = Meminfo::current().is_ok_and(|memory| memory.swap_total > 0);
    let risks = [
        (has_swap, "swap (`swapoff -a`)"),
        (is_on("/sys/kernel/mm/ksm/run"), "KSM (write 0 to /sys/kernel/mm/ksm/run)"),
        (is_on("/sys/devices/system/cpu/smt/active"), "SMT (boot with `nosmt`)"),
    ];
    let found: Vec<_> = risks.into_iter().filter_map(|(on, name)| on.then_some(name)).collect();
    match found.is_empty() {
        true => Good("swap, KSM and SMT are off".into()),
        false => Warning(format!("against leaks between guests, turn off {}", found.join(", "))),
    }
}

fn is_on(path: &str) -> bool {
    fs::read_to_string(path).is_ok_and(|text| text.trim() == "1")
}

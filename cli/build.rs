//! Builds the guest's agent, so that the program can carry it.
//!
//! The agent must be static and small, which takes other flags than the rest, and so a cargo of
//! its own. Doing it here makes `cargo install` enough.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    for source in ["../archive", "../guest", "../wire", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={source}");
    }
    // A build, a lint and the tests each have an OUT_DIR, and share the agent above it.
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let target_dir = out_dir.ancestors().nth(2).unwrap_or(&out_dir).join("kindling-agent");
    let status = Command::new(env::var_os("CARGO").expect("cargo sets it"))
        .args(["build", "--locked", "--package=kindling-guest", "--profile=agent"])
        .args(["--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .status()
        .expect("cannot run cargo");
    assert!(status.success(), "cannot build the guest's agent");
    let agent = target_dir.join(TARGET).join("agent/kindling-guest");
    println!("cargo::rustc-env=KINDLING_AGENT={}", agent.display());
}

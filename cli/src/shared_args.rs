//! Flags and value parsers that several commands share.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

#[derive(Args)]
pub struct HostArgs {
    /// The VMM [default: auto]
    #[arg(long)]
    pub vmm: Option<Vmm>,
    /// Settings in TOML; flags take precedence
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Vmm {
    /// Firecracker where KVM is usable, and QEMU elsewhere
    Auto,
    Firecracker,
    Qemu,
}

pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("it has no \"=\"")
}

//! Gathers the host's `e2fsck` for a guest's initramfs. The host never reads a disk that a guest has
//! written, so the guest repairs its own.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use kindling_snapfs::run_tool;

/// `e2fsck`, its libraries, and their dynamic loader under the name `loader`. Empty if the host
/// lacks them, in which case its guests boot only from an undamaged disk.
pub fn tools(scratch: &Path) -> Vec<PathBuf> {
    find(scratch).unwrap_or_else(|error| {
        tracing::warn!("the guest will not be able to repair its disk: {error:#}");
        Vec::new()
    })
}

fn find(scratch: &Path) -> Result<Vec<PathBuf>> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates = std::env::split_paths(&path).map(|directory| directory.join("e2fsck"));
    let program = candidates.find(|file| file.exists()).context("e2fsck is not installed")?;
    let listing = String::from_utf8(run_tool(Command::new("ldd").arg(&program))?)?;
    let mut files = vec![program];
    for line in listing.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, "=>", library, _] => files.push(library.into()),
            [loader, _] if loader.starts_with('/') => {
                symlink(loader, scratch.join("loader"))?;
                files.push(scratch.join("loader"));
            }
            _ => {}
        }
    }
    Ok(files)
}

//! The initramfs: the agent, and folders of the files that it needs before it has a root disk.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cpio::newc::{Builder, trailer};

const FOLDER: u32 = 0o040_755;
const PROGRAM: u32 = 0o100_755;
const DEVICE: u32 = 0o020_600;

pub fn write(path: &Path, agent: &[u8], folders: &[(&str, Vec<PathBuf>)]) -> Result<()> {
    let mut archive = Vec::new();
    let mut add = |entry: Builder, bytes: &[u8]| -> Result<()> {
        let mut writer = entry.write(&mut archive, bytes.len().try_into()?);
        writer.write_all(bytes)?;
        Ok(writer.finish().map(drop)?)
    };
    add(Builder::new("dev").mode(FOLDER), &[])?;
    add(Builder::new("dev/console").mode(DEVICE).rdev_major(5).rdev_minor(1), &[])?;
    add(Builder::new("init").mode(PROGRAM), agent)?;
    for (folder, files) in folders {
        let folder = folder.trim_start_matches('/');
        add(Builder::new(folder).mode(FOLDER), &[])?;
        for file in files {
            let name = format!("{folder}/{}", file.file_name().unwrap_or_default().display());
            add(Builder::new(&name).mode(PROGRAM), &fs::read(file)?)?;
        }
    }
    fs::write(path, trailer(archive)?).context("cannot write the initramfs")
}

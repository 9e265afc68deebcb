//! Reads an archive's entries, with a limit on the size of their headers.

use std::cell::Cell;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, anyhow, bail};

/// The `tar` crate holds an entry's long names and extended attributes in memory, however large.
const MAX_HEADER_BYTES: u64 = 1 << 20;

pub type Entry<'a, 'b> = tar::Entry<'a, Bounded<'b>>;

pub struct Bounded<'a> {
    inner: &'a mut dyn Read,
    position: u64,
    limit: &'a Cell<u64>,
}

impl Read for Bounded<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position > self.limit.get() {
            return Err(io::Error::other("an entry's header is over 1 MiB"));
        }
        let len = self.inner.read(buffer)?;
        self.position += len as u64;
        Ok(len)
    }
}

/// Calls `visit` with each entry, for as long as it returns true.
pub fn each_entry(
    mut archive: impl Read,
    mut visit: impl FnMut(&mut Entry) -> Result<bool>,
) -> Result<()> {
    let limit = Cell::new(MAX_HEADER_BYTES);
    let mut archive =
        tar::Archive::new(Bounded { inner: &mut archive, position: 0, limit: &limit });
    for entry in archive.entries()? {
        let mut entry = entry.map_err(damaged)?;
        let kind = entry.header().entry_type();
        let stored = if kind.is_gnu_sparse() { entry.header().entry_size()? } else { entry.size() };
        limit.set((entry.raw_file_position() + MAX_HEADER_BYTES).saturating_add(stored));
        if !kind.is_pax_global_extensions() && !visit(&mut entry)? {
            break;
        }
    }
    Ok(())
}

/// The `tar` crate's error message may quote a header, which is arbitrary bytes if the file is not
/// a tar archive. Only the printable start of the message is kept.
fn damaged(error: io::Error) -> anyhow::Error {
    let message: String =
        error.to_string().chars().take_while(|c| matches!(c, ' '..='~')).collect();
    anyhow!("it is no tar archive, or a damaged one: {message}")
}

/// Normalizes an entry's path, removing any leading `/` and `.`. Fails if `..` escapes the root.
pub fn clean(path: &Path) -> Result<PathBuf> {
    let mut clean = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir if !clean.pop() => bail!("{path:?} leads out of the root"),
            _ => {}
        }
    }
    Ok(clean)
}

//! A file's metadata, which is kept in its extended attributes.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use kindling_wire::tool::{MAX_METADATA_BYTES, METADATA_PREFIX, Metadata};
use rustix::fs::{XattrFlags, flistxattr, fremovexattr, fsetxattr, getxattr, listxattr};

/// Leaves out what is not text, and what is beyond the limit.
pub fn read(path: &Path) -> Metadata {
    let (mut names, mut value) = ([0; 2 * MAX_METADATA_BYTES], [0; MAX_METADATA_BYTES]);
    let (len, mut bytes) = (listxattr(path, &mut names[..]).unwrap_or(0), 0);
    let entries = own_names(&names[..len]).filter_map(|name| {
        let len = getxattr(path, name, &mut value[..]).ok()?;
        bytes += name.len() + len;
        let text = str::from_utf8(&value[..len]).ok().filter(|_| bytes <= MAX_METADATA_BYTES)?;
        Some((name[METADATA_PREFIX.len()..].into(), text.into()))
    });
    entries.collect()
}

pub fn replace(file: &File, metadata: &Metadata) -> Result<()> {
    let mut names = [0; 2 * MAX_METADATA_BYTES];
    let len = flistxattr(file, &mut names[..]).unwrap_or(0);
    own_names(&names[..len]).try_for_each(|name| fremovexattr(file, name))?;
    for (key, value) in metadata {
        let name = format!("{METADATA_PREFIX}{key}");
        fsetxattr(file, name, value.as_bytes(), XattrFlags::empty())
            .context("cannot set its metadata")?;
    }
    Ok(())
}

fn own_names(list: &[u8]) -> impl Iterator<Item = &str> {
    let names = list.split(|byte| *byte == 0).flat_map(str::from_utf8);
    names.filter(|name| name.starts_with(METADATA_PREFIX))
}

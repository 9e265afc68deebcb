//! Writes a folder's contents as tar, in order of name.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tar::{Builder, EntryType, Header};

pub enum Choice {
    Take,
    /// Leave it out, but ask about what is in it.
    Search,
    Skip,
}

/// `choose` is given each path within `folder`. Links are not followed, and sockets are left out.
pub fn pack(folder: &Path, out: impl Write, choose: impl Fn(&Path) -> Choice) -> Result<()> {
    let (mut builder, mut first_names) = (Builder::new(out), HashMap::new());
    let mut pending = children(folder, Path::new(""))?;
    while let Some(path) = pending.pop() {
        let (real, choice) = (folder.join(&path), choose(&path));
        let found = match (&choice, fs::symlink_metadata(&real)) {
            (Choice::Skip, _) => continue,
            (_, Err(error)) if error.kind() == io::ErrorKind::NotFound => continue,
            (_, found) => found.with_context(|| format!("cannot read {real:?}"))?,
        };
        if matches!(choice, Choice::Take) && !found.file_type().is_socket() {
            add(&mut builder, &mut first_names, &real, &path, &found)
                .with_context(|| format!("cannot pack {real:?}"))?;
        }
        if found.is_dir() {
            pending.extend(children(&real, &path)?);
        }
    }
    Ok(builder.into_inner()?.flush()?)
}

/// The last name is first.
fn children(real: &Path, path: &Path) -> Result<Vec<PathBuf>> {
    let list = || fs::read_dir(real)?.map(|entry| Ok(path.join(entry?.file_name()))).collect();
    let paths: io::Result<Vec<_>> = list();
    let mut paths = paths.with_context(|| format!("cannot list {real:?}"))?;
    paths.sort_by(|a, b| b.cmp(a));
    Ok(paths)
}

fn add(
    builder: &mut Builder<impl Write>,
    first_names: &mut HashMap<(u64, u64), PathBuf>,
    real: &Path,
    path: &Path,
    found: &Metadata,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_metadata(found);
    header.set_mtime(found.mtime().max(0) as u64);
    if found.is_symlink() {
        return builder.append_link(&mut header, path, fs::read_link(real)?);
    }
    if !found.is_file() {
        header.set_device_major(rustix::fs::major(found.rdev()))?;
        header.set_device_minor(rustix::fs::minor(found.rdev()))?;
        return builder.append_data(&mut header, path, io::empty());
    }
    if found.nlink() > 1 {
        match first_names.entry((found.dev(), found.ino())) {
            Entry::Vacant(slot) => drop(slot.insert(path.into())),
            Entry::Occupied(first) => {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                return builder.append_link(&mut header, path, first.get());
            }
        }
    }
    // The file may change meanwhile, and must still be as long as its header says.
    builder.append_data(&mut header, path, File::open(real)?.chain(io::repeat(0)).take(found.len()))
}

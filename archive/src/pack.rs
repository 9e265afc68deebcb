//! Writes a folder's contents as tar, in order of name.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tar::{Builder, EntryType, Header};

use crate::ModeChange;

/// The most that Linux allows for a list of attributes, and for one value.
const MAX_ATTRIBUTE_BYTES: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Take,
    /// Leave the path out, but still consider its children.
    Search,
    Skip,
}

/// Writes a folder's contents, as [`Packer::add_contents`] does.
pub fn pack(folder: &Path, out: impl Write, choose: impl Fn(&Path) -> Choice) -> Result<()> {
    let mut packer = Packer { attribute_buffer: None, ..Packer::exact(out, None) };
    packer.add_contents(folder, choose)?;
    packer.finish()
}

pub struct Packer<W: Write> {
    builder: Builder<W>,
    /// The first path packed for each file that has several hard links, by device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
    mode: Option<ModeChange>,
    /// If `None`, extended attributes are left out.
    attribute_buffer: Option<Vec<u8>>,
}

impl<W: Write> Packer<W> {
    /// A packer that keeps extended attributes, and applies `mode` to each entry.
    pub fn exact(out: W, mode: Option<ModeChange>) -> Self {
        let attribute_buffer = Some(vec![0; MAX_ATTRIBUTE_BYTES]);
        Self { builder: Builder::new(out), first_names: HashMap::new(), mode, attribute_buffer }
    }

    /// `choose` is given each path within `folder`. Links are not followed, and sockets are left
    /// out.
    pub fn add_contents(&mut self, folder: &Path, choose: impl Fn(&Path) -> Choice) -> Result<()> {
        let mut pending = children(folder, Path::new(""))?;
        while let Some(path) = pending.pop() {
            let (real, choice) = (folder.join(&path), choose(&path));
            let found = match (choice, fs::symlink_metadata(&real)) {
                (Choice::Skip, _) => continue,
                (_, Err(error)) if error.kind() == io::ErrorKind::NotFound => continue,
                (_, found) => found.with_context(|| format!("cannot read {real:?}"))?,
            };
            if choice == Choice::Take && !found.file_type().is_socket() {
                self.add(&real, &path, &found).with_context(|| format!("cannot pack {real:?}"))?;
            }
            if found.is_dir() {
                pending.extend(children(&real, &path)?);
            }
        }
        Ok(())
    }

    /// Adds one entry under the name `path`. A directory's contents are not added.
    pub fn add(&mut self, real: &Path, path: &Path, found: &Metadata) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_metadata(found);
        header.set_mtime(found.mtime().max(0) as u64);
        if let Some(change) = &self.mode {
            header.set_mode(change.apply(found.mode(), found.is_dir()));
        }
        if found.is_symlink() {
            return self.builder.append_link(&mut header, path, fs::read_link(real)?);
        }
        self.add_attributes(real)?;
        if !found.is_file() {
            header.set_device_major(rustix::fs::major(found.rdev()))?;
            header.set_device_minor(rustix::fs::minor(found.rdev()))?;
            return self.builder.append_data(&mut header, path, io::empty());
        }
        if found.nlink() > 1 {
            match self.first_names.entry((found.dev(), found.ino())) {
                Entry::Vacant(slot) => drop(slot.insert(path.into())),
                Entry::Occupied(first) => {
                    header.set_entry_type(EntryType::Link);
                    header.set_size(0);
                    return self.builder.append_link(&mut header, path, first.get());
                }
            }
        }
        // The file may change while it is read, so pad or truncate it to the size in its header.
        let data = File::open(real)?.chain(io::repeat(0)).take(found.len());
        self.builder.append_data(&mut header, path, data)
    }

    fn add_attributes(&mut self, real: &Path) -> io::Result<()> {
        let Some(buffer) = &mut self.attribute_buffer else { return Ok(()) };
        let len = rustix::fs::llistxattr(real, &mut buffer[..])?;
        let (names, mut records) = (String::from_utf8_lossy(&buffer[..len]).into_owned(), vec![]);
        for name in names.split_terminator('\0') {
            let len = rustix::fs::lgetxattr(real, name, &mut buffer[..])?;
            records.push((format!("SCHILY.xattr.{name}"), buffer[..len].to_vec()));
        }
        self.builder.append_pax_extensions(records.iter().map(|(key, value)| (&**key, &**value)))
    }

    pub fn finish(self) -> Result<()> {
        Ok(self.builder.into_inner()?.flush()?)
    }
}

/// Lists a directory in reverse order, so that popping yields the names in order.
fn children(real: &Path, path: &Path) -> Result<Vec<PathBuf>> {
    let list = || fs::read_dir(real)?.map(|entry| Ok(path.join(entry?.file_name()))).collect();
    let paths: io::Result<Vec<_>> = list();
    let mut paths = paths.with_context(|| format!("cannot list {real:?}"))?;
    paths.sort_by(|a, b| b.cmp(a));
    Ok(paths)
}

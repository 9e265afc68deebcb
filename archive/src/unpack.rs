//! Unpacks an archive's entries, one by one, inside a root directory.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use tar::EntryType;

use crate::attributes::Attributes;
use crate::root::{Folder, Root};
use crate::whiteout::Layer;
use crate::{AttributePolicy, Entry, TEMP_PREFIX, clean, each_entry};

const BUFFER_BYTES: usize = 64 * 1024;
const INODE_BYTES: u64 = 256;
const PRIVATE: Mode = Mode::from_raw_mode(0o600);

pub struct Unpacker {
    root: Root,
    /// Where the entries go, within the root.
    base: PathBuf,
    policy: AttributePolicy,
    layer: Option<Layer>,
    /// How many more bytes the entries may take, if that is limited.
    room: Option<u64>,
    /// Directories get their attributes last, since creating their children changes their mtime,
    /// and their final mode might forbid it.
    folders: Vec<(PathBuf, Attributes)>,
}

impl Unpacker {
    /// Entries go to `base`, a folder within `root` that is made if need be.
    pub fn new(root: &Path, base: &Path, policy: AttributePolicy) -> Result<Self> {
        let (root, base) = (Root::open(root)?, base.into());
        let this = Self { root, base, policy, layer: None, room: None, folders: Vec::new() };
        this.make_folder(&this.base).map(drop).map(|()| this)
    }

    /// An unpacker for an image layer, whose entries may replace directories or be whiteouts.
    pub fn for_layer(root: &Path) -> Result<Self> {
        let this = Self::new(root, Path::new(""), AttributePolicy::Exact)?;
        Ok(Self { layer: Some(Layer::default()), ..this })
    }

    /// Fails with `ENOSPC` once the entries take more than `bytes`, and refuses directories that
    /// are nested deeper than a path can name, as symlinks allow. For a file system that is shared.
    pub fn with_limit(self, bytes: u64) -> Self {
        Self { room: Some(bytes), ..self }
    }

    pub fn unpack(mut self, archive: impl Read) -> Result<()> {
        each_entry(archive, |entry| {
            let path = clean(&entry.path()?)?;
            self.add(entry, &path).with_context(|| format!("cannot unpack {path:?}"))?;
            Ok(true)
        })?;
        // Children sort before parents. The sort is stable, so the later of two entries for one
        // directory wins.
        self.folders.sort_by(|(a, _), (b, _)| b.cmp(a));
        for (path, attributes) in &self.folders {
            // A later entry may have put something else there.
            if let Ok((folder, name)) = self.locate(path)
                && kind_of(&folder, name) == Some(FileType::Directory)
            {
                attributes
                    .apply(&folder, name)
                    .with_context(|| format!("cannot finish {path:?}"))?;
            }
        }
        Ok(())
    }

    fn add(&mut self, entry: &mut Entry, path: &Path) -> Result<()> {
        let Some(name) = path.file_name() else { return Ok(()) };
        self.take_room(entry, path)?;
        if let Some(layer) = &mut self.layer
            && layer.apply_or_record(&self.root, path)?
        {
            return Ok(());
        }
        let (path, attributes) = (self.base.join(path), Attributes::of(entry, self.policy)?);
        let folder = self.make_folder(path.parent().unwrap_or(&self.base))?;
        let (kind, old) = (entry.header().entry_type(), kind_of(&folder, name));
        let is_plain = matches!(self.policy, AttributePolicy::Plain { .. });
        if is_plain && matches!(kind, EntryType::Char | EntryType::Block) {
            return Ok(());
        }
        // Old archives mark a directory only by a trailing slash.
        if kind.is_dir() || kind.is_file() && entry.path_bytes().ends_with(b"/") {
            self.add_folder(&folder, name, old, &path)?;
            self.folders.push((path, attributes));
            return Ok(());
        }
        if old == Some(FileType::Directory) && self.layer.is_some() {
            fs::remove_dir_all(folder.path_of(name))?;
        }
        // Replace a file by writing a temporary one and renaming it. The old file stays intact
        // until the rename, and its other hard links keep the old contents.
        let draft = old.map(|_| format!("{TEMP_PREFIX}{}", std::process::id()));
        let new = draft.as_ref().map_or(name, AsRef::as_ref);
        let made = self.make(entry, &folder, new).and_then(|is_new| {
            is_new.then(|| attributes.apply(&folder, new)).transpose()?;
            draft.iter().try_for_each(|_| rustix::fs::renameat(&folder.0, new, &folder.0, name))?;
            Ok(())
        });
        // Also unlink after success: renaming onto a hard link of the same file leaves both names.
        if made.is_err() || draft.is_some() {
            let _ = rustix::fs::unlinkat(&folder.0, new, AtFlags::empty());
        }
        made
    }

    fn take_room(&mut self, entry: &Entry, path: &Path) -> Result<()> {
        let Some(room) = &mut self.room else { return Ok(()) };
        let bytes = entry.size().saturating_add(INODE_BYTES);
        *room = room.checked_sub(bytes).ok_or(io::Error::from(Errno::NOSPC))?;
        let parent = self.make_folder(&self.base.join(path.parent().unwrap_or(path)))?;
        parent.real_path().map(drop).context("it is nested too deeply")
    }

    fn add_folder(
        &self,
        parent: &Folder,
        name: &OsStr,
        old: Option<FileType>,
        path: &Path,
    ) -> Result<()> {
        match old {
            Some(FileType::Directory) => return Ok(()),
            Some(FileType::Symlink) if self.layer.is_none() && self.root.folder(path).is_ok() => {
                return Ok(());
            }
            Some(_) => rustix::fs::unlinkat(&parent.0, name, AtFlags::empty())?,
            None => {}
        }
        Ok(rustix::fs::mkdirat(&parent.0, name, Mode::from(0o755))?)
    }

    /// Creates the entry. Returns true for a new file, and false for a hard link.
    fn make(&self, entry: &mut Entry, folder: &Folder, name: &OsStr) -> Result<bool> {
        let target = entry.link_name()?.map(|target| target.into_owned()).unwrap_or_default();
        let header = entry.header();
        let node = |kind| -> Result<()> {
            let number = |n: io::Result<Option<u32>>| n.ok().flatten().unwrap_or(0);
            let (major, minor) = (number(header.device_major()), number(header.device_minor()));
            let device = rustix::fs::makedev(major, minor);
            Ok(rustix::fs::mknodat(&folder.0, name, kind, PRIVATE, device)?)
        };
        match header.entry_type() {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.write_file(entry, folder, name)?;
            }
            EntryType::Link => {
                let target = self.base.join(clean(&target)?);
                let link = |(from, old): (Folder, &OsStr)| {
                    Ok(rustix::fs::linkat(&from.0, old, &folder.0, name, AtFlags::empty())?)
                };
                let linked: Result<()> = self.locate(&target).and_then(link);
                return linked.map(|()| false).with_context(|| format!("its link to {target:?}"));
            }
            EntryType::Symlink => rustix::fs::symlinkat(&target, &folder.0, name)?,
            EntryType::Fifo => node(FileType::Fifo)?,
            EntryType::Char => node(FileType::CharacterDevice)?,
            EntryType::Block => node(FileType::BlockDevice)?,
            other => bail!("it has the unknown type {:?}", char::from(other.as_byte())),
        }
        Ok(true)
    }

    /// With `AttributePolicy::Plain`, uses `O_TMPFILE` where possible, so that a killed writer
    /// leaves no partial file.
    fn write_file(&self, entry: &mut Entry, folder: &Folder, name: &OsStr) -> Result<()> {
        let open = |name, flags| {
            rustix::fs::openat(&folder.0, name, flags | OFlags::WRONLY | OFlags::CLOEXEC, PRIVATE)
        };
        let is_plain = matches!(self.policy, AttributePolicy::Plain { .. });
        let nameless = is_plain.then(|| open(OsStr::new("."), OFlags::TMPFILE).ok()).flatten();
        let is_nameless = nameless.is_some();
        let file =
            File::from(nameless.map_or_else(|| open(name, OFlags::CREATE | OFlags::EXCL), Ok)?);
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, &file);
        let len = io::copy(entry, &mut out)?;
        ensure!(len == entry.size(), "the archive ends in the middle of it");
        out.flush()?;
        if is_nameless {
            let path = format!("/proc/self/fd/{}", file.as_raw_fd());
            rustix::fs::linkat(CWD, path, &folder.0, name, AtFlags::SYMLINK_FOLLOW)?;
        }
        Ok(())
    }

    fn locate<'a>(&self, path: &'a Path) -> Result<(Folder, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).context("it has no name")?;
        Ok((self.root.folder(parent)?, name))
    }

    fn make_folder(&self, path: &Path) -> Result<Folder> {
        let owner = match self.policy {
            AttributePolicy::OwnedBy(uid, gid) => Some((uid, gid)),
            _ => None,
        };
        self.root.make_folder(path, owner).with_context(|| format!("cannot make {path:?}"))
    }
}

fn kind_of(folder: &Folder, name: &OsStr) -> Option<FileType> {
    let found = rustix::fs::statat(&folder.0, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
    Some(FileType::from_raw_mode(found.st_mode))
}

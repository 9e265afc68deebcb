//! Indexes a tar archive's files by name, and selects those for a `COPY`. Nothing is unpacked.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use kindling_archive::{
    Choice, CopySource, Exclusions, ModeChange, Pattern, clean, each_entry, has_wildcards,
};
use tar::{Builder, EntryType, Header};

use crate::{Blob, Digest, Hashing, blob, ignore, text_of};

/// The memory limit for the index: the paths, plus `ENTRY_BYTES` of overhead for each entry.
const MAX_INDEX_BYTES: usize = 128 << 20;
const ENTRY_BYTES: usize = 160;

const MAX_LINKS: usize = 40;

#[derive(Clone)]
struct Item {
    content: Content,
    mode: u32,
    modified: u64,
}

#[derive(Clone)]
enum Content {
    Folder,
    File(Blob),
    /// A file that is not in the archive, and never on the host's disk.
    Bytes(Arc<[u8]>),
    Link(Arc<Path>),
}

const IMPLIED: Item = Item { content: Content::Folder, mode: 0o755, modified: 0 };

#[derive(Default)]
pub struct Context(BTreeMap<PathBuf, Item>);

/// The files that one source of a `COPY` selects.
#[derive(Clone)]
pub struct Selection {
    /// A folder's contents, or one file.
    items: Vec<(PathBuf, Item)>,
    /// The uid and gid.
    pub owner: (u32, u32),
    pub is_file: bool,
}

impl Context {
    /// `archive` must be uncompressed. `ignored`, if given, replaces the archive's ignore file. An
    /// error from `check_cancelled` stops the filtering. `dockerfile` is the text being built.
    pub fn read(
        archive: &Blob,
        dockerfile: &str,
        ignored: Option<&str>,
        mut check_cancelled: impl FnMut() -> io::Result<()>,
    ) -> Result<Self> {
        let mut this = Self::index(archive, usize::MAX)?;
        let exclusions = match ignored {
            Some(text) => vec![ignore::parse(text).context("dockerignore")?],
            None => this.own_exclusions(dockerfile)?,
        };
        let is_taken = |path: &Path| exclusions.iter().all(|it| it.choose(path) == Choice::Take);
        this.0.retain(|path, _| check_cancelled().is_ok() && is_taken(path));
        check_cancelled()?;
        this.with_implied_folders()
    }

    /// `Dockerfile.dockerignore` wins over `.dockerignore`. If the archive's Dockerfile differs
    /// from the one being built, both files apply, so that no secret excluded by either is copied.
    fn own_exclusions(&self, dockerfile: &str) -> Result<Vec<Exclusions>> {
        let text = |name: &str| self.file(name.as_ref()).map(|file| text_of(&file.bytes()?));
        let words = dockerfile.trim_start_matches('\u{feff}').split_whitespace();
        let is_same = text("Dockerfile")
            .is_none_or(|own| own.is_ok_and(|own| own.split_whitespace().eq(words)));
        let names = [format!("Dockerfile{}", ignore::FILE), ignore::FILE.into()];
        let found = names.into_iter().filter_map(|name| {
            Some(text(&name)?.and_then(|text| ignore::parse(&text)).context(name))
        });
        found.take(if is_same { 1 } else { 2 }).collect()
    }

    /// Combines archives, each in a directory named by its position, from 0. No ignore file
    /// applies.
    pub fn from_archives(archives: impl Iterator<Item = Result<Blob>>) -> Result<Self> {
        let (mut this, mut bytes) = (Self::default(), 0);
        for (number, archive) in archives.enumerate() {
            let folder = PathBuf::from(number.to_string());
            for (path, item) in Self::index(&archive?, usize::MAX)?.0 {
                charge(&mut bytes, &path)?;
                if let Content::Link(target) = &item.content {
                    charge(&mut bytes, target)?;
                }
                this.0.insert(folder.join(path), item);
            }
        }
        this.with_implied_folders()
    }

    /// Adds missing parent directories, which an archive need not list.
    fn with_implied_folders(mut self) -> Result<Self> {
        let mut bytes = 0;
        for path in self.0.keys().cloned().collect::<Vec<_>>() {
            for folder in path.ancestors().skip(1) {
                let std::collections::btree_map::Entry::Vacant(slot) = self.0.entry(folder.into())
                else {
                    break;
                };
                slot.insert(IMPLIED);
                charge(&mut bytes, folder)?;
            }
        }
        self.0.insert(PathBuf::new(), IMPLIED);
        Ok(self)
    }

    pub(crate) fn index(archive: &Blob, most: usize) -> Result<Self> {
        let (mut items, mut bytes) = (BTreeMap::<_, Item>::new(), 0);
        each_entry(archive.buffered(), |entry| {
            let (path, header) = (clean(&entry.path()?)?, entry.header());
            let target = entry.link_name()?.unwrap_or_default();
            charge(&mut bytes, &path).and_then(|()| charge(&mut bytes, &target))?;
            let content = match header.entry_type() {
                EntryType::Directory => Some(Content::Folder),
                EntryType::Symlink => Some(Content::Link(target.into())),
                EntryType::Link => items.get(&clean(&target)?).map(|item| item.content.clone()),
                EntryType::Regular => {
                    Some(Content::File(archive.part(entry.raw_file_position(), entry.size())?))
                }
                EntryType::GNUSparse if most == usize::MAX => {
                    bail!("{path:?} is sparse; pack it without that")
                }
                _ => None,
            };
            let (mode, modified) = (header.mode()? & 0o7777, header.mtime().unwrap_or(0));
            items.extend(content.map(|content| (path, Item { content, mode, modified })));
            Ok(items.len() < most)
        })?;
        Ok(Self(items))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the archive contains a saved image's layers, at its top or in a subdirectory.
    pub(crate) fn has_image_parts(&self) -> bool {
        self.0.keys().any(|path| {
            let names: Vec<_> = path.iter().filter_map(|name| name.to_str()).collect();
            match names[..] {
                [.., "blobs", "sha256", name] => names.len() <= 4 && name.len() == 64,
                [.., name, "layer.tar"] => names.len() <= 3 && name.len() == 64,
                _ => false,
            }
        })
    }

    pub(crate) fn file(&self, path: &Path) -> Option<Blob> {
        match &self.follow(path)?.1.content {
            Content::File(blob) => Some(blob.clone()),
            _ => None,
        }
    }

    /// Resolves a path, following symlinks only within the archive.
    fn follow(&self, path: &Path) -> Option<(&PathBuf, &Item)> {
        let mut path = clean(path).ok()?;
        for _ in 0..MAX_LINKS {
            let link = path.ancestors().find_map(|at| match &self.0.get(at)?.content {
                Content::Link(target) => Some((at, target)),
                _ => None,
            });
            let Some((at, target)) = link else { return self.0.get_key_value(&path) };
            path = clean(&at.parent()?.join(target).join(path.strip_prefix(at).ok()?)).ok()?;
        }
        None
    }

    /// Selects a source's files. A pattern may match nothing, but a plain name must exist.
    pub fn select(&self, source: &CopySource) -> Result<Vec<Selection>> {
        if let Some(required) = &source.required {
            self.find(required.as_ref())?;
        }
        let plain = Path::new(&source.path);
        let paths = match self.follow(plain).is_some() || !has_wildcards(&source.path) {
            true => vec![plain],
            false => {
                let pattern = Pattern::parse(&source.path.replace("**", "*"))?;
                self.0.keys().map(PathBuf::as_path).filter(|path| pattern.matches(path)).collect()
            }
        };
        // Count memory across all matches, since symlinks can make many of them point to one large
        // directory.
        let mut bytes = 0;
        let selections = paths.into_iter().map(|path| self.selection(path, source, &mut bytes));
        selections.filter_map(Result::transpose).collect()
    }

    fn find(&self, path: &Path) -> Result<(&PathBuf, &Item)> {
        self.follow(path).with_context(|| {
            format!("{path:?} is not in the build's context, or {} leaves it out", ignore::FILE)
        })
    }

    /// Returns `None` for a file that `source` excludes.
    fn selection(
        &self,
        path: &Path,
        source: &CopySource,
        bytes: &mut usize,
    ) -> Result<Option<Selection>> {
        let (top, item) = self.find(path)?;
        let is_taken = |path: &Path| source.choose(path) == Choice::Take;
        if let (Content::File(_), Some(name)) = (&item.content, path.file_name()) {
            return Ok(is_taken(name.as_ref()).then(|| Selection::of(name.as_ref(), item.clone())));
        }
        let (below, mut items) = (self.0.range(top.clone()..).skip(1), Vec::new());
        for (path, item) in
            below.map_while(|(path, item)| Some((path.strip_prefix(top).ok()?, item)))
        {
            charge(bytes, path)?;
            items.extend(is_taken(path).then(|| (path.into(), item.clone())));
        }
        Ok(Some(Selection { items, owner: (0, 0), is_file: false }))
    }
}

fn charge(bytes: &mut usize, path: &Path) -> Result<()> {
    *bytes += path.as_os_str().len() + ENTRY_BYTES / 2;
    ensure!(
        *bytes <= MAX_INDEX_BYTES,
        "it holds too many files; leave some out with {}",
        ignore::FILE
    );
    Ok(())
}

fn now() -> u64 {
    jiff::Timestamp::now().as_second().unsigned_abs()
}

impl Selection {
    fn of(name: &Path, item: Item) -> Self {
        Self { items: vec![(name.into(), item)], owner: (0, 0), is_file: true }
    }

    pub fn of_bytes(name: &str, bytes: &[u8], mode: u32) -> Self {
        Self::of(
            name.as_ref(),
            Item { content: Content::Bytes(bytes.into()), mode, modified: now() },
        )
    }

    pub fn of_blob(name: &str, blob: Blob, mode: u32) -> Self {
        Self::of(name.as_ref(), Item { content: Content::File(blob), mode, modified: now() })
    }

    /// The file, if it is a tar archive, which `ADD` unpacks.
    pub fn archive(&self) -> Option<Blob> {
        let [(_, Item { content: Content::File(blob), .. })] = &self.items[..] else { return None };
        let mut has_entry = false;
        let first =
            each_entry(blob::reader(blob).ok()?, |_| Ok(std::mem::replace(&mut has_entry, true)));
        (self.is_file && first.is_ok() && has_entry).then(|| blob.clone())
    }

    /// Renames the selection's single file.
    pub fn rename(&mut self, name: &str) {
        self.items.iter_mut().for_each(|(path, _)| *path = name.into());
    }

    /// Ignores modification times, so that a fresh checkout of the same files has the same digest.
    pub fn digest(&self, progress: impl Write) -> Result<Digest> {
        let mut out = Hashing::new(progress);
        out.write_all(&[self.is_file.into()])?;
        self.write_with(&mut out, |header| header.set_mtime(0)).map(|()| out.finish())
    }

    /// Writes the selection as a tar archive.
    pub fn write(&self, change: Option<&ModeChange>, out: &mut dyn Write) -> Result<()> {
        self.write_with(out, |header| {
            if let (Some(change), Ok(mode)) = (change, header.mode()) {
                header.set_mode(change.apply(mode, header.entry_type().is_dir()));
            }
        })
    }

    fn write_with(&self, out: &mut dyn Write, adjust: impl Fn(&mut Header)) -> Result<()> {
        let mut builder = Builder::new(out);
        for (path, item) in &self.items {
            let (kind, len) = match &item.content {
                Content::Folder => (EntryType::Directory, 0),
                Content::File(blob) => (EntryType::Regular, blob.len),
                Content::Bytes(bytes) => (EntryType::Regular, bytes.len() as u64),
                Content::Link(_) => (EntryType::Symlink, 0),
            };
            let mut header = Header::new_gnu();
            header.set_entry_type(kind);
            header.set_size(len);
            header.set_mode(item.mode);
            header.set_mtime(item.modified);
            header.set_uid(self.owner.0.into());
            header.set_gid(self.owner.1.into());
            adjust(&mut header);
            match &item.content {
                Content::Folder => builder.append_data(&mut header, path, io::empty()),
                Content::File(blob) => builder.append_data(&mut header, path, blob.clone()),
                Content::Bytes(bytes) => builder.append_data(&mut header, path, &bytes[..]),
                Content::Link(target) => builder.append_link(&mut header, path, target),
            }?;
        }
        Ok(builder.finish()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dockerfiles_own_ignore_file_wins_and_anothers_only_adds() {
        let mut tar = Builder::new(tempfile::tempfile().unwrap());
        for (name, text) in [
            ("Dockerfile", "FROM a\r\n\r\n"),
            ("Dockerfile.dockerignore", "own"),
            (".dockerignore", "common"),
            ("own", ""),
            ("common", ""),
        ] {
            let mut header = Header::new_gnu();
            header.set_mode(0o644);
            header.set_size(text.len() as u64);
            tar.append_data(&mut header, name, text.as_bytes()).unwrap();
        }
        let archive = Blob::new(tar.into_inner().unwrap()).unwrap();
        let kept = |dockerfile, given| {
            let context = Context::read(&archive, dockerfile, given, || Ok(())).unwrap();
            ["own", "common"].map(|name| context.file(name.as_ref()).is_some())
        };
        assert_eq!(kept("FROM a", None), [false, true]);
        assert_eq!(kept("FROM b", None), [false, false]);
        assert_eq!(kept("FROM a", Some("common")), [true, false]);
    }
}

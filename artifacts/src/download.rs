//! Writes an artifact's files to a directory, all at once or part by part.
//!
//! A file that has a local base starts as a reflink of that, and only what differs is fetched. No
//! byte is written before its chunk has been verified.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context, Result, ensure};
use kindling_keys::DataKey;
use kindling_snapfs::clone_into;
use kindling_snapfs::extents::{gaps, overlapping, punch_hole};

use crate::chunk::Chunk;
use crate::manifest::{Extent, FileMap};
use crate::{Manifest, Repository, parallel};

/// A file on this host that is the same as the file `name` of an artifact.
pub struct LocalCopy {
    pub artifact: String,
    pub name: String,
    pub file: File,
}

/// Any number of threads may fetch at once. The artifact must exist for as long as this is used.
pub struct Download {
    repository: Arc<Repository>,
    key: Option<Arc<DataKey>>,
    files: Vec<Target>,
    /// By the chunk's index in the manifest.
    wanted: BTreeMap<u32, Wanted>,
    is_cancelled: AtomicBool,
}

struct Target {
    name: String,
    file: File,
    /// What had to be fetched at the start, in order.
    lacking: Vec<Extent>,
}

struct Wanted {
    chunk: Chunk,
    /// With the index of the file.
    parts: Vec<(usize, Extent)>,
    has_arrived: AtomicBool,
}

impl Download {
    /// Creates the files in `folder`, and fetches nothing. `base_of` is given each file's name.
    pub fn begin(
        repository: Arc<Repository>,
        manifest: &Manifest,
        key: Option<Arc<DataKey>>,
        folder: &Path,
        base_of: impl Fn(&str) -> Option<LocalCopy>,
    ) -> Result<Self> {
        let (mut files, mut bases) = (Vec::new(), BTreeMap::new());
        for (name, map) in &manifest.files {
            let base = base_of(name).and_then(|base| {
                let loaded = bases
                    .entry(base.artifact.clone())
                    .or_insert_with(|| repository.load(&base.artifact).ok());
                Some((base, loaded.as_ref()?))
            });
            let target = Target::create(folder, name, (manifest, map), base);
            files.push(target.with_context(|| format!("cannot write {name}"))?);
        }
        Ok(Self::new(repository, manifest, key, files))
    }

    /// Goes on with the download of one file, which lacks at most these ranges.
    pub fn resume(
        repository: Arc<Repository>,
        manifest: &Manifest,
        key: Option<Arc<DataKey>>,
        (folder, name): (&Path, &str),
        missing: &[Range<u64>],
    ) -> Result<Self> {
        let all = &manifest.files.get(name).context("the artifact lacks the file")?.extents;
        let is_lacking = |it: &Extent| !overlapping(missing, &it.range(), Range::clone).is_empty();
        let (file, lacking) = (
            File::options().write(true).open(folder.join(name))?,
            all.iter().copied().filter(is_lacking).collect(),
        );
        Ok(Self::new(repository, manifest, key, vec![Target { name: name.into(), file, lacking }]))
    }

    fn new(
        repository: Arc<Repository>,
        manifest: &Manifest,
        key: Option<Arc<DataKey>>,
        files: Vec<Target>,
    ) -> Self {
        let mut wanted = BTreeMap::new();
        for (index, target) in files.iter().enumerate() {
            for extent in &target.lacking {
                let chunk = manifest.chunks[extent.chunk as usize];
                let new = || Wanted { chunk, parts: Vec::new(), has_arrived: false.into() };
                wanted.entry(extent.chunk).or_insert_with(new).parts.push((index, *extent));
            }
        }
        Self { repository, key, files, wanted, is_cancelled: false.into() }
    }

    /// The most room that the rest can take.
    pub fn missing_bytes(&self) -> u64 {
        self.unfinished().flat_map(|it| &it.parts).map(|(_, extent)| u64::from(extent.len)).sum()
    }

    /// The parts of a file that have not arrived, in order.
    pub fn missing(&self, name: &str) -> Vec<Range<u64>> {
        let is_missing = |it: &&Extent| !self.wanted[&it.chunk].has_arrived.load(SeqCst);
        self.lacking(name).iter().filter(is_missing).map(Extent::range).collect()
    }

    pub fn fetch_all(&self) -> Result<()> {
        self.fetch(self.unfinished().collect())
    }

    pub fn fetch_all_but(&self, name: &str) -> Result<()> {
        let has_other =
            |it: &&Wanted| it.parts.iter().any(|(file, _)| self.files[*file].name != name);
        self.fetch(self.unfinished().filter(has_other).collect())
    }

    pub fn fetch_ranges(&self, name: &str, ranges: &[Range<u64>]) -> Result<()> {
        let extents =
            ranges.iter().flat_map(|it| overlapping(self.lacking(name), it, Extent::range));
        let chunks: BTreeSet<_> = extents.map(|extent| extent.chunk).collect();
        let chunks = chunks.iter().map(|index| &self.wanted[index]);
        self.fetch(chunks.filter(|it| !it.has_arrived.load(SeqCst)).collect())
    }

    /// Makes every fetch fail at its next chunk.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, SeqCst);
    }

    pub fn sync(&self) -> Result<()> {
        Ok(self.files.iter().try_for_each(|target| target.file.sync_all())?)
    }

    fn lacking(&self, name: &str) -> &[Extent] {
        self.files.iter().find(|target| target.name == name).map_or(&[], |target| &target.lacking)
    }

    fn unfinished(&self) -> impl Iterator<Item = &Wanted> {
        self.wanted.values().filter(|it| !it.has_arrived.load(SeqCst))
    }

    /// Two threads may fetch one chunk. That is harmless, and a guest never waits for a thread of
    /// low priority.
    fn fetch(&self, chunks: Vec<&Wanted>) -> Result<()> {
        parallel::for_each(chunks.into_iter(), |Wanted { chunk, parts, has_arrived }| {
            ensure!(!self.is_cancelled.load(SeqCst), "the download was cancelled");
            if !has_arrived.load(SeqCst) {
                let data = chunk.read(&self.repository.bucket, self.key.as_deref())?;
                for (file, Extent { offset, len, at, .. }) in parts {
                    let bytes = &data[*at as usize..][..*len as usize];
                    self.files[*file]
                        .file
                        .write_all_at(bytes, *offset)
                        .context("cannot write to the store")?;
                }
                has_arrived.store(true, SeqCst);
            }
            Ok(())
        })
    }
}

impl Target {
    fn create(
        folder: &Path,
        name: &str,
        (manifest, map): (&Manifest, &FileMap),
        base: Option<(LocalCopy, &Manifest)>,
    ) -> Result<Self> {
        let path = folder.join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        let base = base
            .and_then(|(copy, of_base)| Some((of_base.files.get(&copy.name)?, of_base, copy.file)));
        let mut lacking = Vec::new();
        if let Some((old, of_base, source)) = base {
            clone_into(&source, &file)?;
            for extent in &old.extents {
                let kept = overlapping(&map.extents, &extent.range(), Extent::range);
                gaps(extent.range(), kept.iter().map(Extent::range))
                    .into_iter()
                    .try_for_each(|it| punch_hole(&file, it))?;
            }
            for new in &map.extents {
                let id = manifest.chunks[new.chunk as usize].id;
                let is_same = |it: &&Extent| {
                    of_base.chunks[it.chunk as usize].id == id && it.shift() == new.shift()
                };
                let same =
                    overlapping(&old.extents, &new.range(), Extent::range).iter().filter(is_same);
                lacking.extend(
                    gaps(new.range(), same.map(Extent::range)).into_iter().map(|it| new.part(it)),
                );
            }
        } else {
            lacking.clone_from(&map.extents);
        }
        file.set_len(map.len)?;
        file.set_permissions(Permissions::from_mode(map.mode & 0o777))?;
        Ok(Self { name: name.into(), file, lacking })
    }
}

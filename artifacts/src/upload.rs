//! Makes an artifact of files, and uploads only what their bases lack.
//!
//! A file's *base* is an earlier file that is both on this host and in an artifact. The blocks that
//! the two share on the disk are not read. Other pages are compared, and only those that differ go
//! into new chunks.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kindling_keys::DataKey;
use kindling_snapfs::extents::{data_extents, overlapping, shared_extents};

use crate::chunk::{Chunk, Kind, MAX_CHUNK_BYTES};
use crate::collector::Pins;
use crate::manifest::{Extent, FileMap};
use crate::{Digest, Fault, LocalCopy, Manifest, Repository, parallel};

const PAGE: usize = 4096;

/// In a fleet, an upload starts over if another node has just deleted a chunk that is the same.
const ATTEMPTS: usize = 3;
const ATTEMPT_PAUSE: Duration = Duration::from_secs(1);

/// A file is read in aligned windows of this size. One that is mostly new becomes a chunk of its
/// own, so the same data gives the same chunk whatever else has changed.
const WINDOW: usize = MAX_CHUNK_BYTES;

/// If a base uses less than this part of a chunk, the used pages are uploaded again, so that a few
/// pages do not keep a whole chunk for ever.
const MIN_USED_PART: u64 = 4;

#[derive(Clone, Copy)]
pub enum Protection<'a> {
    /// For a template that all tenants share.
    Shared,
    Clear,
    Sealed(&'a DataKey),
}

pub struct Upload<'a> {
    pub name: &'a str,
    pub protection: Protection<'a>,
    pub template: Option<String>,
    pub sources: Vec<Source>,
}

pub struct Source {
    pub name: String,
    /// It must not change meanwhile.
    pub file: File,
    /// Its artifact must be shared, or have the same owner. If that is gone, it is ignored.
    pub base: Option<LocalCopy>,
    /// The parts that are read first. They get chunks of their own, so that few hold them all.
    pub urgent: Vec<Range<u64>>,
}

impl Source {
    pub fn new(name: impl Into<String>, file: File) -> Self {
        Self { name: name.into(), file, base: None, urgent: Vec::new() }
    }
}

impl Upload<'_> {
    /// The artifact exists once this has succeeded, and not before.
    pub fn run(self, repository: &Repository) -> Result<()> {
        for _ in 1..ATTEMPTS {
            match self.attempt(repository) {
                Err(error) if matches!(error.downcast_ref(), Some(Fault::Collected)) => {
                    std::thread::sleep(ATTEMPT_PAUSE);
                }
                outcome => return outcome,
            }
        }
        self.attempt(repository)
    }

    fn attempt(&self, repository: &Repository) -> Result<()> {
        let (kind, key) = match self.protection {
            Protection::Shared => (Kind::Shared, None),
            Protection::Clear => (Kind::Clear, None),
            Protection::Sealed(key) => (Kind::Sealed, Some(key)),
        };
        let (mut draft, (sender, chunks)) =
            (repository.draft()?, sync_channel::<(Chunk, Vec<u8>)>(0));
        let put =
            |(chunk, data): (Chunk, Vec<u8>)| repository.put(&chunk, chunk.encode(&data, key)?);
        let manifest = std::thread::scope(|scope| {
            let uploads = std::thread::Builder::new()
                .spawn_scoped(scope, || parallel::for_each(chunks.into_iter(), put))?;
            let (manifest, indexes, buffers) = Default::default();
            let packer = Packer {
                repository,
                kind,
                key,
                pins: &mut draft.pins,
                sender,
                manifest,
                indexes,
                buffers,
                files: Vec::new(),
            };
            let packed = packer.pack(&self.sources);
            uploads.join().map_err(|_| anyhow!("an upload panicked"))?.and(packed)
        })?;
        draft.commit(
            self.name,
            &Manifest { is_sealed: key.is_some(), template: self.template.clone(), ..manifest },
        )
    }
}

/// A source's base, as far as it can be used.
struct Base<'a> {
    file: &'a File,
    extents: Vec<Extent>,
    /// `None` for those that the new artifact must not refer to.
    chunks: Vec<Option<Chunk>>,
    shared: Vec<Range<u64>>,
}

impl Base<'_> {
    fn shares(&self, page: &Range<u64>) -> bool {
        let found = overlapping(&self.shared, page, Range::clone).first();
        found.is_some_and(|it| it.start <= page.start && page.end <= it.end)
    }

    fn is_hole(&self, page: &Range<u64>) -> bool {
        overlapping(&self.extents, page, Extent::range).is_empty()
    }

    /// Where the base has this page, if the new artifact may refer to that.
    fn find(&self, page: &Range<u64>) -> Option<(Extent, Chunk)> {
        let extent = overlapping(&self.extents, page, Extent::range).first()?;
        let covers = extent.offset <= page.start && page.end <= extent.range().end;
        covers.then(|| extent.part(page.clone())).zip(self.chunks[extent.chunk as usize])
    }
}

/// A chunk that is being filled, and the files' parts that are in it, by the file's index.
#[derive(Default)]
struct Buffer {
    data: Vec<u8>,
    extents: Vec<(usize, Extent)>,
}

/// The buffers: for urgent pages, for scattered ones, and for a window that is mostly new.
const URGENT: usize = 0;
const SCATTERED: usize = 1;
const WHOLE: usize = 2;

struct Packer<'a, 'b> {
    repository: &'a Repository,
    kind: Kind,
    key: Option<&'a DataKey>,
    pins: &'a mut Pins<'b>,
    sender: SyncSender<(Chunk, Vec<u8>)>,
    manifest: Manifest,
    indexes: HashMap<Digest, u32>,
    buffers: [Buffer; 3],
    files: Vec<FileMap>,
}

impl Packer<'_, '_> {
    fn pack(mut self, sources: &[Source]) -> Result<Manifest> {
        for source in sources {
            self.add_file(source).with_context(|| format!("cannot read {}", source.name))?;
        }
        [URGENT, SCATTERED].into_iter().try_for_each(|buffer| self.flush(buffer))?;
        for (source, mut file) in sources.iter().zip(self.files) {
            file.extents.sort_unstable_by_key(|it| it.offset);
            file.extents.dedup_by(|next, last| append(last, next));
            self.manifest.files.insert(source.name.clone(), file);
        }
        Ok(self.manifest)
    }

    fn add_file(&mut self, source: &Source) -> Result<()> {
        let (found, base) = (source.file.metadata()?, self.open_base(source)?);
        self.files.push(FileMap {
            len: found.len(),
            mode: found.mode() & 0o777,
            extents: Vec::new(),
        });
        let (data, window_bytes, mut next) = (data_extents(&source.file)?, WINDOW as u64, 0);
        for extent in &data {
            for start in
                (next.max(extent.start / window_bytes * window_bytes)..extent.end).step_by(WINDOW)
            {
                next = start + window_bytes;
                let pages = (start..next.min(found.len()))
                    .step_by(PAGE)
                    .map(|at| at..found.len().min(at + PAGE as u64));
                let pages = pages.filter(|page| !overlapping(&data, page, Range::clone).is_empty());
                self.add_window(source, base.as_ref(), pages)?;
            }
        }
        Ok(())
    }

    fn open_base<'s>(&mut self, source: &'s Source) -> Result<Option<Base<'s>>> {
        let Some(LocalCopy { artifact, name, file }) = &source.base else { return Ok(None) };
        let Some(mut manifest) = self.repository.load_and_pin(artifact, self.pins)? else {
            return Ok(None);
        };
        let mut used = vec![0; manifest.chunks.len()];
        for extent in manifest.files.values().flat_map(|file| &file.extents) {
            used[extent.chunk as usize] += u64::from(extent.len);
        }
        let is_usable = |chunk: &Chunk, used| {
            chunk.kind == Kind::Shared
                || (chunk.kind == self.kind && used * MIN_USED_PART >= chunk.len.into())
        };
        let chunks = manifest
            .chunks
            .iter()
            .zip(used)
            .map(|(chunk, used)| is_usable(chunk, used).then_some(*chunk))
            .collect();
        let base = |map: FileMap| Base {
            file,
            extents: map.extents,
            chunks,
            shared: shared_extents(&source.file, file),
        };
        Ok(manifest.files.remove(name).map(base))
    }

    fn add_window(
        &mut self,
        source: &Source,
        base: Option<&Base>,
        pages: impl Iterator<Item = Range<u64>>,
    ) -> Result<()> {
        let mut unknown = Vec::new();
        for page in pages {
            match base.filter(|base| base.shares(&page)).map(|base| (base.find(&page), base)) {
                Some((Some(found), _)) => self.refer_to(found),
                Some((None, base)) if base.is_hole(&page) => {}
                _ => unknown.push(page),
            }
        }
        let mut changed = Vec::new();
        for run in unknown.chunk_by(|one, next| one.end == next.start) {
            let whole = run[0].start..run[run.len() - 1].end;
            let (new, mut old) = (read(&source.file, &whole)?, None);
            for (index, (page, bytes)) in run.iter().zip(new.chunks(PAGE)).enumerate() {
                if bytes == &[0; PAGE][..bytes.len()] {
                    continue;
                }
                if let Some((base, found)) = base.and_then(|base| Some((base, base.find(page)?))) {
                    let old = match &mut old {
                        Some(old) => old,
                        none => none.insert(read(
                            base.file,
                            &(whole.start..whole.end.min(base.file.metadata()?.len())),
                        )?),
                    };
                    if old.get(index * PAGE..index * PAGE + bytes.len()) == Some(bytes) {
                        self.refer_to(found);
                        continue;
                    }
                }
                changed.push((page.clone(), bytes.to_vec()));
            }
        }
        let rest = if changed.len() >= WINDOW / PAGE / 2 { WHOLE } else { SCATTERED };
        for (page, bytes) in changed {
            let is_urgent = !overlapping(&source.urgent, &page, Range::clone).is_empty();
            self.add_page(if is_urgent { URGENT } else { rest }, page.start, &bytes)?;
        }
        self.flush(WHOLE)
    }

    fn refer_to(&mut self, (extent, chunk): (Extent, Chunk)) {
        let (chunk, file) = (self.index_of(chunk), self.files.len() - 1);
        push(&mut self.files[file].extents, Extent { chunk, ..extent });
    }

    fn add_page(&mut self, buffer: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        if self.buffers[buffer].data.len() + bytes.len() > MAX_CHUNK_BYTES {
            self.flush(buffer)?;
        }
        let Buffer { data, extents } = &mut self.buffers[buffer];
        let extent = Extent { offset, len: bytes.len() as u32, chunk: 0, at: data.len() as u32 };
        extents.push((self.files.len() - 1, extent));
        data.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self, buffer: usize) -> Result<()> {
        let Buffer { data, extents } = std::mem::take(&mut self.buffers[buffer]);
        if data.is_empty() {
            return Ok(());
        }
        let chunk = Chunk::describe(&data, self.kind, self.key);
        let index = self.index_of(chunk);
        for (file, extent) in extents {
            push(&mut self.files[file].extents, Extent { chunk: index, ..extent });
        }
        // A chunk that is pinned already is a base's, or has been sent.
        if self.pins.add(chunk.id) && !self.repository.is_present(chunk.id) {
            self.sender.send((chunk, data)).map_err(|_| anyhow!("the upload has stopped"))?;
        }
        Ok(())
    }

    fn index_of(&mut self, chunk: Chunk) -> u32 {
        *self.indexes.entry(chunk.id).or_insert_with(|| {
            self.manifest.chunks.push(chunk);
            self.manifest.chunks.len() as u32 - 1
        })
    }
}

fn read(file: &File, range: &Range<u64>) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
}

fn push(extents: &mut Vec<Extent>, next: Extent) {
    if !extents.last_mut().is_some_and(|last| append(last, &next)) {
        extents.push(next);
    }
}

/// Adds `next` to `last` if it follows that in both the file and the chunk. Returns whether it did.
fn append(last: &mut Extent, next: &Extent) -> bool {
    let follows =
        last.chunk == next.chunk && last.range().end == next.offset && last.shift() == next.shift();
    if follows {
        last.len += next.len;
    }
    follows
}

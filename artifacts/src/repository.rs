//! A set of artifacts in a bucket: `chunks/XX/DIGEST`, and `manifests/NAME.DIGEST`.
//!
//! A local directory, the *index*, has a copy of each manifest, and decides which artifacts exist.
//! An artifact is written chunks first, then its manifest, and then its entry in the index. All
//! that the index does not lead to is garbage.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context, Result, bail, ensure};
use kindling_keys::DataKey;
use kindling_snapfs::entries;
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use crate::chunk::{Chunk, Kind};
use crate::collector::{Collector, Pins};
use crate::fleet::{FleetIndex, Ticket};
use crate::manifest::{HEADER_BYTES, MAX_MANIFEST_BYTES, split_name};
use crate::{Bucket, Digest, Fault, Manifest, parallel};

const DELETES_PER_REQUEST: usize = 1000;

pub struct Repository {
    pub bucket: Bucket,
    index: PathBuf,
    /// Whether each artifact is sealed, by its name.
    artifacts: Mutex<BTreeMap<String, bool>>,
    /// What [`Self::survey`] found in the bucket.
    present: Mutex<Option<HashSet<Digest>>>,
    collector: Collector,
    may_have_garbage: AtomicBool,
    fleet: Option<Arc<FleetIndex>>,
}

/// An artifact that is being written. Unless it is committed, its chunks become garbage.
pub(crate) struct Draft<'a> {
    pub pins: Pins<'a>,
    repository: &'a Repository,
    ticket: Option<Ticket>,
    is_committed: bool,
}

impl Repository {
    /// Sends no request.
    pub fn open(bucket: Bucket, index: PathBuf) -> Result<Self> {
        fs::create_dir_all(&index).with_context(|| format!("cannot make {}", index.display()))?;
        let mut artifacts = BTreeMap::new();
        for path in entries(&index) {
            let (name, mut header) =
                (path.file_name().unwrap_or_default().to_string_lossy(), [0; HEADER_BYTES]);
            if name.starts_with('.') {
                fs::remove_file(&path)?;
            } else {
                // Damage is reported when the manifest is loaded.
                let _ = File::open(&path)?.read_exact(&mut header);
                artifacts.insert(name.into_owned(), Manifest::is_sealed_by_header(&header));
            }
        }
        let (artifacts, (present, collector)) = (artifacts.into(), Default::default());
        Ok(Self {
            bucket,
            index,
            artifacts,
            present,
            collector,
            may_have_garbage: true.into(),
            fleet: None,
        })
    }

    /// Shares the bucket with the other nodes of a fleet. Call it before any write.
    pub fn share(&mut self, fleet: Arc<FleetIndex>) {
        self.fleet = Some(fleet);
    }

    /// For a node that starts: forgets the artifacts that the fleet has not kept for it.
    pub fn check_against_fleet(&self) -> Result<()> {
        let Some(fleet) = &self.fleet else { return Ok(()) };
        let digest = |name: String| (self.digest(&name).ok().flatten(), name);
        let own = self.names().into_iter().map(digest).map(|(digest, name)| (name, digest));
        fleet.load(own.collect())?.iter().try_for_each(|name| self.remove(name))
    }

    /// Call it once before the first write.
    pub fn prepare_for_writes(&self) -> Result<()> {
        self.bucket.prepare_folder()
    }

    /// Lists the bucket, so that nothing that is there is written again. No write may
    /// follow a collection until [`Self::end_survey`].
    pub fn survey(&self) -> Result<()> {
        // In a fleet, another node may be about to delete what is there.
        let listed =
            if self.fleet.is_none() { self.bucket.list(Digest::in_name)? } else { Vec::new() };
        *self.present.lock() = Some(listed.into_iter().collect());
        Ok(())
    }

    pub fn end_survey(&self) {
        *self.present.lock() = None;
    }

    /// Does not block.
    pub fn names(&self) -> Vec<String> {
        self.artifacts.lock().keys().cloned().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.artifacts.lock().is_empty()
    }

    /// `None` if there is no such artifact. Does not block.
    pub fn is_sealed(&self, name: &str) -> Option<bool> {
        self.artifacts.lock().get(name).copied()
    }

    pub fn has(&self, name: &str) -> bool {
        self.is_sealed(name).is_some()
    }

    pub fn load(&self, name: &str) -> Result<Manifest> {
        let (_, manifest) = self
            .read(name)?
            .ok_or_else(|| Fault::Damaged(format!("the artifact {name} is missing")))?;
        Ok(manifest)
    }

    /// The digest of an artifact's manifest, which stands for all of its contents.
    pub fn digest(&self, name: &str) -> Result<Option<Digest>> {
        Ok(self.read(name)?.map(|(digest, _)| digest))
    }

    /// Adds to the index an artifact that is in the bucket.
    pub fn import(&self, name: &str, digest: Digest) -> Result<()> {
        let (object, ticket) = (manifest_name(name, digest), self.ticket()?);
        let bytes =
            self.bucket.get(&object, MAX_MANIFEST_BYTES)?.filter(|it| Digest::of(it) == digest);
        let Some(bytes) = bytes else {
            let place = &self.bucket.location;
            bail!(Fault::Damaged(format!(
                "the manifest {place}/{object} is missing, cut or altered"
            )));
        };
        let manifest = Manifest::decode(&bytes)
            .with_context(|| format!("cannot use the manifest of {name}"))?;
        self.add(ticket, name, &bytes, &manifest)
    }

    /// Whether [`Self::survey`] found all of an artifact's chunks.
    pub fn is_complete(&self, name: &str) -> Result<bool> {
        Ok(self.load(name)?.chunks.iter().all(|chunk| self.is_present(chunk.id)))
    }

    /// Its objects stay until the next collection.
    pub fn remove(&self, name: &str) -> Result<()> {
        if self.artifacts.lock().remove(name).is_some() {
            fs::remove_file(self.index.join(name))?;
            // After a crash the index must not lead to what a collection has deleted.
            File::open(&self.index)?.sync_all()?;
            self.fleet.iter().for_each(|fleet| fleet.remove(name));
            self.may_have_garbage.store(true, SeqCst);
        }
        Ok(())
    }

    /// Copies an artifact as it is. Its sealed chunks are verified only if `key` is given.
    pub fn copy_from(&self, source: &Self, name: &str, key: Option<&DataKey>) -> Result<()> {
        let (mut draft, mut of_source) = (self.draft()?, source.collector.pins());
        let manifest = source
            .load_and_pin(name, &mut of_source)?
            .with_context(|| format!("{name} has been deleted"))?;
        manifest.chunks.iter().for_each(|chunk| _ = draft.pins.add(chunk.id));
        let lacking = manifest.chunks.iter().filter(|chunk| !self.is_present(chunk.id));
        parallel::for_each(lacking, |chunk| {
            let stored = chunk.fetch(&source.bucket)?;
            if chunk.kind != Kind::Sealed || key.is_some() {
                chunk.decode(&stored, key, &source.bucket)?;
            }
            self.put(chunk, stored.into())
        })?;
        draft.commit(name, &manifest)
    }

    /// Replaces an artifact that is in the clear with a sealed one.
    pub fn seal(&self, name: &str, key: &DataKey) -> Result<()> {
        let mut draft = self.draft()?;
        let Some(mut manifest) = self.load_and_pin(name, &mut draft.pins)? else { return Ok(()) };
        let (clear, pins) = (
            manifest.chunks.iter_mut().filter(|it| it.kind == Kind::Clear),
            Mutex::new(&mut draft.pins),
        );
        parallel::for_each(clear, |chunk| {
            let data = chunk.read(&self.bucket, None)?;
            *chunk = Chunk::describe(&data, Kind::Sealed, Some(key));
            pins.lock().add(chunk.id);
            self.put(chunk, chunk.encode(&data, Some(key))?)
        })?;
        draft.commit(name, &Manifest { is_sealed: true, ..manifest })
    }

    /// Does not block.
    pub fn may_have_garbage(&self) -> bool {
        self.may_have_garbage.load(SeqCst)
    }

    /// Collects if there may be garbage and, in a fleet, if it is this node's turn.
    pub fn collect_if_due(&self) -> Result<()> {
        let has_garbage = self.may_have_garbage();
        let is_due =
            self.fleet.as_ref().map_or(Ok(has_garbage), |it| it.claim_collection(has_garbage))?;
        if is_due { self.collect() } else { Ok(()) }
    }

    /// Deletes each chunk and manifest that no artifact and no upload in progress needs.
    pub fn collect(&self) -> Result<()> {
        let collection = self.collector.begin();
        self.may_have_garbage.store(false, SeqCst);
        let collect = || {
            if let Some(fleet) = &self.fleet {
                return fleet.collect(&self.bucket, |manifest| {
                    let (name, digest) = split_name(manifest).ok()?;
                    self.read(name).ok()?.filter(|it| it.0 == digest).map(|it| it.1)
                });
            }
            let (mut chunks, mut manifests) = (HashSet::new(), HashSet::new());
            for name in self.names() {
                let Some((digest, manifest)) = self.read(&name)? else { continue };
                chunks.extend(manifest.chunks.iter().map(|chunk| chunk.id));
                manifests.insert(manifest_name(&name, digest));
            }
            let garbage = self.bucket.list(move |name| {
                let id = Digest::in_name(name)?;
                let is_garbage = match name.split('/').next()? {
                    "chunks" => !chunks.contains(&id),
                    "manifests" => !manifests.contains(name),
                    _ => false,
                };
                is_garbage.then(|| (id, name.to_owned()))
            })?;
            garbage.chunks(DELETES_PER_REQUEST).try_fold(true, |is_all, batch| {
                let deleted = collection
                    .delete(batch, |names| self.bucket.delete(names.into_iter().cloned()));
                anyhow::Ok(deleted? && is_all)
            })
        };
        let outcome = collect();
        self.may_have_garbage.fetch_or(!matches!(outcome, Ok(true)), SeqCst);
        outcome.map(drop)
    }

    pub(crate) fn draft(&self) -> Result<Draft<'_>> {
        let ticket = self.ticket()?;
        Ok(Draft { pins: self.collector.pins(), repository: self, ticket, is_committed: false })
    }

    fn ticket(&self) -> Result<Option<Ticket>> {
        self.fleet.as_ref().map(FleetIndex::begin).transpose()
    }

    fn add(
        &self,
        ticket: Option<Ticket>,
        name: &str,
        bytes: &[u8],
        manifest: &Manifest,
    ) -> Result<()> {
        let add = || self.add_to_index(name, bytes, manifest.is_sealed);
        match ticket {
            Some(ticket) => ticket.commit((name, Digest::of(bytes)), manifest, add),
            None => add(),
        }
    }

    /// `None` if the artifact does not exist. Otherwise its chunks do for as long as `pins`.
    pub(crate) fn load_and_pin(&self, name: &str, pins: &mut Pins) -> Result<Option<Manifest>> {
        while let Some((digest, manifest)) = self.read(name)? {
            manifest.chunks.iter().for_each(|chunk| _ = pins.add(chunk.id));
            if self.digest(name)? == Some(digest) {
                return Ok(Some(manifest));
            }
        }
        Ok(None)
    }

    pub(crate) fn is_present(&self, id: Digest) -> bool {
        self.present.lock().as_ref().is_some_and(|all| all.contains(&id))
    }

    pub(crate) fn put(&self, chunk: &Chunk, stored: Vec<u8>) -> Result<()> {
        self.bucket.put(&chunk.name(), stored)?;
        self.present.lock().as_mut().map(|all| all.insert(chunk.id));
        Ok(())
    }

    /// An entry in the index is the manifest, followed by its digest.
    fn read(&self, name: &str) -> Result<Option<(Digest, Manifest)>> {
        let path = self.index.join(name);
        let read = || {
            let bytes = match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                bytes => bytes?,
            };
            let whole = bytes.split_last_chunk().filter(|(body, it)| Digest::of(body).0 == **it);
            let (body, digest) = whole.context("it is damaged")?;
            anyhow::Ok(Some((Digest(*digest), Manifest::decode(body)?)))
        };
        read().map_err(|error| {
            Fault::Damaged(format!("cannot use the manifest {}: {error:#}", path.display())).into()
        })
    }

    fn add_to_index(&self, name: &str, manifest: &[u8], is_sealed: bool) -> Result<()> {
        ensure!(!name.starts_with('.') && !name.contains('/'), "{name:?} is no artifact's name");
        let write = || {
            let mut file = NamedTempFile::new_in(&self.index)?;
            file.write_all(&[manifest, &Digest::of(manifest).0].concat())?;
            file.as_file().sync_all()?;
            file.persist(self.index.join(name))?;
            File::open(&self.index)?.sync_all()
        };
        write().with_context(|| format!("cannot write to {}", self.index.display()))?;
        let replaced = self.artifacts.lock().insert(name.into(), is_sealed);
        self.may_have_garbage.fetch_or(replaced.is_some(), SeqCst);
        Ok(())
    }
}

fn manifest_name(name: &str, digest: Digest) -> String {
    format!("manifests/{name}.{digest}")
}

impl Draft<'_> {
    pub fn commit(mut self, name: &str, manifest: &Manifest) -> Result<()> {
        let bytes = manifest.encode();
        self.pins.add(Digest::of(&bytes));
        self.repository.bucket.put(&manifest_name(name, Digest::of(&bytes)), bytes.clone())?;
        self.repository.add(self.ticket.take(), name, &bytes, manifest)?;
        self.is_committed = true;
        Ok(())
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        self.repository.may_have_garbage.fetch_or(!self.is_committed, SeqCst);
    }
}

//! What a repository adds when all the nodes of a fleet share its bucket.
//!
//! Each node's index is copied to PostgreSQL, where a collection finds all that is in use. The
//! metastore orders commits and deletes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use kindling_metastore::{Session, block_on};
use parking_lot::Mutex;

use crate::manifest::{self, MAX_MANIFEST_BYTES};
use crate::{Bucket, Digest, Fault, Manifest};

/// A node that has removed nothing collects only if no other has for this long.
const IDLE_PERIOD: Duration = Duration::from_secs(3600);

/// The fleet spends at most a tenth of its time on collections.
const PAUSE_FACTOR: u32 = 9;
const MIN_PAUSE: Duration = Duration::from_secs(10);
const MAX_UPLOAD_WAIT: Duration = Duration::from_secs(10);
const UPLOAD_CHECK: Duration = Duration::from_millis(500);

/// Well above the time that the bucket gets for a request and its retries.
const DELETE_TIME: Duration = Duration::from_secs(120);
const DELETES_PER_REQUEST: usize = 1000;

pub struct FleetIndex {
    session: Arc<Session>,
    state: Mutex<State>,
    /// That of a collection which has been put off, since an upload was slow to end.
    listing: Mutex<Option<Listing>>,
}

/// The objects that were in the bucket before a time of PostgreSQL's.
struct Listing {
    objects: Vec<(Digest, String)>,
    ended_at: SystemTime,
}

#[derive(Default)]
struct State {
    /// By name, each with the id of its row.
    used: HashMap<String, (i64, Digest)>,
    /// Rows that have yet to be deleted.
    released: Vec<i64>,
    changed: Vec<String>,
}

/// The row of an artifact that is being written or imported.
pub(crate) struct Ticket {
    index: Arc<FleetIndex>,
    id: Option<i64>,
}

/// The objects that a collection must spare.
#[derive(Default)]
struct Needed {
    objects: HashSet<Digest>,
    last_commit: i64,
}

impl FleetIndex {
    pub fn new(session: Arc<Session>) -> Arc<Self> {
        Arc::new(Self { session, state: Mutex::default(), listing: Mutex::default() })
    }

    /// `NAME.DIGEST`, by which another node can import the artifact. Does not block.
    pub fn manifest(&self, name: &str) -> Option<String> {
        Some(format!("{name}.{}", self.state.lock().used.get(name)?.1))
    }

    /// The names of the artifacts that have been committed since the last call.
    pub fn take_changed(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().changed)
    }

    /// Tells the fleet of the artifacts that this node no longer uses.
    pub async fn flush(&self) -> kindling_metastore::Result<()> {
        let ids = self.state.lock().released.clone();
        if !ids.is_empty() {
            self.session.release_artifacts(&ids).await?;
            let ids = HashSet::<_>::from_iter(ids);
            self.state.lock().released.retain(|id| !ids.contains(id));
        }
        Ok(())
    }

    /// Takes the digests in the node's own index, and returns the names that the fleet does not keep
    /// for it. Their objects may be gone.
    pub(crate) fn load(&self, mut own: HashMap<String, Option<Digest>>) -> Result<Vec<String>> {
        let (rows, mut state) = (block_on(self.session.used_artifacts())?, self.state.lock());
        for row in rows {
            let found =
                row.manifest.and_then(|(name, digest)| Some((name, Digest::in_name(&digest)?)));
            match found.filter(|(name, digest)| own.get(name) == Some(&Some(*digest))) {
                Some((name, digest)) => {
                    own.remove(&name);
                    state.used.insert(name, (row.id, digest));
                }
                None => state.released.push(row.id),
            }
        }
        Ok(own.into_keys().collect())
    }

    pub(crate) fn begin(self: &Arc<Self>) -> Result<Ticket> {
        let id = self.session.next_write();
        let ticket = Ticket { index: self.clone(), id: Some(id) };
        Ok(block_on(self.session.begin_artifact(id)).map(|()| ticket)?)
    }

    pub(crate) fn remove(&self, name: &str) {
        let mut state = self.state.lock();
        let removed = state.used.remove(name);
        state.released.extend(removed.map(|(id, _)| id));
    }

    /// Whether it is this node's turn to collect.
    pub(crate) fn claim_collection(&self, has_garbage: bool) -> Result<bool> {
        let overdue = if has_garbage { Duration::ZERO } else { IDLE_PERIOD };
        Ok(block_on(self.session.store.claim_collection(overdue))?)
    }

    /// Returns whether it has deleted all garbage. `local` gives the manifests that need no download.
    pub(crate) fn collect(
        &self,
        bucket: &Bucket,
        local: impl Fn(&str) -> Option<Manifest>,
    ) -> Result<bool> {
        let (began, mut waited) = (Instant::now(), Duration::ZERO);
        let outcome = self.delete_garbage(bucket, &local, &mut waited);
        let work =
            if outcome.is_ok() { began.elapsed().saturating_sub(waited) } else { Duration::ZERO };
        let pause = work * PAUSE_FACTOR;
        block_on(self.session.store.schedule_collection(pause.max(MIN_PAUSE)))?;
        outcome
    }

    fn delete_garbage(
        &self,
        bucket: &Bucket,
        local: &dyn Fn(&str) -> Option<Manifest>,
        waited: &mut Duration,
    ) -> Result<bool> {
        block_on(self.flush())?;
        let store = &self.session.store;
        let earlier = self.listing.lock().take();
        let (is_current, listing) =
            (earlier.is_none(), earlier.map_or_else(|| self.list(bucket), Ok)?);
        // Deleting what an upload has written would be safe, but would make it start over.
        let listed_at = Instant::now();
        let have_ended = self.await_uploads(listing.ended_at)?;
        *waited = listed_at.elapsed();
        if !have_ended {
            *self.listing.lock() = Some(listing);
            return Ok(false);
        }
        let (last_commit, in_use) = block_on(store.manifests_in_use())?;
        let mut needed = Needed { last_commit, ..Needed::default() };
        let in_use = HashSet::<_>::from_iter(in_use);
        for manifest in &in_use {
            // Its node may have a good copy, and need its chunks.
            let is_whole = needed.add(bucket, local, manifest)?;
            ensure!(
                is_whole,
                "the manifest {manifest} is in use, and is missing or damaged; delete what has it"
            );
        }
        let garbage: Vec<_> =
            listing.objects.iter().filter(|(id, _)| !needed.objects.contains(id)).collect();
        for objects in garbage.chunks(DELETES_PER_REQUEST) {
            let (batch, announced) = (i64::from_le_bytes(kindling_keys::random()), Instant::now());
            let ids: Vec<_> = objects.iter().map(|(id, _)| id.to_string()).collect();
            let commits =
                block_on(store.begin_deletes((batch, DELETE_TIME), &ids, needed.last_commit))?;
            for (id, manifest) in commits {
                needed.add(bucket, local, &manifest)?;
                needed.last_commit = id;
            }
            let is_in_time = announced.elapsed() < DELETE_TIME / 2;
            let doomed =
                objects.iter().filter(|(id, _)| is_in_time && !needed.objects.contains(id));
            bucket.delete(doomed.map(|(_, name)| name.clone()))?;
            block_on(store.end_deletes(batch))?;
        }
        Ok(is_current)
    }

    fn list(&self, bucket: &Bucket) -> Result<Listing> {
        let objects = bucket.list(|name| {
            let is_ours = name.starts_with("chunks/") || name.starts_with("manifests/");
            Some((Digest::in_name(name).filter(|_| is_ours)?, name.to_owned()))
        })?;
        Ok(Listing { objects, ended_at: block_on(self.session.store.oldest_upload())?.0 })
    }

    /// Returns false if an upload that began before `time` does not end soon.
    fn await_uploads(&self, time: SystemTime) -> Result<bool> {
        let (store, began) = (&self.session.store, Instant::now());
        while block_on(store.oldest_upload())?.1.is_some_and(|it| it <= time) {
            if began.elapsed() > MAX_UPLOAD_WAIT {
                return Ok(false);
            }
            std::thread::sleep(UPLOAD_CHECK);
        }
        Ok(true)
    }
}

impl Needed {
    /// `manifest` is `NAME.DIGEST`. Returns false if it is gone or damaged.
    fn add(
        &mut self,
        bucket: &Bucket,
        local: &dyn Fn(&str) -> Option<Manifest>,
        manifest: &str,
    ) -> Result<bool> {
        let (_, digest) = manifest::split_name(manifest)?;
        if !self.objects.insert(digest) {
            return Ok(true);
        }
        let found = match local(manifest) {
            Some(found) => Some(found),
            None => {
                let bytes = bucket.get(&format!("manifests/{manifest}"), MAX_MANIFEST_BYTES)?;
                let decoded = bytes
                    .as_deref()
                    .filter(|it| Digest::of(it) == digest)
                    .map(Manifest::decode)
                    .transpose();
                decoded.with_context(|| format!("cannot use the manifest {manifest}"))?
            }
        };
        self.objects.extend(found.iter().flat_map(|it| &it.chunks).map(|chunk| chunk.id));
        Ok(found.is_some())
    }
}

impl Ticket {
    /// `add` puts the artifact in the node's own index.
    pub fn commit(
        mut self,
        (name, digest): (&str, Digest),
        manifest: &Manifest,
        add: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (id, session) = (self.id.expect("only this takes it"), &self.index.session);
        let objects = manifest.chunks.iter().map(|chunk| chunk.id).chain([digest]);
        let objects: Vec<_> = objects.map(|id| id.to_string()).collect();
        let about = (name, &*digest.to_string(), manifest.is_sealed);
        if !block_on(session.commit_artifact(id, about, &objects))? {
            bail!(Fault::Collected);
        }
        // Whoever finds it in the node's index can then name its manifest.
        let replaced = self.index.state.lock().used.insert(name.into(), (id, digest));
        self.id = replaced.map(|(id, _)| id);
        self.index.state.lock().changed.push(name.into());
        add().inspect_err(|_| self.index.remove(name))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.index.state.lock().released.extend(self.id);
    }
}

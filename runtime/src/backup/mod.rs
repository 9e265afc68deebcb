//! Backups: a host's databases, keys and artifacts as of one moment, in a repository of their own.
//!
//! A place holds one backup. Each run copies only what that lacks, and then replaces it.

mod files;
mod index;
mod restore;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use kindling_artifacts::{Bucket, Location, Protection, Repository, Source, Upload, Variables};
use kindling_model::{Backup, CreateBackup, SnapshotId, State, TemplateKey};
use kindling_snapfs::{copy_database, entries};

use self::index::{Index, STATE, SYSTEM, Target};
pub use self::restore::restore;
pub(crate) use self::restore::stored_data;
use crate::catalog::Catalog;
use crate::catalog::archive::no_usable_snapshot;
use crate::error::{Error, Result, require};
use crate::host::Host;
use crate::journal::SqliteJournal;
use crate::snapshot::{self, LocalFiles, SnapshotHandle, SnapshotStore};
use crate::template::{ArchiveNote, StoredTemplate, template_artifact};
use crate::tenants::Caller;
use crate::volume_store::VolumeStore;
use crate::volumes::Volumes;

pub struct Backups {
    pub(crate) host: Arc<Host>,
    pub(crate) snapshots: Arc<SnapshotStore>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) volumes: Arc<Volumes>,
    pub(crate) turn: Arc<tokio::sync::Mutex<()>>,
}

impl Backups {
    /// No sandbox is stopped for it. Once it has begun to copy, it goes on if the future is dropped.
    pub async fn create(
        self: &Arc<Self>,
        request: CreateBackup,
        admin_key: &str,
    ) -> Result<Backup> {
        if self.snapshots.artifacts.fleet.is_some() {
            let remedy = "back up its PostgreSQL database and its bucket";
            return Err(Error::Conflict(format!("a fleet has no backups of its own; {remedy}")));
        }
        let url: Location =
            request.url.parse().map_err(|error| Error::Invalid(format!("{error:#}")))?;
        let passphrase = request.passphrase.map_or_else(|| admin_key.into(), |it| it.0);
        require(!passphrase.is_empty(), || "passphrase is empty".into())?;
        let given: Variables =
            request.variables.into_iter().map(|(name, value)| (name, value.0)).collect();
        let variables = if given.is_empty() { Bucket::own_variables() } else { given };
        let turn = self
            .turn
            .clone()
            .try_lock_owned()
            .map_err(|_| Error::Busy("another backup is under way".into()))?;
        self.volumes.bring_all_up_to_date().await?;
        let this = self.clone();
        self.host
            .workers
            .call(move || this.run_steps(&url, &variables, &passphrase).inspect(|_| drop(turn)))
            .await
    }

    /// This blocks.
    fn run_steps(
        &self,
        url: &Location,
        variables: &Variables,
        passphrase: &str,
    ) -> anyhow::Result<Backup> {
        let scratch = self.host.store.scratch("backup")?;
        let (target, last) =
            Target::open(url, variables, passphrase, scratch.path().join("manifests"))?;
        let mut index =
            Index { certificate: self.host.gateway.certificate().into(), ..Index::default() };
        let is_own = last.as_ref().is_none_or(|last| last.certificate == index.certificate);
        ensure!(
            is_own,
            Error::Conflict(format!(
                "{url} has another host's backup; restore it, or use another URL"
            ))
        );
        let to = &target.repository;
        to.prepare_for_writes().and_then(|()| to.survey())?;
        for (name, digest) in last.iter().flat_map(|last| &last.artifacts) {
            // What is damaged there is copied again.
            if to.import(name, *digest).is_ok() && !to.is_complete(name)? {
                to.remove(name)?;
            }
        }

        let mut names = self.copy_templates(to, &mut index)?;
        for snapshot in self.copy_state(&target, scratch.path(), &mut index.summary)? {
            ensure!(!self.host.closing.is_cancelled(), Error::stopping());
            self.copy_snapshot(to, &snapshot)?;
            names.insert(snapshot.artifact());
        }
        self.copy_system(to, &mut index)?;
        for name in names.into_iter().chain([STATE, SYSTEM].map(Into::into)) {
            index
                .artifacts
                .insert(name.clone(), to.digest(&name)?.context("an artifact is missing")?);
        }
        index.summary.copied_bytes = to.bucket.traffic().uploaded_bytes;
        target.commit(&index)?;

        to.names()
            .iter()
            .filter(|it| !index.artifacts.contains_key(*it))
            .try_for_each(|it| to.remove(it))?;
        if let Err(error) = to.collect() {
            tracing::warn!("what the backup no longer needs stays until the next: {error:#}");
        }
        Ok(index.summary)
    }

    /// Returns the names of their artifacts.
    fn copy_templates(
        &self,
        to: &Repository,
        index: &mut Index,
    ) -> anyhow::Result<BTreeSet<String>> {
        for key in self.catalog.keys() {
            // A build, a delete or an archival may come meanwhile.
            if let Some(copied) =
                self.copy_template(to, &key).or_else(|_| self.copy_template(to, &key))?
            {
                index.templates.insert(key.to_string(), copied);
            }
        }
        index.summary.templates = index.templates.len();
        Ok(index.templates.values().map(|(_, note)| template_artifact(&note.template_id)).collect())
    }

    fn copy_template(
        &self,
        to: &Repository,
        key: &TemplateKey,
    ) -> anyhow::Result<Option<(u64, ArchiveNote)>> {
        let (store, own, name) =
            (&self.host.store, &self.snapshots.artifacts.repository, key.to_string());
        let owner = self.catalog.owner_of(key);
        let (number, note) =
            match (StoredTemplate::named(store, &name), ArchiveNote::read(store, &name)?) {
                (Some(stored), _)
                    if !self.snapshots.artifacts.takes_data_of(&owner)
                        && !own.has(&stored.artifact()) =>
                {
                    return stored
                        .upload(to, &owner)
                        .map(|()| Some((stored.version.number(), stored.note)));
                }
                (Some(stored), _) => {
                    stored.upload(own, &owner).map(|()| (stored.version.number(), stored.note))?
                }
                (None, Some(archived)) => archived,
                (None, None) if !self.catalog.keys().contains(key) => return Ok(None),
                (None, None) => bail!(no_usable_snapshot(&name)),
            };
        self.copy_artifact(to, &template_artifact(&note.template_id), &owner)?;
        Ok(Some((number, note)))
    }

    /// Returns the snapshots that the copied databases refer to.
    fn copy_state(
        &self,
        target: &Target,
        scratch: &Path,
        summary: &mut Backup,
    ) -> anyhow::Result<Vec<Arc<SnapshotHandle>>> {
        let state = self.host.store.state();
        let copy_of = |path: &Path| scratch.join(files::name_of(path));
        let snapshots = self.snapshots.retaining_all(|| -> anyhow::Result<Vec<_>> {
            files::databases(state)
                .iter()
                .try_for_each(|path| copy_database(path, &copy_of(path)))?;
            let journal = SqliteJournal::read(&copy_of(&state.journal()))?;
            let mut ids: BTreeSet<SnapshotId> =
                VolumeStore::records_in(&copy_of(&state.volumes()))?
                    .iter()
                    .map(|it| it.snapshot)
                    .collect();
            (summary.volumes, summary.checkpoints) = (ids.len(), journal.checkpoints.len());
            for record in &journal.sandboxes {
                match record.status.state.state() {
                    State::Running | State::Paused => summary.running_sandboxes += 1,
                    _ => summary.sandboxes += record.snapshots().count(),
                }
            }
            ids.extend(journal.sandboxes.iter().flat_map(|it| it.snapshots()));
            ids.extend(journal.checkpoints.iter().map(|it| it.id));
            // One that has no handle was deleted, and only the record of that is lacking.
            Ok(ids.into_iter().filter_map(|id| self.snapshots.find(id)).collect())
        })?;
        let mut sources = Vec::new();
        let copies = files::databases(state).map(|path| copy_of(&path));
        for path in copies.iter().chain(&files::key_files(state)).filter(|path| path.exists()) {
            sources.push(Source::new(files::name_of(path), File::open(path)?));
        }
        let protection = Protection::Sealed(&target.key);
        Upload { name: STATE, protection, template: None, sources }.run(&target.repository)?;
        Ok(snapshots)
    }

    fn copy_snapshot(&self, to: &Repository, snapshot: &Arc<SnapshotHandle>) -> anyhow::Result<()> {
        let (held, name, owner) =
            (LocalFiles::hold(snapshot), snapshot.artifact(), &snapshot.owner);
        if snapshot.is_uploaded() {
            drop(held);
            self.copy_artifact(to, &name, owner)
        } else if to.is_sealed(&name) == Some(owner.has_own_key()) {
            Ok(())
        } else {
            snapshot::upload_to(to, &held)
        }
    }

    fn copy_artifact(&self, to: &Repository, name: &str, owner: &Caller) -> anyhow::Result<()> {
        let own = &self.snapshots.artifacts.repository;
        let is_being_sealed = owner.has_own_key() && own.is_sealed(name) == Some(false);
        ensure!(
            !is_being_sealed,
            Error::Busy(format!("the data of the tenant {} is still being sealed", owner.tenant()))
        );
        // A name stands for the same files for ever.
        if to.has(name) && to.is_sealed(name) == own.is_sealed(name) {
            return Ok(());
        }
        to.copy_from(own, name, owner.data_key().ok().flatten().as_deref())
    }

    fn copy_system(&self, to: &Repository, index: &mut Index) -> anyhow::Result<()> {
        let (store, root) = (&self.host.store, self.host.store.state().store());
        let (mut paths, mut sources) = (vec![store.kernel_dir(), store.vmm_dir()], Vec::new());
        while let Some(path) = paths.pop() {
            if path.is_symlink() {
                index.firecracker = Some(fs::read_link(&path)?);
            } else if path.is_dir() {
                paths.extend(entries(&path));
            } else {
                sources.push(Source::new(
                    path.strip_prefix(&root)?.to_string_lossy(),
                    File::open(&path)?,
                ));
            }
        }
        sources.sort_by(|one, other| one.name.cmp(&other.name));
        Upload { name: SYSTEM, protection: Protection::Shared, template: None, sources }.run(to)
    }
}

/// Reads from a bucket with this process's settings. This blocks.
pub fn check_bucket(url: &Location) -> anyhow::Result<()> {
    Bucket::open(url.clone(), &Bucket::own_variables())?.check()
}

/// This process's settings for reaching a bucket.
pub fn bucket_variables() -> kindling_artifacts::Variables {
    kindling_artifacts::Bucket::own_variables()
}

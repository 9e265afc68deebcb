//! Makes a snapshot an artifact, on top of the snapshots and the template that it derives from.

use std::sync::Arc;

use anyhow::{Context, Result};
use kindling_artifacts::{LocalCopy, Protection, Repository, Source, Upload};
use kindling_snapfs::pages::WorkingSet;
use kindling_snapfs::{TemplateFile, open_regular_file};
use kindling_vmm::RESCUED_MANIFEST;

use super::download::{Need, fetch};
use super::manifest::VmSpec;
use super::{Base, LocalFiles, SnapshotHandle};
use crate::error;
use crate::template::StoredTemplate;

/// Does nothing unless the snapshot [needs it](SnapshotHandle::needs_upload).
pub async fn upload(snapshot: &Arc<SnapshotHandle>) -> error::Result<()> {
    if !snapshot.needs_upload() {
        return Ok(());
    }
    if snapshot.partial().is_some() {
        // Sealing replaces the chunks that the download still needs.
        fetch(snapshot, Need::All).await?;
    }
    let (snapshots, this) = (&snapshot.snapshots, LocalFiles::hold(snapshot));
    let own_turn = snapshot.upload_turn.clone().lock_owned().await;
    let turns = (own_turn, snapshots.artifacts.uploads.clone().acquire_owned().await);
    let job = move || {
        let (_turns, repository) = (turns, &this.snapshots.artifacts.repository);
        // Its tenant may get a key during an upload.
        while this.needs_upload() {
            match this.owner.data_key()? {
                Some(key) if this.is_uploaded() => repository.seal(&this.artifact(), &key)?,
                _ => upload_to(repository, &this)?,
            }
        }
        this.bases.lock().clear();
        Ok(())
    };
    snapshots.workers.call(job).await
}

/// Uploads a snapshot from its directory, and its template first. This blocks.
pub fn upload_to(repository: &Repository, snapshot: &LocalFiles) -> Result<()> {
    let (directory, owner, files) = (snapshot.directory(), &snapshot.owner, &snapshot.files);
    let spec =
        VmSpec::read(&files.manifest).or_else(|_| VmSpec::read(&directory.join(RESCUED_MANIFEST)));
    let template_id = spec.ok().and_then(|spec| spec.template_id);
    let template =
        template_id.as_ref().and_then(|id| StoredTemplate::with_id(&snapshot.snapshots.store, id));
    // The admin can start a sandbox from a tenant's template, whose chunks are that tenant's alone.
    let template = template
        .filter(|it| it.name.template.tenant.as_ref().is_none_or(|its| its == owner.tenant()));
    if let Some(Err(error)) = template.as_ref().map(|it| it.upload(repository, owner))
        && error.is::<kindling_artifacts::Fault>()
    {
        return Err(error);
    }

    let (bases, mut sources) = (snapshot.bases.lock().clone(), Vec::new());
    for name in snapshot.file_names() {
        let is_usable = |it: &&Base| {
            it.from.owner.tenant() == owner.tenant() && repository.has(&it.from.artifact())
        };
        let base = bases.iter().filter(is_usable).find(|it| it.file == name).and_then(local_copy);
        let base = base.or_else(|| template.as_ref()?.local_copy(&name));
        let is_memory = name == TemplateFile::Memory.name();
        let urgent = is_memory
            .then(|| WorkingSet::of(files))
            .flatten()
            .map_or_else(Vec::new, WorkingSet::prefetched);
        sources.push(Source {
            file: open_regular_file(&directory.join(&name))?,
            name,
            base,
            urgent,
        });
    }
    files.disk.metadata().with_context(|| format!("the snapshot {} has no disk", snapshot.id))?;
    let key = owner.data_key()?;
    let protection = key.as_deref().map_or(Protection::Clear, Protection::Sealed);
    Upload { name: &snapshot.artifact(), protection, template: template_id, sources }
        .run(repository)
}

fn local_copy(Base { from, from_file, .. }: &Base) -> Option<LocalCopy> {
    let file = open_regular_file(&from.directory().join(from_file)).ok()?;
    Some(LocalCopy { artifact: from.artifact(), name: from_file.clone(), file })
}

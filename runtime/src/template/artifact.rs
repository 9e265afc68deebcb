//! A template's version as an artifact. Every call blocks.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result};
use kindling_artifacts::{Download, LocalCopy, Protection, Repository, Source, Upload};
use kindling_keys::DataKey;
use kindling_model::{PoolName, Size};
use kindling_snapfs::{Store, TemplateFile, TemplateVersion, entries};
use kindling_vmm::Shape;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::manifest::Manifest;
use crate::tenants::Caller;

const PREFIX: &str = "template-";

/// Many snapshots may need one template at once, and only the first should upload it.
static UPLOADS: Mutex<BTreeMap<String, Arc<Mutex<()>>>> = Mutex::new(BTreeMap::new());

pub fn template_artifact(template_id: &str) -> String {
    format!("{PREFIX}{template_id}")
}

/// The id and the name of the template, if the artifact is a template's.
pub fn template_id_of(artifact: &str) -> Option<(&str, PoolName)> {
    let id = artifact.strip_prefix(PREFIX)?;
    Some((id, id.split_once('=')?.0.parse().ok()?))
}

/// What the store keeps of a template that is only in its artifact.
#[derive(Clone, Serialize, Deserialize)]
pub struct ArchiveNote {
    format: u32,
    pub template_id: String,
    pub size: Size,
}

impl ArchiveNote {
    /// Also returns the version's number. `None` if the template is not archived.
    pub fn read(store: &Store, name: &str) -> Result<Option<(u64, Self)>> {
        let Some((number, text)) = store.archived_template(name) else { return Ok(None) };
        let note = serde_json::from_str(&text).ok().filter(|note: &Self| note.format == 1);
        Ok(Some((
            number,
            note.with_context(|| {
                format!("the note on {name} is damaged, or needs a newer kindling")
            })?,
        )))
    }

    pub fn write(&self, store: &Store, name: &str, number: u64) -> Result<()> {
        store.archive_template(name, number, &serde_json::to_string(self)?)
    }

    /// Puts the version back in the store.
    pub fn download(
        &self,
        store: &Store,
        repository: &Arc<Repository>,
        (name, number): (&str, u64),
        key: Option<Arc<DataKey>>,
    ) -> Result<TemplateVersion> {
        let (artifact, stage) =
            (template_artifact(&self.template_id), store.stage_version(name, number)?);
        let (mut manifest, draft) = (repository.load(&artifact)?, stage.draft());
        let fetch = |manifest: &_, base: &dyn Fn(&str) -> _| {
            Download::begin(repository.clone(), manifest, key.clone(), draft.folder(), base)?
                .fetch_all()
        };
        // The booted disk starts as a reflink of the root, as it did when it was built.
        let disk = manifest.split_off(TemplateFile::Disk.name());
        fetch(&manifest, &|_| None)?;
        fetch(&disk, &|_| {
            let (name, file) = (
                TemplateFile::Root.name().into(),
                File::open(draft.file(TemplateFile::Root)).ok()?,
            );
            Some(LocalCopy { artifact: artifact.clone(), name, file })
        })?;
        let version = stage.seal()?;
        store.unarchive_template(name, number).map(|()| version)
    }
}

/// The newest version of a template, or of one of its other sizes.
pub struct StoredTemplate {
    pub name: PoolName,
    pub version: TemplateVersion,
    pub note: ArchiveNote,
}

impl StoredTemplate {
    /// `None` if it is not in the store, or if its snapshot is yet to be rebuilt by this release.
    pub fn named(store: &Store, name: &str) -> Option<Self> {
        let version = store.template(name)?;
        let Manifest { template_id, recipe, .. } = Manifest::read(&version).ok()?;
        let (Shape { vcpus, memory_mib }, root) = (recipe.shape, version.file(TemplateFile::Root));
        let size = Size { vcpus, memory_mib, disk_mib: (root.metadata().ok()?.len() >> 20) as u32 };
        Some(Self {
            name: name.parse().ok()?,
            version,
            note: ArchiveNote { format: 1, template_id: template_id?, size },
        })
    }

    pub fn with_id(store: &Store, template_id: &str) -> Option<Self> {
        Self::named(store, template_id.split_once('=')?.0)
            .filter(|it| it.note.template_id == template_id)
    }

    pub fn artifact(&self) -> String {
        template_artifact(&self.note.template_id)
    }

    pub fn local_copy(&self, name: &str) -> Option<LocalCopy> {
        let file = File::open(self.version.folder().join(name)).ok()?;
        Some(LocalCopy { artifact: self.artifact(), name: name.into(), file })
    }

    /// Does nothing if the repository has it in the right form. `owner` is ignored for a shared
    /// template.
    pub fn upload(&self, repository: &Repository, owner: &Caller) -> Result<()> {
        let (name, is_shared) = (self.artifact(), self.name.template.tenant.is_none());
        let turn = {
            let mut all = UPLOADS.lock();
            all.retain(|_, turn| Arc::strong_count(turn) > 1);
            all.entry(format!("{} {name}", repository.bucket.location)).or_default().clone()
        };
        let (_turn, is_sealed) = (turn.lock(), repository.is_sealed(&name));
        let must_seal = !is_shared && owner.has_own_key();
        if is_sealed.is_some_and(|is_sealed| is_sealed || !must_seal) {
            return Ok(());
        }
        let key = if must_seal { owner.data_key()? } else { None };
        let protection = match &key {
            Some(key) if is_sealed.is_some() => return repository.seal(&name, key),
            Some(key) => Protection::Sealed(key),
            None if is_shared => Protection::Shared,
            None => Protection::Clear,
        };
        let mut sources = Vec::new();
        for path in entries(self.version.folder()) {
            sources.push(Source::new(
                path.file_name().unwrap_or_default().to_string_lossy(),
                File::open(&path)?,
            ));
        }
        // A version that is deleted meanwhile must not become an artifact that lacks files.
        anyhow::ensure!(
            self.version.file(TemplateFile::Manifest).exists(),
            "{} has been deleted",
            self.name
        );
        sources.sort_by(|one, other| one.name.cmp(&other.name));
        Upload { name: &name, protection, template: None, sources }.run(repository)
    }
}

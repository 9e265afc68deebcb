//! Templates in the store: `templates/NAME/N`, each a read-only subvolume.
//!
//! A version is written under a hidden name and renamed once it is complete and synced, so an
//! interrupted build leaves the previous version in place. An empty file as the newest version
//! marks the template as deleted, so no number is used twice. While the file `N.archived` exists,
//! the version is only in its artifact, and any directory `N` is incomplete.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use btrfsutil::subvolume::Subvolume;

use crate::files::{names_in, newest_version};
use crate::{Snapshot, Store, TemplateFile, clone_file, remove_tree, write_private};

/// A complete, read-only version of a template.
#[derive(Clone)]
pub struct TemplateVersion(PathBuf);

impl TemplateVersion {
    pub fn file(&self, file: TemplateFile) -> PathBuf {
        self.0.join(file.name())
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    pub fn number(&self) -> u64 {
        self.0.file_name().and_then(|name| name.to_str()?.parse().ok()).unwrap_or(0)
    }
}

/// A version that is being written. Dropping it removes it.
pub struct TemplateDraft {
    draft: TemplateVersion,
    sealed: PathBuf,
}

impl TemplateDraft {
    pub fn draft(&self) -> &TemplateVersion {
        &self.draft
    }

    pub fn seal(self) -> Result<TemplateVersion> {
        let draft = &self.draft.0;
        let seal = || -> Result<()> {
            rustix::fs::syncfs(File::open(draft)?)?;
            if is_subvolume(draft) {
                Subvolume::get(draft.as_path())?.set_ro(true)?;
            }
            fs::rename(draft, &self.sealed)?;
            Ok(File::open(self.sealed.join(".."))?.sync_all()?)
        };
        seal().context("cannot seal the template")?;
        Ok(TemplateVersion(self.sealed.clone()))
    }
}

impl Drop for TemplateDraft {
    fn drop(&mut self) {
        // If this fails, the next `collect` removes the draft.
        let _ = remove_version(&self.draft.0);
    }
}

impl Store {
    pub fn template_names(&self) -> Result<Vec<String>> {
        let mut names = names_in(&self.templates_dir())?;
        names
            .retain(|name| self.template(name).is_some() || self.archived_template(name).is_some());
        names.sort();
        Ok(names)
    }

    /// The newest version of a template.
    pub fn template(&self, name: &str) -> Option<TemplateVersion> {
        let number = self.newest(name)?;
        let path = self.templates_dir().join(name).join(number.to_string());
        (path.is_dir() && !self.archive_note(name, number).exists())
            .then_some(TemplateVersion(path))
    }

    /// The number of the newest version and what [`Self::archive_template`] was given, if that
    /// version is archived.
    pub fn archived_template(&self, name: &str) -> Option<(u64, String)> {
        let number = self.newest(name)?;
        Some((number, fs::read_to_string(self.archive_note(name, number)).ok()?))
    }

    /// Marks a version as archived. Its directory stays until `remove_version` or `collect`.
    pub fn archive_template(&self, name: &str, number: u64, note: &str) -> Result<()> {
        fs::create_dir_all(self.templates_dir().join(name))?;
        write_private(&self.archive_note(name, number), note)
    }

    /// Call it once the version's directory is complete again.
    pub fn unarchive_template(&self, name: &str, number: u64) -> Result<()> {
        fs::remove_file(self.archive_note(name, number))?;
        Ok(File::open(self.templates_dir().join(name))?.sync_all()?)
    }

    /// Whether this version has a directory, complete or not.
    pub fn has_version_folder(&self, name: &str, number: u64) -> bool {
        self.templates_dir().join(name).join(number.to_string()).exists()
    }

    fn archive_note(&self, name: &str, number: u64) -> PathBuf {
        self.templates_dir().join(name).join(format!("{number}.archived"))
    }

    /// Marks a template as deleted. Returns its last version, which stays on disk until
    /// `remove_version` or `collect`.
    pub fn delete_template(&self, name: &str) -> Result<Option<TemplateVersion>> {
        let (last, folder) = (self.template(name), self.templates_dir().join(name));
        let mark = folder.join(self.next_version(name).to_string());
        let delete = || File::create_new(mark).and_then(|_| File::open(folder)?.sync_all());
        delete().map(|()| last).context("cannot delete the template")
    }

    /// Removes the directory of a template that has no version left, so its numbering restarts.
    pub fn forget_template(&self, name: &str) {
        let _no_new_stage = self.template_folders.lock();
        if fs::remove_dir(self.templates_dir().join(name)).is_ok() {
            let _ = fs::remove_dir(self.shared_dir().join(name));
        }
    }

    pub fn remove_version(&self, version: &TemplateVersion) -> Result<()> {
        self.unshare(version).and_then(|()| remove_version(&version.0))
    }

    pub fn unshare(&self, version: &TemplateVersion) -> Result<()> {
        remove_tree(&self.shared_folder(version)?)
    }

    fn shared_folder(&self, version: &TemplateVersion) -> Result<PathBuf> {
        Ok(self.shared_dir().join(version.0.strip_prefix(self.templates_dir())?))
    }

    pub fn stage(&self, name: &str) -> Result<TemplateDraft> {
        self.stage_version(name, self.next_version(name))
    }

    pub fn next_version(&self, name: &str) -> u64 {
        self.newest(name).unwrap_or(0) + 1
    }

    pub fn stage_version(&self, name: &str, number: u64) -> Result<TemplateDraft> {
        let (folder, _kept) = (self.templates_dir().join(name), self.template_folders.lock());
        let draft = folder.join(format!(".{number}"));
        fs::create_dir_all(&folder)?;
        remove_version(&draft)?;
        if self.state().has_reflinks() {
            Subvolume::create(draft.as_path(), None).context("cannot make a subvolume")?;
        } else {
            fs::create_dir(&draft)?;
        }
        Ok(TemplateDraft { draft: TemplateVersion(draft), sealed: folder.join(number.to_string()) })
    }

    /// Makes a version's snapshot ready to be linked into jails.
    pub fn share(&self, version: &TemplateVersion) -> Result<Snapshot> {
        let folder = self.shared_folder(version)?;
        remove_tree(&folder)?;
        fs::create_dir_all(&folder)?;
        use TemplateFile::{Manifest, Memory, Modules, VmState, WorkingSet};
        let extras =
            [Manifest, Modules, WorkingSet].into_iter().filter(|it| version.file(*it).exists());
        for file in [Memory, VmState].into_iter().chain(extras) {
            clone_file(&version.file(file), &folder.join(file.name()))?
                .set_permissions(Permissions::from_mode(0o444))?;
        }
        Ok(Snapshot { disk: version.file(TemplateFile::Disk), ..Snapshot::in_folder(&folder) })
    }

    /// Undoes every [`Self::share`].
    pub fn clear_shared(&self) -> Result<()> {
        remove_tree(&self.shared_dir())
    }

    /// Removes all but the newest version of each template.
    pub fn remove_old_versions(&self) -> Result<()> {
        self.remove_versions(|name| self.newest(name))
    }

    pub fn remove_templates(&self) -> Result<()> {
        self.remove_versions(|_| None)
    }

    fn remove_versions(&self, kept: impl Fn(&str) -> Option<u64>) -> Result<()> {
        for name in names_in(&self.templates_dir())? {
            let suffix = if self.archived_template(&name).is_some() { ".archived" } else { "" };
            let kept = kept(&name).map(|number| format!("{number}{suffix}"));
            let folder = self.templates_dir().join(name);
            for version in names_in(&folder)? {
                if Some(&version) != kept.as_ref() {
                    remove_version(&folder.join(version))?;
                }
            }
        }
        Ok(())
    }

    fn newest(&self, name: &str) -> Option<u64> {
        newest_version(&self.templates_dir().join(name))
    }
}

fn is_subvolume(path: &Path) -> bool {
    Subvolume::is_subvolume(path).is_ok()
}

fn remove_version(path: &Path) -> Result<()> {
    if path.is_file() {
        return Ok(fs::remove_file(path)?);
    }
    if !is_subvolume(path) {
        return remove_tree(path);
    }
    Subvolume::get(path)
        .and_then(|subvolume| subvolume.delete(None))
        .with_context(|| format!("cannot remove {}", path.display()))
}

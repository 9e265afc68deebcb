//! The files that a Dockerfile's steps read from outside its stages: the context, and URLs.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context as _, Result};
use kindling_archive::CopySource;
use kindling_image::dockerfile::{Action, CopyFiles, MountKind, Plan, Source};
use kindling_image::{Blob, Context, Digest, Selection};
use url::Url;

use crate::context::BuildContext;
use crate::download::download;
use crate::progress::Progress;
use crate::request::{self, ContextSource};

pub struct Inputs {
    context: Context,
    downloads: HashMap<String, Blob>,
}

/// A base's `ONBUILD` step reads the context, which the client could not know to send.
#[derive(Debug, thiserror::Error)]
#[error("it reads the build's context, and none was sent; give --context")]
pub struct NoContext;

pub async fn gather(job: &BuildContext, plan: &Plan, scratch: &Path) -> Result<Inputs> {
    let (mut progress, ignored) =
        (Progress::new(job.build.clone()), &job.request.spec.dockerignore);
    let context = match &job.request.source {
        request::Source::Dockerfile(_, ContextSource::Archive(blob)) => {
            let text = job.request.spec.dockerfile.as_deref().unwrap_or_default();
            Context::read(&job.decompressed(blob, scratch)?, text, ignored.as_deref(), || {
                progress.add(0)
            })
            .context("the context")?
        }
        request::Source::Dockerfile(_, ContextSource::Parts(parts)) => {
            Context::from_archives(parts.iter().map(|part| job.decompressed(part, scratch)))
                .context("the files to copy")?
        }
        _ => match plan.steps().find(|step| step.is_onbuild && step.action.reads_context()) {
            Some(step) => return Err(NoContext).context(step.location.clone()),
            None => Context::default(),
        },
    };
    let mut downloads = HashMap::new();
    for (step, url, checksum) in request::urls(plan) {
        if !downloads.contains_key(url) || checksum.is_some() {
            let blob = download(job, url, checksum).await.context(step.location.clone())?;
            downloads.insert(url.clone(), blob);
        }
    }
    Ok(Inputs { context, downloads })
}

impl Inputs {
    /// The files that one source of a `COPY` or an `ADD` selects. Not for copies from a stage.
    pub fn select(&self, copy: &CopyFiles, source: &Source) -> Result<Vec<Selection>> {
        match source {
            Source::Path { path, .. } => {
                self.context.select(&CopySource::new(path, copy.keeps_parents, &copy.excludes)?)
            }
            Source::Text { name, text } => {
                Ok(vec![Selection::of_bytes(name, text.as_bytes(), 0o644)])
            }
            Source::Url { url, .. } => {
                Ok(vec![Selection::of_blob(&file_name(url)?, self.downloads[url].clone(), 0o600)])
            }
        }
    }

    /// The file or folder in the context that a bind mount names.
    pub fn bound(&self, path: &str) -> Result<Selection> {
        let found: [Selection; 1] = self
            .context
            .select(&CopySource::new(path, false, &[])?)?
            .try_into()
            .ok()
            .with_context(|| {
                format!("{path:?} is not one file or folder in the build's context")
            })?;
        let [selection] = found;
        Ok(selection)
    }

    /// Extends the cache key with each file that the step reads from these inputs.
    pub fn extend_key(
        &self,
        mut key: Digest,
        step: &Action,
        progress: &mut Progress,
    ) -> Result<Digest> {
        let mut add = |selection: Selection| -> Result<()> {
            key = Digest::of(format!("{key} {}", selection.digest(&mut *progress)?));
            Ok(())
        };
        match step {
            Action::Copy(copy) if copy.from.is_none() => {
                for source in &copy.sources {
                    self.select(copy, source)?.into_iter().try_for_each(&mut add)?;
                }
            }
            Action::Run(run) => {
                for mount in &run.mounts {
                    if let MountKind::Bind(None, path) = &mount.kind {
                        add(self.bound(path)?)?;
                    }
                }
            }
            _ => {}
        }
        Ok(key)
    }
}

/// The last segment of the URL's path, or Docker's default name if there is none.
fn file_name(url: &str) -> Result<String> {
    let url = Url::parse(url)?;
    let last = url.path().rsplit('/').find(|name| !name.is_empty()).unwrap_or_default();
    let name = percent_encoding::percent_decode_str(last).decode_utf8_lossy();
    let name = Path::new(&*name).file_name().map(|name| name.to_string_lossy().into());
    Ok(name.unwrap_or_else(|| "__unnamed__".into()))
}

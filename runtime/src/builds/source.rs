//! What a build begins with: an image in a registry or an archive, another template, or nothing.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kindling_client::model::DEFAULT_TEMPLATE;
use kindling_image::{
    Blob, Defaults, Digest, Guard, Image, Layer, Reference, Registry, decompress,
};

use super::Build;
use super::job::Job;
use crate::supply::Supply;
use crate::{Error, Workshop};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Base<'a> {
    /// Two bases with the same one have the same files.
    pub identity: String,
    pub defaults: Defaults,
    pub layers: Vec<Layer>,
    pub parent: Option<Arc<Supply>>,
    registry: Option<Registry<'a>>,
}

impl Base<'_> {
    /// A layer's digest is checked as it is unpacked, before anything is cached under it.
    fn of(Image { defaults, layers }: Image, otherwise: Option<&Digest>) -> Self {
        let digests =
            layers.iter().flat_map(|layer| [layer.digest.as_ref(), layer.plain_digest.as_ref()]);
        let identity = digests.chain([otherwise]).flatten().map(Digest::hex).collect();
        Self { identity, defaults, layers, ..Self::default() }
    }
}

impl Job {
    /// A template wins over an image of the same name, unless it is the one being built.
    pub(super) async fn find_base<'a>(
        &self,
        name: &str,
        guard: Option<Guard<'a>>,
    ) -> Result<Base<'a>> {
        let is_itself = crate::catalog::key_of(&self.caller, name) == self.order.key;
        // What a tenant's template hides is the shared one.
        let viewer = if is_itself { self.runtime.tenants.admin() } else { self.caller.clone() };
        match self.runtime.supply(&viewer, name) {
            _ if name == "scratch" => Ok(Base::default()),
            Ok(parent) if parent.name != self.order.key || name == DEFAULT_TEMPLATE => {
                self.build.say(format!("From the template {name}"));
                let identity = format!("{} {}", parent.name, parent.version.number());
                let defaults = parent.recipe.defaults.clone();
                Ok(Base { identity, defaults, parent: Some(parent), ..Base::default() })
            }
            Ok(_) | Err(Error::NotFound(_)) => self.pull(&name.parse()?, guard).await,
            Err(error) => Err(error.into()),
        }
    }

    /// Reads the manifest and the config, and no layer yet.
    pub(super) async fn pull<'a>(
        &self,
        reference: &Reference,
        guard: Option<Guard<'a>>,
    ) -> Result<Base<'a>> {
        self.build.say(format!("From the image {reference}"));
        let request = &self.order.request;
        let pull = async {
            let credentials = request.registry_auth.clone();
            let mut registry =
                Registry::connect(reference.clone(), credentials, request.plain_http, guard)
                    .await?;
            let base = Base::of(registry.image().await?, None);
            anyhow::Ok(Base { registry: Some(registry), ..base })
        };
        pull.await.with_context(|| format!("cannot pull {reference}"))
    }

    pub(super) async fn read_archive(
        &self,
        blob: &Blob,
        digest: &Digest,
        scratch: &Path,
    ) -> Result<Base<'static>> {
        let read = async { kindling_image::read_saved(self.plain(blob, scratch)?).await };
        Ok(Base::of(read.await.context("cannot use the archive")?, Some(digest)))
    }

    /// The blob, decompressed into `scratch` if need be.
    pub(super) fn plain(&self, blob: &Blob, scratch: &Path) -> Result<Blob> {
        if !blob.is_compressed() {
            return Ok(blob.clone());
        }
        self.build.say("Decompressing the upload");
        let path = scratch.join("plain");
        let file = new_file(&path)?;
        std::fs::remove_file(path)?;
        decompress(blob, &mut self.metered(&file))?;
        Ok(Blob::new(file)?)
    }

    pub(super) async fn fetch_layers(&self, base: &mut Base<'_>) -> Result<Vec<Blob>> {
        let (mut blobs, count) = (Vec::new(), base.layers.len());
        for (layer, number) in base.layers.iter().zip(1..) {
            let (Some(registry), Some(digest)) = (&mut base.registry, &layer.digest) else {
                blobs.extend(layer.blob.clone());
                continue;
            };
            if let Some(file) = self.cache().open(digest.hex()) {
                self.build.say(format!("Layer {number} of {count} is cached"));
                blobs.push(Blob::new(file)?);
                continue;
            }
            self.build.say(format!("Pulling layer {number} of {count}, {:.1} MiB", mib(layer.len)));
            let scratch = self.runtime.workshop.store.scratch("layer")?;
            let draft = scratch.path().join("layer");
            let file = new_file(&draft)?;
            let pulled = registry.download(digest, layer.len, self.metered(&file)).await;
            pulled.with_context(|| format!("cannot pull layer {number}"))?;
            blobs.push(Blob::new(file.try_clone()?)?);
            self.store(file, &draft, digest.hex(), 0)?;
        }
        Ok(blobs)
    }

    fn metered<'a>(&'a self, file: &'a File) -> Metered<'a> {
        let progress = Progress::new(self.build.clone());
        Metered { file, workshop: &self.runtime.workshop, progress }
    }
}

fn new_file(path: &Path) -> Result<File> {
    File::create_new(path).context("cannot write to the store")
}

fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

/// Tells the log now and then how far a long copy is, and ends one that is cancelled or late.
pub struct Progress {
    build: Arc<Build>,
    bytes: u64,
    told_at: Instant,
}

impl Progress {
    pub fn new(build: Arc<Build>) -> Self {
        Self { build, bytes: 0, told_at: Instant::now() }
    }

    pub fn add(&mut self, len: usize) -> io::Result<()> {
        self.bytes += len as u64;
        if self.told_at.elapsed() > PROGRESS_INTERVAL {
            self.told_at = Instant::now();
            self.build.say(format!("  {:.0} MiB so far", mib(self.bytes)));
        }
        match self.build.deadline.get() {
            _ if self.build.cancelled.is_cancelled() => Err(io::Error::other("it was cancelled")),
            Some(deadline) if *deadline < Instant::now() => {
                Err(io::Error::other("it is past timeout_s"))
            }
            _ => Ok(()),
        }
    }
}

impl Write for Progress {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.add(bytes.len()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A file in the store, whose length a stranger chooses.
struct Metered<'a> {
    file: &'a File,
    workshop: &'a Workshop,
    progress: Progress,
}

impl Write for Metered<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.progress.add(bytes.len())?;
        self.workshop.check_blob(self.progress.bytes).map_err(io::Error::other)?;
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

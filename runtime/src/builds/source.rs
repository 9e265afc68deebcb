//! What a build begins with: an image in a registry or an archive, another template, or nothing.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use kindling_image::dockerfile::{self, Dockerfile, Plan, SCRATCH, Stage};
use kindling_image::{
    Blob, Digest, Image, ImageConfig, Layer, PullOptions, Reference, Registry, decompress,
};
use kindling_model::DEFAULT_TEMPLATE;

use super::job::Job;
use super::order::{self, Source};
use super::progress::{Metered, Progress, mib};
use crate::Error;
use crate::supply::Supply;

/// By the name that the plan has for it.
pub type Bases<'a> = HashMap<String, Base<'a>>;

#[derive(Default)]
pub struct Base<'a> {
    /// Two bases with the same one have the same files.
    pub identity: String,
    pub config: ImageConfig,
    pub layers: Vec<Layer>,
    pub parent: Option<Arc<Supply>>,
    registry: Option<Registry<'a>>,
}

impl Base<'_> {
    /// A layer's digest is checked as it is unpacked, before anything is cached under it.
    fn of(Image { config, layers }: Image, otherwise: Option<&Digest>) -> Self {
        let digests =
            layers.iter().flat_map(|layer| [layer.digest.as_ref(), layer.plain_digest.as_ref()]);
        let identity = digests.chain([otherwise]).flatten().map(Digest::hex).collect();
        Self { identity, config, layers, ..Self::default() }
    }

    /// Its template's, or 4 GiB and room for its layers, which unpack to about three times their size.
    pub fn default_disk_mib(&self) -> u32 {
        let stored = self.layers.iter().fold(0u64, |sum, layer| sum.saturating_add(layer.len));
        let roomy = 4096 + (stored.min(1 << 40) * 3 / (1 << 30) * 1024) as u32;
        self.parent.as_ref().map_or(roomy, |parent| parent.size.disk_mib)
    }
}

impl Job {
    /// Reads the configuration of every base, and no layer yet. An image or an archive by itself is
    /// a plan of one stage with no steps.
    pub(super) async fn plan<'a>(
        &'a self,
        options: &PullOptions<'a>,
        scratch: &Path,
    ) -> Result<(Plan, Bases<'a>)> {
        let base = match &self.order.source {
            Source::Image(reference) => self.pull(reference, options, true).await?,
            Source::Tar(blob, digest) => self.read_archive(blob, digest, scratch).await?,
            Source::Dockerfile(dockerfile, _) => {
                return self.plan_stages(dockerfile, options).await;
            }
        };
        let (before, after) = (base.config.defaults.clone(), base.config.clone());
        let stage = Stage {
            base: dockerfile::Base::Named(String::new()),
            before,
            steps: Vec::new(),
            after,
        };
        let plan = Plan { stages: vec![stage], unknown: Vec::new(), reads_context: false };
        Ok((plan, [(String::new(), base)].into()))
    }

    async fn plan_stages<'a>(
        &'a self,
        dockerfile: &Dockerfile,
        options: &PullOptions<'a>,
    ) -> Result<(Plan, Bases<'a>)> {
        let mut bases = Bases::from([(SCRATCH.into(), Base::default())]);
        loop {
            let plan = dockerfile.plan(|name| Some(bases.get(name)?.config.clone()));
            let plan = plan.context("the Dockerfile")?;
            let Some(name) = plan.unknown.first() else {
                order::check_plan(&plan, &self.order.request).context("the Dockerfile")?;
                return Ok((plan, bases));
            };
            let is_targets = plan.root(plan.target()).0 == name;
            bases.insert(name.clone(), self.find_base(name, options, is_targets).await?);
        }
    }

    /// A template wins over an image of the same name, unless it is the one being built.
    async fn find_base<'a>(
        &'a self,
        name: &str,
        options: &PullOptions<'a>,
        is_targets: bool,
    ) -> Result<Base<'a>> {
        let is_itself = crate::catalog::key_of(&self.caller, name) == self.order.key;
        // What a tenant's template hides is the shared one.
        let viewer = if is_itself { self.runtime.tenants.admin() } else { self.caller.clone() };
        match self.runtime.supply(&viewer, name) {
            Ok(parent) if parent.name != self.order.key || name == DEFAULT_TEMPLATE => {
                self.build.say(format!("From the template {name}"));
                let identity = format!("{} {}", parent.name, parent.version.number());
                let (defaults, for_builds) =
                    (parent.recipe.defaults.clone(), parent.recipe.for_builds.clone());
                let config = ImageConfig { defaults, for_builds };
                Ok(Base { identity, config, parent: Some(parent), ..Base::default() })
            }
            Ok(_) | Err(Error::NotFound(_)) => self.pull(&name.parse()?, options, is_targets).await,
            Err(error) => Err(error.into()),
        }
    }

    /// `registry_auth` names no registry, so it goes only to that of the target's own base.
    async fn pull<'a>(
        &'a self,
        reference: &Reference,
        options: &PullOptions<'a>,
        is_targets: bool,
    ) -> Result<Base<'a>> {
        self.build.say(format!("From the image {reference}"));
        let request = &self.order.request;
        let named = request.registry_auths.as_ref().and_then(|all| all.get(&reference.registry));
        let options = PullOptions {
            credentials: named.or(request.registry_auth.as_ref().filter(|_| is_targets)).cloned(),
            mirrors: self
                .runtime
                .config()
                .mirrors
                .get(&reference.registry)
                .map_or(&[], Vec::as_slice),
            // Nor does `plain_http` name one. A registry with no port is likely a public one.
            allows_plain_http: request.plain_http
                && (is_targets || reference.registry.contains(':')),
            ..options.clone()
        };
        let pull = async {
            let mut registry = Registry::connect(reference.clone(), options).await?;
            let base = Base::of(registry.image().await?, None);
            anyhow::Ok(Base { registry: Some(registry), ..base })
        };
        pull.await.with_context(|| format!("cannot pull {reference}"))
    }

    async fn read_archive(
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
            let file = loop {
                let file = new_file(&draft)?;
                match registry.download(digest, layer.len, self.metered(&file)).await {
                    Ok(()) => break file,
                    Err(error) if registry.leave_mirror(&error) => std::fs::remove_file(&draft)?,
                    Err(error) => return Err(error.context(format!("cannot pull layer {number}"))),
                }
            };
            blobs.push(Blob::new(file.try_clone()?)?);
            self.store(file, &draft, digest.hex(), 0)?;
        }
        Ok(blobs)
    }

    pub(super) fn metered<'a>(&'a self, file: &'a File) -> Metered<'a> {
        let progress = Progress::new(self.build.clone());
        Metered { file, workshop: &self.runtime.workshop, progress }
    }
}

pub fn new_file(path: &Path) -> Result<File> {
    File::create_new(path).context("cannot write to the store")
}

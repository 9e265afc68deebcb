//! What a build begins with: an image in a registry or an archive, another template, or nothing.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use kindling_image::dockerfile::{self, Dockerfile, Plan, SCRATCH, Stage};
use kindling_image::{Blob, Digest, Image, ImageConfig, Layer, PullOptions, Reference, Registry};
use kindling_model::DEFAULT_TEMPLATE;

use crate::context::{BuildContext, new_file};
use crate::progress::mib;
use crate::request::{self, Source};
use kindling_runtime::Error;
use kindling_runtime::catalog::TemplatePool;
use kindling_runtime::catalog::archive;

/// The bases, by their names in the plan.
pub type Bases<'a> = HashMap<String, Base<'a>>;

#[derive(Default)]
pub struct Base<'a> {
    /// Two bases with the same identity have the same files.
    pub identity: String,
    pub config: ImageConfig,
    pub layers: Vec<Layer>,
    pub parent: Option<Arc<TemplatePool>>,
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

    /// The base template's disk size, or else 4 GiB plus room for the layers, which unpack to about
    /// three times their size.
    pub fn default_disk_mib(&self) -> u32 {
        let stored = self.layers.iter().fold(0u64, |sum, layer| sum.saturating_add(layer.len));
        let roomy = 4096 + (stored.min(1 << 40) * 3 / (1 << 30) * 1024) as u32;
        self.parent.as_ref().map_or(roomy, |parent| parent.size.disk_mib)
    }
}

/// Reads the configuration of every base, and no layer yet. An image or an archive by itself is
/// a plan of one stage with no steps.
pub async fn plan<'a>(
    job: &'a BuildContext,
    options: &PullOptions<'a>,
    scratch: &Path,
) -> Result<(Plan, Bases<'a>)> {
    let base = match &job.request.source {
        Source::Image(reference) => pull(job, reference, options, true).await?,
        Source::Tar(blob, digest) => read_archive(job, blob, digest, scratch).await?,
        Source::Dockerfile(dockerfile, _) => {
            return plan_stages(job, dockerfile, options).await;
        }
    };
    let (before, after) = (base.config.defaults.clone(), base.config.clone());
    let stage =
        Stage { base: dockerfile::Base::Named(String::new()), before, steps: Vec::new(), after };
    let plan = Plan { stages: vec![stage], unknown: Vec::new(), reads_context: false };
    Ok((plan, [(String::new(), base)].into()))
}

async fn plan_stages<'a>(
    job: &'a BuildContext,
    dockerfile: &Dockerfile,
    options: &PullOptions<'a>,
) -> Result<(Plan, Bases<'a>)> {
    let mut bases = Bases::from([(SCRATCH.into(), Base::default())]);
    loop {
        let plan = dockerfile.plan(|name| Some(bases.get(name)?.config.clone()));
        let plan = plan.context("the Dockerfile")?;
        let Some(name) = plan.unknown.first() else {
            request::check_plan(&plan, &job.request.spec).context("the Dockerfile")?;
            return Ok((plan, bases));
        };
        let is_targets = plan.root(plan.target()).0 == name;
        bases.insert(name.clone(), find_base(job, name, options, is_targets).await?);
    }
}

/// A template wins over an image of the same name, unless it is the one being built.
async fn find_base<'a>(
    job: &'a BuildContext,
    name: &str,
    options: &PullOptions<'a>,
    is_targets: bool,
) -> Result<Base<'a>> {
    let is_itself = name.parse().is_ok_and(|name| job.caller.template_key(name) == job.request.key);
    // A tenant's template can be built from the shared one that it hides.
    let viewer = if is_itself { job.admin.clone() } else { job.caller.clone() };
    match archive::open_pool(&job.catalog, &viewer, name).await {
        Ok(parent) if parent.name.template != job.request.key || name == DEFAULT_TEMPLATE => {
            job.build.log_line(format!("From the template {name}"));
            let identity = format!("{} {}", parent.name, parent.version.number());
            let (defaults, for_builds) =
                (parent.recipe.defaults.clone(), parent.recipe.for_builds.clone());
            let config = ImageConfig { defaults, for_builds };
            Ok(Base { identity, config, parent: Some(parent), ..Base::default() })
        }
        Ok(_) | Err(Error::NotFound(_)) => pull(job, &name.parse()?, options, is_targets).await,
        Err(error) => Err(error.into()),
    }
}

/// `registry_auth` names no registry, so it is sent only to the registry of the target stage's
/// base.
async fn pull<'a>(
    job: &'a BuildContext,
    reference: &Reference,
    options: &PullOptions<'a>,
    is_targets: bool,
) -> Result<Base<'a>> {
    job.build.log_line(format!("From the image {reference}"));
    let request = &job.request.spec;
    let named = request.registry_auths.as_ref().and_then(|all| all.get(&reference.registry));
    let options = PullOptions {
        credentials: named.or(request.registry_auth.as_ref().filter(|_| is_targets)).cloned(),
        mirrors: job.host.config.mirrors.get(&reference.registry).map_or(&[], Vec::as_slice),
        // `plain_http` names no registry either. A registry with no port is likely a public one.
        allows_plain_http: request.plain_http && (is_targets || reference.registry.contains(':')),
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
    job: &BuildContext,
    blob: &Blob,
    digest: &Digest,
    scratch: &Path,
) -> Result<Base<'static>> {
    let read = async { kindling_image::read_image_archive(job.decompressed(blob, scratch)?).await };
    Ok(Base::of(read.await.context("cannot use the archive")?, Some(digest)))
}

pub async fn fetch_layers(job: &BuildContext, base: &mut Base<'_>) -> Result<Vec<Blob>> {
    let (mut blobs, count) = (Vec::new(), base.layers.len());
    for (layer, number) in base.layers.iter().zip(1..) {
        let (Some(registry), Some(digest)) = (&mut base.registry, &layer.digest) else {
            blobs.extend(layer.blob.clone());
            continue;
        };
        if let Some(file) = job.cache().open(digest.hex()) {
            job.build.log_line(format!("Layer {number} of {count} is cached"));
            blobs.push(Blob::new(file)?);
            continue;
        }
        job.build.log_line(format!("Pulling layer {number} of {count}, {:.1} MiB", mib(layer.len)));
        let scratch = job.host.store.scratch("layer")?;
        let draft = scratch.path().join("layer");
        let file = loop {
            let file = new_file(&draft)?;
            match registry.download(digest, layer.len, job.metered(&file)).await {
                Ok(()) => break file,
                Err(error) if registry.fall_back(&error) => std::fs::remove_file(&draft)?,
                Err(error) => return Err(error.context(format!("cannot pull layer {number}"))),
            }
        };
        blobs.push(Blob::new(file.try_clone()?)?);
        job.add_to_cache(file, &draft, digest.hex(), 0)?;
    }
    Ok(blobs)
}

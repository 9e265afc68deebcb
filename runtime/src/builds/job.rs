//! One build, top to bottom. Until its last step, the old template stays as it is.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use kindling_image::{Context, Digest, Dockerfile};
use kindling_snapfs::{Cache, TemplateFile, clone_file, make_disk};
use kindling_vmm::Shape;

use super::Build;
use super::order::{self, Order, Source};
use super::source::{Base, Progress};
use super::steps::Planned;
use crate::template::{self, Booted, Recipe, Service};
use crate::{Caller, Runtime};

const DEFAULT_TIMEOUT_S: u32 = 3600;
const DEFAULT_READY_TIMEOUT_S: u32 = 120;
const DEFAULT_SHAPE: Shape = Shape { vcpus: 1, memory_mib: 512 };

pub struct Job {
    pub runtime: Arc<Runtime>,
    pub caller: Caller,
    pub build: Arc<Build>,
    pub order: Order,
}

impl Job {
    pub async fn run(self) -> Result<()> {
        let (began, seconds) =
            (Instant::now(), self.order.request.timeout_s.unwrap_or(DEFAULT_TIMEOUT_S));
        let deadline =
            self.build.deadline.get_or_init(|| began + Duration::from_secs(seconds.into()));
        let made = tokio::time::timeout_at((*deadline).into(), self.make()).await;
        made.with_context(|| format!("it took over {seconds} s, which is timeout_s"))??;
        let name = &self.order.request.name;
        self.build.say(format!("Built {name} in {:.1} s", began.elapsed().as_secs_f64()));
        Ok(())
    }

    async fn make(&self) -> Result<()> {
        let (runtime, Order { key, source, request }) = (&self.runtime, &self.order);
        order::check_count(runtime, &self.caller, &request.name)?;
        let scratch = runtime.workshop.store.scratch("build")?;
        let guard = |address| runtime.workshop.gateway.bars(address);
        let guard = self.caller.horizon().map(|_| &guard as _);
        let dockerfile = request
            .dockerfile
            .as_ref()
            .map(|text| Dockerfile::parse(text, &request.build_args))
            .transpose()?;
        let mut base = match (source, &dockerfile) {
            (Source::Image(reference), _) => self.pull(reference, guard).await?,
            (Source::Tar(blob, digest), _) => {
                self.read_archive(blob, digest, scratch.path()).await?
            }
            (_, dockerfile) => {
                self.find_base(&dockerfile.as_ref().context("no source")?.base, guard).await?
            }
        };
        let (mut recipe, disk_mib) = self.recipe(&base)?;
        let (base_defaults, mut steps) = (recipe.defaults.clone(), Vec::new());
        if let Some(dockerfile) = dockerfile {
            (steps, recipe.defaults) =
                dockerfile.plan(base_defaults.clone()).context("the Dockerfile")?;
        }
        let mut progress = Progress::new(self.build.clone());
        let context = match source {
            Source::Dockerfile(Some(blob)) => {
                Context::read(&self.plain(blob, scratch.path())?, || progress.add(0))
                    .context("the context")?
            }
            Source::DockerfileWithParts(parts) => {
                Context::gather(parts.iter().map(|part| self.plain(part, scratch.path())))
                    .context("the files to copy")?
            }
            _ => Context::default(),
        };
        let base_key = Digest::of(format!("{} {disk_mib}", base.identity));
        let steps = Planned::all(steps, &context, &base_key, &mut progress)?;

        // A build counts as a sandbox for as long as it runs.
        let memory_mib = recipe.shape.memory_mib;
        let _ticket =
            runtime.admission.admit(self.caller.admit(memory_mib, disk_mib)?, memory_mib)?;
        let _memory = runtime.memory(memory_mib).await;
        let disk = scratch.path().join("disk");
        let is_cached =
            |key: &Digest| !request.no_cache && self.cache().copy_out(&disk_name(key), &disk);
        let done = steps.iter().rposition(|step| is_cached(&step.key)).map_or(0, |at| at + 1);
        if done == 0 && !is_cached(&base_key) {
            self.lay_base(&mut base, recipe.shape, disk_mib, &base_key, &disk).await?;
        } else if !base.layers.is_empty() {
            self.build.say("Its layers are cached");
        }
        steps[..done].iter().for_each(|step| self.build.say(format!("Cached: {}", step.title())));
        if done < steps.len() {
            let guest =
                Booted::start(&runtime.workshop, recipe.shape, &disk, Some(&base_defaults)).await?;
            self.connect(&guest)?;
            for step in steps.into_iter().skip(done) {
                let key = step.key.clone();
                self.take_step(&guest, step).await?;
                self.keep(&guest, &key, &disk).await?;
            }
        }

        self.build.say("Booting it and taking its snapshot");
        let version = template::build(&runtime.workshop, key, &disk, recipe).await?;
        template::open(&runtime.workshop, version.clone())
            .and_then(|loaded| runtime.install(key, loaded))
            .inspect_err(|_| drop(runtime.workshop.store.remove_version(&version)))?;
        if let Some(size) = request.pool_size {
            // The build has taken effect, so a cancel must no longer end it.
            let _ = futures_util::FutureExt::now_or_never(runtime.resize_pool(key, size));
        }
        Ok(())
    }

    /// Also returns the size of the disk.
    fn recipe(&self, base: &Base) -> Result<(Recipe, u32)> {
        let (request, parent) = (&self.order.request, base.parent.as_deref());
        let old = parent.map_or(DEFAULT_SHAPE, |parent| parent.recipe.shape);
        // Layers unpack to about three times their size.
        let stored = base.layers.iter().fold(0u64, |sum, layer| sum.saturating_add(layer.len));
        let roomy = 4096 + (stored.min(1 << 40) * 3 / (1 << 30) * 1024) as u32;
        let disk_mib =
            request.disk_mib.unwrap_or(parent.map_or(roomy, |parent| parent.size.disk_mib));
        let least = parent.map_or(0, |parent| parent.size.disk_mib);
        ensure!(
            disk_mib >= least,
            "disk_mib is less than the {least} of the template that it is from"
        );
        let inherited = parent.filter(|_| request.warm_up.is_empty()).map(|it| &it.recipe.warm_up);
        let recipe = Recipe {
            shape: Shape {
                vcpus: request.vcpus.unwrap_or(old.vcpus),
                memory_mib: request.memory_mib.unwrap_or(old.memory_mib),
            },
            preload: parent.map(|parent| parent.recipe.preload.clone()).unwrap_or_default(),
            warm_up: inherited.unwrap_or(&request.warm_up).clone(),
            defaults: base.defaults.clone(),
            service: Service {
                start: request.start.clone(),
                ready: request.ready.clone(),
                ready_timeout_s: request.ready_timeout_s.unwrap_or(DEFAULT_READY_TIMEOUT_S),
            },
        };
        Ok((recipe, disk_mib))
    }

    /// Makes the disk as it is before the first step.
    async fn lay_base(
        &self,
        base: &mut Base<'_>,
        shape: Shape,
        disk_mib: u32,
        key: &Digest,
        disk: &Path,
    ) -> Result<()> {
        let len = u64::from(disk_mib) << 20;
        if let Some(parent) = &base.parent {
            return Ok(clone_file(&parent.version.file(TemplateFile::Root), disk)?.set_len(len)?);
        }
        make_disk(disk, len, None)?;
        if base.layers.is_empty() {
            return Ok(());
        }
        let blobs = self.fetch_layers(base).await?;
        let guest = Booted::start(&self.runtime.workshop, shape, disk, None).await?;
        let count = blobs.len();
        for ((layer, blob), number) in base.layers.iter().cloned().zip(blobs).zip(1..) {
            self.build.say(format!("Unpacking layer {number} of {count}"));
            self.unpack_layer(&guest, layer, blob)
                .await
                .with_context(|| format!("layer {number}"))?;
        }
        self.keep(&guest, key, disk).await
    }

    /// Copies the guest's disk to `disk`, and into the cache.
    async fn keep(&self, guest: &Booted, key: &Digest, disk: &Path) -> Result<()> {
        guest.sync().await?;
        let shared_bytes = disk.metadata()?.blocks() * 512;
        fs::remove_file(disk)?;
        guest.berth.vm.export_disk(disk)?;
        let draft = disk.with_extension("new");
        self.store(clone_file(disk, &draft)?, &draft, &disk_name(key), shared_bytes)?;
        Ok(self.runtime.workshop.check_store()?)
    }

    pub(super) fn store(
        &self,
        file: File,
        draft: &Path,
        name: &str,
        shared_bytes: u64,
    ) -> Result<()> {
        self.cache().keep(&file, draft, name, shared_bytes)?;
        self.runtime.workshop.trim_cache(self.caller.tenant())
    }

    pub(super) fn cache(&self) -> Cache {
        self.runtime.workshop.store.cache(self.caller.tenant())
    }
}

fn disk_name(key: &Digest) -> String {
    format!("{}.ext4", key.hex())
}

//! One build, top to bottom. Until its last step, the old template stays as it is.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use kindling_image::{ImageConfig, PullOptions};
use kindling_model::ResizePool;
use kindling_snapfs::Cache;
use kindling_vmm::Shape;

use super::Build;
use super::order::{self, Order};
use super::source::Base;
use super::stages::Stages;
use crate::template::{self, Recipe, Service};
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
        let (runtime, Order { key, request, .. }) = (&self.runtime, &self.order);
        order::check_count(runtime, &self.caller, &request.name)?;
        let (scratch, gateway) =
            (runtime.workshop.store.scratch("build")?, &runtime.workshop.gateway);
        let guard = |address| gateway.bars(address);
        let pull_options = PullOptions {
            credentials: None,
            allows_plain_http: false,
            mirrors: &[],
            guard: self.caller.horizon().map(|_| &guard as _),
            proxy: &|host, port, is_tenants| gateway.proxy_for(host, port, is_tenants),
            report: &|text| self.build.say(text),
        };
        let (plan, mut bases) = self.plan(&pull_options, scratch.path()).await?;
        let config = plan.stages[plan.target()].after.clone();
        let (recipe, disk_mib) = self.recipe(&bases[plan.root(plan.target()).0], config)?;
        let inputs = self.gather_inputs(&plan, scratch.path()).await?;
        let stages =
            Stages::new(self, &plan, &inputs, &bases, (recipe.shape, disk_mib), scratch.path())?;

        // A build counts as a sandbox for as long as it runs.
        let memory_mib = recipe.shape.memory_mib;
        let share = runtime.catalog.sizes.admit(&self.caller, memory_mib, disk_mib)?;
        let _ticket = runtime.admission.admit(share, memory_mib)?;
        let _memory = runtime.memory(memory_mib).await;
        let disk = stages.build(&mut bases).await?;

        self.build.say("Booting it and taking its snapshot");
        let version = template::build(&runtime.workshop, key, &disk, recipe).await?;
        template::open(&runtime.workshop, version.clone())
            .and_then(|loaded| runtime.install(key, loaded))
            .inspect_err(|_| drop(runtime.workshop.store.remove_version(&version)))?;
        if let Some(size) = request.pool_size {
            // The build has taken effect, so a cancel must no longer end it.
            let _ = futures_util::FutureExt::now_or_never(
                runtime.resize_pool(key, ResizePool { size }.into()),
            );
        }
        Ok(())
    }

    /// Also returns the size of the disk.
    fn recipe(&self, base: &Base, config: ImageConfig) -> Result<(Recipe, u32)> {
        let (request, parent) = (&self.order.request, base.parent.as_deref());
        let old = parent.map_or(DEFAULT_SHAPE, |parent| parent.recipe.shape);
        let disk_mib = request.disk_mib.unwrap_or(base.default_disk_mib());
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
            defaults: config.defaults,
            for_builds: config.for_builds,
            resized_from: None,
            service: Service {
                start: request.start.clone(),
                ready: request.ready.clone(),
                ready_timeout_s: request.ready_timeout_s.unwrap_or(DEFAULT_READY_TIMEOUT_S),
            },
        };
        Ok((recipe, disk_mib))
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

//! One build, top to bottom. The old template is not touched until the last step.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use kindling_image::{ImageConfig, PullOptions};
use kindling_model::{BUILD_NEEDS_CONTEXT, BuildSpec, Size};
use kindling_runtime::catalog::BuildNote;
use kindling_runtime::template::{self, Recipe, Service};
use kindling_vmm::Shape;

use crate::build::Outcome;
use crate::context::BuildContext;
use crate::inputs::{self, NoContext};
use crate::request::{self, BuildRequest};
use crate::source::{self, Base};
use crate::stages::Stages;

const DEFAULT_TIMEOUT_S: u32 = 3600;
const DEFAULT_READY_TIMEOUT_S: u32 = 120;
const DEFAULT_SHAPE: Shape = Shape { vcpus: 1, memory_mib: 512 };

pub async fn run(job: &BuildContext) -> Result<()> {
    let (began, seconds) =
        (Instant::now(), job.request.spec.timeout_s.unwrap_or(DEFAULT_TIMEOUT_S));
    let deadline = job.build.deadline.get_or_init(|| began + Duration::from_secs(seconds.into()));
    let built = tokio::time::timeout_at((*deadline).into(), run_steps(job)).await;
    built.with_context(|| format!("it took over {seconds} s, which is timeout_s"))??;
    let name = &job.request.key.name;
    job.build.log_line(format!("Built {name} in {:.1} s", began.elapsed().as_secs_f64()));
    Ok(())
}

pub fn describe_failure(error: &anyhow::Error) -> Outcome {
    let code = if error.is::<NoContext>() { BUILD_NEEDS_CONTEXT } else { 1 };
    Outcome::failure(&format!("{error:#}"), code)
}

async fn run_steps(job: &BuildContext) -> Result<()> {
    let BuildContext { host, catalog, caller, request: BuildRequest { key, spec, .. }, .. } = job;
    caller.check_key()?;
    request::check_count(host, catalog, caller, key)?;
    let (scratch, gateway) = (host.store.scratch("build")?, &host.gateway);
    let address_filter = |address| gateway.blocked_reason(address);
    let pull_options = PullOptions {
        credentials: None,
        allows_plain_http: false,
        mirrors: &[],
        address_filter: caller.visible_tenant().map(|_| &address_filter as _),
        proxy: &|host, port, is_tenants| gateway.proxy_for(host, port, is_tenants),
        report: &|text| job.build.log_line(text),
    };
    let (plan, mut bases) = source::plan(job, &pull_options, scratch.path()).await?;
    let config = plan.stages[plan.target()].after.clone();
    let (recipe, disk_mib) = recipe(spec, &bases[plan.root(plan.target()).0], config)?;
    let inputs = inputs::gather(job, &plan, scratch.path()).await?;
    let stages =
        Stages::new(job, &plan, &inputs, &bases, (recipe.shape, disk_mib), scratch.path())?;

    // A build counts as a sandbox for as long as it runs.
    let Shape { vcpus, memory_mib } = recipe.shape;
    let size = *job.size.get_or_init(|| Size { vcpus, memory_mib, disk_mib });
    let _reservation = caller.within_quota(|| catalog.sizes.reserve_vm(caller, size)).await?;
    let _memory = catalog.pools.free_memory(memory_mib).await;
    let disk = stages.build(&mut bases).await?;

    job.build.log_line("Booting it and taking its snapshot");
    let version = template::build(host, &key.clone().into(), &disk, recipe).await?;
    let note = |fingerprint| BuildNote {
        fingerprint,
        ids: Vec::from_iter(job.build.record.alias.clone()),
        built_at: kindling_runtime::now(),
    };
    catalog.install_built(key, version, spec.pool_size, job.fingerprint.clone().map(note))
}

/// Also returns the size of the disk.
fn recipe(spec: &BuildSpec, base: &Base, config: ImageConfig) -> Result<(Recipe, u32)> {
    let parent = base.parent.as_deref();
    let old = parent.map_or(DEFAULT_SHAPE, |parent| parent.recipe.shape);
    let disk_mib = spec.disk_mib.unwrap_or(base.default_disk_mib());
    let least = parent.map_or(0, |parent| parent.size.disk_mib);
    ensure!(disk_mib >= least, "disk_mib is less than the {least} of the template that it is from");
    let inherited = parent.filter(|_| spec.warm_up.is_empty()).map(|it| &it.recipe.warm_up);
    let recipe = Recipe {
        shape: Shape {
            vcpus: spec.vcpus.unwrap_or(old.vcpus),
            memory_mib: spec.memory_mib.unwrap_or(old.memory_mib),
        },
        preload: parent.map(|parent| parent.recipe.preload.clone()).unwrap_or_default(),
        warm_up: inherited.unwrap_or(&spec.warm_up).clone(),
        defaults: config.defaults,
        for_builds: config.for_builds,
        resized_from: None,
        service: Service {
            start: spec.start.clone(),
            ready: spec.ready.clone(),
            ready_timeout_s: spec.ready_timeout_s.unwrap_or(DEFAULT_READY_TIMEOUT_S),
        },
    };
    Ok((recipe, disk_mib))
}

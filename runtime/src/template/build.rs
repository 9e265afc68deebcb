//! Boots a root disk, takes its snapshot, and records what a restored guest touches first.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kindling_model::{PoolName, TemplateKey};
use kindling_pool::PromotionSignal;
use kindling_snapfs::pages::{Paging, WorkingSet};
use kindling_snapfs::{Snapshot, TemplateFile, TemplateVersion, clone_file};
use kindling_vmm::{Memory, Origin, Purpose};
use kindling_wire::tool::Tool;

use super::boot::{BOOT_TIMEOUT, BootSpec, Booted};
use super::manifest::{Manifest, Platform};
use super::warm_up::{run_command, run_scripts};
use super::{Recipe, start, warm_up};
use crate::host::Host;
use crate::vm::Instance;

/// How long a recorded guest idles, so that its working set has the pages of the kernel's timers.
const IDLE_TIME: Duration = Duration::from_secs(2);

/// A version that is ready for restores.
pub struct Loaded {
    pub recipe: Recipe,
    pub snapshot: Snapshot,
    pub version: TemplateVersion,
}

/// Makes a new version of a template from the ext4 image `root`.
pub async fn build(
    host: &Arc<Host>,
    name: &PoolName,
    root: &Path,
    recipe: Recipe,
) -> Result<TemplateVersion> {
    let stage = host.store.stage(&name.to_string())?;
    clone_file(root, &stage.draft().file(TemplateFile::Root))?;
    take_snapshot(host, &recipe, stage.draft()).await?;
    let recorded = record_working_set(host, &recipe, stage.draft()).await;
    recorded.and(host.store.unshare(stage.draft()))?;
    Manifest::new(name, recipe, Platform::of(host)?).write(stage.draft())?;
    stage.seal()
}

/// Makes a new version of a template that shares all blocks with `original`. This blocks.
pub fn copy(host: &Host, name: &PoolName, original: &TemplateVersion) -> Result<TemplateVersion> {
    use TemplateFile::{Disk, Memory, Modules, Root, VmState, WorkingSet};
    let (stage, Manifest { recipe, platform, .. }) =
        (host.store.stage(&name.to_string())?, Manifest::read(original)?);
    for file in [Root, Disk, Memory, Modules, VmState, WorkingSet]
        .into_iter()
        .filter(|it| original.file(*it).exists())
    {
        clone_file(&original.file(file), &stage.draft().file(file))?
            .set_permissions(original.file(file).metadata()?.permissions())?;
    }
    Manifest::new(name, recipe, platform).write(stage.draft())?;
    stage.seal()
}

/// Whether a template's snapshot can be restored on this host, with this VMM and agent.
pub fn is_current(host: &Host, version: &TemplateVersion) -> Result<bool> {
    Ok(Manifest::read(version)?.platform.suits(&Platform::of(host)?))
}

/// Prepares a template for restores, rebuilding its snapshot first if that is out of date.
pub async fn load(host: &Arc<Host>, key: &TemplateKey) -> Result<Loaded> {
    let old = host.store.template(&key.to_string()).context("it does not exist")?;
    if is_current(host, &old)? {
        return open(host, old);
    }
    host.space.check_room(0)?;
    tracing::info!("the snapshot of {key} is for another VMM, host, agent or CA; rebuilding it");
    let new =
        build(host, &key.clone().into(), &old.file(TemplateFile::Root), Recipe::of(&old)?).await?;
    host.store.remove_version(&old)?;
    open(host, new)
}

pub fn open(host: &Host, version: TemplateVersion) -> Result<Loaded> {
    Ok(Loaded { recipe: Recipe::of(&version)?, snapshot: host.store.share(&version)?, version })
}

/// Restores a VM as a create would, and runs a command in it.
pub async fn self_test(host: &Arc<Host>, key: &TemplateKey) -> Result<()> {
    let Loaded { recipe, snapshot, .. } = load(host, key).await?;
    let berth = host.berth(recipe.shape, &snapshot.into(), PromotionSignal::raised()).await?;
    let instance = Instance::start(host, berth.into(), host.agent_timeout()).await?;
    let (_, output) =
        run_command(&instance, recipe.spawn("uname -n"), &PromotionSignal::default()).await?;
    ensure!(output.trim() == instance.id.to_string(), "the guest gave {output:?} as its hostname");
    Ok(())
}

async fn take_snapshot(host: &Arc<Host>, recipe: &Recipe, draft: &TemplateVersion) -> Result<()> {
    let root = draft.file(TemplateFile::Root);
    let (purpose, defaults) = (Purpose::Template, Some(&recipe.defaults));
    let spec = BootSpec { disk: &root, purpose, defaults, extra_disks: Vec::new() };
    let guest = Booted::start(host, recipe.shape, spec).await?;
    // This proves that the template's user exists, and loads the tools' code into the page cache.
    let stat = Tool::Stat { path: "/".into(), follow: false };
    guest
        .instance
        .tool(&stat, recipe.defaults.user.clone())
        .await
        .context("its USER")?
        .entry()
        .await?;
    // Errors are ignored: preload commands only fill caches, and inherited ones may not work here.
    let _ =
        run_scripts(&guest.instance, recipe, &recipe.preload, &PromotionSignal::default()).await;
    start::run(&guest.instance, recipe).await?;
    warm_up(&guest.instance, recipe, &PromotionSignal::default()).await?;
    // Otherwise every clone would write the same dirty pages to its own disk.
    guest.sync().await?;
    // In a clone, the start command's processes must not run before the claim reseeds the kernel.
    if recipe.service.start.is_some() {
        guest.instance.freeze_processes().await;
    }
    guest.berth.vm.snapshot().await?;
    guest.berth.vm.export(draft)
}

async fn record_working_set(
    host: &Arc<Host>,
    recipe: &Recipe,
    draft: &TemplateVersion,
) -> Result<()> {
    let snapshot = Arc::new(host.store.share(draft)?);
    let restore_and_warm_up = async |memory| {
        let berth = host.prepare(recipe.shape, Origin::Restore(snapshot.clone(), memory)).await?;
        let instance = Instance::start(host, berth.into(), BOOT_TIMEOUT).await?;
        warm_up(&instance, recipe, &PromotionSignal::default()).await?;
        instance.keep_claim_current().await?;
        anyhow::Ok(instance)
    };
    let mapped = restore_and_warm_up(Memory::File).await?;
    let mut set = mapped.berth()?.vm.mapped_working_set()?;
    drop(mapped);
    // The kernel maps a file's pages in groups. The page server copies each, so it needs to know
    // exactly which are touched.
    if host.is_paged() {
        let scratch = host.store.scratch("faults")?;
        let log = scratch.path().join("faults");
        let _running =
            restore_and_warm_up(Memory::Userfaultfd(Paging::Record(log.clone()))).await?;
        tokio::time::sleep(IDLE_TIME).await;
        set.runs = WorkingSet::from_log(&fs::read(log)?).runs;
    }
    set.save(&draft.file(TemplateFile::WorkingSet))
}

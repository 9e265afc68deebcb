//! Boots a root disk, takes its snapshot, and records what a restored guest touches first.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kindling_pool::PromotionSignal;
use kindling_snapfs::pages::{Paging, WorkingSet};
use kindling_snapfs::{Snapshot, TemplateFile, TemplateVersion, clone_file};
use kindling_vmm::{Memory, Origin, Purpose};
use kindling_wire::tool::Tool;

use super::boot::{BOOT_TIMEOUT, BootSpec, Booted};
use super::manifest::{Manifest, Platform};
use super::rehearsal::{self, rehearse};
use super::{Recipe, start, warm_up};
use crate::Workshop;
use crate::vm::Instance;

/// A version that is ready for restores.
pub struct Loaded {
    pub recipe: Recipe,
    pub snapshot: Snapshot,
    pub version: TemplateVersion,
}

/// Makes a new version of a template from the ext4 image `root`.
pub async fn build(
    workshop: &Arc<Workshop>,
    name: &str,
    root: &Path,
    recipe: Recipe,
) -> Result<TemplateVersion> {
    let stage = workshop.store.stage(name)?;
    clone_file(root, &stage.draft().file(TemplateFile::Root))?;
    take_snapshot(workshop, &recipe, stage.draft()).await?;
    if workshop.is_paged() {
        let recorded = record_working_set(workshop, &recipe, stage.draft()).await;
        recorded.and(workshop.store.unshare(stage.draft()))?;
    }
    Manifest::new(recipe, Platform::of(workshop)?).write(stage.draft())?;
    stage.seal()
}

/// Whether a template's snapshot can be restored on this host, with this VMM and agent.
pub fn is_current(workshop: &Workshop, version: &TemplateVersion) -> Result<bool> {
    Ok(Manifest::read(version)?.platform.suits(&Platform::of(workshop)?))
}

/// Readies a template for restores, first making its snapshot again if that is out of date.
pub async fn load(workshop: &Arc<Workshop>, name: &str) -> Result<Loaded> {
    let old = workshop.store.template(name).context("it does not exist")?;
    if is_current(workshop, &old)? {
        return open(workshop, old);
    }
    tracing::info!("the snapshot of {name} is for another VMM, host, agent or CA; rebuilding it");
    let new = build(workshop, name, &old.file(TemplateFile::Root), Recipe::of(&old)?).await?;
    workshop.store.remove_version(&old)?;
    open(workshop, new)
}

pub fn open(workshop: &Workshop, version: TemplateVersion) -> Result<Loaded> {
    Ok(Loaded { recipe: Recipe::of(&version)?, snapshot: workshop.store.share(&version)?, version })
}

/// Restores a VM as a create would, and runs a command in it.
pub async fn self_test(workshop: &Arc<Workshop>, name: &str) -> Result<()> {
    let Loaded { recipe, snapshot, .. } = load(workshop, name).await?;
    let berth = workshop.berth(recipe.shape, &snapshot.into(), PromotionSignal::raised()).await?;
    let instance = Instance::start(workshop, berth.into(), workshop.agent_timeout()).await?;
    let (_, output) =
        rehearsal::run(&instance, recipe.spawn("uname -n"), &PromotionSignal::default()).await?;
    ensure!(output.trim() == instance.id, "the guest gave {output:?} as its hostname");
    Ok(())
}

async fn take_snapshot(
    workshop: &Arc<Workshop>,
    recipe: &Recipe,
    draft: &TemplateVersion,
) -> Result<()> {
    let root = draft.file(TemplateFile::Root);
    let (purpose, defaults) = (Purpose::Template, Some(&recipe.defaults));
    let spec = BootSpec { disk: &root, purpose, defaults, extra_disks: Vec::new() };
    let guest = Booted::start(workshop, recipe.shape, spec).await?;
    // This proves that its user exists, and leaves the tools' code cached.
    let stat = Tool::Stat { path: "/".into(), follow: false };
    guest
        .instance
        .tool(&stat, recipe.defaults.user.clone())
        .await
        .context("its USER")?
        .entry()
        .await?;
    // A parent's may not suit this template, and only fills caches.
    let _ = rehearse(&guest.instance, recipe, &recipe.preload, &PromotionSignal::default()).await;
    start::run(&guest.instance, recipe).await?;
    warm_up(&guest.instance, recipe, &PromotionSignal::default()).await?;
    // Otherwise every clone would write the same dirty pages to its own disk.
    guest.sync().await?;
    guest.berth.vm.snapshot().await?;
    guest.berth.vm.export(draft)
}

async fn record_working_set(
    workshop: &Arc<Workshop>,
    recipe: &Recipe,
    draft: &TemplateVersion,
) -> Result<()> {
    let scratch = workshop.store.scratch("faults")?;
    let log = scratch.path().join("faults");
    let memory = Memory::Userfaultfd(Paging::Record(log.clone()));
    let origin = Origin::Restore(workshop.store.share(draft)?.into(), memory);
    let berth = workshop.prepare(recipe.shape, origin, PromotionSignal::raised()).await?;
    let instance = Instance::start(workshop, berth.into(), BOOT_TIMEOUT).await?;
    warm_up(&instance, recipe, &PromotionSignal::default()).await?;
    WorkingSet::from_log(&fs::read(log)?).save(&draft.file(TemplateFile::WorkingSet))
}

//! Boots a root disk, takes its snapshot, and records what a restored guest touches first.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kindling_pool::Hurry;
use kindling_snapfs::pages::{Paging, WorkingSet};
use kindling_snapfs::{Snapshot, TemplateFile, TemplateVersion, clone_file};
use kindling_vmm::{BootFiles, Memory, Origin};
use kindling_wire::ToGuest;

use super::manifest::{Manifest, Platform};
use super::{Kernel, Recipe, initramfs, rehearsal, rehearse, trust};
use crate::Workshop;
use crate::vm::Instance;

const BOOT_TIMEOUT: Duration = Duration::from_secs(180);

/// Makes a new version of a template from the ext4 image `root`.
pub async fn build(
    workshop: &Arc<Workshop>,
    name: &str,
    root: &Path,
    recipe: Recipe,
) -> Result<()> {
    let stage = workshop.store.stage(name)?;
    let scratch = workshop.store.scratch("build")?;
    clone_file(root, &stage.draft().file(TemplateFile::Root))?;
    take_snapshot(workshop, &recipe, stage.draft(), scratch.path()).await?;
    if workshop.is_paged() {
        record_working_set(workshop, &recipe, stage.draft(), scratch.path()).await?;
    }
    Manifest::new(recipe, Platform::of(workshop)?).write(stage.draft())?;
    stage.seal()?;
    workshop.store.collect()
}

/// Whether a template's snapshot can be restored on this host, with this VMM and agent.
pub fn is_current(workshop: &Workshop, version: &TemplateVersion) -> Result<bool> {
    Ok(Manifest::read(version)?.platform.suits(&Platform::of(workshop)?))
}

/// Readies a template for restores, first making its snapshot again if that is out of date.
pub async fn load(workshop: &Arc<Workshop>, name: &str) -> Result<(Recipe, Snapshot)> {
    let newest = || workshop.store.template(name).context("it does not exist");
    let version = newest()?;
    let recipe = Recipe::of(&version)?;
    if !is_current(workshop, &version)? {
        tracing::info!(
            "the snapshot of {name} is for another VMM, host, agent or CA; rebuilding it"
        );
        build(workshop, name, &version.file(TemplateFile::Root), recipe.clone()).await?;
    }
    Ok((recipe, workshop.store.share(&newest()?)?))
}

/// Restores a VM as a create would, and runs a command in it.
pub async fn self_test(workshop: &Arc<Workshop>, name: &str) -> Result<()> {
    let (recipe, snapshot) = load(workshop, name).await?;
    let berth = workshop.berth(recipe.shape, &snapshot.into(), Hurry::now()).await?;
    let instance = Instance::start(workshop, berth.into(), workshop.agent_timeout()).await?;
    let (_, output) = rehearsal::run(&instance, "uname -n", &Hurry::default()).await?;
    ensure!(output.trim() == instance.id, "the guest gave {output:?} as its hostname");
    Ok(())
}

async fn take_snapshot(
    workshop: &Arc<Workshop>,
    recipe: &Recipe,
    draft: &TemplateVersion,
    scratch: &Path,
) -> Result<()> {
    let kernel = Kernel::of(&workshop.store);
    let files = BootFiles {
        kernel: kernel.image_for(workshop.choice.kind, scratch)?,
        initramfs: scratch.join("initramfs"),
        disk: draft.file(TemplateFile::Root),
    };
    let trusted = trust::write(scratch, workshop.gateway.certificate())?;
    initramfs::write(&files.initramfs, workshop.agent, &kernel.modules()?, &trusted)?;
    let berth = Arc::new(workshop.prepare(recipe.shape, Origin::Boot(files), Hurry::now()).await?);
    let instance = Instance::start(workshop, berth.clone(), BOOT_TIMEOUT).await?;
    rehearse(&instance, &recipe.preload, &Hurry::default()).await?;
    rehearse(&instance, &recipe.warm_up, &Hurry::default()).await?;
    // Otherwise every clone would write the same dirty pages to its own disk.
    instance.tell(ToGuest::Sync);
    instance.ping().await?;
    berth.vm.snapshot().await?;
    berth.vm.export(draft)
}

async fn record_working_set(
    workshop: &Arc<Workshop>,
    recipe: &Recipe,
    draft: &TemplateVersion,
    scratch: &Path,
) -> Result<()> {
    let log = scratch.join("faults");
    let memory = Memory::Userfaultfd(Paging::Record(log.clone()));
    let origin = Origin::Restore(workshop.store.share(draft)?.into(), memory);
    let berth = workshop.prepare(recipe.shape, origin, Hurry::now()).await?;
    let instance = Instance::start(workshop, berth.into(), BOOT_TIMEOUT).await?;
    rehearse(&instance, &recipe.warm_up, &Hurry::default()).await?;
    WorkingSet::from_log(&fs::read(log)?).save(&draft.file(TemplateFile::WorkingSet))
}

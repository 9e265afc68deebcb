//! Boots a guest from a root disk, as a template's build does.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kindling_image::Defaults;
use kindling_pool::Hurry;
use kindling_vmm::{BootFiles, Origin, Shape};
use kindling_wire::ToGuest;
use kindling_wire::tool::Tool;
use tempfile::TempDir;

use super::{Kernel, initramfs, trust};
use crate::Workshop;
use crate::vm::Instance;
use crate::workshop::Berth;

pub const BOOT_TIMEOUT: Duration = Duration::from_secs(180);

pub struct Booted {
    pub instance: Instance,
    pub berth: Arc<Berth>,
}

/// The files last as long as the folder. A guest that is given no trust stays in its initramfs.
pub fn boot_files(workshop: &Workshop, disk: &Path, trusts: bool) -> Result<(BootFiles, TempDir)> {
    let (kernel, scratch) = (Kernel::of(&workshop.store), workshop.store.scratch("boot")?);
    let files = BootFiles {
        kernel: kernel.image_for(workshop.choice.kind, scratch.path())?,
        initramfs: scratch.path().join("initramfs"),
        disk: disk.into(),
        manifest: None,
    };
    let trusted = trusts.then(|| trust::write(scratch.path(), workshop.gateway.certificate()));
    let trusted = trusted.transpose()?.unwrap_or_default();
    initramfs::write(&files.initramfs, workshop.agent, &kernel.modules()?, &trusted)?;
    Ok((files, scratch))
}

impl Booted {
    /// With no defaults the guest stays in its initramfs, to unpack an image onto the disk.
    pub async fn start(
        workshop: &Arc<Workshop>,
        shape: Shape,
        disk: &Path,
        defaults: Option<&Defaults>,
    ) -> Result<Self> {
        let (files, _scratch) = boot_files(workshop, disk, defaults.is_some())?;
        let berth = Arc::new(workshop.prepare(shape, Origin::Boot(files), Hurry::now()).await?);
        let instance = Instance::start(workshop, berth.clone(), BOOT_TIMEOUT).await?;
        // An image need not hold the folder that it names.
        if let Some(path) = defaults.and_then(|defaults| defaults.workdir.clone()) {
            let make = instance.tool(&Tool::MakeFolder { path, owner: None }, None).await?;
            make.entry().await.context("its WORKDIR")?;
        }
        Ok(Self { instance, berth })
    }

    /// Returns once the disk holds all that the guest has written.
    pub async fn sync(&self) -> Result<()> {
        self.instance.tell(ToGuest::Sync);
        Ok(self.instance.ping().await?)
    }
}

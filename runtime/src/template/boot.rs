//! Boots a guest from a root disk, as a template's build does.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kindling_image::Defaults;
use kindling_pool::PromotionSignal;
use kindling_vmm::{BootFiles, Origin, Purpose, Shape};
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

pub struct BootSpec<'a> {
    pub disk: &'a Path,
    pub purpose: Purpose,
    /// With none, the guest stays in its initramfs, and can only put files on its disk.
    pub defaults: Option<&'a Defaults>,
    pub extra_disks: Vec<PathBuf>,
}

/// The files last as long as the folder.
pub fn boot_files(workshop: &Workshop, spec: BootSpec) -> Result<(BootFiles, TempDir)> {
    let (kernel, scratch) = (Kernel::of(&workshop.store), workshop.store.scratch("boot")?);
    let files = BootFiles {
        kernel: kernel.image_for(workshop.choice.kind, scratch.path())?,
        initramfs: scratch.path().join("initramfs"),
        disk: spec.disk.into(),
        // Their mount point would become part of the image that is being built.
        modules: kernel.modules_disk().filter(|_| !matches!(spec.purpose, Purpose::Build)),
        extra_disks: spec.extra_disks,
        purpose: spec.purpose,
    };
    let certificate = spec.defaults.map(|_| workshop.gateway.certificate());
    let trusted = certificate.map(|pem| trust::write(scratch.path(), pem)).transpose()?;
    let (drivers, trusted) = (kernel.drivers()?, trusted.unwrap_or_default());
    initramfs::write(&files.initramfs, workshop.agent, &drivers, &trusted)?;
    Ok((files, scratch))
}

impl Booted {
    pub async fn start(workshop: &Arc<Workshop>, shape: Shape, spec: BootSpec<'_>) -> Result<Self> {
        let workdir = spec.defaults.and_then(|defaults| defaults.workdir.clone());
        let (files, _scratch) = boot_files(workshop, spec)?;
        let berth = Arc::new(
            workshop.prepare(shape, Origin::Boot(files), PromotionSignal::raised()).await?,
        );
        let instance = Instance::start(workshop, berth.clone(), BOOT_TIMEOUT).await?;
        // An image need not hold the folder that it names.
        if let Some(path) = workdir {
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

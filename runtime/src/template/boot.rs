//! Boots a guest from a root disk, as a template's build does.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kindling_image::Defaults;
use kindling_snapfs::Snapshot;
use kindling_vmm::{BootFiles, Origin, Purpose, Shape};
use kindling_wire::tool::Tool;
use kindling_wire::{REPAIR_FOLDER, ToGuest};
use tempfile::TempDir;

use super::{Kernel, initramfs, repair, trust};
use crate::host::Host;
use crate::machine::Berth;
use crate::vm::Instance;

pub const BOOT_TIMEOUT: Duration = Duration::from_secs(180);

pub struct Booted {
    pub instance: Instance,
    pub berth: Arc<Berth>,
}

pub struct BootSpec<'a> {
    /// The guest's volumes, if it has any, are beside it as in a snapshot.
    pub disk: &'a Path,
    pub purpose: Purpose,
    /// If `None`, the guest stays in its initramfs, and can only put files on its disk.
    pub defaults: Option<&'a Defaults>,
    pub extra_disks: Vec<PathBuf>,
}

/// The files exist until the returned folder is dropped.
pub fn boot_files(host: &Host, spec: BootSpec) -> Result<(BootFiles, TempDir)> {
    let (kernel, scratch) = (Kernel::of(&host.store), host.store.scratch("boot")?);
    let files = BootFiles {
        kernel: kernel.image_for(host.choice.kind, scratch.path())?,
        initramfs: scratch.path().join("initramfs"),
        disk: spec.disk.into(),
        // A build gets no modules, since their mount point would become part of the image.
        modules: kernel.modules_disk().filter(|_| !matches!(spec.purpose, Purpose::Build)),
        extra_disks: spec.extra_disks,
        volumes: match spec.purpose {
            Purpose::Build => Vec::new(),
            _ => Snapshot::in_folder(spec.disk.parent().unwrap_or(scratch.path())).volumes,
        },
        purpose: spec.purpose,
    };
    let certificate = spec.defaults.map(|_| host.gateway.certificate());
    let trusted = certificate.map(|pem| trust::write(scratch.path(), pem)).transpose()?;
    let (drivers, trusted) = (kernel.drivers()?, trusted.unwrap_or_default());
    // Only a sandbox's disk can have been damaged by its guest.
    let may_need_repair = matches!(files.purpose, Purpose::Sandbox(_));
    let repair_tools = if may_need_repair { repair::tools(scratch.path()) } else { Vec::new() };
    let folders = [("/modules", drivers), ("/trust", trusted), (REPAIR_FOLDER, repair_tools)];
    initramfs::write(&files.initramfs, host.agent, &folders)?;
    Ok((files, scratch))
}

impl Booted {
    pub async fn start(host: &Arc<Host>, shape: Shape, spec: BootSpec<'_>) -> Result<Self> {
        let workdir = spec.defaults.and_then(|defaults| defaults.workdir.clone());
        let (files, _scratch) = boot_files(host, spec)?;
        let berth = Arc::new(host.prepare(shape, Origin::Boot(files)).await?);
        let instance = Instance::start(host, berth.clone(), BOOT_TIMEOUT).await?;
        // An image may name a working directory that it does not contain.
        if let Some(path) = workdir {
            let make = instance.tool(&Tool::MakeFolder { path, owner: None }, None).await?;
            make.entry().await.context("its WORKDIR")?;
        }
        Ok(Self { instance, berth })
    }

    /// Returns once the disk holds all that the guest has written.
    pub async fn sync(&self) -> Result<()> {
        self.instance.send(ToGuest::Sync);
        Ok(self.instance.ping().await?)
    }
}

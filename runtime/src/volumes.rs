//! Volumes, as far as a caller may see them. Their files are reached through a short-lived VM,
//! since the host never mounts what a guest has written.

use std::sync::Arc;

use kindling_metastore::Kind;
use kindling_model::{self as model, CreateVolume, DEFAULT_TEMPLATE, UpdateVolume, VolumeId};
use kindling_snapfs::{TemplateFile, clone_file, make_volume_disk};
use kindling_wire::disks::Mount;
use tokio_util::sync::CancellationToken;

use crate::capacity::Capacity;
use crate::error::{Error, Result, require};
use crate::guest::Files;
use crate::host::Host;
use crate::lifecycle::{Vm, Vms, VolumeSaver};
use crate::microvms::{MicroVms, SandboxVm, to_mounts};
use crate::request::SizeRequest;
use crate::snapshot::{Need, fetch};
use crate::tenants::{Caller, disk_usage, vm_usage};
use crate::volume_claims::{Writer, WriterClaim};
use crate::volume_store::{Volume, VolumeCount, VolumeStore};

const MIN_SIZE_MIB: u32 = 16;
const MAX_NAME_BYTES: usize = 128;

/// Where a short-lived VM has the volume.
const MOUNT_POINT: &str = "/volume";

pub struct Volumes {
    pub(crate) store: Arc<VolumeStore>,
    pub(crate) vms: Arc<MicroVms>,
    pub(crate) saver: Arc<VolumeSaver<MicroVms>>,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) host: Arc<Host>,
    pub(crate) admin: Caller,
}

/// Changes to a volume's files. They take effect together, and only when they are saved.
pub struct PendingChanges {
    vms: Arc<MicroVms>,
    vm: Arc<SandboxVm>,
    volume: Arc<Volume>,
    _held: (WriterClaim, Arc<dyn Send + Sync>),
}

impl Volumes {
    pub async fn create(&self, caller: &Caller, request: CreateVolume) -> Result<model::Volume> {
        let (CreateVolume { name, size_mib, from }, most) =
            (request, self.host.config.limits.volumes);
        check_name(&name)?;
        caller.check_key()?;
        let count = VolumeCount { most, elsewhere: caller.count_elsewhere(Kind::Volume).await? };
        self.store.check_new(caller, &name, count)?;
        let original = from.map(|name| self.store.find_own(caller, &name)).transpose()?;
        let least = original.as_ref().map(|it| it.contents().size_mib);
        let size_mib =
            size_mib.or(least).ok_or_else(|| Error::Invalid("give size_mib, or from".into()))?;
        self.check_size(size_mib, least.unwrap_or(MIN_SIZE_MIB))?;
        let (quota, drives) = (
            caller.within_quota(|| caller.reserve(disk_usage(size_mib.into()))).await?,
            &self.vms.drives,
        );
        self.host.space.check()?;
        let snapshot = match original {
            None => {
                drives
                    .make_contents(caller, None, move |to| {
                        make_volume_disk(to, u64::from(size_mib) << 20)
                    })
                    .await?
            }
            Some(original) => {
                self.bring_up_to_date(&original).await?;
                // It may have grown meanwhile.
                let contents = original.contents();
                self.check_size(size_mib, contents.size_mib)?;
                let local = fetch(&contents.snapshot, Need::All).await?;
                let base = drives.base(&local, TemplateFile::Disk.name()).await;
                drives
                    .make_contents(caller, base, move |to| {
                        clone_file(&local.files.disk, to).map(drop)
                    })
                    .await?
            }
        };
        Ok(self.store.add(name, (snapshot, size_mib), quota, count).await?.describe(caller))
    }

    pub fn get(&self, caller: &Caller, name: &str) -> Result<model::Volume> {
        Ok(self.store.find(caller, name)?.describe(caller))
    }

    /// The volume's owner, and what that calls it. It checks no access.
    pub fn locate(&self, id: VolumeId) -> Result<(Caller, String)> {
        let volume = self.store.get(id).ok_or_else(|| id.unknown())?;
        Ok((volume.owner.clone(), volume.name.clone()))
    }

    pub async fn update(
        &self,
        caller: &Caller,
        name: &str,
        to: UpdateVolume,
    ) -> Result<model::Volume> {
        let volume = self.store.find(caller, name)?;
        if let Some(size_mib) = to.size_mib {
            self.check_size(size_mib, MIN_SIZE_MIB)?;
            self.store.grow(volume.clone(), size_mib).await?;
        }
        Ok(volume.describe(caller))
    }

    pub async fn delete(&self, caller: &Caller, name: &str) -> Result<()> {
        self.store.remove(self.store.find(caller, name)?).await
    }

    /// The volume's files as they are now, for reading.
    pub async fn files(&self, caller: &Caller, name: &str, user: Option<String>) -> Result<Files> {
        let volume = self.store.find(caller, name)?;
        volume.owner.check_key()?;
        self.bring_up_to_date(&volume).await?;
        self.mount(&volume, user, true).await
    }

    /// Fails if a sandbox writes to the volume. Other requests that change it wait.
    pub async fn files_to_change(
        &self,
        caller: &Caller,
        name: &str,
        user: Option<String>,
    ) -> Result<(Files, PendingChanges)> {
        let volume = self.store.find(caller, name)?;
        let claim = volume.claim(Writer::Brief).await?;
        volume.owner.check_key()?;
        let files = self.mount(&volume, user, false).await?;
        let (vms, vm, _held) = (self.vms.clone(), files.vm.clone(), (claim, files.held.clone()));
        Ok((files, PendingChanges { vms, vm, volume, _held }))
    }

    /// Saves what every writer has written so far.
    pub(crate) async fn bring_all_up_to_date(&self) -> Result<()> {
        for volume in self.store.all() {
            self.bring_up_to_date(&volume).await?;
        }
        Ok(())
    }

    async fn bring_up_to_date(&self, volume: &Volume) -> Result<()> {
        match volume.attached_to() {
            Some(writer) => self.saver.save_latest(writer).await,
            None => Ok(()),
        }
    }

    /// The VM is not a sandbox. It counts only with its memory, and ends with the last user of the
    /// files.
    async fn mount(
        &self,
        volume: &Volume,
        user: Option<String>,
        is_read_only: bool,
    ) -> Result<Files> {
        self.capacity.check_not_drained()?;
        self.host.space.check()?;
        let (pool, size) =
            self.vms.find_template(&self.admin, DEFAULT_TEMPLATE, SizeRequest::default()).await?;
        let owner = volume.owner.clone();
        let reserve = || self.capacity.reserve(owner.reserve(vm_usage(size))?, size.memory_mib);
        let reservation = owner.within_quota(reserve).await?;
        let vm = self.vms.start(&pool, &owner, Vec::new(), &mut Default::default()).await?.vm;
        let (released, own) = (CancellationToken::new(), vm.clone());
        let held = Arc::new(released.clone().drop_guard());
        tokio::spawn(async move {
            let ended = owner.unless_key_revoked(released.cancelled()).await;
            own.stop(
                ended.err().unwrap_or_else(|| Error::Interrupted("the request has ended".into())),
            );
            own.gone().await;
            drop(reservation);
        });
        let record = self.vms.drives.insert(&vm, 0, volume, (MOUNT_POINT, is_read_only)).await?;
        let mounts =
            to_mounts(0, &[record]).into_iter().map(|it| Mount { protects_root: true, ..it });
        vm.instance.mount(mounts.collect()).await?;
        Ok(Files { vm, held, root: Some(MOUNT_POINT), user, space: self.host.space.clone() })
    }

    fn check_size(&self, size_mib: u32, least: u32) -> Result<()> {
        let most = self.host.config.limits.volume_mib;
        require((least..=most).contains(&size_mib), || {
            format!(
                "size_mib is {size_mib}, and must be {least} to {most}, which is limits.volume_mib"
            )
        })
    }
}

impl PendingChanges {
    /// Returns once they would survive a crash of the host. It goes on if the future is dropped.
    pub async fn save(self) -> Result<()> {
        let save = async move {
            let this = self;
            if !this.vm.instance.sync_disk(this.vms.drives.sync_timeout).await? {
                return Err(Error::Busy(
                    "the change took too long to write, and is not saved".into(),
                ));
            }
            this.vms.drives.save_from_vm(&this.vm, vec![(0, this.volume.clone())], true).await
        };
        tokio::spawn(save).await?
    }
}

fn check_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let is_valid = (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(is_allowed)
        && !name.starts_with('.');
    require(is_valid, || {
        format!(
            r#"a volume's name is 1 to {MAX_NAME_BYTES} letters, digits, "-", "_" or ".", and does not begin with ".""#
        )
    })
}

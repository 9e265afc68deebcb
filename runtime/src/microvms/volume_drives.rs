//! Copies volumes onto a VM's drives, and saves the copies back.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use kindling_model::{SnapshotId, VolumeMount};
use kindling_snapfs::{TemplateFile, clone_file, volume_file};
use kindling_wire::disks::{Disk, Mount};

use super::sandbox_vm::SandboxVm;
use crate::error::{Error, Result, require};
use crate::journal::{MountAccess, MountRecord, SandboxRecord};
use crate::lifecycle::{Snapshot, Vm};
use crate::request::check_mount_count;
use crate::snapshot::{Base, Need, SnapshotHandle, SnapshotStore, fetch};
use crate::tenants::Caller;
use crate::volume_claims::{Writer, WriterClaim};
use crate::volume_store::{Contents, Volume, VolumeStore};

pub struct VolumeDrives {
    pub volumes: Arc<VolumeStore>,
    pub snapshots: Arc<SnapshotStore>,
    /// How long a guest gets to write out what it has cached.
    pub sync_timeout: Duration,
}

/// The volumes that a sandbox writes to, each with its drive.
pub type Written = Vec<(u8, Arc<Volume>)>;

/// What tells a guest to mount these, of which the first is on the drive `first`.
pub fn to_mounts(first: u8, records: &[MountRecord]) -> Vec<Mount> {
    let mount = |(drive, record): (u8, &MountRecord)| Mount {
        bytes: u64::from(record.size_mib) << 20,
        path: record.path.clone(),
        is_read_only: record.access == MountAccess::ReadOnly,
        protects_root: false,
        drive,
    };
    (first..).zip(records).map(mount).collect()
}

impl VolumeDrives {
    pub async fn attach(
        &self,
        vm: &SandboxVm,
        record: &mut SandboxRecord,
        wanted: &[VolumeMount],
    ) -> Result<Vec<WriterClaim>> {
        let (records, mut claims) = (&mut record.details.volumes, Vec::new());
        let first = records.len();
        check_mount_count(first + wanted.len())?;
        if !vm.spec.platform.has_volume_drives() {
            let remedy = "pass disk_only, or start from a template";
            return Err(Error::Conflict(format!(
                "this checkpoint's guest is too old for volumes; {remedy}"
            )));
        }
        for VolumeMount { name, path, read_only } in wanted {
            require(records.iter().all(|it| it.path != *path), || {
                format!("the checkpoint has a volume at {path:?}")
            })?;
            let volume = self.volumes.find_own(&vm.owner, name)?;
            match read_only {
                true => volume.await_brief_writer().await?,
                false => claims.push(volume.claim(Writer::Sandbox(record.id)).await?),
            }
            records.push(self.insert(vm, records.len() as u8, &volume, (path, *read_only)).await?);
        }
        vm.instance.mount(to_mounts(first as u8, &records[first..])).await.map(|()| claims)
    }

    /// Puts a copy of the volume on an empty drive. The guest has yet to mount it.
    pub async fn insert(
        &self,
        vm: &SandboxVm,
        drive: u8,
        volume: &Volume,
        (path, is_read_only): (&str, bool),
    ) -> Result<MountRecord> {
        let Contents { snapshot, size_mib, .. } = volume.contents();
        let (local, berth, bytes) =
            (fetch(&snapshot, Need::All).await?, vm.instance.berth()?, u64::from(size_mib) << 20);
        let insert = move || {
            berth.vm.insert_volume(drive, &local.files.disk, bytes).map(|()| (local, berth))
        };
        let (from, berth) = self.snapshots.workers.call(insert).await?;
        vm.instance.while_alive(berth.vm.announce_volume(drive, bytes)).await?;
        if self.snapshots.artifacts.takes_data_of(&vm.owner) {
            vm.bases.lock().push(Base {
                file: volume_file(drive),
                from,
                from_file: TemplateFile::Disk.name().into(),
            });
        }
        let access = if is_read_only { MountAccess::ReadOnly } else { MountAccess::Writer };
        Ok(MountRecord {
            volume: volume.id,
            name: volume.name.clone(),
            path: path.into(),
            size_mib,
            access,
        })
    }

    pub fn written_by(&self, record: &SandboxRecord) -> Written {
        let written =
            (0..).zip(&record.details.volumes).filter(|(_, it)| it.access == MountAccess::Writer);
        written.filter_map(|(drive, it)| Some((drive, self.volumes.get(it.volume)?))).collect()
    }

    /// See [`VolumeSource`](crate::lifecycle::VolumeSource). Even a paused guest runs, to write out
    /// its cache. If it does not answer, what it has synced is saved.
    pub async fn save_from_vm(
        &self,
        vm: &SandboxVm,
        written: Written,
        is_ending: bool,
    ) -> Result<()> {
        vm.check_room()?;
        let (instance, was_paused) = (&vm.instance, vm.instance.is_paused());
        instance.set_paused(false).await?;
        let is_synced = instance.sync_disk(self.sync_timeout).await?;
        if !is_synced {
            tracing::warn!(
                "the guest in {} did not sync in time, so its volumes are saved as after a crash",
                vm.jail_id()
            );
        }
        if is_synced && is_ending {
            for (drive, _) in &written {
                // A volume that is not trimmed is only larger.
                let _ = instance.trim(Disk::Volume(*drive)).await;
            }
            instance.freeze_processes().await;
        }
        instance.set_paused(was_paused || is_ending).await?;
        for (drive, volume) in written {
            let (berth, last) = (instance.berth()?, volume.contents().snapshot);
            let base = self.base(&last, TemplateFile::Disk.name()).await;
            self.save(volume, base, None, move |to| berth.vm.export_disk(Disk::Volume(drive), to))
                .await?;
        }
        Ok(())
    }

    pub async fn save_from_snapshot(
        &self,
        snapshot: &Arc<SnapshotHandle>,
        written: Written,
    ) -> Result<()> {
        for (drive, volume) in written {
            if volume.contents().saved_from != Some(snapshot.id()) {
                let local = fetch(snapshot, Need::AllButMemory).await?;
                let base = self.base(snapshot, &volume_file(drive)).await;
                let copy = move |to: &Path| {
                    clone_file(&local.files.volumes[usize::from(drive)], to).map(drop)
                };
                self.save(volume, base, Some(snapshot.id()), copy).await?;
            }
        }
        Ok(())
    }

    /// A synced snapshot for a volume, whose disk `write` makes.
    pub async fn make_contents(
        &self,
        owner: &Caller,
        base: Option<Base>,
        write: impl FnOnce(&Path) -> anyhow::Result<()> + Send + 'static,
    ) -> Result<Arc<SnapshotHandle>> {
        let snapshot = self.snapshots.draft(owner);
        snapshot.bases.lock().extend(base);
        let make = move || {
            snapshot.make_directory()?;
            write(&snapshot.files.disk)?;
            snapshot.sync_files().map(|()| snapshot)
        };
        let snapshot = self.snapshots.workers.call(make).await?;
        // In a fleet, a volume must outlive its node.
        if self.snapshots.artifacts.fleet.is_some() {
            crate::snapshot::upload(&snapshot).await?;
        }
        Ok(snapshot)
    }

    /// The base of a volume's disk that derives from this file, if that saves an upload.
    pub async fn base(&self, snapshot: &Arc<SnapshotHandle>, file: &str) -> Option<Base> {
        if !snapshot.is_local() || !self.snapshots.artifacts.takes_data_of(&snapshot.owner) {
            return None;
        }
        let from = fetch(snapshot, Need::AllButMemory).await.ok()?;
        Base { file: TemplateFile::Disk.name().into(), from, from_file: file.into() }.resolve()
    }

    async fn save(
        &self,
        volume: Arc<Volume>,
        base: Option<Base>,
        saved_from: Option<SnapshotId>,
        write: impl FnOnce(&Path) -> anyhow::Result<()> + Send + 'static,
    ) -> Result<()> {
        let snapshot = self.make_contents(&volume.owner, base, write).await?;
        self.volumes.replace_contents(volume, snapshot, saved_from).await
    }
}

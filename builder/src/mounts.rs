//! A `RUN` step's mounts. A tool in the guest holds them for as long as the step runs.

use anyhow::Result;
use kindling_image::Selection;
use kindling_image::dockerfile::{self, MountKind, Permissions, StageRef};
use kindling_wire::build::{BuildTool, Mount, MountSource};

use crate::guest::{BuildGuest, ExtraDisk, explain};
use crate::inputs::Inputs;
use kindling_runtime::vm::ToolRun;

/// The name, within its archive, of a file that is mounted by itself.
const FILE_NAME: &str = "file";

pub struct Mounted {
    /// `None` if the step has no mounts.
    tool: Option<ToolRun>,
    caches: Vec<ExtraDisk>,
}

pub async fn mount(
    guest: &BuildGuest<'_>,
    wanted: &[dockerfile::Mount],
    inputs: &Inputs,
) -> Result<Mounted> {
    let (mut mounts, mut archives, mut caches) = (Vec::new(), Vec::new(), Vec::new());
    let mut send = |mut files: Selection, is_in_memory| {
        let file = files.is_file.then(|| FILE_NAME.to_owned());
        file.iter().for_each(|name| files.rename(name));
        archives.push(files);
        MountSource::Archive { file, is_in_memory }
    };
    let in_stage = |stage: StageRef, path: &String| {
        guest.drive(&ExtraDisk::Stage(stage)).map(|drive| (drive, path.clone()))
    };
    for dockerfile::Mount { target, is_read_only, kind } in wanted {
        let source = match kind {
            MountKind::Bind(None, path) => send(inputs.bound(path)?, false),
            MountKind::Bind(Some(stage), path) => {
                in_stage(*stage, path).map(|(drive, path)| MountSource::Stage(drive, path))?
            }
            MountKind::Cache { id, seed, permissions } => {
                let (disk, Permissions { uid, gid, mode }) =
                    (ExtraDisk::of_cache(id, *permissions), *permissions);
                let seed = seed.as_ref().map(|(stage, path)| in_stage(*stage, path)).transpose()?;
                let drive = guest.drive(&disk)?;
                caches.push(disk);
                MountSource::Cache { drive, seed, uid, gid, mode }
            }
            MountKind::Script(text) => {
                send(Selection::of_bytes(FILE_NAME, text.as_bytes(), 0o755), true)
            }
            MountKind::Secret(secret, Permissions { uid, gid, mode }) => {
                let Some(value) = guest.secret(secret) else { continue };
                let mut file = Selection::of_bytes(FILE_NAME, value.as_bytes(), *mode);
                file.owner = (*uid, *gid);
                send(file, true)
            }
            MountKind::Tmpfs { max_bytes } => MountSource::Tmpfs { max_bytes: *max_bytes },
        };
        mounts.push(Mount { target: target.clone(), is_read_only: *is_read_only, source });
    }
    if mounts.is_empty() {
        return Ok(Mounted { tool: None, caches });
    }
    let scratch = guest.drive(&ExtraDisk::Scratch).ok();
    let mut tool = guest.start_tool(BuildTool::Mount { mounts, scratch }).await?;
    let pieces = guest.pieces(move |out| archives.iter().try_for_each(|it| it.write(None, out)));
    explain(tool.send(pieces).await)?;
    explain(tool.ready().await)?;
    Ok(Mounted { tool: Some(tool), caches })
}

/// Also saves each cache mount's disk for later builds. Of two builds at once, the last wins.
pub async fn unmount(guest: &BuildGuest<'_>, Mounted { tool, caches }: Mounted) -> Result<()> {
    let Some(tool) = tool else { return Ok(()) };
    tool.close_input().await;
    explain(tool.finish().await)?;
    for disk in &caches {
        if let ExtraDisk::Cache(name) = disk {
            let scratch = guest.job.host.store.scratch("cache")?;
            let draft = scratch.path().join(name);
            let file =
                guest.booted.berth.vm.export_extra_disk(guest.drive(disk)?.into(), &draft)?;
            guest.job.add_to_cache(file, &draft, name, 0)?;
        }
    }
    Ok(())
}

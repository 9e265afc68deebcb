//! A build's guest: its disks, its network egress, and the archives that are sent into it.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures_util::Stream;
use kindling_image::dockerfile::{Action, MountKind, Permissions, Secret, StageRef};
use kindling_image::{Blob, Digest, Layer};
use kindling_wire::build::{BuildTool, Drive};
use kindling_wire::tool::{Tool, Unpacking};
use kindling_wire::{DISK_FOLDER, MAX_CHUNK_BYTES};
use tokio::sync::mpsc;

use crate::context::BuildContext;
use crate::progress::Progress;
use kindling_runtime::Error;
use kindling_runtime::QuotaReservation;
use kindling_runtime::template::Booted;
use kindling_runtime::vm::ToolRun;

pub struct BuildGuest<'a> {
    pub job: &'a BuildContext,
    pub booted: Booted,
    /// In the order in which they are attached.
    pub extra_disks: Vec<ExtraDisk>,
    /// The tenant's quota that the writable extra disks use.
    pub _quota: QuotaReservation,
}

#[derive(PartialEq)]
pub enum ExtraDisk {
    Stage(StageRef),
    /// A cache mount's disk, by its name in the tenant's cache.
    Cache(String),
    /// Temporary space for a step's mounts.
    Scratch,
}

impl ExtraDisk {
    /// As in Docker, a cache with another owner or mode is another cache.
    pub fn of_cache(id: &str, Permissions { uid, gid, mode }: Permissions) -> Self {
        Self::Cache(format!("mount-{}.ext4", Digest::of(format!("{uid} {gid} {mode} {id}")).hex()))
    }

    pub fn needed_by(action: &Action) -> Vec<Self> {
        let mounts = if let Action::Run(run) = action { &run.mounts[..] } else { &[] };
        let for_mounts = mounts.iter().filter_map(|mount| match &mount.kind {
            MountKind::Cache { id, permissions, .. } => Some(Self::of_cache(id, *permissions)),
            MountKind::Bind(stage, _) if stage.is_none() || !mount.is_read_only => {
                Some(Self::Scratch)
            }
            _ => None,
        });
        let mut needed = Vec::new();
        for disk in action.stages().into_iter().map(Self::Stage).chain(for_mounts) {
            if !needed.contains(&disk) {
                needed.push(disk);
            }
        }
        needed
    }
}

impl BuildGuest<'_> {
    pub fn drive(&self, disk: &ExtraDisk) -> Result<Drive> {
        let position = self.extra_disks.iter().position(|attached| attached == disk);
        Ok(position.context("a disk is not attached")?.try_into()?)
    }

    pub fn secret(&self, secret: &Secret) -> Option<&str> {
        Some(&self.job.request.spec.build_secrets.as_ref()?.get(&secret.id)?.0)
    }

    pub async fn start_tool(&self, tool: BuildTool) -> Result<ToolRun> {
        Ok(self.booted.instance.tool(&Tool::Build(tool), None).await?)
    }

    /// Runs a tool that has no input or output.
    pub async fn run_tool(&self, tool: BuildTool) -> Result<()> {
        explain(self.start_tool(tool).await?.finish().await)
    }

    pub async fn unpack_layer(&self, layer: Layer, blob: Blob) -> Result<()> {
        let tool = Tool::Unpack { path: DISK_FOLDER.into(), how: Unpacking::Layer };
        self.unpack(tool, move |out| layer.write(&blob, out)).await
    }

    /// Has `tool` unpack the archive that `write` makes.
    pub async fn unpack(
        &self,
        tool: Tool,
        write: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let mut tool = self.booted.instance.tool(&tool, None).await?;
        explain(tool.feed(self.pieces(write)).await)?;
        explain(tool.finish().await)
    }

    /// Runs `write` on another thread, and streams its output.
    pub fn pieces(
        &self,
        write: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
    ) -> impl Stream<Item = kindling_runtime::Result<Bytes>> {
        let ((sender, mut pieces), progress) =
            (mpsc::channel(4), Progress::new(self.job.build.clone()));
        tokio::task::spawn_blocking(move || {
            let mut out = BufWriter::with_capacity(MAX_CHUNK_BYTES, Pipe(sender.clone(), progress));
            if let Err(error) = write(&mut out).and_then(|()| Ok(out.flush()?)) {
                let _ = sender.blocking_send(Err(Error::Invalid(format!("{error:#}"))));
            }
        });
        futures_util::stream::poll_fn(move |cx| pieces.poll_recv(cx))
    }
}

pub fn explain<T>(result: kindling_runtime::Result<T>) -> Result<T> {
    match result {
        Err(Error::DiskFull(message)) => Err(anyhow!("{message}; give the template more disk_mib")),
        result => Ok(result?),
    }
}

struct Pipe(mpsc::Sender<kindling_runtime::Result<Bytes>>, Progress);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min(MAX_CHUNK_BYTES);
        self.1.add(len)?;
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(&bytes[..len])));
        sent.map(|()| len).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

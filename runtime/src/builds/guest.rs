//! A build's guest: its way out to the network, and the archives that are sent into it.

use std::io::{self, BufWriter, Write};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use kindling_gateway::Owner;
use kindling_image::{Blob, Layer};
use kindling_wire::tool::{Tool, Unpacking};
use kindling_wire::{DISK_FOLDER, MAX_CHUNK_BYTES};
use tokio::sync::mpsc;

use super::job::Job;
use super::source::Progress;
use crate::template::Booted;
use crate::{Error, request};

impl Job {
    /// To the gateway and its audit log, the build is a sandbox with the build's id.
    pub(super) fn connect(&self, guest: &Booted) -> Result<()> {
        let request = &self.order.request;
        let policy = request::policy(&request.network, &self.runtime.config().limits)?;
        let (tenant, sandbox) = (self.build.tenant.clone(), self.build.id.clone());
        if let Some(egress) = &guest.instance.egress {
            egress.claim(Owner { tenant, sandbox, secrets: request.secrets.clone() }, policy);
        }
        Ok(())
    }

    pub(super) async fn unpack_layer(
        &self,
        guest: &Booted,
        layer: Layer,
        blob: Blob,
    ) -> Result<()> {
        self.unpack(guest, DISK_FOLDER, Unpacking::Layer, move |out| layer.write(&blob, out)).await
    }

    /// Has the guest unpack the archive that `write` makes, on another thread.
    pub(super) async fn unpack(
        &self,
        guest: &Booted,
        path: &str,
        how: Unpacking,
        write: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let ((sender, mut pieces), progress) =
            (mpsc::channel(4), Progress::new(self.build.clone()));
        tokio::task::spawn_blocking(move || {
            let mut out = BufWriter::with_capacity(MAX_CHUNK_BYTES, Pipe(sender.clone(), progress));
            if let Err(error) = write(&mut out).and_then(|()| Ok(out.flush()?)) {
                let _ = sender.blocking_send(Err(Error::Invalid(format!("{error:#}"))));
            }
        });
        let mut tool = guest.instance.tool(&Tool::Unpack { path: path.into(), how }, None).await?;
        let fed = tool.feed(futures_util::stream::poll_fn(|cx| pieces.poll_recv(cx))).await;
        match async {
            fed?;
            tool.finish().await
        }
        .await
        {
            Err(Error::DiskFull(words)) => Err(anyhow!("{words}; give the template more disk_mib")),
            result => Ok(result?),
        }
    }
}

struct Pipe(mpsc::Sender<crate::Result<Bytes>>, Progress);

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

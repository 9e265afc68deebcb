//! Takes an archive for a later build into the tenant's cache.

use std::fs::File;
use std::io::Write;
use std::pin::pin;
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use kindling_image::Hashing;
use kindling_model::Upload;
use kindling_vmm::Priority;
use tokio::sync::{Semaphore, mpsc};

use super::MAX_UPLOADS;
use crate::{Caller, Error, Result, Runtime, Workshop};

impl Runtime {
    pub async fn upload(
        &self,
        caller: &Caller,
        pieces: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Upload> {
        let busy =
            |_| Error::Busy(format!("{MAX_UPLOADS} uploads are under way, which is the limit"));
        let new = || Semaphore::new(MAX_UPLOADS).into();
        let turns =
            self.builds.uploads.lock().entry(caller.tenant().into()).or_insert_with(new).clone();
        let _turn = turns.try_acquire().map_err(busy)?;
        let ((sender, receiver), mut pieces) = (mpsc::channel(8), pin!(pieces));
        let (workshop, tenant) = (self.workshop.clone(), caller.tenant().to_owned());
        let save =
            self.workshop.workers.run(Priority::Normal, move || save(&workshop, &tenant, receiver));
        let send = async move {
            while let Some(piece) = pieces.next().await {
                if sender.send(Some(piece?)).await.is_err() {
                    break;
                }
            }
            sender.send(None).await.or(Ok(()))
        };
        let both = async { tokio::try_join!(send, async { Ok(save.await?.clone()) }) };
        let ended = self.workshop.closing.run_until_cancelled(both).await;
        ended
            .ok_or_else(|| Error::Busy("the daemon is stopping".into()))?
            .map(|((), upload)| upload)
    }
}

/// The upload is whole only if `None` ends it.
fn save(
    workshop: &Arc<Workshop>,
    tenant: &str,
    mut pieces: mpsc::Receiver<Option<Bytes>>,
) -> anyhow::Result<Upload> {
    let scratch = workshop.store.scratch("upload")?;
    let draft = scratch.path().join("upload");
    let file = File::create_new(&draft)?;
    let (mut out, mut size_bytes) = (Hashing::new(&file), 0);
    while let Some(piece) = pieces.blocking_recv().context("the upload broke off")? {
        size_bytes += piece.len() as u64;
        workshop.check_blob(size_bytes)?;
        out.write_all(&piece).context("cannot write to the store")?;
    }
    let digest = out.finish();
    workshop.store.cache(tenant).keep(&file, &draft, digest.hex(), 0)?;
    workshop.trim_cache(tenant).map(|()| Upload { id: digest.to_string(), size_bytes })
}

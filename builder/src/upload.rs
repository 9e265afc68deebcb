//! Receives an archive for a later build into the tenant's cache.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::pin::pin;
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use kindling_image::Hashing;
use kindling_model::{TenantName, Upload};
use kindling_runtime::{Error, Host, Result};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

use crate::cache;

/// The limit on each tenant's concurrent uploads.
const MAX_UPLOADS: usize = 4;

#[derive(Default)]
pub struct Uploads(Mutex<HashMap<TenantName, Arc<Semaphore>>>);

impl Uploads {
    pub async fn receive(
        &self,
        host: &Arc<Host>,
        tenant: &TenantName,
        pieces: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Upload> {
        let busy =
            |_| Error::Busy(format!("{MAX_UPLOADS} uploads are under way, which is the limit"));
        let new = || Semaphore::new(MAX_UPLOADS).into();
        let turns = self.0.lock().entry(tenant.clone()).or_insert_with(new).clone();
        let _turn = turns.try_acquire().map_err(busy)?;
        let ((sender, receiver), mut pieces) = (mpsc::channel(8), pin!(pieces));
        let (own_host, tenant) = (host.clone(), tenant.clone());
        let save = host.workers.call(move || save(&own_host, &tenant, receiver));
        let send = async move {
            while let Some(piece) = pieces.next().await {
                if sender.send(Some(piece?)).await.is_err() {
                    break;
                }
            }
            sender.send(None).await.or(Ok(()))
        };
        let both = host.closing.run_until_cancelled(async { tokio::try_join!(send, save) }).await;
        both.ok_or_else(|| Error::Busy("the daemon is stopping".into()))?.map(|((), upload)| upload)
    }
}

/// The upload is complete only if `None` ends it.
fn save(
    host: &Host,
    tenant: &TenantName,
    mut pieces: mpsc::Receiver<Option<Bytes>>,
) -> anyhow::Result<Upload> {
    let scratch = host.store.scratch("upload")?;
    let draft = scratch.path().join("upload");
    let file = File::create_new(&draft)?;
    let (mut out, mut size_bytes) = (Hashing::new(&file), 0);
    while let Some(piece) = pieces.blocking_recv().context("the upload broke off")? {
        size_bytes += piece.len() as u64;
        cache::check_length(host, size_bytes)?;
        out.write_all(&piece).context("cannot write to the store")?;
    }
    let digest = out.finish();
    cache::insert(host, tenant, (&file, &draft), digest.hex(), 0)?;
    Ok(Upload { id: digest.to_string(), size_bytes })
}

//! Remembers creates by their `Idempotency-Key`, so that a retry gets the first result.
//!
//! Each tenant's keys are its own. The oldest are forgotten when the memory for them is used up.
//! Failures are not kept.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use axum::http::StatusCode;
use kindling_client::model::{CreateSandbox, Sandbox};
use kindling_runtime::{Caller, Error, Phases};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;

use crate::App;
use crate::error::{ApiError, Result};

const MAX_BYTES: usize = 64 << 20;

/// About what an entry takes, besides its metadata.
const ENTRY_BYTES: usize = 1024;

type Hash = [u8; 32];

#[derive(Default)]
/// By tenant.
pub struct Replies(Mutex<HashMap<String, Table>>);

#[derive(Default)]
struct Table {
    entries: HashMap<Hash, Arc<Entry>>,
    /// Each key with its size, oldest first.
    ages: VecDeque<(Hash, usize)>,
    bytes: usize,
}

struct Entry {
    request: Hash,
    reply: OnceCell<(Sandbox, Phases)>,
}

pub async fn create(
    app: Arc<App>,
    caller: Caller,
    key: &[u8],
    request: CreateSandbox,
) -> Result<(Sandbox, Phases)> {
    let entry = app.replies.entry(caller.tenant(), key, &request)?;
    // It goes on if the client leaves, since the client will be back for the result.
    let create = async move {
        entry.reply.get_or_try_init(|| app.runtime.create(&caller, request)).await.cloned()
    };
    Ok(tokio::spawn(create).await.map_err(|error| Error::Host(error.to_string()))??)
}

impl Replies {
    fn entry(&self, tenant: &str, key: &[u8], request: &CreateSandbox) -> Result<Arc<Entry>> {
        let text = serde_json::to_vec(request).expect("a request is plain data");
        let (key, request): (Hash, Hash) =
            (Sha256::digest(key).into(), Sha256::digest(&text).into());
        let mut tables = self.0.lock();
        let table = tables.entry(tenant.into()).or_default();
        match table.entries.get(&key) {
            Some(entry) if entry.request == request => return Ok(entry.clone()),
            Some(entry) if entry.reply.initialized() || Arc::strong_count(entry) > 1 => {
                let message = "this Idempotency-Key was used for a different request";
                return Err(ApiError::new(StatusCode::CONFLICT, "idempotency_conflict", message));
            }
            _ => {}
        }
        let (entry, bytes) =
            (Arc::new(Entry { request, reply: OnceCell::new() }), ENTRY_BYTES + text.len());
        table.entries.insert(key, entry.clone());
        table.ages.push_back((key, bytes));
        table.bytes += bytes;
        while tables.values().map(|table| table.bytes).sum::<usize>() > MAX_BYTES
            && let Some(table) = tables.values_mut().max_by_key(|table| table.bytes)
            && let Some((oldest, bytes)) = table.ages.pop_front()
        {
            table.entries.remove(&oldest);
            table.bytes -= bytes;
        }
        Ok(entry)
    }
}

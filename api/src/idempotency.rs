//! Remembers creates, forks and checkpoints by their `Idempotency-Key`, so that a retry gets the
//! first result.
//!
//! Each tenant's keys are its own. The oldest are forgotten when the memory for them is used up.
//! Failures are not kept.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use kindling_runtime::{Caller, Error};
use parking_lot::Mutex;
use serde::Serialize;
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;
use utoipa::IntoParams;

use crate::error::{ApiError, Result};

const MAX_BYTES: usize = 64 << 20;

/// About what an entry takes, besides its reply.
const ENTRY_BYTES: usize = 512;

type Hash = [u8; 32];

#[derive(IntoParams)]
#[into_params(names("Idempotency-Key"), parameter_in = Header)]
pub struct Key(
    /// A retry with the same key gets the first result
    #[param(value_type = Option<String>)]
    Option<Hash>,
);

impl<S: Send + Sync> FromRequestParts<S> for Key {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> std::result::Result<Self, Infallible> {
        let key = parts.headers.get("idempotency-key").filter(|key| !key.is_empty());
        Ok(Self(key.map(|key| Sha256::digest(key).into())))
    }
}

/// By tenant.
#[derive(Clone, Default)]
pub struct Replies(Arc<Mutex<HashMap<String, Table>>>);

#[derive(Default)]
struct Table {
    entries: HashMap<Hash, Arc<Entry>>,
    /// Keys with what they take, oldest first.
    ages: VecDeque<(Hash, usize)>,
    bytes: usize,
}

struct Entry {
    request: Hash,
    reply: OnceCell<Box<dyn Any + Send + Sync>>,
}

/// A request's place among the replies, if it has a key.
pub struct Claim(Option<(Replies, String, Hash, Arc<Entry>)>);

impl Claim {
    /// With a key, `work` goes on if the client leaves, since the client will be back for the result.
    pub async fn once<T: Clone + Send + Sync + Serialize + 'static>(
        self,
        work: impl Future<Output = kindling_runtime::Result<T>> + Send + 'static,
    ) -> Result<T> {
        let Some((replies, tenant, key, entry)) = self.0 else { return Ok(work.await?) };
        let task = tokio::spawn(async move {
            let first = async || {
                let reply = work.await?;
                let text = serde_json::to_vec(&reply).unwrap_or_default();
                replies.charge(&tenant, key, 2 * text.len());
                Ok::<Box<dyn Any + Send + Sync>, Error>(Box::new(reply))
            };
            let reply = entry.reply.get_or_try_init(first).await?.downcast_ref().cloned();
            Ok::<T, Error>(reply.expect("equal requests have replies of one type"))
        });
        Ok(task.await.map_err(|error| Error::Host(error.to_string()))??)
    }
}

impl Replies {
    pub fn claim(&self, caller: &Caller, Key(key): Key, request: &impl Serialize) -> Result<Claim> {
        let (Some(key), tenant) = (key, caller.tenant()) else { return Ok(Claim(None)) };
        let text = serde_json::to_vec(request).expect("a request is plain data");
        let request: Hash = Sha256::digest(&text).into();
        let claim = |entry| Ok(Claim(Some((self.clone(), tenant.into(), key, entry))));
        let mut tables = self.0.lock();
        let entries = &mut tables.entry(tenant.into()).or_default().entries;
        match entries.get(&key) {
            Some(entry) if entry.request == request => return claim(entry.clone()),
            Some(entry) if entry.reply.initialized() || Arc::strong_count(entry) > 1 => {
                let message = "this Idempotency-Key was used for a different request";
                return Err(ApiError::new(StatusCode::CONFLICT, "idempotency_conflict", message));
            }
            _ => {}
        }
        let entry = Arc::new(Entry { request, reply: OnceCell::new() });
        entries.insert(key, entry.clone());
        drop(tables);
        self.charge(tenant, key, ENTRY_BYTES);
        claim(entry)
    }

    fn charge(&self, tenant: &str, key: Hash, bytes: usize) {
        let mut tables = self.0.lock();
        let table = tables.entry(tenant.into()).or_default();
        table.ages.push_back((key, bytes));
        table.bytes += bytes;
        while tables.values().map(|table| table.bytes).sum::<usize>() > MAX_BYTES
            && let Some(table) = tables.values_mut().max_by_key(|table| table.bytes)
            && let Some((oldest, bytes)) = table.ages.pop_front()
        {
            table.entries.remove(&oldest);
            table.bytes -= bytes;
        }
    }
}

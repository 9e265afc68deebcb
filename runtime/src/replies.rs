//! Remembers the replies to creates, forks and checkpoints by their `Idempotency-Key`, so that a
//! retry gets the first result, also after a restart.
//!
//! A reply is committed in the same transaction as what it describes. Failures are not remembered.
//! Each tenant has its own keys, and when memory runs short the tenant with the most loses its oldest.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use kindling_model::TenantName;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::journal::{Change, Journal, ReplyRecord};
use crate::tenants::Caller;

const MAX_BYTES: usize = 64 << 20;

/// About what an entry takes, besides its reply.
const ENTRY_BYTES: usize = 512;

type Hash = [u8; 32];

/// A client's key, together with the request that it came with.
#[derive(Clone, Copy)]
pub struct IdempotencyKey {
    key: Hash,
    request: Hash,
}

impl IdempotencyKey {
    pub fn new(key: &[u8], request: &impl Serialize) -> Self {
        Self { key: Sha256::digest(key).into(), request: Sha256::digest(to_json(request)).into() }
    }
}

/// Where an operation's reply is to be saved. It is empty for a request with no key.
#[derive(Clone, Default)]
pub struct ReplySlot(Option<(TenantName, IdempotencyKey)>);

impl ReplySlot {
    pub fn save<T: Serialize>(&self, reply: impl FnOnce() -> T) -> Option<Change> {
        let (tenant, IdempotencyKey { key: key_sha256, request: request_sha256 }) =
            self.0.clone()?;
        let json = to_json(&reply());
        Some(Change::ReplySaved(ReplyRecord { tenant, key_sha256, request_sha256, json }))
    }

    pub fn forget(&self) -> Option<Change> {
        self.0.clone().map(|(tenant, it)| Change::ReplyForgotten(tenant, it.key))
    }
}

pub struct Replies {
    journal: Arc<dyn Journal>,
    tables: Mutex<HashMap<TenantName, Table>>,
}

#[derive(Default)]
struct Table {
    entries: HashMap<Hash, Entry>,
    /// Keys with the bytes that they take, oldest first.
    charges: VecDeque<(Hash, usize)>,
    bytes: usize,
}

#[derive(Clone)]
struct Entry {
    request: Hash,
    /// Locked while the operation runs.
    json: Arc<tokio::sync::Mutex<Option<String>>>,
}

impl Entry {
    /// Whether its request has succeeded, or is under way.
    fn is_taken(&self) -> bool {
        Arc::strong_count(&self.json) > 1 || self.json.try_lock().is_ok_and(|json| json.is_some())
    }
}

impl Replies {
    pub fn new(journal: Arc<dyn Journal>, saved: Vec<ReplyRecord>) -> Self {
        let replies = Self { journal, tables: Mutex::default() };
        for ReplyRecord { tenant, key_sha256: key, request_sha256: request, json } in saved {
            let bytes = ENTRY_BYTES + json.len();
            let entry = Entry { request, json: Arc::new(Some(json).into()) };
            replies.tables.lock().entry(tenant.clone()).or_default().entries.insert(key, entry);
            replies.charge(&tenant, key, bytes);
        }
        replies
    }

    /// Runs `operation`, unless a request with this key has succeeded. With a key it runs on if the
    /// client disconnects, since the client will come back for the result.
    pub async fn once<T, F>(
        self: &Arc<Self>,
        caller: &Caller,
        key: Option<IdempotencyKey>,
        operation: impl FnOnce(ReplySlot) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let Some(key) = key else { return operation(ReplySlot::default()).await };
        let (this, tenant) = (self.clone(), caller.tenant().clone());
        let entry = self.find_or_add(&tenant, key)?;
        // A retry waits here, so nothing is left of it if its client disconnects.
        let mut saved = entry.json.clone().lock_owned().await;
        let IdempotencyKey { key: key_sha256, request: request_sha256 } = key;
        let wanted =
            ReplyRecord { tenant: tenant.clone(), key_sha256, request_sha256, json: String::new() };
        let earlier = match saved.clone() {
            None => self.journal.claim_key(&wanted).await?,
            own => own,
        };
        if let Some(json) = earlier {
            let unreadable = |error| Error::Host(format!("a saved reply is unreadable: {error}"));
            return serde_json::from_str(&json).map_err(unreadable);
        }
        let task = tokio::spawn(async move {
            let reply = operation(ReplySlot(Some((tenant.clone(), key)))).await;
            if reply.is_err() {
                this.journal.release_key(&wanted).await;
            }
            let reply = reply?;
            this.charge(&tenant, key.key, saved.insert(to_json(&reply)).len());
            Ok(reply)
        });
        task.await?
    }

    pub fn forget_tenant(&self, tenant: &TenantName) {
        for key in self.tables.lock().remove(tenant).unwrap_or_default().entries.into_keys() {
            self.journal.queue(Change::ReplyForgotten(tenant.clone(), key));
        }
    }

    fn find_or_add(&self, tenant: &TenantName, it: IdempotencyKey) -> Result<Entry> {
        let mut tables = self.tables.lock();
        let entries = &mut tables.entry(tenant.clone()).or_default().entries;
        match entries.get(&it.key) {
            Some(entry) if entry.request == it.request => return Ok(entry.clone()),
            Some(entry) if entry.is_taken() => {
                return Err(Error::IdempotencyConflict);
            }
            _ => {}
        }
        let entry = Entry { request: it.request, json: Arc::default() };
        entries.insert(it.key, entry.clone());
        drop(tables);
        self.charge(tenant, it.key, ENTRY_BYTES);
        Ok(entry)
    }

    fn charge(&self, tenant: &TenantName, key: Hash, bytes: usize) {
        let mut tables = self.tables.lock();
        let table = tables.entry(tenant.clone()).or_default();
        table.charges.push_back((key, bytes));
        table.bytes += bytes;
        while tables.values().map(|table| table.bytes).sum::<usize>() > MAX_BYTES
            && let Some((tenant, table)) = tables.iter_mut().max_by_key(|(_, table)| table.bytes)
            && let Some((oldest, bytes)) = table.charges.pop_front()
        {
            table.bytes -= bytes;
            if table.entries.remove(&oldest).is_some() {
                self.journal.queue(Change::ReplyForgotten(tenant.clone(), oldest));
            }
        }
    }
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("requests and replies are plain data")
}

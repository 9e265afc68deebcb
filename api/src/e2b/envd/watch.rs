//! Folder watches: either a stream, or a watcher that the client polls.
//!
//! A watcher's events wait in the guest and in its flow-control window, so a watcher that is never
//! polled takes no more memory.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use kindling_keys::random_hex;
use kindling_model::SandboxId;
use kindling_runtime::Error;
use kindling_runtime::guest::{FolderEvent, FolderWatcher};
use kindling_runtime::vm::Liveness;
use kindling_wire::tool::Change;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Guest;
use super::connect::{self, CallTimeout, SingleMessage};
use super::filesystem;
use crate::error::Result;
use crate::extract::Body;

/// The limit per sandbox, so that leaked watchers leave tool slots free for file transfers.
const MAX_WATCHERS: usize = 64;

const MAX_REPLY_BYTES: usize = 256 * 1024;

type Watcher = Arc<tokio::sync::Mutex<FolderWatcher>>;

/// Watchers by sandbox, and then by id. They end when their VM does.
#[derive(Default)]
pub struct Watchers(Arc<Mutex<HashMap<SandboxId, SandboxWatchers>>>);

struct SandboxWatchers {
    liveness: Arc<Liveness>,
    watchers: HashMap<String, Watcher>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Watch {
    path: String,
    recursive: bool,
    include_entry: bool,
    /// No watch is refused for its file system.
    #[serde(rename = "allowNetworkMounts")]
    _allow_network_mounts: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct WatcherSelector {
    watcher_id: String,
}

pub async fn stream(
    guest: Guest,
    call_timeout: CallTimeout,
    SingleMessage(watch, _): SingleMessage<Watch>,
) -> Result<Response> {
    let changes = stream::try_unfold(watch.begin(&guest).await?, async |mut watcher| {
        let Some(change) = watcher.next().await? else { return Ok(None) };
        Ok(Some((json!({"filesystem": describe(change)?}), watcher)))
    });
    let events = stream::iter([Ok(json!({"start": {}}))]).chain(changes);
    Ok(connect::reply(call_timeout, json!({"keepalive": {}}), events))
}

pub async fn create(guest: Guest, Body(watch, _): Body<Watch>) -> Result<Json<Value>> {
    let id = guest.app.e2b.watchers.add(guest.id, watch.begin(&guest).await?)?;
    Ok(Json(json!({"watcherId": id})))
}

pub async fn poll(guest: Guest, Body(selector, _): Body<WatcherSelector>) -> Result<Json<Value>> {
    let watcher =
        guest.app.e2b.watchers.find(guest.id, |own| own.get(&selector.watcher_id).cloned())?;
    let changes = watcher.lock().await.pending(MAX_REPLY_BYTES).await?;
    Ok(Json(json!({"events": changes.into_iter().map(describe).collect::<Result<Vec<_>>>()?})))
}

pub async fn remove(guest: Guest, Body(selector, _): Body<WatcherSelector>) -> Result<Json<Value>> {
    guest.app.e2b.watchers.find(guest.id, |own| own.remove(&selector.watcher_id))?;
    Ok(Json(json!({})))
}

impl Watch {
    async fn begin(self, guest: &Guest) -> Result<FolderWatcher> {
        Ok(guest
            .file_requests()
            .await?
            .watch(&self.path, self.recursive, self.include_entry)
            .await?)
    }
}

impl Watchers {
    fn add(&self, sandbox: SandboxId, watcher: FolderWatcher) -> Result<String> {
        let (mut all, liveness) = (self.0.lock(), watcher.liveness.clone());
        if all.get(&sandbox).is_none_or(|own| own.liveness.has_ended()) {
            all.insert(
                sandbox,
                SandboxWatchers { liveness: liveness.clone(), watchers: HashMap::new() },
            );
            let all = self.0.clone();
            tokio::spawn(async move {
                liveness.ended().await;
                all.lock().retain(|id, own| *id != sandbox || !own.liveness.has_ended());
            });
        }
        let own = &mut all.get_mut(&sandbox).expect("it is there by now").watchers;
        if own.len() >= MAX_WATCHERS {
            let message = format!("the sandbox has {MAX_WATCHERS} watchers, which is the limit");
            return Err(Error::Limit(message).into());
        }
        let id = random_hex::<8>();
        own.insert(id.clone(), Arc::new(watcher.into()));
        Ok(id)
    }

    fn find(
        &self,
        sandbox: SandboxId,
        pick: impl FnOnce(&mut HashMap<String, Watcher>) -> Option<Watcher>,
    ) -> Result<Watcher> {
        let missing =
            || Error::NotFound("there is no such watcher; a pause or a restart ends them".into());
        Ok(self
            .0
            .lock()
            .get_mut(&sandbox)
            .and_then(|own| pick(&mut own.watchers))
            .ok_or_else(missing)?)
    }
}

fn describe(FolderEvent { change, path: name, entry }: FolderEvent) -> Result<Value> {
    let kind = match change {
        Change::Created => "EVENT_TYPE_CREATE",
        Change::Modified => "EVENT_TYPE_WRITE",
        Change::Attributes => "EVENT_TYPE_CHMOD",
        Change::Removed => "EVENT_TYPE_REMOVE",
        Change::Renamed => "EVENT_TYPE_RENAME",
        Change::Lost => return Err(connect::lost("news of changes")),
    };
    let mut event = json!({"name": if name.is_empty() { "." } else { &name }, "type": kind});
    if let Some(entry) = entry {
        event["entry"] = filesystem::describe(entry);
    }
    Ok(event)
}

//! State kept between the requests of one build. Only each tenant's latest drafts are kept.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kindling_keys::random_hex;
use kindling_runtime::{Caller, Error};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::error::Result;

const MAX_DRAFTS: usize = 4096;
const MAX_UPLOADS: usize = 1024;
const TICKET_TTL: Duration = Duration::from_secs(3600);

/// Stored in place of a string that is secret, or whose length a client chooses.
type Hash = [u8; 32];

#[derive(Default)]
pub struct Drafts(Mutex<HashMap<String, TenantDrafts>>);

#[derive(Default)]
struct TenantDrafts {
    drafts: VecDeque<(String, Draft)>,
    tickets: VecDeque<(Hash, UploadGrant)>,
    /// Upload ids, by the hash of the name that the SDK gave the files.
    uploads: VecDeque<(Hash, String)>,
    upload_lock: Arc<tokio::sync::Mutex<()>>,
    start_lock: Arc<tokio::sync::Mutex<()>>,
    /// By the name of the template that is to be replaced.
    copy_locks: HashMap<String, Arc<tokio::sync::Mutex<()>>>,
}

struct UploadGrant {
    caller: Caller,
    files: Hash,
    issued: Instant,
}

#[derive(Clone, Default)]
pub struct Draft {
    /// The native name for each of its tags. The first is built, and the others are copies.
    pub names: Vec<String>,
    pub vcpus: Option<u8>,
    pub memory_mib: Option<u32>,
    /// Set once it is started.
    pub fingerprint: Option<String>,
    pub started_at: Option<Instant>,
    /// The id of the build that does its work, which is its own or an identical one's.
    pub build: Option<String>,
    pub outcome: Option<std::result::Result<(), String>>,
    /// How many entries of its build's log have been returned, and the id of the last.
    pub log_position: (usize, u64),
}

impl Drafts {
    pub fn open(&self, caller: &Caller, draft: Draft) -> String {
        let id = Uuid::new_v4().to_string();
        self.own(caller, |own| push(&mut own.drafts, (id.clone(), draft), MAX_DRAFTS));
        id
    }

    pub fn with<T>(
        &self,
        caller: &Caller,
        id: &str,
        act: impl FnOnce(&mut Draft) -> T,
    ) -> Result<T> {
        let found = self.own(caller, |own| {
            own.drafts.iter_mut().rfind(|it| it.0 == id).map(|it| act(&mut it.1))
        });
        Ok(found.ok_or_else(|| Error::NotFound(format!("the build {id:?} was not found")))?)
    }

    /// The last build under way of the template `name`, which will decide its contents.
    pub fn last_running(&self, caller: &Caller, name: &str) -> Option<Draft> {
        let is_it = |it: &&Draft| it.build.is_some() && it.outcome.is_none() && it.names[0] == name;
        self.own(caller, |own| {
            own.drafts.iter().map(|it| &it.1).filter(is_it).max_by_key(|it| it.started_at).cloned()
        })
    }

    /// Builds start one at a time, so that each finds the identical ones before it.
    pub async fn start_turn(&self, caller: &Caller) -> impl Sized + use<> {
        self.own(caller, |own| own.start_lock.clone()).lock_owned().await
    }

    /// A copy waits for any build of the template that it replaces, so it holds up no other name.
    pub async fn copy_turn(&self, caller: &Caller, name: &str) -> impl Sized + use<> {
        let lock = self.own(caller, |own| {
            own.copy_locks.retain(|_, lock| Arc::strong_count(lock) > 1);
            own.copy_locks.entry(name.into()).or_default().clone()
        });
        lock.lock_owned().await
    }

    /// Returns a ticket for one upload.
    pub fn issue_ticket(&self, caller: &Caller, files: &str) -> String {
        let text = random_hex::<20>();
        let ticket =
            UploadGrant { caller: caller.clone(), files: hash(files), issued: Instant::now() };
        self.own(caller, |own| push(&mut own.tickets, (hash(&text), ticket), MAX_UPLOADS));
        text
    }

    pub fn redeem(&self, tenant: &str, text: &str) -> Result<(Caller, Hash)> {
        let (mut all, wanted) = (self.0.lock(), hash(text));
        let take = |own: &mut TenantDrafts| {
            own.tickets.remove(own.tickets.iter().position(|it| it.0 == wanted)?)
        };
        let ticket =
            all.get_mut(tenant).and_then(take).filter(|it| it.1.issued.elapsed() < TICKET_TTL);
        let refusal = || Error::Forbidden("this upload's link is wrong, used or expired".into());
        Ok(ticket.map(|(_, it)| (it.caller, it.files)).ok_or_else(refusal)?)
    }

    /// Waits for an upload slot. An SDK sends all of a build's uploads at once, and the builder
    /// accepts only a few at a time.
    pub async fn upload_permit(&self, caller: &Caller) -> impl Sized + use<> {
        self.own(caller, |own| own.upload_lock.clone()).lock_owned().await
    }

    pub fn note_upload(&self, caller: &Caller, files: Hash, upload: String) {
        self.own(caller, |own| push(&mut own.uploads, (files, upload), MAX_UPLOADS));
    }

    /// The upload that is found is the last to be forgotten.
    pub fn upload(&self, caller: &Caller, files: &str) -> Result<String> {
        let wanted = hash(files);
        let found = self.own(caller, |own| {
            let (_, id) = own.uploads.remove(own.uploads.iter().rposition(|it| it.0 == wanted)?)?;
            own.uploads.push_back((wanted, id.clone()));
            Some(id)
        });
        Ok(found.ok_or_else(|| Error::Invalid(format!("the files {files:?} were not uploaded")))?)
    }

    pub fn forget_tenant(&self, owner: &Caller) {
        self.0.lock().remove(owner.tenant().as_str());
    }

    fn own<T>(&self, caller: &Caller, act: impl FnOnce(&mut TenantDrafts) -> T) -> T {
        act(self.0.lock().entry(caller.tenant().to_string()).or_default())
    }
}

fn hash(text: &str) -> Hash {
    Sha256::digest(text).into()
}

fn push<T>(queue: &mut VecDeque<T>, item: T, most: usize) {
    if queue.len() >= most {
        queue.pop_front();
    }
    queue.push_back(item);
}

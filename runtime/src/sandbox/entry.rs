//! One sandbox, as the directory holds it.

use std::sync::Arc;

use jiff::Timestamp;
use kindling_model::{Sandbox, State};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio_util::sync::CancellationToken;

use super::activity::Activity;
use super::{Live, Phase};
use crate::journal::Record;
use crate::tenants::Share;
use crate::{Caller, Error, Result};

pub struct Entry {
    pub id: String,
    pub owner: Caller,
    created_at: Timestamp,
    pub now: Mutex<Now>,
    pub activity: Arc<Activity>,
    /// Told whenever `now` has changed.
    pub changed: watch::Sender<()>,
    /// It is cancelled with `now` locked.
    pub deleted: CancellationToken,
    turns: Arc<tokio::sync::Mutex<()>>,
}

pub struct Now {
    pub record: Record,
    pub phase: Phase,
    /// Its count and its disk in its tenant's quota. A failed one has none.
    pub share: Option<Share>,
}

/// The right to change a sandbox's phase.
pub struct Turn {
    pub entry: Arc<Entry>,
    _guard: OwnedMutexGuard<()>,
}

impl Entry {
    pub fn new(owner: Caller, now: Now) -> Arc<Self> {
        let Sandbox { id, created_at, .. } = &now.record.sandbox;
        Arc::new(Self {
            id: id.clone(),
            created_at: *created_at,
            owner,
            now: now.into(),
            activity: Activity::new(),
            changed: watch::Sender::new(()),
            deleted: CancellationToken::new(),
            turns: Arc::default(),
        })
    }

    /// Waits for the operations that came earlier.
    pub async fn turn(self: &Arc<Self>) -> Result<Turn> {
        let _guard = self.unless_deleted(self.turns.clone().lock_owned()).await?;
        Ok(Turn { entry: self.clone(), _guard })
    }

    /// A delete drops `work` where it stands.
    pub async fn unless_deleted<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.deleted.run_until_cancelled(work).await.ok_or_else(|| not_found(&self.id))
    }

    /// For one that nobody else has yet.
    pub fn first_turn(self: &Arc<Self>) -> Turn {
        let _guard = self.turns.clone().try_lock_owned().expect("nobody else has it");
        Turn { entry: self.clone(), _guard }
    }

    pub fn phase(&self) -> Phase {
        self.now.lock().phase.current()
    }

    pub fn state(&self) -> State {
        self.phase().state()
    }

    pub fn record(&self) -> Record {
        self.now.lock().record.clone()
    }

    /// Its VM, running or paused.
    pub fn live(&self) -> Option<Arc<Live>> {
        self.now.lock().phase.live().cloned()
    }

    pub fn check_exists(&self) -> Result<()> {
        if self.deleted.is_cancelled() { Err(not_found(&self.id)) } else { Ok(()) }
    }

    /// Sorts by age.
    pub fn cursor(&self) -> String {
        cursor(self.created_at, &self.id)
    }
}

pub fn cursor(created_at: Timestamp, id: &str) -> String {
    format!("{:018}-{id}", created_at.as_microsecond())
}

pub fn not_found(id: &str) -> Error {
    Error::NotFound(format!("there is no sandbox {id:?}"))
}

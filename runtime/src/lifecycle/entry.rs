//! One sandbox, as the directory holds it.

use std::future::pending;
use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use kindling_model::{LifeEventKind, SandboxId, Size, State};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::phase::Phase;
use super::vms::{Problem, Vm, Vms};
use crate::activity::Activity;
use crate::age_index::cursor;
use crate::capacity::CapacityReservation;
use crate::error::Result;
use crate::journal::{EventRecord, SandboxRecord};
use crate::meter::Occasion;
use crate::tenants::{Caller, QuotaReservation, disk_usage};
use crate::volume_claims::VolumeClaims;

pub struct Entry<V: Vms> {
    pub id: SandboxId,
    pub owner: Caller,
    pub size: Size,
    /// Its place in listings.
    pub cursor: String,
    pub current: Mutex<Current<V>>,
    pub activity: Arc<Activity>,
    /// Signalled after each change to `current`.
    pub changed: watch::Sender<()>,
    /// Cancelled while `current` is locked.
    pub deleted: CancellationToken,
    /// Set if no client has asked for the delete.
    pub delete_reason: OnceLock<&'static str>,
    turns: Arc<tokio::sync::Mutex<()>>,
    is_restorable: AtomicBool,
}

pub struct Current<V: Vms> {
    pub record: SandboxRecord,
    pub phase: Phase<V>,
    /// The snapshot that [`Status::disk`](crate::journal::Status::disk) names.
    pub disk: Option<Arc<V::Snapshot>>,
    pub volumes: VolumeClaims,
    pub reservations: Reservations,
}

/// What a sandbox holds of its tenant's quota and of the host's capacity.
#[derive(Default)]
pub struct Reservations {
    /// Quota for one sandbox and its disk. `None` once it has failed.
    pub sandbox: Option<QuotaReservation>,
    /// While it has a VM.
    pub vm: Option<CapacityReservation>,
    /// The disk that its saved memory takes while it is suspended, or that it keeps once it has
    /// failed.
    pub _stored: Option<QuotaReservation>,
}

impl Reservations {
    /// Keeps what a sandbox in `state` needs, and takes from `more` what is lacking.
    pub fn for_state(
        self,
        more: Self,
        state: State,
        has_disk: bool,
        owner: &Caller,
        size: Size,
    ) -> Self {
        let (sandbox, vm) = (self.sandbox.or(more.sandbox), self.vm.or(more.vm));
        match state {
            State::Running | State::Paused => Self { sandbox, vm, _stored: None },
            // A full quota refuses no suspend, since a drain must be able to save every sandbox.
            State::Suspended => {
                let _stored = Some(owner.charge(disk_usage(size.memory_mib.into())));
                Self { sandbox, vm: None, _stored }
            }
            State::Failed => {
                let _stored = has_disk.then(|| owner.charge(disk_usage(size.disk_mib.into())));
                Self { _stored, ..Self::default() }
            }
        }
    }
}

impl<V: Vms> Current<V> {
    /// Call it before each change of the phase or the labels.
    pub fn observe(&self, owner: &Caller, vms: &V, occasion: Occasion) {
        vms.observe(
            owner,
            &self.record,
            self.phase.state(),
            self.phase.vm().map(|vm| &**vm),
            occasion,
        );
    }
}

/// The right to change a sandbox's phase.
pub struct Turn<V: Vms> {
    pub entry: Arc<Entry<V>>,
    _guard: OwnedMutexGuard<()>,
}

impl<V: Vms> Entry<V> {
    pub fn new(owner: Caller, current: Current<V>) -> Arc<Self> {
        let record = &current.record;
        Arc::new(Self {
            id: record.id,
            size: record.details.size,
            cursor: cursor(record.created_at, record.id),
            owner,
            current: current.into(),
            activity: Activity::new(),
            changed: watch::Sender::new(()),
            deleted: CancellationToken::new(),
            delete_reason: OnceLock::new(),
            turns: Arc::default(),
            is_restorable: AtomicBool::new(false),
        })
    }

    /// Waits for the operations that came earlier. It fails if the VM is stopped because the store is
    /// full, since those operations may then not end until there is room.
    pub async fn turn(self: &Arc<Self>) -> Result<Turn<V>> {
        let no_room = async {
            let Some(vm) = self.vm() else { return pending().await };
            vm.check_room()?;
            match vm.next_problem().await {
                Problem::WaitsForRoom(error) => Err(error),
                Problem::Failed => pending().await,
            }
        };
        tokio::select! {
            biased;
            turn = self.turn_even_if_store_full() => turn,
            error = no_room => error,
        }
    }

    /// Like [`Self::turn`], but only a delete ends the wait. For work that no client waits for.
    pub async fn turn_even_if_store_full(self: &Arc<Self>) -> Result<Turn<V>> {
        let _guard = self.unless_deleted(self.turns.clone().lock_owned()).await?;
        Ok(Turn { entry: self.clone(), _guard })
    }

    /// Call it before submitting a change that gives the sandbox a snapshot, or before a sync that
    /// makes its record durable.
    pub fn note_restorable(&self) {
        self.is_restorable.store(true, SeqCst);
    }

    /// Whether the sandbox may be woken after a crash of the host. Changes to it must then be synced.
    pub fn is_restorable(&self) -> bool {
        self.is_restorable.load(SeqCst)
    }

    pub fn disk(&self) -> Option<Arc<V::Snapshot>> {
        self.current.lock().disk.clone()
    }

    pub fn writes_volumes(&self) -> bool {
        self.current.lock().record.details.writes_volumes()
    }

    /// The turn of an entry that is not in the directory yet.
    pub fn first_turn(self: &Arc<Self>) -> Turn<V> {
        let _guard = self.turns.clone().try_lock_owned().expect("nobody else has the entry");
        Turn { entry: self.clone(), _guard }
    }

    /// A delete cancels `work`.
    pub async fn unless_deleted<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        Ok(self.deleted.run_until_cancelled(work).await.ok_or_else(|| self.id.unknown())?)
    }

    pub fn check_exists(&self) -> Result<()> {
        if self.deleted.is_cancelled() { Err(self.id.unknown().into()) } else { Ok(()) }
    }

    pub fn phase(&self) -> Phase<V> {
        self.current.lock().phase.current()
    }

    pub fn state(&self) -> State {
        self.phase().state()
    }

    pub fn record(&self) -> SandboxRecord {
        self.current.lock().record.clone()
    }

    /// Its VM, which may have failed since the last transition.
    pub fn vm(&self) -> Option<Arc<V::Vm>> {
        self.current.lock().phase.vm().cloned()
    }

    /// Meters it up to now, unless it is deleted.
    pub fn observe(&self, vms: &V, occasion: Occasion) {
        let current = self.current.lock();
        if !self.deleted.is_cancelled() {
            current.observe(&self.owner, vms, occasion);
        }
    }

    pub fn event(&self, kind: LifeEventKind) -> EventRecord {
        EventRecord::new(kind, self.id, self.owner.tenant().clone())
    }

    /// Logs a problem that no request is waiting to hear of, and returns the event for it.
    pub fn warning(&self, message: String) -> EventRecord {
        tracing::warn!(sandbox = %self.id, "{message}");
        EventRecord { message: Some(message), ..self.event(LifeEventKind::Warning) }
    }
}

/// Waits until the sandbox changes, or at most for `time`.
pub async fn wait_for_change(changes: &mut watch::Receiver<()>, time: Option<Duration>) {
    match time {
        Some(time) => drop(timeout(time, changes.changed()).await),
        None => drop(changes.changed().await),
    }
}

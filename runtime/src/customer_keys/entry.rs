//! One tenant's key, as the task that renews it sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use kindling_keys::{DataKey, KeyService, ServiceError};
use kindling_model::{CustomerKey, KeyState};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::records::KeyRecord;
use crate::error::{Error, Result};
use crate::tenants::{Caller, KeyLease};

const DEFAULT_LEASE_S: u32 = 300;
const DEFAULT_GRACE_S: u32 = 3600;

/// While a key is not active, the service is asked at least this often.
const MAX_RETRY: Duration = Duration::from_secs(10);

/// How soon sealing after a revocation is tried again.
const SEAL_RETRY: Duration = Duration::from_secs(1);

pub struct Entry {
    pub owner: Caller,
    pub lease: Arc<KeyLease>,
    pub wrapped: Mutex<Arc<WrappedKey>>,
    /// Held by whoever talks to the service, and acts on its answer.
    pub turn: tokio::sync::Mutex<()>,
    pub changed: Notify,
    pub deleted: CancellationToken,
    pub is_unlocked: AtomicBool,
    pub is_sealed: AtomicBool,
}

pub struct WrappedKey {
    pub record: KeyRecord,
    pub service: KeyService,
}

impl Entry {
    pub fn new(owner: Caller, wrapped: WrappedKey) -> Arc<Self> {
        let (lease, (turn, changed, is_unlocked, is_sealed)) =
            (KeyLease::new(owner.tenant().clone()), Default::default());
        Arc::new(Self {
            owner,
            lease,
            wrapped: Arc::new(wrapped).into(),
            turn,
            changed,
            deleted: CancellationToken::new(),
            is_unlocked,
            is_sealed,
        })
    }

    pub fn wrapped(&self) -> Arc<WrappedKey> {
        self.wrapped.lock().clone()
    }

    /// With new credentials for the same key, the new service has it. With another key, the old one
    /// must still give it.
    pub async fn recover_key(&self, new: &KeyService) -> Result<DataKey> {
        let old = self.wrapped();
        match new.unwrap(&old.record.wrapped).await {
            Ok(key) => Ok(key),
            Err(_) => old.service.unwrap(&old.record.wrapped).await.map_err(of_stored_key),
        }
    }

    pub async fn await_next_renewal(&self) {
        let usual = self.wrapped().lease() / 3;
        let pause = match self.lease.state().0 {
            KeyState::Active => usual,
            KeyState::Revoked if !self.is_sealed.load(SeqCst) && self.lease.key().is_ok() => {
                usual.min(SEAL_RETRY)
            }
            _ => usual.min(MAX_RETRY),
        };
        let _ = timeout(pause, self.changed.notified()).await;
    }

    pub fn describe(&self) -> CustomerKey {
        let ((state, reason), wrapped) = (self.lease.state(), self.wrapped());
        let KeyRecord { tenant, settings, wrapped_at, .. } = &wrapped.record;
        let vault = settings.vault.as_ref().map(|it| ("vault", it.key.clone()));
        let (provider, key) = vault
            .or(settings.aws_kms.as_ref().map(|it| ("aws_kms", it.key_id.clone())))
            .unwrap_or_default();
        CustomerKey {
            tenant: tenant.to_string(),
            provider: provider.into(),
            lease_s: wrapped.lease().as_secs() as u32,
            grace_s: wrapped.grace().as_secs() as u32,
            wrapped_at: *wrapped_at,
            sealed: self.is_sealed.load(SeqCst),
            state,
            reason,
            key,
        }
    }
}

impl WrappedKey {
    pub fn lease(&self) -> Duration {
        Duration::from_secs(self.record.settings.lease_s.unwrap_or(DEFAULT_LEASE_S).into())
    }

    pub fn grace(&self) -> Duration {
        Duration::from_secs(self.record.settings.grace_s.unwrap_or(DEFAULT_GRACE_S).into())
    }
}

pub fn of_stored_key(error: ServiceError) -> Error {
    let message = format!("the tenant's data key cannot be unwrapped: {error}");
    match error {
        ServiceError::Refused(_) => Error::KeyRevoked(message),
        ServiceError::Unreachable(_) => Error::KeyUnreachable(message),
    }
}

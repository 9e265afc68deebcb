//! A tenant's data key as this daemon holds it: in memory, for as long as the key service allows.

use std::sync::Arc;
use std::time::Instant;

use kindling_keys::DataKey;
use kindling_model::{KeyState, TenantName};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};

const UNSEALED: &str = "; not all of its data is sealed yet: ";

pub struct KeyLease {
    tenant: TenantName,
    held: Mutex<Held>,
}

struct Held {
    key: Option<Arc<DataKey>>,
    /// New work may start until then.
    ends_at: Instant,
    state: KeyState,
    reason: String,
    revoked: CancellationToken,
}

impl KeyLease {
    /// It has no key until its first renewal.
    pub fn new(tenant: TenantName) -> Arc<Self> {
        let (state, reason) =
            (KeyState::Unreachable, "the key service has not answered yet".into());
        let held = Held {
            key: None,
            ends_at: Instant::now(),
            state,
            reason,
            revoked: CancellationToken::new(),
        };
        Arc::new(Self { tenant, held: held.into() })
    }

    /// Fails unless new work may start. It does not wait for the key service.
    pub fn check(&self) -> Result<()> {
        let held = self.held.lock();
        let is_valid = held.state != KeyState::Revoked && Instant::now() < held.ends_at;
        if is_valid { Ok(()) } else { Err(self.error(&held)) }
    }

    pub fn check_not_revoked(&self) -> Result<()> {
        let held = self.held.lock();
        if held.state == KeyState::Revoked { Err(self.error(&held)) } else { Ok(()) }
    }

    /// After a revocation the key is still here until all of the tenant's data is sealed.
    pub fn key(&self) -> Result<Arc<DataKey>> {
        let held = self.held.lock();
        held.key.clone().ok_or_else(|| self.error(&held))
    }

    /// Also returns why the key is not active.
    pub fn state(&self) -> (KeyState, Option<String>) {
        let held = self.held.lock();
        (held.state, (held.state != KeyState::Active).then(|| held.reason.clone()))
    }

    pub fn ends_at(&self) -> Instant {
        self.held.lock().ends_at
    }

    /// Cancelled at the next revocation, or already if the key is revoked.
    pub fn revocation(&self) -> CancellationToken {
        self.held.lock().revoked.clone()
    }

    /// Lets data be sealed and opened, but no new work start.
    pub fn hold(&self, key: Arc<DataKey>) {
        self.held.lock().key.get_or_insert(key);
    }

    pub fn renew(&self, ends_at: Instant) {
        let mut held = self.held.lock();
        if held.revoked.is_cancelled() {
            held.revoked = CancellationToken::new();
        }
        (held.state, held.ends_at, held.reason) =
            (KeyState::Active, ends_at, "its lease has ended".into());
    }

    /// A revoked key stays so.
    pub fn note_unreachable(&self, reason: String) {
        let mut held = self.held.lock();
        if held.state != KeyState::Revoked {
            (held.state, held.reason) = (KeyState::Unreachable, reason);
        }
    }

    pub fn revoke(&self, reason: String) {
        let mut held = self.held.lock();
        (held.state, held.reason) = (KeyState::Revoked, reason);
        held.revoked.cancel();
    }

    /// Adds to the reason for a revocation why data is still in the clear.
    pub fn note_unsealed(&self, why: String) {
        let reason = &mut self.held.lock().reason;
        reason.truncate(reason.find(UNSEALED).unwrap_or(reason.len()));
        *reason += &format!("{UNSEALED}{why}");
    }

    pub fn wipe(&self) {
        self.held.lock().key = None;
    }

    fn error(&self, Held { state, reason, .. }: &Held) -> Error {
        let tenant = &self.tenant;
        match state {
            KeyState::Revoked => {
                Error::KeyRevoked(format!("the key of the tenant {tenant} is revoked: {reason}"))
            }
            _ => Error::KeyUnreachable(format!(
                "the key of the tenant {tenant} cannot be used now: {reason}"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_outage_stops_new_work_when_the_lease_ends_and_a_revocation_at_once() {
        let (lease, later) =
            (KeyLease::new("acme".parse().unwrap()), Instant::now() + Duration::from_secs(999));
        assert!(matches!(lease.check(), Err(Error::KeyUnreachable(_))));
        lease.hold(DataKey::generate().into());
        lease.renew(later);
        lease.note_unreachable("down".into());
        assert!(lease.check().is_ok());
        lease.renew(Instant::now());
        assert!(matches!(lease.check(), Err(Error::KeyUnreachable(_))));

        lease.renew(later);
        let revocation = lease.revocation();
        lease.revoke("no".into());
        lease.note_unreachable("down".into());
        assert!(matches!(lease.check(), Err(Error::KeyRevoked(_))));
        assert!(revocation.is_cancelled() && lease.key().is_ok());
        lease.wipe();
        assert!(matches!(lease.key(), Err(Error::KeyRevoked(_))));
    }
}

//! The gateway's side of one guest: its owner, its policy and its limits.

use std::collections::HashMap;
use std::net::SocketAddrV4;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::audit::{Entry, OpenRecord};
use crate::byte_counts::ByteCounts;
use crate::grant::ActiveGrant;
use crate::names::Names;
use crate::owner::Owner;
use crate::policy::{Destination, Host, Traffic};
use crate::rate_limiter::RateLimiter;
use crate::refusal::Refusal;
use crate::{Policy, Secret, Shared};

pub struct Guest {
    pub shared: Arc<Shared>,
    pub names: Names,
    pub queries: RateLimiter,
    /// Limits new connections and HTTP requests together.
    pub requests: RateLimiter,
    bytes: RateLimiter,
    pub connections: Arc<Semaphore>,
    pub open_requests: Arc<Semaphore>,
    pub upstreams: Arc<Semaphore>,
    pub ended: CancellationToken,
    /// The policy and the grants share a lock, so no connection is granted under a replaced policy.
    state: Mutex<State>,
    pub owner: OnceLock<Owner>,
    /// The names of the secrets that the sandbox has asked for.
    pub secret_names: Mutex<Vec<String>>,
    /// The bytes of all its connections that the runtime has not metered yet.
    pub unmetered_bytes: AtomicU64,
}

#[derive(Default)]
pub struct State {
    pub policy: Arc<Policy>,
    pub active_grants: HashMap<u64, ActiveGrant>,
    /// That of the ceilings when `policy` was set.
    ceilings_revision: u64,
}

impl Guest {
    pub fn new(shared: Arc<Shared>) -> Self {
        let settings = &shared.settings;
        let permits =
            |factor| Arc::new(Semaphore::new(factor * settings.connections.get() as usize));
        Self {
            names: Names::new(settings.dns_per_s.get().into()),
            queries: RateLimiter::new(settings.dns_per_s.get().into()),
            requests: RateLimiter::new(settings.requests_per_s.get().into()),
            bytes: RateLimiter::new(u64::from(settings.mib_per_s.get()) << 20),
            connections: permits(1),
            open_requests: permits(1),
            // Twice the limit: one for each request, plus idle ones and those being dialled.
            upstreams: permits(2),
            ended: CancellationToken::new(),
            state: Mutex::default(),
            owner: OnceLock::new(),
            secret_names: Mutex::default(),
            unmetered_bytes: 0.into(),
            shared,
        }
    }

    /// Its policy has the tenant's latest ceiling.
    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if state.ceilings_revision != self.shared.ceilings.revision() {
            let policy = Policy::clone(&state.policy);
            self.replace_policy(&mut state, policy);
        }
        state
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.state().policy.clone()
    }

    /// Also closes the connections that the new policy does not allow.
    pub fn set_policy(&self, policy: Policy) {
        self.replace_policy(&mut self.state.lock(), policy);
    }

    fn replace_policy(&self, state: &mut State, mut policy: Policy) {
        state.ceilings_revision = self.shared.ceilings.revision();
        policy.ceiling = self.owner.get().and_then(|owner| self.shared.ceilings.of(&owner.tenant));
        state.active_grants.values_mut().for_each(|active| active.recheck(&policy));
        state.policy = policy.into();
    }

    /// Counts bytes of a connection. Returns the time until which the guest must then wait, if any.
    pub fn charge(&self, len: usize) -> Option<Instant> {
        self.unmetered_bytes.fetch_add(len as u64, Relaxed);
        self.bytes.charge(len)
    }

    /// Whether `gateway.proxy` resolves this host instead of the gateway.
    pub fn proxy_resolves(&self, host: &Host, port: u16) -> bool {
        self.shared.proxy.as_ref().is_some_and(|proxy| proxy.resolves(host, port))
    }

    pub fn sandbox(&self) -> &str {
        self.owner.get().map_or("ID", |owner| &owner.sandbox)
    }

    /// The sandbox's current secrets, narrowest scope first.
    pub fn secrets(&self) -> Vec<Arc<Secret>> {
        let names = self.secret_names.lock();
        self.owner.get().map(|owner| self.shared.vault.of(owner, &names)).unwrap_or_default()
    }

    /// For the audit record of traffic that can get no secret, for the reason `why`.
    pub fn skipped_secret_warning(&self, to: &Destination, why: &str) -> Option<String> {
        let skipped = self.secrets().into_iter().find(|it| it.is_for(to));
        skipped.map(|it| format!("the secret {} is not added, since {why}", it.about.name))
    }

    /// The hosts of a deleted secret are not known, so this is for any destination.
    pub fn deleted_secret_warning(&self) -> Option<String> {
        let existing = self.secrets();
        let is_deleted = |name: &&String| existing.iter().all(|it| it.about.name != **name);
        let name = self.secret_names.lock().iter().find(is_deleted).cloned()?;
        Some(format!("the secret {name} is not added, since it has been deleted"))
    }

    /// A secret can be added only inside TLS that the gateway terminates. So it overrides the
    /// `passthrough` rule `*`, but no rule that the tenant has written for that host.
    pub fn must_decrypt(&self, to: &Destination) -> bool {
        self.secrets().iter().any(|secret| secret.is_for(to))
            && !self.policy().lists_for_passthrough(to)
    }

    pub async fn await_must_decrypt(&self, to: &Destination) {
        loop {
            let changed = self.shared.vault.next_change();
            if self.must_decrypt(to) {
                return;
            }
            changed.await;
        }
    }

    /// Infers the destination of a connection that names no host from the guest's DNS answers. If
    /// several names share the address, a denied name is preferred, then an allowed one.
    pub fn destination_at(&self, address: SocketAddrV4) -> Destination {
        let (policy, port, address) = (self.policy(), address.port(), *address.ip());
        let to = |host| Destination { host, port, address };
        let rank = |to: &Destination| {
            let is_allowed = |traffic| policy.evaluate(to, traffic).is_ok();
            let is_denied = policy.denies(&to.host, port).is_some();
            (!is_denied, !is_allowed(Traffic::Opaque), !is_allowed(Traffic::Web))
        };
        let named = self.names.at(address).into_iter().map(Host::Name).map(to);
        named.min_by_key(rank).unwrap_or_else(|| to(Host::Address(address.into())))
    }

    /// Writes an audit record. `verdict` is the allowing rule or the refusal. Waits if the log's
    /// queue is full.
    pub async fn record(&self, entry: Entry, verdict: Result<&str, &Refusal>) {
        if let Some(owner) = self.owner.get() {
            self.shared.audit.write(entry.complete(owner, verdict)).await;
        }
    }

    /// Like [`Self::record`], for traffic that `rule` allows and `counts` will count.
    pub async fn record_open(
        &self,
        entry: Entry,
        rule: &str,
        counts: Arc<ByteCounts>,
    ) -> Option<OpenRecord> {
        let record = entry.complete(self.owner.get()?, Ok(rule));
        Some(self.shared.audit.write_open(record, counts).await)
    }
}

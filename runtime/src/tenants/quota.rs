//! A tenant's account: who a request comes from, and how much of its quota is in use.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use kindling_keys::DataKey;
use kindling_metastore::{Kind, NodeUsage};
use kindling_model::{self as model, Quota, Size, TemplateKey, TemplateName, TenantName, Usage};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::key_lease::KeyLease;
use super::ledger::Ledger;
use crate::error::{Error, Result};

const MAX_WAIT: Duration = Duration::from_secs(8);

/// Who a request comes from. Clones share one account.
#[derive(Clone)]
pub struct Caller(Arc<Account>);

struct Account {
    name: TenantName,
    /// With the configuration's defaults filled in.
    quota: Mutex<Quota>,
    usage: Mutex<Usage>,
    /// Set once the tenant has a key of its own.
    key_lease: OnceLock<Arc<KeyLease>>,
    /// Set in a fleet.
    ledger: Option<Arc<Ledger>>,
    /// What the tenant uses on other nodes, during [`Caller::within_quota`].
    elsewhere: Mutex<Usage>,
    /// The part of `usage` that its templates take. Every node of a fleet counts those.
    templates_mib: Mutex<u64>,
    turn: tokio::sync::Mutex<()>,
    deleted: CancellationToken,
}

/// A template's part of its tenant's quota.
pub struct TemplateCharge(QuotaReservation);

/// A part of a tenant's quota. Dropping it gives that part back.
pub struct QuotaReservation(Caller, Usage);

/// What a sandbox counts for in every state but failed.
pub fn sandbox_usage(size: Size) -> Usage {
    Usage { sandboxes: 1, memory_mib: 0, disk_mib: size.disk_mib.into() }
}

/// What a sandbox also counts for while it has a VM.
pub fn vm_usage(size: Size) -> Usage {
    Usage { memory_mib: size.memory_mib.into(), ..Usage::default() }
}

pub fn disk_usage(disk_mib: u64) -> Usage {
    Usage { disk_mib, ..Usage::default() }
}

impl Caller {
    /// A new account, with no quota.
    pub(crate) fn new(name: TenantName) -> Self {
        Self::with_ledger(name, None)
    }

    pub(super) fn with_ledger(name: TenantName, ledger: Option<Arc<Ledger>>) -> Self {
        let (quota, usage, key_lease, elsewhere, templates_mib, turn, deleted) = Default::default();
        Self(Arc::new(Account {
            name,
            quota,
            usage,
            key_lease,
            ledger,
            elsewhere,
            templates_mib,
            turn,
            deleted,
        }))
    }

    pub fn tenant(&self) -> &TenantName {
        &self.0.name
    }

    /// Once this is cancelled, the name may be that of another tenant.
    pub(crate) fn deleted(&self) -> &CancellationToken {
        &self.0.deleted
    }

    pub fn is_admin(&self) -> bool {
        self.tenant().is_admin()
    }

    /// The only tenant whose things this caller sees, or `None` for the admin, who sees all.
    pub fn visible_tenant(&self) -> Option<&TenantName> {
        (!self.is_admin()).then(|| self.tenant())
    }

    pub fn sees(&self, tenant: &TenantName) -> bool {
        self.visible_tenant().is_none_or(|own| own == tenant)
    }

    /// The key of a template that this caller builds. The admin's templates are shared.
    pub fn template_key(&self, name: TemplateName) -> TemplateKey {
        TemplateKey { name, tenant: self.visible_tenant().cloned() }
    }

    /// What this caller calls a template. Only the admin is shown its tenant.
    pub fn template_name(&self, key: &TemplateKey) -> String {
        if self.is_admin() { key.to_string() } else { key.name.to_string() }
    }

    pub(crate) fn key_lease(&self) -> Option<&Arc<KeyLease>> {
        self.0.key_lease.get()
    }

    /// From now on all that the tenant stores is sealed.
    pub(crate) fn set_key_lease(&self, lease: Arc<KeyLease>) {
        self.0.key_lease.get_or_init(|| lease);
    }

    pub fn has_own_key(&self) -> bool {
        self.key_lease().is_some()
    }

    /// Fails if the tenant has a key of its own, and that allows no new work now.
    pub fn check_key(&self) -> Result<()> {
        self.key_lease().map_or(Ok(()), |lease| lease.check())
    }

    pub(crate) fn check_key_not_revoked(&self) -> Result<()> {
        self.key_lease().map_or(Ok(()), |lease| lease.check_not_revoked())
    }

    /// `None` if the tenant has no key of its own.
    pub(crate) fn data_key(&self) -> Result<Option<Arc<DataKey>>> {
        self.key_lease().map(|lease| lease.key()).transpose()
    }

    /// Runs `work`, but fails if the tenant's key is revoked first.
    pub async fn unless_key_revoked<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let Some(lease) = self.key_lease() else { return Ok(work.await) };
        let done = lease.revocation().run_until_cancelled_owned(work).await;
        done.ok_or_else(|| {
            Error::KeyRevoked(format!("the key of the tenant {} was revoked", self.tenant()))
        })
    }

    pub(crate) fn describe(&self) -> model::Tenant {
        let (quota, usage) = (*self.0.quota.lock(), *self.0.usage.lock());
        model::Tenant { name: self.tenant().to_string(), quota, usage }
    }

    pub(crate) fn set_quota(&self, quota: Quota) {
        *self.0.quota.lock() = quota;
    }

    /// Counts something that exists already, even if that exceeds the quota.
    pub(crate) fn charge(&self, amount: Usage) -> QuotaReservation {
        add(&mut self.0.usage.lock(), amount);
        self.note_change();
        QuotaReservation(self.clone(), amount)
    }

    pub(crate) fn charge_template(&self, disk_mib: u64) -> TemplateCharge {
        let mut templates_mib = self.0.templates_mib.lock();
        *templates_mib += disk_mib;
        TemplateCharge(self.charge(disk_usage(disk_mib)))
    }

    /// Runs `reserve`, whose calls of [`Self::reserve`] then count what the tenant uses on the other
    /// nodes of a fleet too. Only a tenant that has a quota, in a fleet, waits for anything.
    pub async fn within_quota<T>(&self, reserve: impl FnOnce() -> Result<T>) -> Result<T> {
        let has_quota = || *self.0.quota.lock() != Quota::default();
        let Some(ledger) = self.0.ledger.as_ref().filter(|_| has_quota()) else { return reserve() };
        // Otherwise one tenant's requests could take all connections, to wait for its lock.
        let late =
            |_| Error::Busy("too many of the tenant's requests are waiting for its quota".into());
        let (_turn, mut held) = (timeout(MAX_WAIT, self.0.turn.lock()).await.map_err(late)?, None);
        let decide = |elsewhere| {
            *self.0.elsewhere.lock() = elsewhere;
            let reserved = reserve();
            *self.0.elsewhere.lock() = Usage::default();
            held = Some(reserved?);
            Ok::<_, Error>(self.node_usage(ledger))
        };
        Box::pin(ledger.session.raise_usage(self.tenant().as_str(), decide)).await??;
        Ok(held.expect("it has been reserved"))
    }

    /// How many volumes, or checkpoints that are not rolling, it has on the other nodes of a fleet.
    pub(crate) async fn count_elsewhere(&self, kind: Kind) -> Result<usize> {
        let Some(Ledger { session, .. }) = self.0.ledger.as_deref() else { return Ok(0) };
        Ok(session.store.count_elsewhere(&session.node, self.tenant().as_str(), kind).await?)
    }

    /// What the tenant uses on this node alone.
    pub(crate) fn node_usage(&self, ledger: &Ledger) -> NodeUsage {
        let (templates_mib, usage) = (self.0.templates_mib.lock(), self.0.usage.lock());
        NodeUsage {
            tenant: self.tenant().to_string(),
            written: ledger.session.next_write(),
            usage: Usage { disk_mib: usage.disk_mib.saturating_sub(*templates_mib), ..*usage },
        }
    }

    fn note_change(&self) {
        self.0.ledger.iter().for_each(|it| _ = it.changed.lock().insert(self.tenant().clone()));
    }

    /// Fails if the amount does not fit in the quota.
    pub fn reserve(&self, amount: Usage) -> Result<QuotaReservation> {
        let templates_mib = *self.0.templates_mib.lock();
        let (quota, mut usage) = (*self.0.quota.lock(), self.0.usage.lock());
        let mut total = *self.0.elsewhere.lock();
        add(&mut total, *usage);
        // No work that ends frees the disk of a template.
        for (name, most, used, lasting, more) in [
            ("sandboxes", quota.sandboxes, total.sandboxes, 0, amount.sandboxes),
            ("memory_mib", quota.memory_mib, total.memory_mib, 0, amount.memory_mib),
            ("disk_mib", quota.disk_mib, total.disk_mib, templates_mib, amount.disk_mib),
        ] {
            if let Some(most) = most.filter(|most| more > 0 && used + more > u64::from(*most)) {
                let kind =
                    if lasting + more > most.into() { Error::Limit } else { Error::QuotaFull };
                return Err(kind(format!(
                    "the tenant {} uses {used} of its quota of {most} {name}, and this needs {more}",
                    self.tenant()
                )));
            }
        }
        add(&mut usage, amount);
        self.note_change();
        Ok(QuotaReservation(self.clone(), amount))
    }

    pub(crate) fn has_disk_for(&self, disk_mib: u32) -> bool {
        let elsewhere = self.0.elsewhere.lock().disk_mib;
        let needed = elsewhere + self.0.usage.lock().disk_mib + u64::from(disk_mib);
        self.0.quota.lock().disk_mib.is_none_or(|most| needed <= most.into())
    }

    /// For a sandbox and its VM together.
    pub(crate) fn reserve_sandbox(&self, size: Size) -> Result<QuotaReservation> {
        self.reserve(Usage { memory_mib: size.memory_mib.into(), ..sandbox_usage(size) })
    }
}

pub fn add(usage: &mut Usage, amount: Usage) {
    usage.sandboxes += amount.sandboxes;
    usage.memory_mib += amount.memory_mib;
    usage.disk_mib += amount.disk_mib;
}

impl QuotaReservation {
    pub(crate) fn merge(&mut self, mut other: Self) {
        add(&mut self.1, std::mem::take(&mut other.1));
    }

    /// Moves the memory into a reservation of its own.
    pub(crate) fn split_off_memory(&mut self) -> Self {
        let memory_mib = std::mem::take(&mut self.1.memory_mib);
        Self(self.0.clone(), Usage { memory_mib, ..Usage::default() })
    }
}

impl Drop for QuotaReservation {
    fn drop(&mut self) {
        let Self(Caller(account), amount) = self;
        let mut usage = account.usage.lock();
        usage.sandboxes -= amount.sandboxes;
        usage.memory_mib -= amount.memory_mib;
        usage.disk_mib -= amount.disk_mib;
        drop(usage);
        self.0.note_change();
    }
}

impl Drop for TemplateCharge {
    fn drop(&mut self) {
        let QuotaReservation(Caller(account), amount) = &self.0;
        *account.templates_mib.lock() -= amount.disk_mib;
    }
}

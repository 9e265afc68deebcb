//! Tenants' own keys.
//!
//! Each such tenant has a data key, which is stored only wrapped by its key service. A task asks the
//! service to unwrap it three times in each lease, so no request waits for the service. When the
//! service refuses, that task seals all of the tenant's data and wipes the key.

mod entry;
mod records;
mod sealer;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use kindling_keys::{DataKey, KeyService, ServiceError};
use kindling_model::{CustomerKey, KeyState, SetCustomerKey, TenantName};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::timeout;

use self::entry::{Entry, WrappedKey, of_stored_key};
use self::records::{KeyRecord, Records};
pub(crate) use self::sealer::Sealer;
use crate::clock::now;
use crate::error::{Error, Result, require};
use crate::host::Host;
use crate::shared_settings::{Setting, SettingKind, SharedSettings};
use crate::tenants::{Caller, Tenants, parse_ordinary_tenant};

const MAX_LEASE_S: u32 = 24 * 3600;
const MAX_GRACE_S: u32 = 30 * 24 * 3600;

/// How long a reader of a revoked key's state waits for the sealing that is under way.
const MAX_SEAL_WAIT: Duration = Duration::from_secs(20);

/// How long a daemon's start waits for the services' first answers.
const START_WAIT: Duration = Duration::from_secs(5);

pub struct CustomerKeys {
    entries: Mutex<BTreeMap<TenantName, Arc<Entry>>>,
    /// Held while a tenant gets its first key.
    additions: tokio::sync::Mutex<()>,
    records: Records,
    sealer: Sealer,
    host: Arc<Host>,
    tenants: Arc<Tenants>,
    shard: Handle,
    /// In a fleet, a change goes there first.
    shared: Option<Arc<SharedSettings>>,
}

/// The stored keys, between the two steps of a daemon's start.
pub(crate) struct StoredKeys(Records, Vec<Arc<Entry>>);

impl StoredKeys {
    /// Marks the tenants that have a key, before any of their data is touched. This blocks.
    pub async fn open(host: &Host, tenants: &Tenants) -> anyhow::Result<Self> {
        let ((records, stored), mut entries) =
            (Records::open(&host.store.state().customer_keys(), host.gateway.clone())?, Vec::new());
        for record in stored {
            let (owner, service) = (
                tenants.find_or_add(record.tenant.as_str()).await?,
                KeyService::new(&record.settings, record.tenant.as_str())?,
            );
            host.gateway.vault().lock(record.tenant.to_string()).await?;
            entries.push(Entry::new(owner, WrappedKey { record, service }));
        }
        entries.iter().for_each(|entry| entry.owner.set_key_lease(entry.lease.clone()));
        Ok(Self(records, entries))
    }
}

impl CustomerKeys {
    pub(crate) async fn start(
        StoredKeys(records, entries): StoredKeys,
        sealer: Sealer,
        host: Arc<Host>,
        tenants: Arc<Tenants>,
        shard: Handle,
        shared: Option<Arc<SharedSettings>>,
    ) -> Arc<Self> {
        let (table, additions) = Default::default();
        let this = Arc::new(Self {
            entries: table,
            additions,
            records,
            sealer,
            host,
            tenants,
            shard,
            shared,
        });
        let first_answers = entries.into_iter().map(|entry| this.add(entry, true));
        let _ = timeout(START_WAIT, futures_util::future::join_all(first_answers)).await;
        this
    }

    /// Gives a tenant a key, or changes the key or the credentials of one that has one.
    pub async fn set(
        self: &Arc<Self>,
        name: &str,
        settings: SetCustomerKey,
    ) -> Result<CustomerKey> {
        let (this, tenant) = (self.clone(), parse_ordinary_tenant(name)?);
        let SetCustomerKey { lease_s, grace_s, .. } = settings;
        require(lease_s.is_none_or(|it| (1..=MAX_LEASE_S).contains(&it)), || {
            format!("lease_s must be 1 to {MAX_LEASE_S}")
        })?;
        require(grace_s.is_none_or(|it| it <= MAX_GRACE_S), || {
            format!("grace_s must be at most {MAX_GRACE_S}")
        })?;
        self.shard.spawn(async move { this.set_now(tenant, settings).await }).await?
    }

    /// Wraps the data key anew, with the newest version of the customer's key.
    pub async fn rotate(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<CustomerKey> {
        let (this, entry) = (self.clone(), self.find(caller, name)?);
        let rotate = async move {
            let (_turn, old) = (entry.turn.lock().await, entry.wrapped());
            let wrap =
                async { old.service.wrap(&old.service.unwrap(&old.record.wrapped).await?).await };
            let record = KeyRecord {
                wrapped: wrap.await.map_err(of_stored_key)?,
                wrapped_at: now(),
                ..old.record.clone()
            };
            let service = this.connect(&record.tenant, &record.settings).await?;
            this.save(&record, false).await?;
            *entry.wrapped.lock() = WrappedKey { record, service }.into();
            Ok(entry.describe())
        };
        self.shard.spawn(rotate).await?
    }

    pub async fn get(&self, caller: &Caller, name: &str) -> Result<CustomerKey> {
        let entry = self.find(caller, name)?;
        if entry.lease.state().0 == KeyState::Revoked && !entry.is_sealed.load(SeqCst) {
            let _ = timeout(MAX_SEAL_WAIT, entry.turn.lock()).await;
        }
        Ok(entry.describe())
    }

    /// Makes a change that a node of the fleet has shared.
    pub(crate) async fn apply(self: &Arc<Self>, setting: &Setting) -> Result<()> {
        let Some(record) = setting.value::<KeyRecord>()? else {
            return self.forget(&setting.name.parse()?).await;
        };
        let _addition = self.additions.lock().await;
        let existing = self.entries.lock().get(&record.tenant).cloned();
        if existing.as_ref().is_some_and(|it| it.wrapped().record.wrapped_at >= record.wrapped_at) {
            return Ok(());
        }
        let service = self.connect(&record.tenant, &record.settings).await?;
        let owner = self.tenants.find_or_add(record.tenant.as_str()).await?;
        self.records.save(record.clone()).await?;
        let wrapped = WrappedKey { record, service };
        if let Some(entry) = existing {
            *entry.wrapped.lock() = wrapped.into();
            entry.changed.notify_one();
            return Ok(());
        }
        let (entry, this) = (Entry::new(owner, wrapped), self.clone());
        let _ = timeout(START_WAIT, self.add(entry.clone(), true)).await;
        // If the service has not given the key, the tenant must store nothing more in the clear.
        entry.owner.set_key_lease(entry.lease.clone());
        let seal = self.shard.spawn(async move { this.sealer.seal_stored(&entry.owner).await });
        // What this leaves is sealed in the background.
        let _ = timeout(START_WAIT, seal).await;
        Ok(())
    }

    /// For a tenant that is being deleted.
    pub(crate) async fn forget(&self, tenant: &TenantName) -> Result<()> {
        let Some(entry) = self.entries.lock().get(tenant).cloned() else { return Ok(()) };
        let _turn = entry.turn.lock().await;
        self.records.delete(tenant.clone()).await?;
        self.entries.lock().remove(tenant);
        entry.deleted.cancel();
        entry.lease.wipe();
        Ok(())
    }

    /// Gives a fleet the keys that it lacks.
    pub(crate) async fn share_all(&self, shared: &SharedSettings) -> Result<()> {
        let all: Vec<_> = self.entries.lock().values().map(|entry| entry.wrapped()).collect();
        for WrappedKey { record, .. } in all.iter().map(|it| &**it) {
            shared.add(SettingKind::CustomerKey, record.tenant.as_str(), record).await?;
        }
        Ok(())
    }

    /// A tenant's first key has a new data key, so it must not replace another node's.
    async fn save(&self, record: &KeyRecord, is_first: bool) -> Result<()> {
        if let Some(shared) = &self.shared {
            let row = shared.row(SettingKind::CustomerKey, record.tenant.as_str(), Some(record))?;
            if !shared.store_row(row, is_first).await? {
                return Err(Error::Busy("another request has just given the tenant a key".into()));
            }
        }
        Ok(self.records.save(record.clone()).await?)
    }

    /// The state of each key.
    pub(crate) fn states(&self) -> Vec<KeyState> {
        self.entries.lock().values().map(|entry| entry.lease.state().0).collect()
    }

    fn find(&self, caller: &Caller, name: &str) -> Result<Arc<Entry>> {
        let tenant = name.parse().ok().filter(|tenant| caller.sees(tenant));
        let entry = tenant.and_then(|tenant| self.entries.lock().get(&tenant).cloned());
        entry.ok_or_else(|| {
            Error::NotFound(format!("there is no tenant {name:?} that has a key of its own"))
        })
    }

    async fn connect(&self, tenant: &TenantName, settings: &SetCustomerKey) -> Result<KeyService> {
        let (tenant, settings) = (tenant.clone(), settings.clone());
        let connect = move || Ok(KeyService::new(&settings, tenant.as_str()));
        self.host.workers.call(connect).await?.map_err(|error| Error::Invalid(format!("{error:#}")))
    }

    async fn set_now(
        self: Arc<Self>,
        tenant: TenantName,
        settings: SetCustomerKey,
    ) -> Result<CustomerKey> {
        let (service, addition) =
            (self.connect(&tenant, &settings).await?, self.additions.lock().await);
        let existing = self.entries.lock().get(&tenant).cloned();
        let _addition = Some(addition).filter(|_| existing.is_none());
        let turn =
            futures_util::future::OptionFuture::from(existing.as_ref().map(|it| it.turn.lock()))
                .await;
        let asked_at = Instant::now();
        let key = match &existing {
            Some(entry) => entry.recover_key(&service).await?,
            None => DataKey::generate(),
        };
        let wrapped = service.wrap(&key).await.map_err(of_new_key)?;
        let owner = self.tenants.find_or_add(tenant.as_str()).await?;
        let wrapped = WrappedKey {
            record: KeyRecord { tenant, settings, wrapped, wrapped_at: now() },
            service,
        };
        self.save(&wrapped.record, existing.is_none()).await?;

        let entry = match existing.clone() {
            Some(entry) => {
                *entry.wrapped.lock() = wrapped.into();
                entry
            }
            None => Entry::new(owner, wrapped),
        };
        let activated = self.activate(&entry, key, asked_at).await;
        match turn {
            Some(_) => entry.changed.notify_one(),
            None => drop(self.add(entry.clone(), false)),
        }
        drop((turn, _addition));
        activated?;
        self.sealer.seal_stored(&entry.owner).await.map(|()| entry.describe())
    }

    /// Starts the task that renews the key's lease. The future ends with its first answer.
    fn add(self: &Arc<Self>, entry: Arc<Entry>, asks_at_once: bool) -> impl Future + use<> {
        self.entries.lock().insert(entry.owner.tenant().clone(), entry.clone());
        let (this, (asked, first_answer)) = (self.clone(), oneshot::channel::<()>());
        let deleted = entry.deleted.clone();
        let renewals = async move {
            let mut asked = Some(asked);
            if !asks_at_once {
                entry.await_next_renewal().await;
            }
            loop {
                this.renew(&entry, asked.take()).await;
                entry.await_next_renewal().await;
            }
        };
        let renewals = deleted.run_until_cancelled_owned(renewals);
        self.shard.spawn(self.host.closing.clone().run_until_cancelled_owned(renewals));
        first_answer
    }

    async fn renew(&self, entry: &Entry, on_answer: Option<oneshot::Sender<()>>) {
        let (_turn, wrapped, asked_at) = (entry.turn.lock().await, entry.wrapped(), Instant::now());
        let (lease, tenant, before) = (&entry.lease, entry.owner.tenant(), entry.lease.state().0);
        match wrapped.service.unwrap(&wrapped.record.wrapped).await {
            Ok(key) => drop(self.activate(entry, key, asked_at).await),
            Err(error @ ServiceError::Refused(_)) => lease.revoke(error.to_string()),
            Err(error) if lease.ends_at().elapsed() > wrapped.grace() => {
                lease.revoke(format!("its grace period is over, and {error}"))
            }
            Err(error) => lease.note_unreachable(error.to_string()),
        }
        drop(on_answer);
        match lease.state() {
            (state, _) if state == before => {}
            (_, Some(reason)) => tracing::warn!(%tenant, "its key cannot be used: {reason}"),
            (_, None) => tracing::info!(%tenant, "its key is active"),
        }
        if lease.state().0 == KeyState::Revoked && !entry.is_sealed.load(SeqCst) {
            match self.seal_and_wipe(entry).await {
                Ok(()) => {
                    tracing::info!(%tenant, "all of its data is sealed, and its key is wiped")
                }
                Err(error) => {
                    tracing::debug!(%tenant, "not all of its data is sealed yet: {error}");
                    // Without the key, the error would only quote this reason.
                    lease.note_unsealed(if lease.key().is_ok() {
                        error.to_string()
                    } else {
                        "the daemon has restarted, and lacks the key".into()
                    });
                }
            }
        }
    }

    async fn activate(&self, entry: &Entry, key: DataKey, asked_at: Instant) -> Result<()> {
        let (lease, ends_at) = (&entry.lease, asked_at + entry.wrapped().lease());
        lease.hold(key.into());
        entry.is_sealed.store(false, SeqCst);
        if !entry.owner.has_own_key() {
            // A tenant that adopts a key is never refused for it.
            lease.renew(ends_at);
            entry.owner.set_key_lease(lease.clone());
        }
        if !entry.is_unlocked.load(SeqCst) {
            self.sealer
                .unlock(&entry.owner)
                .await
                .inspect_err(|error| lease.note_unreachable(error.to_string()))?;
            entry.is_unlocked.store(true, SeqCst);
        }
        lease.renew(ends_at);
        Ok(())
    }

    async fn seal_and_wipe(&self, entry: &Entry) -> Result<()> {
        entry.is_unlocked.store(false, SeqCst);
        self.host.gateway.vault().lock(entry.owner.tenant().to_string()).await?;
        self.sealer.seal_all(&entry.owner).await?;
        entry.lease.wipe();
        entry.is_sealed.store(true, SeqCst);
        Ok(())
    }
}

/// A key that is refused when it is first tried is a fault of the request.
fn of_new_key(error: ServiceError) -> Error {
    match error {
        ServiceError::Refused(_) => Error::Invalid(format!("the key cannot be used: {error}")),
        ServiceError::Unreachable(_) => Error::KeyUnreachable(error.to_string()),
    }
}

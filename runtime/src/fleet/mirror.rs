//! A node's journal: the host's own, with a copy of its records in PostgreSQL.
//!
//! A change is committed locally first, and written to PostgreSQL with all others that have come
//! meanwhile. A write that fails is repeated, so the copy is always the journal as of one moment. A
//! request is answered only once the copy has its change.

use std::sync::Arc;

use async_trait::async_trait;
use kindling_artifacts::FleetIndex;
use kindling_metastore::{Batch, Claim, Record, Session, block_on};
use kindling_model::VolumeId;
use parking_lot::Mutex;

use super::holdings::{Held, Holdings, Unwritten, reply_row};
use super::items::Item;
use super::lease::Lease;
use super::membership::Membership;
use crate::error::{Error, Result};
use crate::journal::{Change, Contents, Journal, ReplyRecord, SqliteJournal, Transaction};
use crate::tenants::{Ledger, Tenants};
use crate::volume_store::{SharedVolumes, VolumeRecord};

/// A statement takes no more records once it has this much.
const MAX_BATCH_BYTES: usize = 512 * 1024;

pub struct Mirror {
    local: Arc<SqliteJournal>,
    pub(super) holdings: Arc<Mutex<Holdings>>,
    /// Held during a write. It is false while a host that joins has snapshots left to upload.
    is_open: Arc<tokio::sync::Mutex<bool>>,
    /// They stay here until they are stored.
    taken_events: tokio::sync::Mutex<Vec<String>>,
    writer: Arc<Writer>,
}

struct Writer {
    holdings: Arc<Mutex<Holdings>>,
    session: Arc<Session>,
    lease: Arc<Lease>,
    index: Arc<FleetIndex>,
    ledger: Arc<Ledger>,
    tenants: Arc<Tenants>,
}

impl Mirror {
    pub fn new(
        local: Arc<SqliteJournal>,
        (contents, volumes): (&Contents, Vec<VolumeRecord>),
        membership: &Membership,
        tenants: Arc<Tenants>,
        platform: String,
    ) -> Arc<Self> {
        let mut holdings = Holdings::default();
        holdings.platform = platform;
        let sandboxes = contents.sandboxes.iter().map(|it| Item::Sandbox(it.clone().into()));
        let checkpoints = contents.checkpoints.iter().map(|it| Item::Checkpoint(it.clone().into()));
        for item in sandboxes.chain(checkpoints).chain(volumes.into_iter().map(Item::Volume)) {
            if let Some(row) = membership.owned.get(&item.id()) {
                let (epoch, platform) = (row.epoch, row.platform.clone());
                holdings.held.insert(item.id(), Held { item: item.clone(), epoch, platform });
            }
            holdings.put(item);
        }
        let is_joining = membership.stored.is_joining;
        for reply in contents.replies.iter().filter(|_| is_joining) {
            holdings.apply(Change::ReplySaved(reply.clone()));
        }
        // What the last daemon reported may be more than is left.
        let names = tenants.list(&tenants.admin()).into_iter().flat_map(|it| it.name.parse());
        membership.ledger.changed.lock().extend(names);
        let holdings = Arc::new(Mutex::new(holdings));
        let writer = Writer {
            holdings: holdings.clone(),
            session: membership.session.clone(),
            lease: membership.lease.clone(),
            index: membership.index.clone(),
            ledger: membership.ledger.clone(),
            tenants,
        };
        Arc::new(Self {
            local,
            holdings,
            is_open: Arc::new((!is_joining).into()),
            taken_events: Default::default(),
            writer: writer.into(),
        })
    }

    pub(super) async fn open(&self) {
        *self.is_open.lock().await = true;
    }

    /// Returns once PostgreSQL has all that has been committed. It goes on if it is dropped.
    pub(super) async fn flush(&self) -> Result<()> {
        self.writer.lease.check_database().await?;
        let (is_open, writer) = (self.is_open.clone().lock_owned().await, self.writer.clone());
        if !*is_open {
            return Ok(());
        }
        tokio::spawn(async move { writer.write_all().await.map(|()| drop(is_open)) }).await?
    }

    /// Stores the events that have been committed. After an error, or if it is dropped, some may be
    /// stored twice.
    pub(super) async fn store_events(&self) -> Result<()> {
        let mut taken = self.taken_events.lock().await;
        self.store_taken_events(&mut taken).await?;
        *taken = self.holdings.lock().take_events();
        self.store_taken_events(&mut taken).await
    }

    async fn store_taken_events(&self, taken: &mut Vec<String>) -> Result<()> {
        if !taken.is_empty() {
            // A subscriber that hears of a change must find it when it lists the sandboxes.
            self.flush().await?;
            self.writer.session.store.add_events(taken).await?;
            taken.clear();
        }
        Ok(())
    }

    /// Gives these records to another node, and forgets them. It does not return before it knows who
    /// has them, unless the node has been declared lost.
    pub(super) async fn hand_over(&self, ids: &[String], to: &str) -> Result<()> {
        Journal::sync(self).await?;
        // A sandbox's events on this node must come before those on the next.
        self.store_events().await?;
        let epoch = |id: &String| Some((id.clone(), self.holdings.lock().held.get(id)?.epoch));
        let records: Vec<_> = ids.iter().filter_map(epoch).collect();
        loop {
            let turn = self.is_open.lock().await;
            match self.writer.session.hand_over(&records, to).await {
                Ok(()) => break,
                Err(error @ kindling_metastore::Error::SessionEnded) => return Err(error.into()),
                Err(_) => drop(turn),
            }
            tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        }
        let mut holdings = self.holdings.lock();
        ids.iter().for_each(|id| drop(holdings.take(id)));
        Ok(())
    }
}

impl Writer {
    async fn write_all(&self) -> Result<()> {
        // Those that have waited behind a write that failed need not wait for one of their own.
        self.lease.check_database().await?;
        loop {
            let (batch, taken, is_all) = self.take_batch();
            if batch.is_empty() && is_all {
                return Ok(());
            }
            if let Err(error) = self.session.write(&batch).await {
                self.holdings.lock().unwritten.restore(taken);
                self.ledger
                    .changed
                    .lock()
                    .extend(batch.usage.iter().flat_map(|it| it.tenant.parse()));
                return Err(error.into());
            }
            if is_all {
                return Ok(());
            }
        }
    }

    /// Also returns whether the batch has all that is unwritten.
    fn take_batch(&self) -> (Batch, Unwritten, bool) {
        let mut holdings = self.holdings.lock();
        holdings.note_uploads(&self.index.take_changed());
        let mut taken = std::mem::take(&mut holdings.unwritten);
        let (mut records, mut bytes) = (Vec::new(), 0);
        let first_left = taken.changed.iter().find(|id| {
            let is_full = bytes >= MAX_BATCH_BYTES;
            if let Some(row) =
                holdings.has(id).filter(|_| !is_full).map(|it| self.row(&holdings, it))
            {
                bytes += row.body.len();
                records.push(row);
            }
            is_full
        });
        if let Some(first_left) = first_left.cloned() {
            holdings.unwritten.changed = taken.changed.split_off(&first_left);
        }
        let is_all = holdings.unwritten.changed.is_empty();
        drop(holdings);
        let tenants = std::mem::take(&mut *self.ledger.changed.lock());
        let batch = Batch {
            deleted: taken.deleted.clone().into_iter().collect(),
            usage: tenants
                .iter()
                .map(|it| self.tenants.owner(it).node_usage(&self.ledger))
                .collect(),
            replies: taken.replies.values().cloned().collect(),
            records,
        };
        (batch, taken, is_all)
    }

    fn row(&self, holdings: &Holdings, held: &Held) -> Record {
        Record {
            node: self.session.node.clone(),
            ..holdings.row(held, |name| self.index.manifest(name))
        }
    }
}

#[async_trait]
impl Journal for Mirror {
    fn submit(&self, Transaction { changes, on_done }: Transaction) {
        let (copies, holdings) = (changes.clone(), self.holdings.clone());
        let on_done = Box::new(move |outcome: Result<()>| {
            if outcome.is_ok() {
                let mut holdings = holdings.lock();
                copies.into_iter().for_each(|change| holdings.apply(change));
            }
            on_done(outcome);
        });
        self.local.submit(Transaction { changes, on_done });
    }

    async fn sync(&self) -> Result<()> {
        self.local.sync().await?;
        self.flush().await
    }

    async fn share(&self) -> Result<()> {
        self.flush().await
    }

    async fn share_submitted(&self) -> Result<()> {
        <dyn Journal>::await_submitted(self).await?;
        self.flush().await
    }

    async fn claim_key(&self, wanted: &ReplyRecord) -> Result<Option<String>> {
        let row = reply_row(wanted);
        // The claim of an attempt that has failed must not be deleted after this one is made.
        let key = (row.tenant.clone(), row.key_sha256.clone());
        <dyn Journal>::await_submitted(&*self.local).await?;
        if self.holdings.lock().unwritten.replies.contains_key(&key) {
            self.flush().await?;
        }
        match self.writer.session.claim_key(&row).await? {
            Claim::Granted => Ok(None),
            Claim::Answered(reply) => Ok(Some(reply)),
            Claim::Conflict => Err(Error::IdempotencyConflict),
            Claim::HeldBy(node) => Err(Error::Elsewhere(node)),
        }
    }

    async fn release_key(&self, ReplyRecord { tenant, key_sha256, .. }: &ReplyRecord) {
        let forget = Change::ReplyForgotten(tenant.clone(), *key_sha256);
        if <dyn Journal>::commit(self, vec![forget.clone()]).await.is_err() {
            self.holdings.lock().apply(forget);
        }
        // A write that fails is repeated.
        let _ = self.flush().await;
    }
}

#[async_trait]
impl SharedVolumes for Mirror {
    fn reserve_name(&self, record: &VolumeRecord) -> Result<bool> {
        let (id, mut holdings) = (record.id.to_string(), self.holdings.lock());
        let held = Held {
            item: Item::Volume(record.clone()),
            epoch: 1,
            platform: holdings.platform.clone(),
        };
        let row = self.writer.row(&holdings, &held);
        holdings.arriving.insert(id.clone());
        drop(holdings);
        let outcome = block_on(self.writer.session.reserve_name(&row));
        // If it has been stored in spite of an error, the node takes it over like any pending record.
        let mut holdings = self.holdings.lock();
        holdings.arriving.remove(&id);
        if matches!(outcome, Ok(true)) {
            holdings.put(held.item);
        }
        Ok(outcome?)
    }

    fn note(&self, id: VolumeId, record: Option<VolumeRecord>) {
        let mut holdings = self.holdings.lock();
        match record {
            Some(record) => holdings.put(Item::Volume(record)),
            None => holdings.delete(&id.to_string()),
        }
    }

    async fn share(&self) -> Result<()> {
        self.flush().await
    }
}

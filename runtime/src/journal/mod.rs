//! The journal: all that the next daemon must know about this host's sandboxes.
//!
//! A commit survives a crash of the daemon, and needs no fsync. Whoever needs it to survive a crash
//! of the host also calls [`Journal::sync`].

mod env;
mod records;
mod run_timeout;
mod sql;
mod sqlite;

use async_trait::async_trait;
use tokio::sync::oneshot;

pub use self::env::{Env, Variables};
pub use self::records::*;
pub use self::run_timeout::{RunTimeout, TimeoutChange};
pub use self::sqlite::SqliteJournal;
use crate::error::{Error, Result};

#[async_trait]
pub trait Journal: Send + Sync {
    /// Queues a transaction, and does not block. Transactions are committed in this order.
    fn submit(&self, transaction: Transaction);

    /// Returns once all that has been submitted would survive a crash of the host.
    async fn sync(&self) -> Result<()>;

    /// On a node: returns once the fleet has all that has been committed. [`Self::sync`] includes it.
    async fn share(&self) -> Result<()> {
        Ok(())
    }

    /// Like [`Self::share`], for all that has been submitted, even if nobody waits for its commit.
    async fn share_submitted(&self) -> Result<()> {
        Ok(())
    }

    /// On a node: returns the reply that any node has given to this key, or else lets only this node
    /// give one. The reply in `wanted` is empty.
    async fn claim_key(&self, _wanted: &ReplyRecord) -> Result<Option<String>> {
        Ok(None)
    }

    /// Undoes [`Self::claim_key`] for a request that has failed, so that another node may try.
    async fn release_key(&self, _claimed: &ReplyRecord) {}
}

pub struct Transaction {
    /// All of them are committed, or none.
    pub changes: Vec<Change>,
    /// Called with the outcome, on the journal's thread. It must not block.
    pub on_done: Box<dyn FnOnce(Result<()>) + Send>,
}

impl dyn Journal {
    /// Submits the changes at once. The future gives the outcome.
    pub fn commit(&self, changes: Vec<Change>) -> impl Future<Output = Result<()>> + use<> {
        self.commit_then(changes, || ())
    }

    /// Like [`Self::commit`]. `release` frees what the journal refers to until these changes, so it
    /// runs only after the commit has succeeded or failed, and even if the future is dropped.
    pub fn commit_then<F: FnOnce() + Send + 'static>(
        &self,
        changes: Vec<Change>,
        release: F,
    ) -> impl Future<Output = Result<()>> + use<F> {
        let (sender, outcome) = oneshot::channel();
        let on_done = Box::new(move |result| {
            release();
            let _ = sender.send(result);
        });
        self.submit(Transaction { changes, on_done });
        async { outcome.await.map_err(|_| stopped())? }
    }

    /// Returns once every change that was submitted before it has been committed or has failed.
    pub async fn await_submitted(&self) -> Result<()> {
        self.commit(Vec::new()).await
    }

    /// Submits a change whose outcome nobody waits for. The journal logs a failure.
    pub fn queue(&self, change: Change) {
        self.submit(Transaction { changes: vec![change], on_done: Box::new(drop) });
    }
}

fn stopped() -> Error {
    Error::Host("the journal has stopped".into())
}

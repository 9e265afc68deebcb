//! The state machine: a sandbox's phases, and the one function that takes it from one to another.
//!
//! The journal comes first, and only then is the old phase's VM or snapshot given up. So whenever
//! the daemon dies, the next one finds either phase whole.

use std::sync::Arc;

use kindling_model::{LifeEventKind as Kind, State};

use super::Live;
use super::entry::{Entry, Turn};
use crate::journal::{Change, Record, Standing};
use crate::snapshot::Saved;
use crate::{Error, Result, Runtime};

#[derive(Clone)]
pub enum Phase {
    /// Goes on to any other, or by a rollback to another VM.
    Running(Arc<Live>),
    /// As `Running`.
    Paused(Arc<Live>),
    /// Goes on to `Running`.
    Suspended(Arc<Saved>),
    /// Goes on to `Running` if it has a checkpoint. What is left of the VM has its commands.
    Failed(String, Option<Arc<Live>>),
}

impl Phase {
    /// A VM's failure shows at once, though the move to `Failed` must wait for its turn.
    pub fn current(&self) -> Self {
        match self.live().and_then(|live| Some((live.instance.life.failure()?, live))) {
            Some((reason, live)) => Self::Failed(reason.into(), Some(live.clone())),
            None => self.clone(),
        }
    }

    pub fn state(&self) -> State {
        match self {
            Self::Running(_) => State::Running,
            Self::Paused(_) => State::Paused,
            Self::Suspended(_) => State::Suspended,
            Self::Failed(..) => State::Failed,
        }
    }

    pub fn live(&self) -> Option<&Arc<Live>> {
        if let Self::Running(live) | Self::Paused(live) = self { Some(live) } else { None }
    }

    /// As the journal has it, for the sandbox of `record`.
    pub fn standing(&self, record: &Record) -> Standing {
        Standing {
            state: self.state(),
            jail: self.live().map(|live| live.instance.jail_id.clone()),
            snapshot: if let Self::Suspended(saved) = self { Some(saved.id.clone()) } else { None },
            failure: if let Self::Failed(reason, _) = self { Some(reason.clone()) } else { None },
            checkpoint: record.sandbox.checkpoint.clone(),
            rewound_at: record.details.rewound_at,
        }
    }

    /// From here on, what it holds outlives the daemon.
    pub fn keep(&self) -> Result<()> {
        if let Self::Suspended(saved) = self {
            saved.set_journalled(true);
        }
        self.live().map_or(Ok(()), |live| live.instance.keep())
    }

    /// Gives up what it holds, unless `other` holds that too. Commands' readers hear `why`.
    pub fn give_up(&self, other: Option<&Self>, why: Error) {
        let is_shared = |live| other.and_then(Self::live).is_some_and(|it| Arc::ptr_eq(it, live));
        if let Some(live) = self.live().filter(|live| !is_shared(live)) {
            live.instance.stop(why);
            live.ticket.lock().take();
        }
        if let Self::Suspended(saved) = self {
            saved.set_journalled(false);
        }
    }
}

impl Runtime {
    /// `checkpoint` is the one that the new VM started from. If this fails, the sandbox is as it
    /// was, and what only `next` held is given up.
    pub(super) async fn transition(
        &self,
        Turn { entry, .. }: &Turn,
        next: Phase,
        kind: Kind,
        checkpoint: Option<String>,
    ) -> Result<()> {
        let (last, mut standing) = {
            let now = entry.now.lock();
            (now.phase.clone(), next.standing(&now.record))
        };
        if checkpoint.is_some() {
            (standing.checkpoint, standing.rewound_at) = (checkpoint.clone(), Some(crate::now()));
        }
        let outcome = match self.write_ahead(entry, &next, standing.clone(), kind).await {
            // A failure is a fact, whether or not it can be written down.
            Err(_) if kind == Kind::Failed => Ok(()),
            outcome => outcome,
        };
        let mut now = entry.now.lock();
        if let Err(error) = entry.check_exists().and(outcome) {
            let standing = last.standing(&now.record);
            let (undo, why) = (Change::Moved { id: entry.id.clone(), standing }, error.clone());
            self.workshop.journal.queue(undo, move || next.give_up(Some(&last), why));
            return Err(error);
        }
        if let Some(live) = next.live() {
            // The policy may have changed while the VM started.
            live.open_network(&now.record.sandbox);
            let ticket = last.live().and_then(|old| old.ticket.lock().take());
            let mut own = live.ticket.lock();
            *own = own.take().or(ticket);
        }
        last.give_up(Some(&next), Error::Interrupted(interruption(kind).into()));
        now.share.take_if(|_| kind == Kind::Failed);
        self.events.tell(entry, kind, Some(next.state()), checkpoint, standing.failure.clone());
        now.record.stand(standing);
        now.phase = next;
        entry.changed.send_replace(());
        Ok(())
    }

    async fn write_ahead(
        &self,
        entry: &Entry,
        next: &Phase,
        standing: Standing,
        kind: Kind,
    ) -> Result<()> {
        next.keep()?;
        self.workshop.journal.record(Change::Moved { id: entry.id.clone(), standing }).await?;
        match kind {
            Kind::Suspended | Kind::RolledBack => self.sync_journal().await,
            _ => Ok(()),
        }
    }
}

fn interruption(kind: Kind) -> &'static str {
    match kind {
        Kind::Suspended => "the sandbox was suspended; attach again, and its commands go on",
        _ => "the sandbox was rolled back to a checkpoint",
    }
}

//! A journal in memory, whose commits take time and can fail.

use async_trait::async_trait;
use kindling_model::SandboxId;
use tokio::sync::mpsc;

use super::world::{World, delay};
use crate::error::{Error, Result};
use crate::journal::{Change, Contents, Journal, SandboxRecord, Transaction};

pub struct FakeJournal {
    queue: mpsc::UnboundedSender<Transaction>,
    world: World,
}

impl FakeJournal {
    pub fn start(world: World) -> Self {
        let ((queue, mut queued), own) = (mpsc::unbounded_channel(), world.clone());
        tokio::spawn(async move {
            while let Some(Transaction { changes, on_done }) = queued.recv().await {
                delay().await;
                let fails = !changes.is_empty() && fastrand::f64() < own.state().journal_fault_rate;
                if fails {
                    on_done(Err(Error::StoreFull(
                        "the disk that holds the journal is full".into(),
                    )));
                } else {
                    changes
                        .into_iter()
                        .for_each(|change| apply(&mut own.state().committed, change));
                    on_done(Ok(()));
                }
            }
        });
        Self { queue, world }
    }
}

#[async_trait]
impl Journal for FakeJournal {
    fn submit(&self, transaction: Transaction) {
        let _ = self.queue.send(transaction);
    }

    async fn sync(&self) -> Result<()> {
        <dyn Journal>::await_submitted(self).await?;
        delay().await;
        let mut state = self.world.state();
        state.synced = state.committed.clone();
        Ok(())
    }
}

fn apply(contents: &mut Contents, change: Change) {
    let mut edit = |id: SandboxId, edit: &dyn Fn(&mut SandboxRecord)| {
        contents.sandboxes.iter_mut().filter(|it| it.id == id).for_each(edit);
    };
    match change {
        Change::SecretsChanged(id, new) => edit(id, &|it| it.secrets = new.clone()),
        Change::SettingsChanged(id, new) => edit(id, &|it| it.settings = new.clone()),
        Change::DetailsChanged(id, new) => edit(id, &|it| it.details = new.clone()),
        Change::StatusChanged(id, new) => edit(id, &|it| it.status = new.clone()),
        Change::VolumesDetached(id) => {
            edit(id, &|it| it.details.volumes = it.details.private_volumes())
        }
        Change::CheckpointChanged(_) => unreachable!("no tenant has a key"),
        Change::SandboxCreated(record) => contents.sandboxes.push(*record),
        Change::SandboxDeleted(id) => contents.sandboxes.retain(|it| it.id != id),
        Change::CheckpointCreated(record) => contents.checkpoints.push(*record),
        Change::CheckpointDeleted(id) => contents.checkpoints.retain(|it| it.id != id),
        Change::PoolResized(..) => unreachable!("the lifecycle has no pools"),
        Change::ReplySaved(reply) => contents.replies.push(reply),
        Change::ReplyForgotten(_, key) => contents.replies.retain(|it| it.key_sha256 != key),
        Change::EventsSaved { events, .. } => contents.events.extend(events),
        Change::EventsForgotten(tenant) => contents.events.retain(|(_, it)| it.tenant != tenant),
        Change::EventsClosed(next_id) => contents.next_event_id = next_id,
    }
}
